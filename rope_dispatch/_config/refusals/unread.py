"""Refuses each key that looks as if it changes the angles, and that the table does not reflect."""

import re
import reprlib
from collections.abc import Iterator, Mapping

from ...backends._torch.notices import warn_caller
from ..fields import ConfigFields
from ..formulas.scaling import CONTAINERS, FRACTION, TRAINED_LENGTH, rope_type
from ..layers import KEYS_THAT_SHAPE_A_TABLE, LAYER_LISTS
from ..lengths import check_length_is_unstretched
from ..models.spellings import OTHER_HEAD_SPELLINGS
from ..text_model import is_tower
from .key_names import adds_positions, any_word, is_another_part, is_harmless, looks_positional, words
from .reflected import Reading, is_reflected
from .switches import turns_rotation_on

_HEADS_OF_LAYER_TYPES = ("global_head_dim", "swa_head_dim", "sliding_head_dim")
# These wrappers rotate something other than the text by their own `rope_parameters`.
_ROTATING_WRAPPERS = ("molmo3", "musicflamingo")
_POSITIONAL_VALUES = ("alibi", "nope", "no_rope", "xpos", "yarn", "ntk")
_SCALING_SWITCH = re.compile(r"(?:use|enable)_(?:rope_|rotary_)?(scal|yarn|xpos)\w*|(?:rope|rotary)_(scal)ing_type")
_skips_layers = any_word("nope|no_rope|rope_layers?|rope_layer_ids")
# Keys that leave the table right, and what the caller's own code must do about each.
_CALLERS_WORK = {
    any_word("log_?n"): "scale q for a sequence past the trained length",
    any_word("dual_chunk|dca|self_extend", r"pos(?:ition(?:al|s)?)?_(?:offset|shift)"): "make the model's positions",
    any_word("(?:rope|rotary)_(?:value|v)|value_(?:rope|rotary)"): "rotate v too",
    _skips_layers: "skip the layers that do not rotate",
}
_META_SCALING = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, TRAINED_LENGTH: 8192}


def check_unread_keys(root: ConfigFields, reading: Reading) -> None:
    text = reading.text
    if text.is_null("rope_theta") and not reading.scaling.name("rope_theta").startswith(text.path):
        raise ValueError(f"{text.name('rope_theta')} is null, which may mean no rotation; state the model's theta")
    unread = text.without(*_keys_that_are_read(text, reading))
    if reading.model.width_key is None:
        _check_head_widths(unread, reading)
    layers = text.child("per_layer_config")
    parts = [unread, *(layers.child(index).without(*KEYS_THAT_SHAPE_A_TABLE) for index in layers)]
    if root.path != text.path:
        parts.append(root.without(*(CONTAINERS if root.get("model_type") in _ROTATING_WRAPPERS else ())))
    notes: dict[str, str] = {}  # warned of at the end, so that a refusal comes without warnings
    for part, key in (found for top in parts for found in _unreflected(top, reading, is_positional=False)):
        if (work := _callers_work(key, part.get(key), reading)) is None:
            raise _refusal(part, key, text)
        notes.setdefault(work, part.name(key))
    for work, name in notes.items():
        warn_caller(f"{name} leaves the angles as they are, but your code must {work}")


def _keys_that_are_read(text: ConfigFields, reading: Reading) -> Iterator[str]:
    """The keys of the text model that need no second look. Any other is compared with the table."""
    model = reading.model
    yield from (*CONTAINERS, TRAINED_LENGTH, "per_layer_config", "layer_types", *model.idle_keys)
    yield from filter(None, (model.style_flag, model.width_key if model.width_key != "rotary_dim" else None))
    yield from filter(text.has_list, LAYER_LISTS)
    yield from check_length_is_unstretched(text, reading.scaling, reading.base.max_positions)
    for layer in model.layers.values():
        yield from layer.theta_keys
    if "apply_yarn_scaling" in reading.scaling:
        yield "apply_yarn_scaling"
    # A value in the config's own rope_parameters replaces the legacy one, as it does in transformers.
    holders = tuple(f"{text.name(holder)}." for holder in (*CONTAINERS, "per_layer_config"))
    yield from (key for key in ("rope_theta", FRACTION) if reading.scaling.name(key).startswith(holders))
    if model.fraction is None and model.width_key is None:  # `read.py` has already checked it
        yield FRACTION
    if "layer_rope_theta" in text:
        yield "rope_theta"
    if text.get("use_mla") is False:
        yield "qk_rope_head_dim"


def _check_head_widths(text: ConfigFields, reading: Reading) -> None:
    remedies = dict.fromkeys(_HEADS_OF_LAYER_TYPES if reading.layer_type is None else (), "pass layer_type")
    if reading.model.listed and "head_dim" not in text:
        remedies |= dict.fromkeys(OTHER_HEAD_SPELLINGS, "set head_dim to the width of the model's heads")
    for key, remedy in remedies.items():
        if text.is_on(key) and text.get(key) != reading.head:
            raise ValueError(f"{text.name(key)} is {text.get(key)}, but other keys give {reading.head}; {remedy}")


