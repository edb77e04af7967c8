"""From a config's `model_type` to what the config leaves unsaid."""

from collections.abc import Mapping
from dataclasses import replace

from ..fields import ConfigFields
from ..formulas.scaling import FRACTION
from .defaults import DEFAULTS
from .families import CHATGLM, DEEPSEEK_V4, FAMILIES, GEMMA3, MLA, MODERNBERT, OMNIGEN, Layer, Model, sliding_layers
from .spellings import ALL_SPELLINGS, SLIDING_THETA_SPELLINGS, WIDTH_SPELLINGS


def _with_defaults(name: str) -> Model:
    family = FAMILIES[name]
    defaults = {**family.defaults, **DEFAULTS.get(name, {})}
    fraction = defaults.pop(FRACTION, family.fraction)  # kept apart, since a stated width outranks a default fraction
    return replace(family, defaults=defaults, fraction=fraction)


MODELS = {name: _with_defaults(name) for name in sorted(FAMILIES)}

# A multimodal model's type stands for its text model's, as in the legacy configs that have no `text_config`.
TEXT_MODELS = {name.partition("_text")[0]: name for name in MODELS if "_text" in name and name != "hrm_text"}
# DeepSeek-VL2 and DeepSeek-OCR, which transformers lacks.
_TYPES_OF_OWN_CODE = {"deepseek_vl_v2": "deepseek_v2"}


def model_of(config: ConfigFields) -> Model:
    name = config.text("model_type", "")
    if name == "chatglm" and "position_encoding_2d" in config:  # the first ChatGLM shares only its type with the others
        return _unlisted_model(config)
    has_omnigens_keys = "time_step_dim" in config and "rope_base" in config
    if has_omnigens_keys or config.get("_class_name") == "OmniGenTransformer2DModel":
        return OMNIGEN
    model = MODELS.get(TEXT_MODELS.get(name) or _TYPES_OF_OWN_CODE.get(name, name))
    if model and model.rotates_end and _turns_latent_attention_off(config):
        return Model(model.defaults, spellings={"head_dim": ()}, idle_keys=("qk_rope_head_dim",))
    return model or _unlisted_model(config)


def _turns_latent_attention_off(config: ConfigFields) -> bool:
    """DeepSeek's own code then has Llama's attention."""
    return config.get("use_mla") is False or config.get("qk_rope_head_dim") == config.get("qk_nope_head_dim") == 0


def _unlisted_model(config: ConfigFields) -> Model:
    """Takes each key of a config to mean what it means in the listed models, and assumes no size."""
    if _turns_latent_attention_off(config):
        family = Model(fraction=1, idle_keys=("qk_rope_head_dim",))
    elif config.is_on("compress_rope_theta"):
        family = DEEPSEEK_V4
    elif "qk_rope_head_dim" in config or config.is_on("kv_lora_rank"):
        family = MLA
    elif any(key in config for key in WIDTH_SPELLINGS):
        family = Model(width_key="rotary_dim")
    elif "original_rope" in config:
        family = CHATGLM
    else:
        family = Model(fraction=1)
    if "global_rope_theta" in config:
        family = replace(family, idle_keys=MODERNBERT.idle_keys)
    layers = family.layers or _layers_with_own_theta(config)
    return replace(family, listed=False, defaults={"rope_theta": 1e4}, spellings=ALL_SPELLINGS, layers=layers)


def _layers_with_own_theta(config: ConfigFields) -> Mapping[str, Layer]:
    if "rope_local_base_freq" in config:
        return GEMMA3.layers
    if "global_rope_theta" in config:
        return MODERNBERT.layers
    for key in SLIDING_THETA_SPELLINGS:
        if config.is_on(key) and config.get(key) != config.get("rope_theta"):
            return sliding_layers(key, scaled=True)
    return {}
