"""Finds the text model in a config that wraps it."""

from .._base.checks import one_of
from .fields import ConfigFields
from .models.lookup import MODELS, TEXT_MODELS
from .models.spellings import HEAD_COUNT_SPELLINGS, HEAD_SPELLINGS
from .refusals.key_names import any_word, is_another_part, looks_positional

_names_text = any_word("text|llm|lm|language")
_names_a_language_model = any_word("llm|language")  # a "text" or "lm" part may be a mere encoder or head
_names_attention = any_word("attn|attention")
_TOWER_SIZES = ("patch_size", "image_size", "num_mel_bins")


def find_text_model(config: ConfigFields) -> ConfigFields:
    candidates = _candidates(config)
    if not candidates and not _is_listed(config) and not _states_heads(config):
        # A listed model under a key such as "speech_decoder" serves, if there is no other.
        candidates = list(filter(_is_listed, _parts(config).values()))
    if len(candidates) > 1:
        raise ValueError(
            f"{config.path} holds several models; pass one of them: {one_of([part.path for part in candidates])}"
        )
    return candidates[0] if candidates else config


def is_tower(key: str, part: ConfigFields) -> bool:
    """Whether the dict `part`, found under `key`, describes something other than a text model or its wrapper."""
    if "text_config" not in part and _names_text(key):
        return False
    return is_another_part(key) or ("vocab_size" not in part and any(size in part for size in _TOWER_SIZES))


def _candidates(config: ConfigFields) -> list[ConfigFields]:
    """The text models that are nested in `config`. There are none if it is a text model itself."""
    model_type = config.only("model_type")  # a part that states no type has its wrapper's
    if "text_config" in config:
        text = config.child("text_config").over(model_type)
        return _candidates(text) or [text]
    if _is_listed(config) and _states_heads(config):
        return []
    may_be_the_model = _states_heads(config) or str(config.get("model_type")) in MODELS
    found = []
    for key, part in _parts(config).items():
        if is_tower(key, part) or (may_be_the_model and not _names_a_language_model(key)):
            continue
        typed = part.over(model_type)
        found += _candidates(typed) or ([typed] if _is_text_model(key, part) else [])
    return found


def _parts(config: ConfigFields) -> dict[str, ConfigFields]:
    keys = config.without("per_layer_config", "model_type")  # a part inherits the type, so it would hold itself
    return {key: config.child(key) for key in keys if config.has_dict(key)}


def _is_text_model(key: str, part: ConfigFields) -> bool:
    if _is_listed(part) or (_names_text(key) and "model_type" in part):
        return True
    # The settings of one kind of attention give heads too, and so does a small head on top of a model.
    has_tokens = "vocab_size" in part or _names_text(key) or any(map(looks_positional, part))
    return _states_heads(part) and has_tokens and not _names_attention(key)


def _is_listed(config: ConfigFields) -> bool:
    name = config.get("model_type")
    return isinstance(name, str) and (name in MODELS or name in TEXT_MODELS)


def _states_heads(config: ConfigFields) -> bool:
    return any(key in config for key in (*HEAD_COUNT_SPELLINGS, *HEAD_SPELLINGS, "qk_rope_head_dim"))
