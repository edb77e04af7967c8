"""What a Hugging Face config says about its rotation."""

import difflib
from typing import NamedTuple

from .._checks import check_int, wrong_type
from ..backends.notices import warn_caller
from .fields import ConfigFields
from .layers import rope_parameters, with_layer_overrides
from .models import MODELS, TEXT_MODELS, Model, unlisted_model
from .scaling import EXTENDED_LENGTH, FRACTION, Unscaled, rope_type
from .source import read_text_config


class Rotation(NamedTuple):
    base: Unscaled
    scaling: ConfigFields
    style: str
    model: Model


def read_rotation(source: object, layer_type: str | None, max_positions: int | None, style: str | None) -> Rotation:
    if layer_type is not None and not isinstance(layer_type, str):
        raise wrong_type("layer_type", layer_type, "a string or None")
    config = read_text_config(source)
    model = _find_model(config, may_be_unlisted=style is not None)
    config = with_layer_overrides(_completed(config, model), layer_type)
    if config.flag("alibi", False):
        raise ValueError(f"{config.name('alibi')} is true: this model does not rotate")
    scaling = rope_parameters(config, model, layer_type)
    if max_positions is not None:
        max_positions = check_int("max_positions", max_positions, minimum=1)
    elif EXTENDED_LENGTH in config:
        max_positions = config.integer(EXTENDED_LENGTH)
    else:
        raise ValueError(f"{config.name(EXTENDED_LENGTH)} has no value; pass max_positions")
    if style is None:
        style = model.style if model.style_flag is None or config.flag(model.style_flag, True) else "half"
    base = Unscaled(_rotated_width(config, model, scaling), scaling.number("rope_theta"), max_positions)
    return Rotation(base, scaling, style, model)


def _find_model(config: ConfigFields, may_be_unlisted: bool) -> Model:
    name = config.text("model_type", "")
    if model := MODELS.get(TEXT_MODELS.get(name, name)):
        return model
    if may_be_unlisted:
        return unlisted_model(config)
    problem = f"{name!r} is not a listed model type" if name else "is missing"
    for near in difflib.get_close_matches(name.lower(), [*MODELS, *TEXT_MODELS], n=1, cutoff=0.8):
        problem += f" (the nearest is {near!r})"
    raise ValueError(
        f"{config.name('model_type')} {problem}, and nothing else in a config says which channels pair up; "
        "pass style='half', 'interleaved' or 'interleaved_to_half'"
    )


def _completed(config: ConfigFields, model: Model) -> ConfigFields:
    for key, spellings in model.spellings.items():
        config = config.first_as(key, spellings).over(config.without(key))
    return config.over(
        ConfigFields.of(f"the model's default for {config.path}", model.defaults).without("rope_parameters")
    )


def _rotated_width(config: ConfigFields, model: Model, scaling: ConfigFields) -> int:
    if model.width_key and (model.fraction is None or (model.width_key in config and FRACTION not in scaling)):
        return _stated_width(config, model.width_key)
    name, head = _head_width(config)
    fraction = scaling.fraction(FRACTION, model.fraction or 1)
    if fraction < 1 and model.fraction is None and rope_type(scaling) == "default":
        warn_caller(f"{scaling.name(FRACTION)} is ignored: in transformers, this model type rotates whole heads")
        fraction = 1
    if fraction == 1 or rope_type(scaling) == "proportional":
        return _check_even(name, head)
    if head * fraction < 2:
        raise ValueError(f"{scaling.name(FRACTION)}, {fraction}, leaves no pair of a head of {head} to rotate")
    return int(head * fraction)


def _stated_width(config: ConfigFields, key: str) -> int:
    width = _check_even(config.name(key), config.integer(key))
    # MLA's rotated channels come on top of whatever the config calls a head.
    if key == "rotary_dim" and ("head_dim" in config or "hidden_size" in config):
        _, head = _head_width(config)
        if width > head:
            raise ValueError(f"{config.name(key)} must be at most the head's {head} channels, got {width}")
    return width


def _head_width(config: ConfigFields) -> tuple[str, int]:
    """The keys that give it, and the width."""
    if "head_dim" in config:
        return config.name("head_dim"), config.integer("head_dim")
    name = f"{config.name('hidden_size')} // {config.name('num_attention_heads')}"
    return name, config.integer("hidden_size") // config.integer("num_attention_heads")


def _check_even(name: str, width: int) -> int:
    if width % 2 or not width:
        raise ValueError(f"{name} must be even and positive, got {width}")
    return width
