"""How each `model_type` rotates: the facts that are in a model's code, and in no config."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..fields import ConfigFields
from ..formulas.axes import Mrope


@dataclass(frozen=True)
class Layer:
    """How a legacy config, which has one flat `rope_scaling`, describes one type of layer."""

    theta_keys: tuple[str, ...] = ("rope_theta",)
    scaled: bool = True
    yarn_attention_factor: float | None = None


@dataclass(frozen=True)
class Model:
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of top-level keys
    listed: bool = True
    style: str = "half"
    style_flag: str | None = None  # a key that, when false, makes the style "half"
    fraction: float | None = None  # the default partial_rotary_factor, for the models that read one
    width_key: str | None = None  # a key that gives the rotated width in channels
    theta_ratio_key: str | None = None  # a key that multiplies the default theta
    switch: str | None = None  # a key that must say "rope", or the model does not rotate
    scales_softmax: bool = False  # by YaRN's mscale_all_dim
    mrope: Mrope | None = None
    layers: Mapping[str, Layer] = field(default_factory=dict)
    rotates: Callable[[ConfigFields, str], bool] = lambda config, layer_type: True  # whether any layer of a type does
    rotates_end: bool = False  # of each head
    front_indexer_style: str | None = None  # the style of an indexer that rotates the front of its heads all the same
    spellings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # where to look for a top-level key
    idle_keys: tuple[str, ...] = ()  # positional keys that the model's configs carry, and that do not change its table
    longrope_alias: str | None = None  # a rope_type that the model's code takes for LongRoPE
    turns_backwards: bool = False


def sliding_layers(theta_key: str, scaled: bool) -> dict[str, Layer]:
    return {"full_attention": Layer(), "sliding_attention": Layer((theta_key,), scaled)}


def _if_sliding(config: ConfigFields, layer_type: str) -> bool:
    return layer_type == "sliding_attention"


def _if_it_has_a_window(config: ConfigFields, layer_type: str) -> bool:
    return _if_sliding(config, layer_type) and not config.is_null("sliding_window")


def _if_sliding_or_none_has_a_window(config: ConfigFields, layer_type: str) -> bool:
    return _if_sliding(config, layer_type) or config.is_null("sliding_window")


def _if_it_has_a_window_or_is_dense(config: ConfigFields, layer_type: str) -> bool:
    has_dense = config.is_on("first_k_dense_replace")
    if config.has_list("mlp_layer_types"):
        has_dense = "dense" in config.get("mlp_layer_types")
    dense_layers_rotate = has_dense and config.get("prefix_dense_sliding_window_pattern") in (None, 1)
    return dense_layers_rotate or _if_it_has_a_window(config, layer_type)


# Without `layer_types`, these two name each layer's type by whether it rotates.
def _if_chunked(config: ConfigFields, layer_type: str) -> bool:
    return layer_type != "full_attention" or "layer_types" in config or config.is_null("attention_chunk_size")


def _unless_sliding(config: ConfigFields, layer_type: str) -> bool:
    return layer_type != "sliding_attention" or "layer_types" in config


_SKIPS_LAYERS = Model({"no_rope_layer_interval": 4}, idle_keys=("no_rope_layers", "no_rope_layer_interval"))
_GPTJ = Model(
    style="interleaved",
    width_key="rotary_dim",
    spellings={"max_position_embeddings": ("max_position_embeddings", "n_positions")},
)
_NEOX = Model(
    fraction=1,
    spellings={
        "rope_theta": ("rotary_emb_base", "rope_theta"),
        "partial_rotary_factor": ("rotary_pct", "partial_rotary_factor"),
    },
)
_DBRX = Model(
    spellings={
        "rope_theta": ("rope_theta", "attn_config.rope_theta"),
        "max_position_embeddings": ("max_position_embeddings", "max_seq_len"),
    }
)
_QWEN2_VL = Model(mrope=Mrope("chunked", (16, 24, 24)))
_GLM4V = Model(style="interleaved", fraction=1, mrope=Mrope("chunked", (8, 12, 12)))

MLA = Model(style="interleaved_to_half", width_key="qk_rope_head_dim", scales_softmax=True, rotates_end=True)
_INDEXED_MLA = replace(MLA, defaults={"index_head_dim": 128}, front_indexer_style="half")
DEEPSEEK_V4 = Model(
    rotates_end=True,
    style="interleaved",
    fraction=0.125,
    width_key="qk_rope_head_dim",
    layers={"main": Layer(scaled=False), "compress": Layer(("compress_rope_theta",), yarn_attention_factor=1)},
)
GEMMA3 = Model(layers=sliding_layers("rope_local_base_freq", scaled=False))
MODERNBERT = Model(
    layers={
        "full_attention": Layer(("global_rope_theta",)),
        "sliding_attention": Layer(("local_rope_theta", "global_rope_theta")),
    },
    idle_keys=("position_embedding_type",),  # the checkpoints say "absolute", and rotate
)
# ChatGLM 2 and later. transformers has no class for them, so their defaults are not generated.
CHATGLM = Model(
    {"rope_theta": 1e4, "head_dim": 128, "max_position_embeddings": 2048},
    style="interleaved",
    fraction=0.5,
    theta_ratio_key="rope_ratio",
    spellings={
        "head_dim": ("kv_channels", "head_dim"),
        "max_position_embeddings": ("max_position_embeddings", "seq_length"),
    },
    idle_keys=("original_rope",),
)

# A diffusers class, whose transformer is Phi-3's.
OMNIGEN = Model(
    {"hidden_size": 3072, "num_attention_heads": 32, "rope_theta": 1e4}
    | {"max_position_embeddings": 131072, "original_max_position_embeddings": 4096},
    spellings={"rope_theta": ("rope_base",)},
    longrope_alias="default",
)

_TYPES_OF_EACH_FAMILY = (
    (
        Model(),
        """apertus apertus1p5_text arcee aria_text beam bitnet cwm diffllama doge dory dots1 emu3_text_model falcon_h1
        flex_olmo gemma gemma2 gemma4_text gemma4_unified_text gpt_oss granite granite_swa granitemoe granitemoe_swa
        granitemoeshared hrm_text hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax jais2 lfm2 lfm2_moe lfm3
        minicpm5_moe minimax ministral ministral3 mistral mixtral mllama_text_model moshi olmo olmo2 olmo_hybrid olmoe
        phimoe qwen2 qwen2_moe qwen3 qwen3_moe seed_oss starcoder2 vaultgemma""",
    ),
    (
        Model(fraction=1),
        "glm4_moe laguna mellum nemotron persimmon phi qwen3_next recurrent_gemma solar_open stablelm zaya",
    ),
    (Model(idle_keys=("rope_interleaved",)), "llama"),  # nanotron's key, from before the weights were converted
    (Model(fraction=1, idle_keys=("rotary_dim",)), "minimax_m3_vl_text"),
    (Model(rotates=_if_sliding), "afmoe kolibri1_1 lara_mini"),
    (Model(rotates=_if_it_has_a_window), "flint"),
    (Model(rotates=_if_sliding_or_none_has_a_window), "exaone4 exaone_moe kolibri1"),
    (replace(_SKIPS_LAYERS, rotates=_unless_sliding), "smollm3"),
    (_NEOX, "gpt_neox gpt_neox_japanese"),
    (_DBRX, "dbrx"),
    (Model(fraction=1, spellings={"partial_rotary_factor": ()}, idle_keys=("partial_rotary_factor",)), "bamba"),
    (GEMMA3, "gemma3_text gemma3n_text"),
    (MODERNBERT, "modernbert modernbert-decoder"),
    (Model(layers=sliding_layers("rope_theta", scaled=False)), "olmo3"),
    (Model(fraction=0.334, layers=sliding_layers("swa_rope_theta", scaled=True)), "mimo_v2_flash"),
    (Model(spellings={"hidden_size": ("n_embed", "hidden_size")}), "falcon"),
    (Model(spellings={"head_dim": ("head_dim", "kv_channels")}), "jetmoe"),
    (Model(switch="position_embedding_type"), "granitemoehybrid"),
    (Model(fraction=1, width_key="rotary_dim"), "minimax_m2"),
    (Model(fraction=1, longrope_alias="yarn"), "phi3 phi4_multimodal"),
    (Model(turns_backwards=True), "nanochat"),
    # Interleaved pairs.
    (Model(style="interleaved"), "cohere ergo ernie4_5 ernie4_5_moe helium"),
    (Model(fraction=1, style="interleaved"), "glm glm4"),
    (Model(style="interleaved", rotates=_if_it_has_a_window), "cohere2"),
    (Model(style="interleaved", rotates=_if_it_has_a_window_or_is_dense), "cohere2_moe"),
    (replace(_SKIPS_LAYERS, style="interleaved", rotates=_if_chunked), "llama4_text"),
    (_GPTJ, "codegen gptj"),
    (CHATGLM, "chatglm"),
    # Latent attention.
    (MLA, "bailing_hybrid hy_v4 longcat_flash"),
    (_INDEXED_MLA, "axk2 deepseek_v32"),
    (replace(_INDEXED_MLA, front_indexer_style="interleaved_to_half"), "glm_moe_dsa"),
    (replace(MLA, style_flag="rope_interleave"), "axk1 deepseek_v3 glm4_moe_lite kimi_k2 mistral4 youtu"),
    (replace(MLA, style="interleaved"), "deepseek_v2"),
    (replace(MLA, style="half"), "minicpm3"),
    (DEEPSEEK_V4, "deepseek_v4"),
    # M-RoPE.
    (_QWEN2_VL, "paddleocr_vl_text qwen2_vl_text qwen2_5_vl_text qwen2_5_omni_text qwen2_5_omni_talker"),
    (
        Model(mrope=Mrope("interleaved", (24, 20, 20))),
        """cohere_compass_text cosmos3_edge_text qwen3_vl_text qwen3_vl_moe_text qwen3_omni_moe_text
        qwen3_omni_moe_talker_text""",
    ),
    (replace(MLA, mrope=Mrope("interleaved", (12, 10, 10))), "hy_v4_vl_text"),
    (
        Model(fraction=1, mrope=Mrope("interleaved", (11, 11, 10))),
        "qwen3_5_text qwen3_5_moe_text qwen4_text qwen4_exp_text qwen4_moe_text",
    ),
    (_GLM4V, "glm4v_text glm_ocr_text"),
    (replace(_GLM4V, style="half"), "glm4v_moe_text glm_image_text"),
    (Model(style="interleaved", mrope=Mrope("alternating", (22, 22, 20))), "ernie4_5_vl_moe_text"),
)
FAMILIES = {name: family for family, names in _TYPES_OF_EACH_FAMILY for name in names.split()}

_TWO_ANGLES = "its M-RoPE turns the two channels of a pair by different angles; for text alone, call RopeTable.build"
TYPES_WITH_OTHER_ANGLES = {
    "clvp_encoder": "its code sets the rotated width from projection_dim; call RopeTable.build",
    "hunyuan_vl": _TWO_ANGLES,
    "hunyuan_vl_text": _TWO_ANGLES,
}
