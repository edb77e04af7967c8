"""What the code of each diffusers class adds to its config: how it divides a head, its defaults and its style."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple


class Family(NamedTuple):
    defaults: Mapping[str, Any]  # of each key that is read
    width_keys: tuple[str, ...]  # one that lists the channels of each axis, or else the arguments of `split`
    split: Callable[..., Sequence[int]] | None = None
    theta: str | float = 10000.0  # theta's key, or the value that the code fixes
    length: str | int | None = None  # the key of the axes' lengths, or the one length that the code fixes
    style: str = "interleaved"
    switch: str | None = None  # a flag that turns the rotation on
    stretch_key: str | None = None  # lists a factor for each axis, by which NTK scaling slows its slowest pair
    divisors_key: str | None = None  # lists a divisor of each axis's angles
    time_scale_key: str | None = None  # multiplies the first axis's angles
    sections_key: str | None = None  # of an interleaved M-RoPE
    unit: float = 1.0  # the fastest pair's radians for each position


def _stated(key: str, widths: tuple[int, ...], lengths: tuple[int, ...] | None = None, **theta: float) -> Family:
    defaults: dict[str, Any] = {key: widths, **theta} | ({"axes_lens": lengths} if lengths else {})
    return Family(defaults, (key,), theta=next(iter(theta), 10000.0), length="axes_lens" if lengths else None)


def _derived(split: Callable[..., Sequence[int]], sizes: dict[str, float], **options: Any) -> Family:
    return _with(Family(sizes, tuple(sizes), split), **options)


def _with(family: Family, **options: Any) -> Family:
    """The family with these fields changed. A value `{key: default}` sets the field to `key`, and adds that default."""
    defaults = dict(family.defaults)
    for option, value in options.items():
        if isinstance(value, dict):
            defaults |= value
            (options[option],) = value
    return family._replace(defaults=defaults, **options)


def _whole(head: int) -> tuple[int, ...]:
    return (head,)


def _halves(head: int) -> tuple[int, ...]:
    return head // 2, head // 2


def _thirds(head: int) -> tuple[int, ...]:
    """Time takes what the rows and the columns leave."""
    return head - 4 * (head // 6), 2 * (head // 6), 2 * (head // 6)


def _quarter_for_time(head: int) -> tuple[int, ...]:
    return head // 4, head // 8 * 3, head // 8 * 3


def _about_a_quarter_for_time(head: int) -> tuple[int, ...]:
    space = 2 * math.ceil(head * 3 / 16)
    return head - 2 * space, space, space


def _wan(head: int) -> Family:
    return _derived(_thirds, {_HEAD: head}, length={"rope_max_seq_len": 1024})


def _vit_decoder(axes: int, fraction: float) -> Family:
    """Its positions run from -1 to 1."""
    sizes = {"decoder_attention_head_dim": 64, "decoder_rope_dim_ratio": fraction}
    options = {"theta": {"decoder_rope_theta": 100}, "style": "half", "unit": math.tau}
    return _derived(lambda head, share: [int(head * share) // axes] * axes, sizes, **options)


def _mrope(head_key: str, head: int, sections_key: str) -> Family:
    sections = {sections_key: (24, 20, 20)}
    return _derived(_whole, {head_key: head}, theta={"rope_theta": 5e6}, sections_key=sections, style="half")


_HEAD = "attention_head_dim"
_HUNYUAN_VIDEO = _stated("rope_axes_dim", (16, 56, 56), rope_theta=256)
_KANDINSKY5 = _stated("axes_dims", (16, 24, 24))
_KANDINSKY6_DIVISORS = {"scale_factor": (1, 2, 2)}
_WANS_OWN = _derived(lambda width, heads: _thirds(width // heads), {"dim": 2048, "num_heads": 16}, length=1024)
_CLASSES_OF_EACH_FAMILY = (
    # The config lists the channels of each axis.
    (
        _stated("axes_dims_rope", (16, 56, 56)),
        """ChromaTransformer2DModel FluxControlNetModel FluxTransformer2DModel LongCatImageTransformer2DModel
        NucleusMoEImageTransformer2DModel OvisImageTransformer2DModel QwenImage21Transformer2DModel
        QwenImageControlNetModel QwenImageTransformer2DModel""",
    ),
    (_stated("axes_dims_rope", (32, 32)), "HiDreamImageTransformer2DModel"),
    (_stated("axes_dims_rope", (16, 56, 56), rope_theta=10000), "BriaFiboTransformer2DModel BriaTransformer2DModel"),
    (_stated("axes_dims_rope", (32, 32, 32, 32), rope_theta=2000), "Flux2Transformer2DModel"),
    (_stated("axes_dims_rope", (32, 32, 32, 32), rope_theta=10000), "Flux3Transformer2DModel"),
    (_stated("axes_dims_rope", (32, 48, 48), rope_theta=1000), "Krea2Transformer2DModel"),
    (
        _HUNYUAN_VIDEO,
        """HunyuanVideo15Transformer3DModel HunyuanVideoFramepackTransformer3DModel HunyuanVideoTransformer3DModel
        MotifVideoTransformer3DModel""",
    ),
    (_with(_HUNYUAN_VIDEO, time_scale_key={"rope_temporal_scale": 16 / 24}), "PAN2Transformer3DModel"),
    (_stated("rope_axes_dim", (64, 64), rope_theta=256), "HunyuanImageTransformer2DModel"),
    (_KANDINSKY5, "Kandinsky5Transformer3DModel KandinskyS2VTransformer3DModel"),
    (_with(_KANDINSKY5, divisors_key=_KANDINSKY6_DIVISORS), "Kandinsky6SRTransformer3DModel"),
    (_with(_stated("axes_dims", (32, 48, 48)), divisors_key=_KANDINSKY6_DIVISORS), "Kandinsky6Transformer3DModel"),
    (_stated("axes_dims", (32, 48, 48), (2048, 512, 512), rope_theta=256), "BriaFibo2Transformer2DModel"),
    (_stated("axes_dims", (32, 48, 48), (1024, 512, 512), rope_theta=256), "ZImageTransformer2DModel"),
    (_stated("axes_dim_rope", (32, 32, 32), (300, 512, 512)), "Lumina2Transformer2DModel"),
    (_stated("axes_dim", (32, 32), theta=10000), "PRXTransformer2DModel"),
    (_stated("rope_dim", (44, 42, 42), rope_theta=10000), "HeliosTransformer3DModel"),
    (
        _stated("rope_dim_list", (16, 56, 56), theta=256),
        "JoyImageEditPlusTransformer3DModel JoyImageEditTransformer3DModel",
    ),
    # The code divides a head among the axes.
    (
        _wan(128),
        """AnyFlowFARTransformer3DModel AnyFlowTransformer3DModel ChronoEditTransformer3DModel
        SkyReelsV2Transformer3DModel WanAnimateTransformer3DModel WanTransformer3DModel WanVACETransformer3DModel""",
    ),
    (_wan(112), "SanaVideoTransformer3DModel"),
    (_derived(_thirds, {"linear_head_dim": 112}, length=1024, switch={"use_pe": True}), "SanaWMTransformer3DModel"),
    (_WANS_OWN, "WanModel VaceWanModel"),
    (_WANS_OWN._replace(defaults={"dim": 5120, "num_heads": 40}), "WanAnimate2Transformer3DModel"),
    (
        _derived(
            _thirds,
            {_HEAD: 128},
            length={"max_size": (128, 240, 240)},
            stretch_key={"rope_scale": (2.0, 1.0, 1.0)},
            style="half",
        ),
        "CosmosControlNetModel CosmosTransformer3DModel",
    ),
    (
        _derived(_quarter_for_time, {_HEAD: 64}, switch={"use_rotary_positional_embeddings": False}),
        "CogVideoXTransformer3DModel ConsisIDTransformer3DModel",
    ),
    (_derived(_quarter_for_time, {_HEAD: 64}), "EasyAnimateTransformer3DModel"),
    (_derived(_about_a_quarter_for_time, {"decoder_head_dim": 64}), "LTX2VideoDiffusionDecoderModel"),
    # Its `rope_axes_dim` gives the lengths of the axes, and not their channels.
    (_derived(_halves, {_HEAD: 40}, length={"rope_axes_dim": (256, 256)}, style="half"), "CogView4Transformer2DModel"),
    (_derived(_halves, {_HEAD: 40}, style="half"), "GlmImageTransformer2DModel"),
    (_derived(_halves, {_HEAD: 88}), "HunyuanDiT2DControlNetModel HunyuanDiT2DModel"),
    (
        _derived(lambda pairs: [2 * pairs] * 3, {"rope_freq_dim": 16}, theta={"rope_theta": 1e4}, style="half"),
        "MiniMaxH3ImageTransformer2DModel MiniMaxH3Transformer3DModel",
    ),
    (_vit_decoder(3, 0.75), "AutoencoderKLMiniMaxH3 AutoencoderKLPImageOSS"),
    (_vit_decoder(2, 0.5), "AutoencoderKLMiniMaxH3Image"),
    # One series of frequencies, for M-RoPE or for one axis.
    (_mrope(_HEAD, 256, "mrope_section"), "Ideogram46Transformer2DModel Ideogram4Transformer2DModel"),
    (_mrope("head_dim", 128, "rope_axes_dim"), "Cosmos3OmniTransformer"),
    (
        _derived(_whole, {"head_dim": 128}, theta={"rope_theta": 1e6}, style="half"),
        """AceStepAudioTokenDetokenizer AceStepAudioTokenizer AceStepConditionEncoder AceStepLyricEncoder
        AceStepTimbreEncoder AceStepTransformer1DModel""",
    ),
    (_derived(_whole, {"rotary_dim": 32}, style="half"), "MiniMaxMusic3Transformer1DModel"),
    (_derived(lambda head: [head // 2], {_HEAD: 64}, style="half"), "StableAudioDiTModel"),
    (_derived(lambda head: [head // 2], {"dim_heads": 64}, style="half"), "AutoencoderSAME"),
    (
        _derived(lambda width, heads: [width // heads // 2], {"embed_dim": 1536, "num_heads": 24}, style="half"),
        "StableAudio3DiTModel",
    ),
    (
        _derived(lambda width, heads: [width // heads], {"dit_dim": 1536, "dit_heads": 24}, theta=1e5, style="half"),
        "LongCatAudioDiTTransformer",
    ),
    (
        _derived(lambda width, heads: [width // heads], {"model_dim": 1024, "num_attention_heads": 16}, style="half"),
        "AnimaTextConditioner",
    ),
)
# By `_class_name`.
FAMILIES = {name: family for family, names in _CLASSES_OF_EACH_FAMILY for name in names.split()}

_RISING = "its frequencies rise across all the heads, so each head has its own angles; keep the model's own rotation"
# Why the config of these gives no table.
REFUSED = {
    "AllegroTransformer3DModel": "it pairs the halves of each third of a head; rotate each with a table of its own",
    "ErnieImageTransformer2DModel": "the two channels of a pair turn by different angles; keep its own rotation",
    "LTX2TextConnectors": _RISING,
    "LTX2VideoTransformer3DModel": _RISING,
    "LTXVideoTransformer3DModel": _RISING,
    "LuminaNextDiT2DModel": "its pipeline scales the frequencies by size and step; pass its angles to apply_cos_sin",
    "MochiTransformer3DModel": "its frequencies are learned for each head; keep the model's own rotation",
    "SanaWMLTX2RefinerTransformer3DModel": _RISING,
    "ZImageControlNetModel": "it takes its angles from its transformer; pass the config of that",
}
