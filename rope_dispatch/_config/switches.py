"""Refuses the configs of models that do not rotate, or that rotate by more than a token's position."""

import re
from collections.abc import Iterator

from ..backends._support.notices import warn_caller
from .defaults import TYPES_WITHOUT_ROTATION, UNLISTED_TYPES_WITH_MROPE
from .families import Model
from .fields import ConfigFields
from .key_names import is_another_part, words

_EMBEDDING = r"(?:emb(?:ed(?:ding)?)?|enc(?:oding)?)s?"
_POSITION = r"pos(?:ition(?:al)?)?"
_VERB = r"(?:(?:use|apply|enable|add|with)_)"
_ON_IF_TRUE = re.compile(rf"{_VERB}?(?:mem_)?(?:rope|rotary)(?:_{_POSITION})?(?:_{_EMBEDDING})?|use_pos_enc")
_OFF_IF_TRUE = re.compile(rf"(?:mla_)?{_VERB}?(?:mla_)?(?:alibi|nope)|(?:no|disable)_(?:rope|rotary)")
_KIND_OF_EMBEDDING = re.compile(rf"{_POSITION}_{_EMBEDDING}(?:_type)?")

_AXIAL = re.compile(
    r"(?=.*(?:^|_)(?:ax[ei]s|axial)(?:_|$)).*(?:rope|rotary|dim|len|pos)"
    r"|(?=.*[23]d(?:_|$)).*(?:rope|rotary|position_encoding)"
    r"|rope_dim_list"
)
_DIFFUSERS_KEYS = ("_class_name", "_diffusers_version")
_IMAGE_KEYS = ("in_channels", "num_channels", "image_size", "img_size", "sample_size")
_BAICHUAN_13B_WIDTH = 5120


def turns_rotation_on(key: str, value: object) -> bool | None:
    """None if this key and value are no switch."""
    name = words(key)
    if isinstance(value, str) and _KIND_OF_EMBEDDING.fullmatch(name):
        return bool(re.search("rope|rotary|yarn", value.lower()))
    if isinstance(value, int) and value in (0, 1):
        if _ON_IF_TRUE.fullmatch(name):
            return bool(value)
        if _OFF_IF_TRUE.fullmatch(name) and value:
            return False
    return None


def check_one_axis(config: ConfigFields, model: Model) -> None:
    if model.listed:  # its code is known, so a stray key only warns
        return
    if key := next(_keys_of_an_axial_model(config), None):
        raise ValueError(
            f"{config.name(key)} shows that this is not a model with one position for each token, and from_config "
            "does not know its axes; call RopeTable.axial, or pass the model's cos and sin to apply_cos_sin"
        )


def _keys_of_an_axial_model(config: ConfigFields) -> Iterator[str]:
    for key in config:
        is_set = config.get(key) is not False
        if is_set and _AXIAL.match(words(key)) and not is_another_part(key):
            yield key
    yield from filter(config.has_list, ("rope_dim", "rope_dims", "rope_ratio"))
    # Wan, LTX and most vision towers keep their axes in their code. ACE-Step, for music, has only time.
    if "vocab_size" not in config and not str(config.get("_class_name")).startswith("AceStep"):
        yield from (key for key in (*_DIFFUSERS_KEYS, *_IMAGE_KEYS) if key in config)


def check_rotates(config: ConfigFields, model: Model) -> None:
    if config.flag("alibi", False):
        raise ValueError(f"{config.name('alibi')} is true: this model does not rotate")
    is_disputed = _is_turned_on(config)
    for part, key, is_on in _switches(config):
        # A listed model's code reads no switch but its own. The switches that decide nothing only warn.
        decides = key == model.switch if model.listed else not is_disputed and key not in model.idle_keys
        if decides and not is_on:
            value = part.get(key)
            shown = repr(value) if isinstance(value, str) else str(bool(value)).lower()
            raise ValueError(f"{part.name(key)} is {shown}: this model does not rotate")
    if config.get("model_type") == "baichuan" and config.get("hidden_size") == _BAICHUAN_13B_WIDTH:
        raise ValueError(
            f"{config.name('model_type')} is 'baichuan', and {config.name('hidden_size')} is that of Baichuan 13B, "
            "which has ALiBi: this model does not rotate"
        )


def warn_of_model_type(config: ConfigFields, model: Model, layer_type: str | None) -> None:
    """For the cases in which the model's type turns the rotation off or adds axes, and no key says so."""
    model_type = f"{config.name('model_type')} is {config.get('model_type')!r}"
    if model.switch and model.switch not in config:
        warn_caller(f"{config.name(model.switch)} is not set, and this model type rotates only if it is 'rope'")
    if config.get("model_type") in TYPES_WITHOUT_ROTATION and not _is_turned_on(config):
        warn_caller(f"{model_type}: in transformers, this model type does not rotate")
    if config.get("model_type") in UNLISTED_TYPES_WITH_MROPE:
        warn_caller(f"{model_type}: its M-RoPE is not known here, so compare table.axes with the model's code")
    if model.sliding_only and layer_type not in (None, "sliding_attention") and not config.is_null("sliding_window"):
        warn_caller(f"{model_type}: its {layer_type} layers do not rotate, so this is the sliding layers' table")


def _is_turned_on(config: ConfigFields) -> bool:
    return any(is_on for *_, is_on in _switches(config))


def _switches(config: ConfigFields) -> Iterator[tuple[ConfigFields, str, bool]]:
    parts = [config, *(config.child(key) for key in ("attn_config", "attention_config") if config.has_dict(key))]
    for part in parts:
        for key in part:
            if (is_on := turns_rotation_on(key, part.get(key))) is not None:
                yield part, key, is_on
