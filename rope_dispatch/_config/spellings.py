"""Other models' names for the keys that the reader uses, and their translation into transformers' names."""

from ..backends._support.notices import warn_caller
from .families import Model
from .fields import ConfigFields
from .scaling import EXTENDED_LENGTH, FRACTION

# In each tuple, the first spelling that has a value wins.
THETA_SPELLINGS = (
    *("rope_theta", "rotary_emb_base", "rotary_base", "rotary_embedding_base", "rotary_theta", "rope_base"),
    *("rope_embedding_base", "rope_freq_base", "rope_freq_constant", "theta"),
)
SLIDING_THETA_SPELLINGS = ("swa_rope_theta", "sliding_rope_theta", "rope_local_theta", "local_rope_theta")
FRACTION_SPELLINGS = (
    *(FRACTION, "rotary_pct", "rotary_emb_fraction", "rotary_fraction", "rotary_percent", "rotary_percentage"),
    *("rope_pct", "rope_fraction", "rope_percentage"),
)
WIDTH_SPELLINGS = ("rotary_dim", "rotary_emb_dim", "rotary_ndims", "rope_dim", "rope_head_dim")
OTHER_HEAD_SPELLINGS = (
    *("attention_head_dim", "kv_channels", "head_size", "hidden_size_per_head", "size_per_head", "d_head", "dim_head"),
    *("attn_head_dim", "attention_head_size", "head_dimension", "per_head_dim", "key_size"),
)
HEAD_SPELLINGS = ("head_dim", *OTHER_HEAD_SPELLINGS, "qk_head_dim")
HEAD_COUNT_SPELLINGS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads")
_SIZE_SPELLINGS = {
    "hidden_size": ("hidden_size", "n_embd", "n_embed", "d_model", "dim", "model_dim", "embed_dim"),
    "num_attention_heads": HEAD_COUNT_SPELLINGS,
}
ALL_SPELLINGS = {
    "rope_theta": (*THETA_SPELLINGS, "attn_config.rope_theta", "rotary.base"),
    FRACTION: FRACTION_SPELLINGS,
    "rotary_dim": WIDTH_SPELLINGS,
    "head_dim": HEAD_SPELLINGS,
    EXTENDED_LENGTH: (
        *(EXTENDED_LENGTH, "n_positions", "max_seq_len", "max_seq_length", "max_sequence_length", "seq_length"),
        *("max_context_length", "context_length", "model_max_length"),
    ),
    **_SIZE_SPELLINGS,
}


def with_common_names(config: ConfigFields, model: Model) -> ConfigFields:
    for key, spellings in model.spellings.items():
        config = config.first_as(key, spellings).over(config.without(key))
    for key, spellings in _SIZE_SPELLINGS.items():  # a size that the config states in any way beats the default
        config = config.over(config.first_as(key, spellings))
    return config


def with_stretches_translated(config: ConfigFields, model: Model) -> ConfigFields:
    """Replaces the keys that stretch the context by `rope_theta` or `rope_scaling`, unless the config has those."""
    if "rope_parameters" in config:
        return config
    if model.theta_ratio_key and model.theta_ratio_key in config and "rope_theta" not in config:
        config = _with_theta_ratio(config, model.theta_ratio_key, model.defaults["rope_theta"])
    if "rope_scaling" in config:
        return config
    if config.has_dict("yarn"):
        return config.replaced("yarn", "rope_scaling", _mistral_yarn(config.child("yarn"), model))
    if not model.listed and config.has_dict("rotary") and config.child("rotary").get("type") == "dynamic":
        return _with_internlm_rotary(config)
    return config


def _with_theta_ratio(config: ConfigFields, key: str, theta: float) -> ConfigFields:
    ratio = config.number(key)
    if ratio != 1 and "chatglm2" in str(config.get("_name_or_path")).lower():
        warn_caller(
            f"{config.name(key)} is taken to multiply theta, as in ChatGLM 3, but ChatGLM 2 divides positions by it; "
            f"for that, replace it with rope_scaling={{'rope_type': 'linear', 'factor': {ratio}}}"
        )
    return config.replaced(key, "rope_theta", theta * ratio)


def _mistral_yarn(yarn: ConfigFields, model: Model) -> ConfigFields:
    for own, common in (("beta", "beta_fast"), ("alpha", "beta_slow"), ("apply_scale", "apply_yarn_scaling")):
        yarn = yarn.first_as(common, [own]).over(yarn.without(own))
    # With latent attention, Mistral's models put the magnitude factor in the softmax, as DeepSeek's do.
    implied = {"rope_type": "yarn", **({"mscale": 1, "mscale_all_dim": 1} if model.scales_softmax else {})}
    return yarn.over(ConfigFields.of(yarn.path, implied))


def _with_internlm_rotary(config: ConfigFields) -> ConfigFields:
    rotary = config.child("rotary")
    scaling = rotary.without("base", "scaling_factor").updated(rotary.first_as("rope_theta", ["base"]))
    scaling = scaling.updated(rotary.first_as("factor", ["scaling_factor"]))
    return config.replaced("rotary", "rope_scaling", scaling.over(ConfigFields.of(rotary.path, {"factor": 1})))
