"""What the name of a key, or of its value, tells about it in a config of any model."""

import re


def words(key: str) -> str:
    """`key` in snake case, so that one pattern serves "ropeTheta", "rope-theta" and "rope.theta"."""
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", "_", key)).lower().strip("_")


def any_word(*patterns: str) -> re.Pattern[str]:
    """Finds one of `patterns` as whole words of a snake-case name."""
    return re.compile(f"(?:^|_)(?:{'|'.join(patterns)})(?:_|$)")


_OTHER_PART = any_word(
    r"\w*vision|visual|vit|siglip\d?|image|img|video|patch|pixel",
    r"audio|speech|sound|acoustics?|whisper|asr|tts|talker|\w+2wav|codec|vocoder|depth_decoder|code_predictor",
    "vq|vqvae|vae|dit|projector|adapt[eo]r|aligner|perceiver|resampler|qformer|indexer|index",
)
_NOT_ABOUT_THE_MODEL = re.compile(r"id2label|label2id|auto_map|quantization(_config)?|compression_config")
_POSITIONAL = any_word(
    r"(?!\w*(?:prope|europe|trope))[a-z\d]*rope[a-z\d]*|rotary|rotat(?:e|ions?)|theta|alibi|nope|fope|xpos|pe",
    r"pos(?:ition(?:al|s)?)?_(?:emb|enc|scal|interp|bias|factor|ratio|offset|shift|type)[a-z]*",
    r"rel_pos|relative_attention|neox_style",
    r"^base$|base_freq(?:uency)?|inv_freq|freq_(?:base|scale|allocation)|max_(?:wavelength|timescale)",
    r"yarn|ntk|log_?n|mscale|beta_(?:fast|slow)|(?:freq|short|long)_factor|^(?:scaling|attn)_factor$",
    r"(?:extra|inter)polat(?:e|ion)_(?:factor|scale|ratio)|condense_ratio|base_seqlen|dual_chunk|dca|self_extend",
    r"long_context|(?:context|ctx|length)_(?:exten|scal|extrapol)[a-z]*|extend(?:ed)?_context",
)
_POSITIONAL_VALUES = ("alibi", "nope", "no_rope", "xpos", "yarn", "ntk", "dual_chunk_flash_attn")
# These match a pattern above, but give a size, or say how the model's own code computes the same angles.
_HARMLESS = any_word(
    r"^max_pos\w+|max_(?:seq_)?len(?:gth)?|nope_head_dim|alibi_bias_max",
    "flash_rotary|fused|fusion|impl|fp32|precision|dtype|cache",
)


def is_another_part(key: str) -> bool:
    """Whether `key` belongs to something other than the text model's attention, such as a vision tower."""
    return bool(_OTHER_PART.search(words(key)) or _NOT_ABOUT_THE_MODEL.fullmatch(key))


def looks_positional(key: str) -> bool:
    return bool(_POSITIONAL.search(words(key)))


def names_a_position_scheme(value: object) -> bool:
    """For a key whose name gives nothing away, as in `"attention_bias_kind": "alibi"`."""
    items = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(item, str) and item.lower() in _POSITIONAL_VALUES for item in items)


def is_harmless(key: str) -> bool:
    return bool(_HARMLESS.search(words(key)))
