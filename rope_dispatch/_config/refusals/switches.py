"""Refuses the configs of models that do not rotate, rotate by more than a token's position, or have no known style."""

import difflib
import re
from collections.abc import Iterator

from ..fields import ConfigFields
from ..models.defaults import TYPES_WITHOUT_ROTATION
from ..models.families import TYPES_WITH_OTHER_ANGLES, Model
from ..models.lookup import MODELS, TEXT_MODELS
from ..models.spellings import SPELLED_KEYS
from .key_names import any_word, is_another_part, is_harmless, looks_rotary, words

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
_DIFFUSERS_KEYS = ("_class_name", "_diffusers_version", "_use_default_values")
_describes_a_picture = any_word(
    r"^(?:in|out|input|output|num|n|latent|z)_(?:channels?|chans?)$|^(?:in|out)_dim$",
    r"^(?:input|sample|grid|latent|tubelet|crop)_(?:size|shape)$|^(?:\w*_)?(?:height|resolution|frames|fps)$",
    r"^(?:image|img|video|frame)_(?:size|shape|width|len(?:gth)?)|^(?:all_)?patch_(?:size|shape|spatial|temporal)|^vae",
    r"^(?:spatial|temporal|caption|timestep|guidance)|^(?:freq|text|(?:cross|joint)_attention|pooled_projection)_dim$",
    r"^(?:learn_sigma|pretrained_cfg|num_register_tokens|num_patches)$",
)
_names_a_vocabulary = any_word("vocab|n_words")
_fits_a_text_model = any_word(
    "layers?|heads?|hidden|intermediate|ffn?|mlp|eps(?:ilon)?|bias|window|experts?|token|tie|name|version|architectures"
)
_BAICHUAN_13B_WIDTH = 5120


def turns_rotation_on(key: str, value: object) -> bool | None:
    """Whether a key such as `use_rope` or `alibi` turns the rotation on or off. None for any other key."""
    name = words(key)
    if isinstance(value, str) and _KIND_OF_EMBEDDING.fullmatch(name):
        return bool(re.search("rope|rotary|yarn", value.lower()))
    if isinstance(value, int) and value in (0, 1):
        if _ON_IF_TRUE.fullmatch(name):
            return bool(value)
        if _OFF_IF_TRUE.fullmatch(name) and value:
            return False
    return None


def check_model(config: ConfigFields, model: Model, style: str | None) -> None:
    name, label = config.text("model_type", ""), config.name("model_type")
    if not model.listed and (key := next(_keys_of_an_axial_model(config), None)):  # a listed model has one axis
        raise ValueError(
            f"{config.name(key)} shows that this is not a model with one position for each token, and from_config "
            "does not know its axes; call RopeTable.axial, pass the model's cos and sin to apply_cos_sin, "
            "or remove the key if the model has one axis"
        )
    if not model.listed and name in TYPES_WITH_OTHER_ANGLES:
        raise ValueError(f"{label} is {name!r}: {TYPES_WITH_OTHER_ANGLES[name]}")
    _check_rotates(config, model)
    if style is None and not model.listed:
        problem = f"{name!r} is not a listed model type" if name else "is missing"
        for near in difflib.get_close_matches(name.lower(), {*MODELS, *TEXT_MODELS} - {name}, n=1, cutoff=0.8):
            problem += f" (the nearest is {near!r})"
        raise ValueError(
            f"{label} {problem}, and nothing else in a config says which channels pair up; "
            "pass style='half', 'interleaved' or 'interleaved_to_half'"
        )
    if name in TYPES_WITHOUT_ROTATION and not _is_turned_on(config):
        raise ValueError(
            f"{label} is {name!r}: in transformers, this model does not rotate by a token's position; "
            "if yours has its own code, and does, add use_rope=True to the config"
        )
    if not (name or model.listed or shows_rotation(config)) and (key := _key_of_an_unknown_model(config)):
        raise ValueError(
            f"{config.name(key)} may belong to a model that does not rotate, and {config.path} has no model_type, "
            "vocabulary or rotary key; if the model rotates by a token's position, add its rope_theta"
        )


def _key_of_an_unknown_model(config: ConfigFields) -> str | None:
    """Only a text model, or bare sizes, are taken to rotate without saying so. No list could name all other models."""
    if any(_names_a_vocabulary(key) and not is_another_part(key) for key in config):
        return None
    others = filter(config.is_on, config.without(*SPELLED_KEYS))
    return next((key for key in others if not (_fits_a_text_model(key) or is_harmless(key))), None)


def _keys_of_an_axial_model(config: ConfigFields) -> Iterator[str]:
    keys = list(filter(config.is_on, config))
    yield from (key for key in keys if _AXIAL.match(words(key)) and not is_another_part(key) and "max_2d" not in key)
    yield from (key for key in keys if key in ("rope_dim", "rope_dims", "rope_ratio") and config.has_list(key))
    # Many models of images keep their axes in their code. A multimodal text model has a type and a vocabulary.
    has_tokens = any(key.endswith("vocab_size") for key in keys)
    if not (has_tokens and "model_type" in config):
        yield from filter(_describes_a_picture, keys)
    if not shows_rotation(config) or ("_class_name" in config and not has_tokens):
        yield from filter(config.is_on, _DIFFUSERS_KEYS)


def _check_rotates(config: ConfigFields, model: Model) -> None:
    if config.is_on("alibi") and not config.has_dict("alibi"):
        raise ValueError(f"{config.name('alibi')} is true: this model does not rotate")
    is_disputed = _is_turned_on(config)
    for part, key, is_on in _switches(config):
        # A listed model's code reads no switch but its own. The others are judged with the unread keys.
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
    if model.switch and model.switch not in config:
        raise ValueError(f"{config.name(model.switch)} is not 'rope': this model does not rotate")


def shows_rotation(config: ConfigFields) -> bool:
    return _is_turned_on(config) or any(looks_rotary(key) and config.is_on(key) for key in config)


def _is_turned_on(config: ConfigFields) -> bool:
    return any(is_on for *_, is_on in _switches(config))


def _switches(config: ConfigFields) -> Iterator[tuple[ConfigFields, str, bool]]:
    parts = [config, *(config.child(key) for key in ("attn_config", "attention_config") if config.has_dict(key))]
    for part in parts:
        for key in part:
            if (is_on := turns_rotation_on(key, part.get(key))) is not None:
                yield part, key, is_on
