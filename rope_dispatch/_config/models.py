"""What a config leaves unsaid, by `model_type`. The tests compare every row with transformers."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .mrope import Mrope


@dataclass(frozen=True)
class Layer:
    """How a legacy config, which has one flat `rope_scaling`, describes one type of layer."""

    theta_keys: tuple[str, ...] = ("rope_theta",)
    scaled: bool = True
    yarn_attention_factor: float | None = None


@dataclass(frozen=True)
class Model:
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of top-level keys
    style: str = "half"
    style_flag: str | None = None  # a key that, when false, makes the style "half"
    fraction: float | None = None  # the default partial_rotary_factor, for the models that read one
    width_key: str | None = None  # a key that gives the rotated width in channels
    scales_softmax: bool = False  # by YaRN's mscale_all_dim
    mrope: Mrope | None = None
    layers: Mapping[str, Layer] = field(default_factory=dict)
    spellings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # where to look for a top-level key
    yarn_is_longrope: bool = False
    turns_backwards: bool = False


_GPT2_SPELLINGS = {
    "hidden_size": ("hidden_size", "n_embd", "n_embed"),
    "num_attention_heads": ("num_attention_heads", "n_head"),
    "max_position_embeddings": ("max_position_embeddings", "n_positions"),
}

_HALF = Model()
_INTERLEAVED = Model(style="interleaved")
_PARTIAL = Model(fraction=1)
_PHI3 = Model({"original_max_position_embeddings": 4096}, fraction=1, yarn_is_longrope=True)
_GPTJ = Model({"rotary_dim": 64}, style="interleaved", width_key="rotary_dim", spellings=_GPT2_SPELLINGS)
_NEOX = Model(
    fraction=0.25,
    spellings={
        "rope_theta": ("rotary_emb_base", "rope_theta"),
        "partial_rotary_factor": ("rotary_pct", "partial_rotary_factor"),
    },
)
_MLA = Model({"qk_rope_head_dim": 64}, style="interleaved_to_half", width_key="qk_rope_head_dim", scales_softmax=True)
_DEEPSEEK_V3 = replace(_MLA, style_flag="rope_interleave")
_DEEPSEEK_V4 = Model(
    {"compress_rope_theta": 1.6e5},
    style="interleaved",
    fraction=0.125,
    width_key="qk_rope_head_dim",
    layers={"main": Layer(scaled=False), "compress": Layer(("compress_rope_theta",), yarn_attention_factor=1)},
)
_GEMMA3 = Model(
    {"head_dim": 256, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
    layers={"full_attention": Layer(), "sliding_attention": Layer(("rope_local_base_freq",), scaled=False)},
)
_OLMO3 = Model(layers={"full_attention": Layer(), "sliding_attention": Layer(scaled=False)})
_MODERNBERT = Model(
    {"global_rope_theta": 1.6e5, "local_rope_theta": 1e4},
    layers={
        "full_attention": Layer(("global_rope_theta",)),
        "sliding_attention": Layer(("local_rope_theta", "global_rope_theta")),
    },
)
_QWEN2_VL = Model({"rope_theta": 1e6}, mrope=Mrope("chunked", (16, 24, 24)))
_QWEN3_VL = Model({"rope_theta": 5e5}, mrope=Mrope("interleaved", (24, 20, 20)))
_QWEN3_5 = Model({"head_dim": 256}, fraction=0.25, mrope=Mrope("interleaved", (11, 11, 10)))
_GLM4V = Model(style="interleaved", fraction=1, mrope=Mrope("chunked", (8, 12, 12)))
_ERNIE_VL = Model(style="interleaved", mrope=Mrope("alternating", (22, 22, 20)))


def _yarn(factor: float, trained_length: int, **others: float) -> dict[str, Any]:
    return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": trained_length, **others}


_GPT_OSS_ROPE = _yarn(32, 4096, truncate=False)
_MINISTRAL3_ROPE = _yarn(16, 16384, rope_theta=1e6, mscale=1, mscale_all_dim=1)
_MISTRAL4_ROPE = _yarn(128, 8192, rope_theta=1e4, mscale=1, mscale_all_dim=1)
_APERTUS_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1.2e7,
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 8192,
}
_GEMMA4_ROPE = {
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}


def _row(family: Model, hidden_size: int, heads: int, positions: int, **defaults: Any) -> Model:
    sizes = {"hidden_size": hidden_size, "num_attention_heads": heads, "max_position_embeddings": positions}
    return replace(family, defaults={"rope_theta": 1e4, **sizes, **family.defaults, **defaults})


# Sizes have defaults too, since a saved `text_config` often omits the keys that equal them.
MODELS = {
    "apertus": _row(_HALF, 4096, 32, 65536, rope_theta=1.2e7, rope_parameters=_APERTUS_ROPE),
    "arcee": _row(_HALF, 2560, 32, 4096),
    "bamba": _row(Model(fraction=0.5, spellings={"partial_rotary_factor": ()}), 4096, 32, 262144),
    "codegen": _row(_GPTJ, 4096, 16, 2048),
    "cohere": _row(_INTERLEAVED, 8192, 64, 8192, rope_theta=5e5),
    "cohere2": _row(_INTERLEAVED, 8192, 64, 8192),
    "deepseek_v2": _row(replace(_MLA, style="interleaved"), 4096, 32, 2048),
    "deepseek_v3": _row(_DEEPSEEK_V3, 7168, 128, 4096),
    "deepseek_v32": _row(_MLA, 7168, 128, 163840),
    "deepseek_v4": _row(_DEEPSEEK_V4, 4096, 64, 1048576, head_dim=512),
    "dots1": _row(_HALF, 4608, 32, 2048),
    "ernie4_5": _row(_INTERLEAVED, 1024, 16, 131072, rope_theta=5e5, head_dim=128),
    "ernie4_5_moe": _row(_INTERLEAVED, 2560, 20, 131072, rope_theta=5e5),
    "ernie4_5_vl_moe_text": _row(_ERNIE_VL, 2560, 20, 131072, rope_theta=5e5),
    "exaone4": _row(_HALF, 4096, 32, 2048),
    "falcon": _row(Model(spellings={"hidden_size": ("n_embed", "hidden_size")}), 4544, 71, 2048),
    "falcon_h1": _row(_HALF, 4096, 32, 8192),
    "gemma": _row(_HALF, 3072, 16, 8192, head_dim=256),
    "gemma2": _row(_HALF, 2304, 8, 8192, head_dim=256),
    "gemma3_text": _row(_GEMMA3, 2304, 8, 131072),
    "gemma3n_text": _row(_GEMMA3, 2048, 8, 32768),
    "gemma4_text": _row(_HALF, 2304, 8, 131072, head_dim=256, global_head_dim=512, rope_parameters=_GEMMA4_ROPE),
    "glm": _row(replace(_INTERLEAVED, fraction=0.5), 4096, 32, 131072, head_dim=128),
    "glm4": _row(replace(_INTERLEAVED, fraction=0.5), 4096, 32, 131072, head_dim=128),
    "glm4_moe": _row(Model(fraction=0.5), 4096, 96, 131072),
    "glm4_moe_lite": _row(_DEEPSEEK_V3, 2048, 20, 202752),
    "glm4v_moe_text": _row(replace(_GLM4V, style="half", fraction=0.5), 4096, 96, 65536),
    "glm4v_text": _row(_GLM4V, 4096, 32, 32768),
    "glm_moe_dsa": _row(_MLA, 6144, 64, 202752),
    "gpt_neox": _row(_NEOX, 6144, 64, 2048),
    "gpt_oss": _row(_HALF, 2880, 64, 131072, rope_theta=1.5e5, head_dim=64, rope_parameters=_GPT_OSS_ROPE),
    "gptj": _row(_GPTJ, 4096, 16, 2048),
    "granite": _row(_HALF, 4096, 32, 2048),
    "granitemoe": _row(_HALF, 4096, 32, 2048),
    "helium": _row(_INTERLEAVED, 2560, 20, 4096, rope_theta=1e5, head_dim=128),
    "hunyuan_v1_dense": _row(_HALF, 4096, 32, 2048),
    "hunyuan_v1_moe": _row(_HALF, 4096, 32, 2048),
    "lfm2": _row(_HALF, 2560, 32, 128000, rope_theta=1e6),
    "llama": _row(_HALF, 4096, 32, 2048),
    "llama4_text": _row(_INTERLEAVED, 5120, 40, 131072, rope_theta=5e5, head_dim=128),
    "longcat_flash": _row(_MLA, 6144, 64, 131072, rope_theta=1e7),
    "minicpm3": _row(replace(_MLA, style="half"), 2560, 40, 32768, qk_rope_head_dim=32),
    "minimax": _row(_HALF, 4096, 32, 131072, rope_theta=1e6),
    "minimax_m2": _row(replace(_PARTIAL, width_key="rotary_dim"), 3072, 48, 196608, rope_theta=5e6, head_dim=128),
    "ministral": _row(_HALF, 4096, 32, 131072),
    "ministral3": _row(_HALF, 4096, 32, 262144, head_dim=128, rope_parameters=_MINISTRAL3_ROPE),
    "mistral": _row(_HALF, 4096, 32, 131072),
    "mistral4": _row(_DEEPSEEK_V3, 4096, 32, 1048576, rope_parameters=_MISTRAL4_ROPE),
    "mixtral": _row(_HALF, 4096, 32, 131072, rope_theta=1e6),
    "mllama_text_model": _row(_HALF, 4096, 32, 131072, rope_theta=5e5),
    "modernbert": _row(_MODERNBERT, 768, 12, 8192),
    "nanochat": _row(Model(turns_backwards=True), 768, 6, 2048),
    "nemotron": _row(Model(fraction=0.5), 6144, 48, 4096),
    "olmo": _row(_HALF, 4096, 32, 2048),
    "olmo2": _row(_HALF, 4096, 32, 2048),
    "olmo3": _row(_OLMO3, 4096, 32, 2048, rope_theta=5e5),
    "olmoe": _row(_HALF, 2048, 16, 4096),
    "persimmon": _row(Model(fraction=0.5), 4096, 64, 16384),
    "phi": _row(Model(fraction=0.5), 2048, 32, 2048),
    "phi3": _row(_PHI3, 3072, 32, 4096),
    "phi4_multimodal": _row(_PHI3, 3072, 32, 131072),
    "phimoe": _row(_HALF, 4096, 32, 131072, rope_theta=1e6),
    "qwen2": _row(_HALF, 4096, 32, 32768),
    "qwen2_5_vl_text": _row(_QWEN2_VL, 8192, 64, 32768),
    "qwen2_moe": _row(_HALF, 2048, 16, 32768),
    "qwen2_vl_text": _row(_QWEN2_VL, 8192, 64, 32768),
    "qwen3": _row(_HALF, 4096, 32, 32768, head_dim=128),
    "qwen3_5_moe_text": _row(_QWEN3_5, 2048, 16, 32768),
    "qwen3_5_text": _row(_QWEN3_5, 4096, 16, 32768),
    "qwen3_moe": _row(_HALF, 2048, 32, 32768),
    "qwen3_next": _row(Model(fraction=0.25), 2048, 16, 32768, head_dim=256),
    "qwen3_vl_moe_text": _row(_QWEN3_VL, 2048, 16, 128000),
    "qwen3_vl_text": _row(_QWEN3_VL, 4096, 32, 128000, head_dim=128),
    "qwen4_text": _row(replace(_QWEN3_5, fraction=1), 2048, 16, 32768),
    "seed_oss": _row(_HALF, 4096, 80, 524288, head_dim=128),
    "smollm3": _row(_HALF, 2048, 16, 32768, rope_theta=2e6),
    "stablelm": _row(Model(fraction=0.25), 2560, 32, 4096),
    "starcoder2": _row(_HALF, 3072, 24, 4096),
    "youtu": _row(_DEEPSEEK_V3, 2048, 16, 131072),
}

# A multimodal model's type stands for its text model's, as in the legacy configs that have no `text_config`.
TEXT_MODELS = {name.partition("_text")[0]: name for name in MODELS if "_text" in name}

_ALL_SPELLINGS = {
    "rope_theta": ("rope_theta", "rotary_emb_base"),
    "partial_rotary_factor": ("partial_rotary_factor", "rotary_pct", "rotary_emb_fraction"),
    "head_dim": ("head_dim", "attention_head_dim", "kv_channels"),
    **_GPT2_SPELLINGS,
}
_FAMILIES_BY_KEY = {
    "compress_rope_theta": _DEEPSEEK_V4,
    "qk_rope_head_dim": _MLA,
    "rotary_dim": _GPTJ,
    "rope_local_base_freq": replace(_GEMMA3, fraction=1),
    "global_rope_theta": replace(_MODERNBERT, fraction=1),
}


def unlisted_model(keys: Container[str]) -> Model:
    """Takes each key of a config to mean what it means in the listed models, and assumes no size."""
    family = next((family for key, family in _FAMILIES_BY_KEY.items() if key in keys), _PARTIAL)
    return replace(family, defaults={"rope_theta": 1e4}, spellings=_ALL_SPELLINGS)
