"""Warns of each key that looks as if it bears on the rotation, and that the table does not reflect."""

import numbers
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..backends._support.notices import warn_caller
from .families import Model
from .fields import ConfigFields
from .key_names import any_word, is_another_part, is_harmless, looks_positional, names_a_position_scheme, words
from .layer_lists import LAYER_LISTS
from .layers import KEYS_THAT_SHAPE_A_TABLE
from .scaling import FRACTION, TRAINED_LENGTH, Unscaled, rope_type
from .spellings import (
    FRACTION_SPELLINGS,
    OTHER_HEAD_SPELLINGS,
    SLIDING_THETA_SPELLINGS,
    THETA_SPELLINGS,
    WIDTH_SPELLINGS,
)
from .switches import turns_rotation_on
from .text_model import is_tower

_CONTAINERS = ("rope_scaling", "rope_parameters")
_THETA_KEYS = (*THETA_SPELLINGS, *SLIDING_THETA_SPELLINGS, "base")
_WIDTH_KEYS = (*WIDTH_SPELLINGS, "qk_rope_head_dim", "attn_rotary_emb")
_HEADS_OF_LAYER_TYPES = ("global_head_dim", "swa_head_dim", "sliding_head_dim")
_INTERLEAVES = any_word("interleaved?|traditional")
_STRETCH = any_word("scal[a-z]*|factor|ratio|yarn|ntk|compress")
# A false flag with one of these words in its name leaves the plain rotation as it is.
_EXTRA = any_word("[a-z]+rope|alibi|nope|no|disable|fope|xpos|logn|learned|value|rel|relative|[23]d")
_LONG_CONTEXT = any_word("ntk|log_n|dynamic|context|chunk|dca|extend|interp[a-z]*")
_PLAIN_KINDS = ("default", "none", "no_scaling", "origin", "original", "rope", "rotary")
_KINDS_THAT_INTERLEAVE = {"rope_gptj": True, "rope_gpt_neox": False}
_REASONS = {
    "use_scaled_rope": (
        "it does not state its factor, so this table is unscaled; add the rope_scaling of the model's config.json"
    ),
    "use_dynamic_ntk": "the model raises theta for a sequence longer than its seq_length, and this table does not",
    "base_seqlen": "the model raises theta for a long sequence, and this table does not",
    "use_logn_attn": "the model scales q beyond its seq_length, and that stays with your code",
}


class Reading(NamedTuple):
    """What the table is built from."""

    model: Model
    layer_type: str | None
    base: Unscaled
    head: int | None
    scaling: ConfigFields
    style: str


def warn_of_unread_keys(root: ConfigFields, text: ConfigFields, reading: Reading) -> None:
    if text.is_null("rope_theta") and not reading.scaling.name("rope_theta").startswith(text.path):
        warn_caller(f"{text.name('rope_theta')} is null, which may mean no rotation; this table has the default theta")
    if text.get("use_mla") is False and reading.model.width_key == "qk_rope_head_dim":
        warn_caller(f"{text.name('use_mla')} is ignored: this table is for latent attention, not for whole heads")
    for key in text.without(*_keys_that_are_read(text, reading)):
        if reading.model.listed and key in OTHER_HEAD_SPELLINGS:
            _warn_if_head_differs(text, key, reading)
        elif key in _HEADS_OF_LAYER_TYPES and reading.layer_type is None:
            _warn_if_head_differs(text, key, reading, "pass layer_type")
        else:
            _warn_of(text, key, text, reading)
    layers = text.child("per_layer_config")
    for layer in map(layers.child, layers):
        for key in layer.without(*KEYS_THAT_SHAPE_A_TABLE):
            _warn_of(layer, key, text, reading)
    if root.path != text.path:
        for key in root:
            _warn_of(root, key, text, reading)


def _keys_that_are_read(text: ConfigFields, reading: Reading) -> Iterator[str]:
    """The keys of the text model that need no second look. Any other is compared with the table."""
    model = reading.model
    yield from (*_CONTAINERS, TRAINED_LENGTH, "per_layer_config", *model.idle_keys)
    yield from filter(None, (model.style_flag, model.width_key if model.width_key != "rotary_dim" else None))
    yield from filter(text.has_list, LAYER_LISTS)
    for layer in model.layers.values():
        yield from layer.theta_keys
    if "apply_yarn_scaling" in reading.scaling:
        yield "apply_yarn_scaling"
    for key in ("rope_theta", FRACTION):
        # A value in the config's own rope_parameters replaces the legacy one, as it does in transformers.
        if any(reading.scaling.name(key).startswith(f"{text.name(it)}.") for it in (*_CONTAINERS, "per_layer_config")):
            yield key
    if model.fraction is None and model.width_key is None:  # the reader of the width has its own warning
        yield FRACTION
    if "layer_rope_theta" in text:
        yield "rope_theta"


def _warn_if_head_differs(text: ConfigFields, key: str, reading: Reading, advice: str = "set head_dim") -> None:
    if text.get(key) != reading.head and reading.model.width_key is None:
        warn_caller(f"{text.name(key)} is ignored: this table is for heads of {reading.head}; {advice} to change that")


