"""What the code of each diffusers class adds to its config: how it divides a head, its defaults and its style."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple


class Family(NamedTuple):
    """Each dict names the keys that the class reads for that purpose, with their defaults."""

    sizes: Mapping[str, Any]  # a list of each axis's channels, or else the arguments of `split`
    split: Callable[..., Sequence[int]] | None = None
    theta: dict[str, Any] | float = 10000.0  # a float is fixed in the code
    length: dict[str, Any] | int | None = None  # of each axis. An int is fixed in the code
    style: str = "interleaved"
    switch: Mapping[str, bool] = {}  # turns the rotation on
    stretches: Mapping[str, Any] = {}  # a factor for each axis, by which NTK scaling slows its slowest pair
    divisors: Mapping[str, Any] = {}  # of each axis's angles
    time_scale: Mapping[str, float] = {}  # multiplies the first axis's angles
    sections: Mapping[str, Any] = {}  # of an interleaved M-RoPE
    unit: float = 1.0  # the fastest pair's radians for each position


def _stated(key: str, widths: tuple[int, ...], lengths: tuple[int, ...] | None = None, **theta: float) -> Family:
    return Family({key: widths}, theta=theta or 10000.0, length={"axes_lens": lengths} if lengths else None)


def _whole(width: int, heads: int = 1) -> tuple[int, ...]:
    return (width // heads,)


def _half_of(width: int, heads: int = 1) -> tuple[int, ...]:
    return (width // heads // 2,)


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


def _vit_decoder(axes: int, fraction: float) -> Family:
    """Its positions run from -1 to 1."""
    sizes = {"decoder_attention_head_dim": 64, "decoder_rope_dim_ratio": fraction}
    theta = {"decoder_rope_theta": 100}
    return Family(sizes, lambda head, share: [int(head * share) // axes] * axes, theta, style="half", unit=math.tau)


_HEAD = "attention_head_dim"
_HUNYUAN_VIDEO = _stated("rope_axes_dim", (16, 56, 56), rope_theta=256)
_KANDINSKY5 = _stated("axes_dims", (16, 24, 24))
_KANDINSKY6_DIVISORS = {"scale_factor": (1, 2, 2)}
_WAN = Family({_HEAD: 128}, _thirds, length={"rope_max_seq_len": 1024})
_WANS_OWN = Family({"dim": 2048, "num_heads": 16}, lambda width, heads: _thirds(width // heads), length=1024)
_MROPE = Family({"head_dim": 128}, _whole, {"rope_theta": 5e6}, style="half", sections={"rope_axes_dim": (24, 20, 20)})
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
    (_HUNYUAN_VIDEO._replace(time_scale={"rope_temporal_scale": 16 / 24}), "PAN2Transformer3DModel"),
    (_stated("rope_axes_dim", (64, 64), rope_theta=256), "HunyuanImageTransformer2DModel"),
    (_KANDINSKY5, "Kandinsky5Transformer3DModel KandinskyS2VTransformer3DModel"),
    (_KANDINSKY5._replace(divisors=_KANDINSKY6_DIVISORS), "Kandinsky6SRTransformer3DModel"),
    (Family({"axes_dims": (32, 48, 48)}, divisors=_KANDINSKY6_DIVISORS), "Kandinsky6Transformer3DModel"),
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
        _WAN,
        """AnyFlowFARTransformer3DModel AnyFlowTransformer3DModel ChronoEditTransformer3DModel
        SkyReelsV2Transformer3DModel WanAnimateTransformer3DModel WanTransformer3DModel WanVACETransformer3DModel""",
    ),
    (_WAN._replace(sizes={_HEAD: 112}), "SanaVideoTransformer3DModel"),
    (Family({"linear_head_dim": 112}, _thirds, length=1024, switch={"use_pe": True}), "SanaWMTransformer3DModel"),
    (_WANS_OWN, "WanModel VaceWanModel"),
    (_WANS_OWN._replace(sizes={"dim": 5120, "num_heads": 40}), "WanAnimate2Transformer3DModel"),
    (
        _WAN._replace(length={"max_size": (128, 240, 240)}, stretches={"rope_scale": (2.0, 1.0, 1.0)}, style="half"),
        "CosmosControlNetModel CosmosTransformer3DModel",
    ),
    (
        Family({_HEAD: 64}, _quarter_for_time, switch={"use_rotary_positional_embeddings": False}),
        "CogVideoXTransformer3DModel ConsisIDTransformer3DModel",
    ),
    (Family({_HEAD: 64}, _quarter_for_time), "EasyAnimateTransformer3DModel"),
    (Family({"decoder_head_dim": 64}, _about_a_quarter_for_time), "LTX2VideoDiffusionDecoderModel"),
    # Its `rope_axes_dim` gives the lengths of the axes, and not their channels.
    (Family({_HEAD: 40}, _halves, length={"rope_axes_dim": (256, 256)}, style="half"), "CogView4Transformer2DModel"),
    (Family({_HEAD: 40}, _halves, style="half"), "GlmImageTransformer2DModel"),
    (Family({_HEAD: 88}, _halves), "HunyuanDiT2DControlNetModel HunyuanDiT2DModel"),
    (
        Family({"rope_freq_dim": 16}, lambda pairs: [2 * pairs] * 3, theta={"rope_theta": 1e4}, style="half"),
        "MiniMaxH3ImageTransformer2DModel MiniMaxH3Transformer3DModel",
    ),
    (_vit_decoder(3, 0.75), "AutoencoderKLMiniMaxH3 AutoencoderKLPImageOSS"),
    (_vit_decoder(2, 0.5), "AutoencoderKLMiniMaxH3Image"),
    # One series of frequencies, for M-RoPE or for one axis.
    (
        _MROPE._replace(sizes={_HEAD: 256}, sections={"mrope_section": (24, 20, 20)}),
        "Ideogram46Transformer2DModel Ideogram4Transformer2DModel",
    ),
    (_MROPE, "Cosmos3OmniTransformer"),
    (
        Family({"head_dim": 128}, _whole, theta={"rope_theta": 1e6}, style="half"),
        """AceStepAudioTokenDetokenizer AceStepAudioTokenizer AceStepConditionEncoder AceStepLyricEncoder
        AceStepTimbreEncoder AceStepTransformer1DModel""",
    ),
    (Family({"rotary_dim": 32}, _whole, style="half"), "MiniMaxMusic3Transformer1DModel"),
    (Family({_HEAD: 64}, _half_of, style="half"), "StableAudioDiTModel"),
    (Family({"dim_heads": 64}, _half_of, style="half"), "AutoencoderSAME"),
    (Family({"embed_dim": 1536, "num_heads": 24}, _half_of, style="half"), "StableAudio3DiTModel"),
    (Family({"dit_dim": 1536, "dit_heads": 24}, _whole, theta=1e5, style="half"), "LongCatAudioDiTTransformer"),
    (Family({"model_dim": 1024, "num_attention_heads": 16}, _whole, style="half"), "AnimaTextConditioner"),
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