def _unreflected(part: ConfigFields, reading: Reading, is_positional: bool) -> Iterator[tuple[ConfigFields, str]]:
    """With `is_positional`, `part` is the dict of a positional key, and all of its own keys count."""
    switches = (_SCALING_SWITCH.fullmatch(words(key)) for key in part if not part.is_on(key))
    off_scalings = {switch[1] or switch[2] for switch in switches if switch}
    for key in part:
        value = part.get(key)
        if not (is_positional or looks_positional(key) or _names_a_position_scheme(value)):
            for child in _children(part, key, reading.text):
                yield from _unreflected(child, reading, is_positional=False)
        elif is_another_part(key) or _is_copy(part, key, reading):
            continue
        elif part.has_dict(key) and not _callers_work(key, value, reading):
            yield from _unreflected(part.child(key), reading, is_positional=True) if part.is_on(key) else ()
        elif not (_is_idle(key, value, reading, off_scalings) or is_reflected(key, value, reading)):
            yield part, key


def _names_a_position_scheme(value: object) -> bool:
    """For a key whose name gives nothing away, as in `"attention_bias_kind": "alibi"`."""
    items = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(item, str) and item.lower() in _POSITIONAL_VALUES for item in items)


def _is_idle(key: str, value: object, reading: Reading, off_scalings: set[str]) -> bool:
    """`off_scalings` has the stems of the keys that a switch such as `use_yarn: false` leaves without effect."""
    if value == "absolute":  # many configs copy this from BERT; `check_model` refused those that mean it
        return True
    if reading.is_known_to_rotate and adds_positions(key) and not isinstance(value, str):
        return True
    is_of_a_scaling_that_is_off = any(stem in words(key) for stem in off_scalings)
    return is_harmless(key) or (is_of_a_scaling_that_is_off and not _SCALING_SWITCH.fullmatch(words(key)))


def _is_copy(part: ConfigFields, key: str, reading: Reading) -> bool:
    """Whether a key outside the text model repeats the model's own, perhaps in an older spelling."""
    if part.path != reading.text.path and part.get(key) == reading.text.get(key):
        return True
    if key not in CONTAINERS or not part.has_dict(key):
        return False
    scaling, used = part.child(key), reading.scaling
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    same_values = all(scaling.get(name) == used.get(name) for name in scaling.without("rope_type", "type"))
    return same_values and ("default" if kind == "mrope" else kind) == rope_type(used)


def _children(part: ConfigFields, key: str, text: ConfigFields) -> Iterator[ConfigFields]:
    """The dict under `key`, or the dicts in its list, unless they describe another part of the model."""
    value = part.get(key)
    if not isinstance(value, Mapping | list) or key == "auto_map" or part.name(key) == text.path:
        return
    for name, item in part.items(key) if isinstance(value, list) else [(part.name(key), value)]:
        if isinstance(item, Mapping):
            child = ConfigFields.of(name, item)
            is_a_model = "num_attention_heads" in child and ("model_type" in child or "vocab_size" in child)
            if text.path.startswith(f"{name}.") or not (is_a_model or is_tower(key, child)):
                yield child


def _callers_work(key: str, value: object, reading: Reading) -> str | None:
    name = "nope" if isinstance(value, list) and ("nope" in value or "no_rope" in value) else key
    if turns_rotation_on(key, value) is False or (reading.layer_type and _skips_layers(name)):
        return None  # the layers that were asked for may be among those that do not rotate
    return next((work for matches, work in _CALLERS_WORK.items() if matches(name)), None)


def _refusal(part: ConfigFields, key: str, text: ConfigFields) -> ValueError:
    value = part.get(key)
    state = "add that to the config as rope_scaling, or pass it to RopeTable.build as scaling"
    if not f"{part.path}.".startswith(f"{text.path}."):
        reason = f"the text model is {text.path}, so move it there if it should apply, or else remove it"
    elif key == "use_scaled_rope":
        reason = (
            f"it does not state its factor. Llama 3.1 and 3.3 have {_META_SCALING}, Llama 3.2's 1B and 3B a factor "
            f"of 32, and Llama 4 Scout a factor of 16 and a high_freq_factor of 1; {state}"
        )
    elif key == "position_interpolation_scale" and isinstance(value, float) and value > 0:
        reason = (
            f"if it multiplies the positions, the model has { {'rope_type': 'linear', 'factor': 1 / value} }; {state}"
        )
    elif turns_rotation_on(key, value) is False:
        reason = "it says that the model does not rotate; remove the key if the model rotates all the same"
    else:
        reason = (
            "it may change the rotation. If it does, replace it with a rope_theta, a style, or a rope_scaling such as "
            "{'rope_type': 'linear', 'factor': 4}; if the model's code does not read it, remove the key"
        )
    return ValueError(
        f"{part.name(key)} is {reprlib.repr(value)}, which from_config cannot put into the table: {reason}"
    )
