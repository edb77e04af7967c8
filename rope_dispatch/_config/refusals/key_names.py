"""What the name of a key tells about it in a config of any model."""

import re
from collections.abc import Callable
from functools import lru_cache


@lru_cache(maxsize=1024)
def words(key: str) -> str:
    """`key` in snake case, so that one pattern serves "ropeTheta", "rope-theta" and "rope.theta"."""
    return re.sub(r"[^a-z\d]+", "_", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", "_", key).lower()).strip("_")


def any_word(*patterns: str) -> Callable[[str], bool]:
    """A test of whether a key has one of `patterns` as whole words, once it is in snake case."""
    pattern = re.compile(f"(?:^|_)(?:{'|'.join(patterns)})(?:_|$)")
    return lambda key: bool(pattern.search(words(key)))


# Such a key belongs to something other than the text model's attention, such as a vision tower.
is_another_part = any_word(
    r"[a-z\d]*vision|visual|vit|siglip\d?|image|img|video|patch|pixel",
    r"audio|speech|sound|acoustics?|whisper|asr|tts|talker|[a-z\d]+2wav|codec|vocoder|depth_decoder|code_predictor",
    "vq|vqvae|vae|dit|projector|adapt[eo]r|aligner|perceiver|resampler|qformer|indexer|index|draft|eagle",
)
_ROTARY = r"(?![a-z\d]*(?:prope|europe|trope))[a-z\d]*rope[a-z\d]*|rotary"
looks_positional = any_word(
    _ROTARY,
    r"rotat(?:e|ions?)|theta|alibi|nope|fope|xpos|pe",
    r"pos(?:ition(?:al|s)?)?_(?:emb|enc|scal|interp|bias|factor|ratio|offset|shift|type)[a-z]*",
    r"rel_pos|relative_attention|neox_style",
    r"^base$|base_freq(?:uency)?|inv_freq|freq_(?:base|scale|allocation)|max_(?:wavelength|timescale)",
    r"yarn|ntk|log_?n|mscale|beta_(?:fast|slow)|(?:freq|short|long)_factor|^(?:scaling|attn)_factor$",
    r"(?:extra|inter)polat(?:e|ion)_(?:factor|scale|ratio)|condense_ratio|base_seqlen|dual_chunk|dca|self_extend",
    r"long_context|(?:context|ctx|length)_(?:exten|scal|extrapol)[a-z]*|extend(?:ed)?_context",
)
looks_rotary = any_word(_ROTARY)
# Positions that a model adds to its input or to its scores. It may rotate as well.
_may_add_positions = any_word(r"pos(?:ition(?:al|s)?)?_(?:emb|enc|bias)[a-z]*|rel_pos|relative_attention")
_may_change_angles = any_word(_ROTARY, "scal[a-z]*|factor|ratio|base|theta|interp[a-z]*|compress|xpos|fope|alibi")
# These match a pattern above, but give a size, say how the model computes the same angles, or rotate to quantise.
is_harmless = any_word(
    r"^max_pos\w+|max_(?:seq_)?len(?:gth)?|nope_(?:head_)?dim|alibi_bias_max|dropout",
    "(?:before|after|pre|post)_(?:rope|rotary)|(?:rope|rotary)_(?:before|after)",
    "flash|fast_rope|fused|fusion|triton|liger|kernel|impl|fp32|fp64|float32|float64|bf16|precision|dtype|cached?",
    "hadamard|quarot|[a-z]*quant[a-z]*",
)


def adds_positions(key: str) -> bool:
    return _may_add_positions(key) and not _may_change_angles(key)
