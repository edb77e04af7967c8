"""From a config's `model_type` to what the config leaves unsaid."""

import difflib
from dataclasses import replace

from .defaults import DEFAULTS
from .families import CHATGLM, DEEPSEEK_V4, FAMILIES, GEMMA3, MLA, MODERNBERT, Layer, Model, sliding_layers
from .fields import ConfigFields
from .scaling import FRACTION
from .spellings import ALL_SPELLINGS, SLIDING_THETA_SPELLINGS, WIDTH_SPELLINGS


def _with_defaults(name: str) -> Model:
    family = FAMILIES[name]
    defaults = {**family.defaults, **DEFAULTS.get(name, {})}
    fraction = defaults.pop(FRACTION, family.fraction)  # kept apart, since a stated width outranks a default fraction
    return replace(family, defaults=defaults, fraction=fraction)


MODELS = {name: _with_defaults(name) for name in sorted(FAMILIES)}

# A multimodal model's type stands for its text model's, as in the legacy configs that have no `text_config`.
TEXT_MODELS = {name.partition("_text")[0]: name for name in MODELS if "_text" in name and name != "hrm_text"}


def listed_model(config: ConfigFields) -> Model | None:
    name = config.text("model_type", "")
    if name == "chatglm" and "position_encoding_2d" in config:  # the first ChatGLM shares only its type with the others
        return None
    return MODELS.get(TEXT_MODELS.get(name, name))


def unlisted_model(config: ConfigFields) -> Model:
    """Takes each key of a config to mean what it means in the listed models, and assumes no size."""
    if "compress_rope_theta" in config:
        family = DEEPSEEK_V4
    elif "qk_rope_head_dim" in config:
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


def _layers_with_own_theta(config: ConfigFields) -> dict[str, Layer]:
    if "rope_local_base_freq" in config:
        return dict(GEMMA3.layers)
    if "global_rope_theta" in config:
        return dict(MODERNBERT.layers)
    for key in SLIDING_THETA_SPELLINGS:
        if key in config and config.get(key) != config.get("rope_theta"):
            return sliding_layers(key, scaled=True)
    return {}


def style_is_needed(config: ConfigFields) -> ValueError:
    name = config.text("model_type", "")
    problem = f"{name!r} is not a listed model type" if name else "is missing"
    for near in difflib.get_close_matches(name.lower(), {*MODELS, *TEXT_MODELS} - {name}, n=1, cutoff=0.8):
        problem += f" (the nearest is {near!r})"
    return ValueError(
        f"{config.name('model_type')} {problem}, and nothing else in a config says which channels pair up; "
        "pass style='half', 'interleaved' or 'interleaved_to_half'"
    )
