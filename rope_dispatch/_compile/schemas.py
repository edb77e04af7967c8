"""The schemas of the ops in `torch.ops.rope_dispatch` that stand for public calls and their gradients.

Exported programs hold them. So a parameter may only become optional, and a new one goes last, with a default.

Outside `move_tokens`, a parameter is an activation, an option's flat name (`_base/options.py`), a name in `SPELLINGS`,
`positions`, `first_position`, `slots`, `backend`, or `cache_fingerprint` (`pool.py`).
"""

SCHEMAS = {
    "rotary_embedding": (
        "rotary_embedding(Tensor q, Tensor? k, Tensor? cos, Tensor? sin, Tensor? positions, SymInt first_position, "
        "str style, str layout, int rotary_offset, bool inverse, str? backend, Tensor? axis_masks=None, "
        "Tensor? q_weight=None, float? q_eps=None, float? q_weight_offset=None, Tensor? k_weight=None, "
        "float? k_eps=None, float? k_weight_offset=None, Tensor? q_bias=None, bool? q_centered=None, "
        "bool? q_across_heads=None, bool? q_after_rotation=None, Tensor? k_bias=None, bool? k_centered=None, "
        "bool? k_across_heads=None, bool? k_after_rotation=None, Tensor? turns=None, int? max_positions=None, "
        "float? attention_factor=None, int? hadamard=None, Tensor? q_factor=None) -> (Tensor, Tensor)"
    ),
    "apply_cos_sin": (
        "apply_cos_sin(Tensor q, Tensor? k, Tensor? cos, Tensor? sin, Tensor? positions, SymInt first_position, "
        "str style, str layout, int rotary_offset, bool inverse, str? backend, Tensor? q_weight=None, "
        "float? q_eps=None, float? q_weight_offset=None, Tensor? k_weight=None, float? k_eps=None, "
        "float? k_weight_offset=None, Tensor? q_bias=None, bool? q_centered=None, bool? q_across_heads=None, "
        "bool? q_after_rotation=None, Tensor? k_bias=None, bool? k_centered=None, bool? k_across_heads=None, "
        "bool? k_after_rotation=None, bool? by_channel=None, Tensor? q_factor=None) -> (Tensor, Tensor)"
    ),
    "norm_gradients": (
        "norm_gradients(Tensor q, Tensor? k, Tensor q_gradient, Tensor? k_gradient, Tensor? cos, Tensor? sin, "
        "Tensor? positions, SymInt first_position, str style, str layout, int rotary_offset, bool inverse, "
        "str? backend, Tensor? axis_masks=None, Tensor? q_weight=None, float? q_eps=None, "
        "float? q_weight_offset=None, Tensor? k_weight=None, float? k_eps=None, float? k_weight_offset=None, "
        "Tensor? q_bias=None, bool? q_centered=None, bool? q_across_heads=None, bool? q_after_rotation=None, "
        "Tensor? k_bias=None, bool? k_centered=None, bool? k_across_heads=None, bool? k_after_rotation=None, "
        "Tensor? turns=None, int? max_positions=None, float? attention_factor=None, bool? q_frozen_weight=None, "
        "bool? q_frozen_bias=None, bool? k_frozen_weight=None, bool? k_frozen_bias=None, bool? by_channel=None, "
        "int? hadamard=None, Tensor? q_factor=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
    ),
    "mla_rope": (
        "mla_rope(Tensor q, Tensor kv, Tensor k_pe, Tensor? cos, Tensor? sin, Tensor? positions, "
        "SymInt first_position, str style, str layout, int rotary_offset, bool inverse, str? backend, "
        "Tensor? axis_masks=None, Tensor? turns=None, int? max_positions=None, "
        "float? attention_factor=None) -> (Tensor, Tensor)"
    ),
    "mla_rope_backward": (
        "mla_rope_backward(Tensor q, Tensor k, Tensor v, Tensor? cos, Tensor? sin, Tensor? positions, "
        "SymInt first_position, str style, str layout, int rotary_offset, bool inverse, str? backend, "
        "Tensor? axis_masks=None, Tensor? turns=None, int? max_positions=None, "
        "float? attention_factor=None) -> (Tensor, Tensor, Tensor)"
    ),
    "append_kv": (
        "append_kv(Tensor k, Tensor? v, Tensor? q, Tensor(a!)? cache_k, Tensor(b!)? cache_v, str? cache_layout, "
        "str? cache_geometry, Tensor? slots, Tensor? cos, Tensor? sin, Tensor? positions, str? style, str layout, "
        "int rotary_offset, str? backend, Tensor? axis_masks=None, Tensor? k_scale=None, Tensor? v_scale=None, "
        "Tensor? q_weight=None, float? q_eps=None, float? q_weight_offset=None, Tensor? k_weight=None, "
        "float? k_eps=None, float? k_weight_offset=None, SymInt cache_fingerprint=0, Tensor? v_weight=None, "
        "float? v_eps=None, float? v_weight_offset=None, Tensor? q_bias=None, bool? q_centered=None, "
        "bool? q_across_heads=None, bool? q_after_rotation=None, Tensor? k_bias=None, bool? k_centered=None, "
        "bool? k_across_heads=None, bool? k_after_rotation=None, Tensor? v_bias=None, bool? v_centered=None, "
        "bool? v_across_heads=None, bool? v_after_rotation=None, Tensor? turns=None, int? max_positions=None, "
        "float? attention_factor=None, bool? omits_k=None, Tensor? q_scale=None, str? result_dtype=None, "
        "Tensor(c!)? cache_k_scales=None, float? cache_k_min_scale=None, bool? cache_k_power_of_two=None, "
        "Tensor(d!)? cache_v_scales=None, float? cache_v_min_scale=None, "
        "bool? cache_v_power_of_two=None, int? hadamard=None, Tensor? q_factor=None) -> (Tensor, Tensor)"
    ),
    "append_mla": (
        "append_mla(Tensor latent, Tensor? k_pe, Tensor? q, Tensor(a!)? cache_latent, Tensor(b!)? cache_rope, "
        "str? cache_geometry, Tensor? scale, Tensor? slots, Tensor? cos, Tensor? sin, Tensor? axis_masks, "
        "Tensor? positions, str? style, str layout, str? backend, SymInt cache_fingerprint=0, Tensor? q_nope=None, "
        "Tensor? q_weight=None, float? q_eps=None, float? q_weight_offset=None, Tensor? latent_weight=None, "
        "float? latent_eps=None, float? latent_weight_offset=None, Tensor? q_bias=None, bool? q_centered=None, "
        "bool? q_across_heads=None, bool? q_after_rotation=None, Tensor? latent_bias=None, "
        "bool? latent_centered=None, bool? latent_across_heads=None, bool? latent_after_rotation=None, "
        "Tensor? turns=None, int? max_positions=None, float? attention_factor=None, bool? omits_k=None, "
        "Tensor? q_scale=None, str? result_dtype=None, Tensor(c!)? cache_k_scales=None, "
        "float? cache_k_min_scale=None, bool? cache_k_power_of_two=None, Tensor? q_factor=None) -> (Tensor, Tensor)"
    ),
    "gather": (
        "gather(Tensor slots, Tensor cache_k, Tensor? cache_v, str? cache_layout, str? cache_geometry, Tensor? cos, "
        "Tensor? sin, Tensor? positions, str? style, str layout, int rotary_offset, str? backend, "
        "str? result_dtype=None, Tensor? axis_masks=None, Tensor? turns=None, int? max_positions=None, "
        "float? attention_factor=None, Tensor? cache_k_scale=None, Tensor? cache_v_scale=None, "
        "Tensor? cache_k_scales=None, float? cache_k_min_scale=None, bool? cache_k_power_of_two=None, "
        "Tensor? cache_v_scales=None, float? cache_v_min_scale=None, bool? cache_v_power_of_two=None, "
        "SymInt cache_fingerprint=0, int? hadamard=None) -> (Tensor, Tensor)"
    ),
    "move_tokens": (
        "move_tokens(Tensor(a!)[] buffers, int[] places, Tensor?[] scales, str geometries, SymInt[] fingerprints, "
        "str? layout, float? k_min_scale, float? v_min_scale, bool? k_power_of_two, bool? v_power_of_two, "
        "Tensor source, Tensor? destination, Tensor? shifts, SymInt? shift, int rotary_offset, Tensor? cos, "
        "Tensor? sin, str? style, Tensor? turns, int? max_positions, str? backend, int? hadamard=None) -> ()"
    ),
}
# What stands before an op's own parameters in its variant NAME_into (`registered_writes.py`).
INTO = (
    "Tensor(w!)[] buffers, SymInt[] geometry, str targets, bool inplace, Tensor? q_out_scale, float? q_out_min_scale, "
    "bool? q_out_power_of_two, Tensor? k_out_scale, float? k_out_min_scale, bool? k_out_power_of_two"
)

# By op: the parameters that name an option in another way.
SPELLINGS = {
    "append_kv": {"k_scale": "cache_k_scale", "v_scale": "cache_v_scale"},
    "append_mla": {"cache_latent": "cache_k", "cache_rope": "cache_v", "scale": "cache_k_scale"},
}
# By op: the `first_position` that says that cos and sin are each token's own.
OWN_ANGLES_POSITIONS = {"apply_cos_sin": 0, "norm_gradients": -1}
