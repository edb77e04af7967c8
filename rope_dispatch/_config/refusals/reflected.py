"""Whether a table already is what a key of the config asks for."""

import numbers
from typing import Any, NamedTuple

from ..fields import ConfigFields, is_off
from ..formulas.scaling import FRACTION, NEUTRAL_VALUES, TRAINED_LENGTH, Unscaled, rope_type
from ..models.families import Model
from ..models.spellings import FRACTION_SPELLINGS, SLIDING_THETA_SPELLINGS, THETA_SPELLINGS, WIDTH_SPELLINGS
from .key_names import any_word, words
from .switches import turns_rotation_on

_THETA_KEYS = (*THETA_SPELLINGS, *SLIDING_THETA_SPELLINGS, "base")
_WIDTH_KEYS = (*WIDTH_SPELLINGS, "qk_rope_head_dim", "attn_rotary_emb")
_names_interleaving = any_word("interleaved?|traditional")
_names_a_stretch = any_word("scal[a-z]*|mscale|factor|ratio|alpha|multiplier|compress")
_PLAIN_KINDS = ("default", "no_scaling", "origin", "original", "standard", "rope", "rotary", "1d")
_KINDS_THAT_INTERLEAVE = {
    **dict.fromkeys(("rope_gptj", "gptj", "interleaved"), True),
    **dict.fromkeys(("rope_gpt_neox", "neox", "half"), False),
}


class Reading(NamedTuple):
    """What the table is built from."""

    text: ConfigFields  # the text model's config
    model: Model
    layer_type: str | None
    base: Unscaled
    head: int | None
    scaling: ConfigFields
    style: str
    is_known_to_rotate: bool


def is_reflected(key: str, value: Any, reading: Reading) -> bool:
    is_on, name = turns_rotation_on(key, value), words(key)
    if isinstance(value, str):
        if value in _KINDS_THAT_INTERLEAVE:
            return _agrees_with_style(_KINDS_THAT_INTERLEAVE[value], reading)
        return is_on is not False and (is_off(value) or value.lower() in (*_PLAIN_KINDS, *_features(reading)))
    if is_on is not None:
        return is_on
    is_flag = name.startswith(("use_", "enable_", "apply_", "is_")) or _names_interleaving(key)
    if isinstance(value, bool) or (isinstance(value, int) and is_flag):
        return _is_flag_reflected(name, bool(value), reading)
    if isinstance(value, numbers.Real):
        return _is_number_reflected(key, value, reading)
    return is_off(value) or (isinstance(value, list) and _names_a_stretch(key) and value == [1] * len(value))


def _features(reading: Reading) -> tuple[str, ...]:
    """The names by which a config may ask for what the table has."""
    has_axes = reading.model.mrope or "mrope_section" in reading.scaling
    return rope_type(reading.scaling), *(["mrope"] if has_axes else [])


def _is_flag_reflected(name: str, value: bool, reading: Reading) -> bool:
    if "mrope" not in name and (_names_interleaving(name) or "neox" in name):
        return _agrees_with_style(not value if "neox" in name else value, reading)
    if name in ("use_scaled_rope", "use_rope_scaling"):
        return value == (rope_type(reading.scaling) != "default")
    if name.removeprefix("use_").removeprefix("enable_") in _features(reading):
        return value
    return not value


def _agrees_with_style(interleaves: bool, reading: Reading) -> bool:
    """The caller's style beats a listed model's, so a key that agrees with either is in order."""
    styles = [reading.style, reading.model.style] if reading.model.listed else [reading.style]
    return any((style != "half") == interleaves for style in styles)


def _is_number_reflected(key: str, value: Any, reading: Reading) -> bool:
    width, head, scaling = reading.base.width, reading.head, reading.scaling
    if key in _THETA_KEYS:
        return bool(value == reading.base.theta)
    if key in _WIDTH_KEYS:
        return value == width or (is_off(value) and reading.model.listed)
    if key in FRACTION_SPELLINGS:
        is_whole_latent_part = value == 1 and reading.model.width_key == "qk_rope_head_dim"
        is_used = value == scaling.get(FRACTION) and reading.model.width_key is None
        return is_whole_latent_part or is_used or (head is not None and 0 <= head * value - width < 1)
    if key == TRAINED_LENGTH:
        return rope_type(scaling) == "default" or value == scaling.get(TRAINED_LENGTH)
    for name, neutral in NEUTRAL_VALUES.items():
        if name != "factor" and key.endswith(name):
            return bool(value == scaling.with_defaults({name: neutral}).get(name))
    if not _names_a_stretch(key):
        return is_off(value)
    factor = scaling.get("factor")
    if key == "position_interpolation_scale" and rope_type(scaling) == "linear" and 0 < value < 1:
        return bool(factor == 1 / value)
    return is_off(value) or value in (1, factor)