def _warn_of(part: ConfigFields, key: str, text: ConfigFields, reading: Reading) -> None:
    if part.name(key) == text.path or (is_another_part(key) and not part.has_dict(key)):
        return
    if not looks_positional(key) and not names_a_position_scheme(part.get(key)):
        for child in _children(part, key):
            for inner in child:
                _warn_of(child, inner, text, reading)
        return
    is_copy = part is not text and key in text and _equal(part.get(key), text.get(key))
    if is_copy or is_another_part(key) or (key in _CONTAINERS and _is_same_scaling(part, key, reading)):
        return
    if names := list(_unreflected(part, key, reading)):
        if f"{text.path}.".startswith(f"{part.path}.") and part.path != text.path:
            reason = f"the text model is {text.path}, so move it there if it should apply"
        else:
            reason = _REASONS.get(key, "it may bear on the rotation, so compare this table with the model's code")
        warn_caller(f"{names[0]} is ignored{''.join(f', and so is {name}' for name in names[1:])}: {reason}")


def _children(part: ConfigFields, key: str) -> Iterator[ConfigFields]:
    """The dict under `key`, or the dicts in its list, unless they describe another part of the model."""
    value = part.get(key)
    items = part.items(key) if isinstance(value, list | tuple) else [(part.name(key), value)]
    children = (ConfigFields.of(name, item) for name, item in items if isinstance(item, Mapping))
    return (child for child in children if not is_tower(key, child))


def _is_same_scaling(part: ConfigFields, key: str, reading: Reading) -> bool:
    """Whether a dict outside the text model repeats its scaling, perhaps in an older spelling."""
    if not part.has_dict(key):
        return False
    scaling, used = part.child(key), reading.scaling
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    same_values = all(_equal(scaling.get(it), used.get(it)) for it in scaling.without("rope_type", "type"))
    return same_values and ("default" if kind == "mrope" else kind) == rope_type(used)


def _unreflected(part: ConfigFields, key: str, reading: Reading) -> Iterator[str]:
    if part.has_dict(key):
        child = part.child(key)
        for inner in child:
            yield from _unreflected(child, inner, reading)
    elif not is_harmless(key) and not _is_reflected(key, part.get(key), reading):
        yield part.name(key)


def _is_reflected(key: str, value: Any, reading: Reading) -> bool:
    """Whether the table already is what this value asks for."""
    if isinstance(value, str):
        if value in _KINDS_THAT_INTERLEAVE:
            return _agrees_with_style(_KINDS_THAT_INTERLEAVE[value], reading)
        return value.lower() in _PLAIN_KINDS and turns_rotation_on(key, value) is not False
    if (is_on := turns_rotation_on(key, value)) is not None:
        return is_on
    if isinstance(value, bool) or (isinstance(value, int) and words(key).startswith(("use_", "enable_", "apply_"))):
        return _is_flag_reflected(words(key), bool(value), reading)
    if isinstance(value, numbers.Real):
        return _is_number_reflected(key, float(value), reading)
    return isinstance(value, list | tuple) and not value


def _is_flag_reflected(name: str, value: bool, reading: Reading) -> bool:
    is_scaled = rope_type(reading.scaling) != "default"
    if "mrope" not in name and (_INTERLEAVES.search(name) or "neox" in name):
        return _agrees_with_style(not value if "neox" in name else value, reading)
    if name in ("use_scaled_rope", "use_rope_scaling"):
        return value == is_scaled
    if value:
        return False
    if _LONG_CONTEXT.search(name):
        return True
    return not is_scaled if _STRETCH.search(name) else bool(_EXTRA.search(name))


def _agrees_with_style(interleaves: bool, reading: Reading) -> bool:
    """The caller's style beats a listed model's, so a key that agrees with either is in order."""
    styles = [reading.style, reading.model.style] if reading.model.listed else [reading.style]
    return any((style != "half") == interleaves for style in styles)


def _is_number_reflected(key: str, value: float, reading: Reading) -> bool:
    width, head = reading.base.width, reading.head
    if key in _THETA_KEYS:
        return value == reading.base.theta
    if key in _WIDTH_KEYS:
        return value == width
    if key in FRACTION_SPELLINGS:
        is_whole_latent_part = value == 1 and reading.model.width_key == "qk_rope_head_dim"
        is_used = value == reading.scaling.get(FRACTION) and reading.model.width_key is None
        return is_whole_latent_part or is_used or (head is not None and 0 <= head * value - width < 1)
    if key == TRAINED_LENGTH:
        return rope_type(reading.scaling) == "default" or value == reading.scaling.get(TRAINED_LENGTH)
    return value == 1 and bool(_STRETCH.search(words(key)))


def _equal(value: Any, other: Any) -> bool:
    """Compares arrays as lists, since == on an array is no truth value."""
    first, second = (it.tolist() if hasattr(it, "tolist") else it for it in (value, other))
    return bool(first == second)
