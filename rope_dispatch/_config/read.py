"""What a model's config says about its rotation."""

from dataclasses import replace
from typing import NamedTuple

from .._base.checks import check_int, is_int
from ..backends._support.notices import warn_caller
from .families import Model
from .fields import ConfigFields
from .layer_lists import read_layer_lists, without_scaling
from .layers import rope_parameters, with_layer_overrides
from .models import listed_model, style_is_needed, unlisted_model
from .scaling import EXTENDED_LENGTH, FRACTION, Unscaled, is_deepseek_yarn, rope_type
from .spellings import with_common_names, with_stretches_translated
from .switches import check_one_axis, check_rotates, warn_of_model_type
from .text_model import find_text_model
from .unread import Reading, warn_of_unread_keys


class ConfiguredRotation(NamedTuple):
    base: Unscaled
    scaling: ConfigFields
    style: str
    model: Model


def read_rotation(
    root: ConfigFields, layer_type: str | None, max_positions: int | None, style: str | None
) -> ConfiguredRotation:
    stated = find_text_model(root)
    model = listed_model(stated) or unlisted_model(stated)
    check_one_axis(stated, model)
    check_rotates(stated, model)
    if style is None and not model.listed:
        raise style_is_needed(stated)

    stated = with_stretches_translated(stated, model)
    config = with_layer_overrides(_with_defaults(with_common_names(stated, model), model), layer_type)
    lists = read_layer_lists(config, model, layer_type)
    scaling = rope_parameters(config.updated(lists.values), model, layer_type).updated(lists.values)
    if not lists.scaled:
        scaling = without_scaling(scaling)
    if is_deepseek_yarn(scaling):
        model = replace(model, scales_softmax=True)
    max_positions = _choose_length(config, max_positions)
    base = Unscaled(_rotated_width(config, model, scaling), scaling.number("rope_theta"), max_positions)
    if style is None:
        style = model.style if model.style_flag is None or config.flag(model.style_flag, True) else "half"

    warn_of_model_type(stated, model, layer_type)
    warn_of_unread_keys(root, stated, Reading(model, layer_type, base, _known_head_width(config), scaling, style))
    return ConfiguredRotation(base, scaling, style, model)


def _with_defaults(config: ConfigFields, model: Model) -> ConfigFields:
    return config.over(
        ConfigFields.of(f"the model's default for {config.path}", model.defaults).without("rope_parameters")
    )


def _choose_length(config: ConfigFields, max_positions: int | None) -> int:
    if max_positions is not None:
        return check_int("max_positions", max_positions, minimum=1)
    if EXTENDED_LENGTH not in config:
        raise ValueError(f"{config.name(EXTENDED_LENGTH)} has no value; pass max_positions")
    return config.integer(EXTENDED_LENGTH)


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


def _known_head_width(config: ConfigFields) -> int | None:
    """None where the config gives the rotated width alone."""
    keys = ["head_dim"] if "head_dim" in config else ["hidden_size", "num_attention_heads"]
    return _head_width(config)[1] if all(is_int(config.get(key)) and config.get(key) > 0 for key in keys) else None


def _check_even(name: str, width: int) -> int:
    if width % 2 or not width:
        raise ValueError(f"{name} must be even and positive, got {width}")
    return width
