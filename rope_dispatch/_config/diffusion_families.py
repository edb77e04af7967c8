"""What the code of each diffusers class adds to its config: the key of its axes, its defaults and its style."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Family(NamedTuple):
    widths_key: str  # the channels of each axis; or of a head, if there is a `split`
    theta_key: str | None  # None if the code fixes theta
    defaults: Mapping[str, Any]
    split: Callable[[int], tuple[int, ...]] | None = None
    lengths_key: str | None = None  # the length of each axis, or of all
    style: str = "interleaved"
    switch: str | None = None  # a flag that turns the rotation on


FIXED_THETA = 10000.0


def _stated(key: str, widths: tuple[int, ...], lengths: tuple[int, ...] | None = None, **theta: float) -> Family:
    defaults: dict[str, Any] = {key: widths, **theta} | ({"axes_lens": lengths} if lengths else {})
    return Family(key, next(iter(theta), None), defaults, lengths_key="axes_lens" if lengths else None)


_HEAD = "attention_head_dim"
_FLUX = _stated("axes_dims_rope", (16, 56, 56))
_BRIA = _stated("axes_dims_rope", (16, 56, 56), rope_theta=10000)
_HUNYUAN_VIDEO = _stated("rope_axes_dim", (16, 56, 56), rope_theta=256)
_JOY_IMAGE = _stated("rope_dim_list", (16, 56, 56), theta=256)
_KANDINSKY = _stated("axes_dims", (16, 24, 24))
_WAN = Family(
    _HEAD,
    None,
    {_HEAD: 128, "rope_max_seq_len": 1024},
    split=lambda head: (head - 4 * (head // 6), 2 * (head // 6), 2 * (head // 6)),
    lengths_key="rope_max_seq_len",
)

# By `_class_name`.
FAMILIES: dict[str, Family] = {
    "BriaFibo2Transformer2DModel": _stated("axes_dims", (32, 48, 48), (2048, 512, 512), rope_theta=256),
    "BriaFiboTransformer2DModel": _BRIA,
    "BriaTransformer2DModel": _BRIA,
    "ChromaTransformer2DModel": _FLUX,
    "CogVideoXTransformer3DModel": Family(
        _HEAD,
        None,
        {_HEAD: 64},
        split=lambda head: (head // 4, head // 8 * 3, head // 8 * 3),
        switch="use_rotary_positional_embeddings",
    ),
    # Its `rope_axes_dim` gives the lengths of the axes, and not their channels.
    "CogView4Transformer2DModel": Family(
        _HEAD,
        None,
        {_HEAD: 40, "rope_axes_dim": (256, 256)},
        split=lambda head: (head // 2, head // 2),
        lengths_key="rope_axes_dim",
        style="half",
    ),
    "Flux2Transformer2DModel": _stated("axes_dims_rope", (32, 32, 32, 32), rope_theta=2000),
    "Flux3Transformer2DModel": _stated("axes_dims_rope", (32, 32, 32, 32), rope_theta=10000),
    "FluxControlNetModel": _FLUX,
    "FluxTransformer2DModel": _FLUX,
    "HeliosTransformer3DModel": _stated("rope_dim", (44, 42, 42), rope_theta=10000),
    "HiDreamImageTransformer2DModel": _stated("axes_dims_rope", (32, 32)),
    "HunyuanImageTransformer2DModel": _stated("rope_axes_dim", (64, 64), rope_theta=256),
    "HunyuanVideo15Transformer3DModel": _HUNYUAN_VIDEO,
    "HunyuanVideoFramepackTransformer3DModel": _HUNYUAN_VIDEO,
    "HunyuanVideoTransformer3DModel": _HUNYUAN_VIDEO,
    "JoyImageEditPlusTransformer3DModel": _JOY_IMAGE,
    "JoyImageEditTransformer3DModel": _JOY_IMAGE,
    "Kandinsky5Transformer3DModel": _KANDINSKY,
    "Kandinsky6SRTransformer3DModel": _KANDINSKY,
    "Kandinsky6Transformer3DModel": _stated("axes_dims", (32, 48, 48)),
    "KandinskyS2VTransformer3DModel": _KANDINSKY,
    "Krea2Transformer2DModel": _stated("axes_dims_rope", (32, 48, 48), rope_theta=1000),
    "LongCatImageTransformer2DModel": _FLUX,
    "Lumina2Transformer2DModel": _stated("axes_dim_rope", (32, 32, 32), (300, 512, 512)),
    "MotifVideoTransformer3DModel": _HUNYUAN_VIDEO,
    "NucleusMoEImageTransformer2DModel": _FLUX,
    "OvisImageTransformer2DModel": _FLUX,
    "PAN2Transformer3DModel": _HUNYUAN_VIDEO,
    "PRXTransformer2DModel": _stated("axes_dim", (32, 32), theta=10000),
    "QwenImage21Transformer2DModel": _FLUX,
    "QwenImageControlNetModel": _FLUX,
    "QwenImageTransformer2DModel": _FLUX,
    "WanAnimateTransformer3DModel": _WAN,
    "WanTransformer3DModel": _WAN,
    "WanVACETransformer3DModel": _WAN,
    "ZImageTransformer2DModel": _stated("axes_dims", (32, 48, 48), (1024, 512, 512), rope_theta=256),
}

_RISING = "its frequencies rise across all the heads, so each head has its own angles"
_THETAS = "each of its axes has its own theta"
# Why no axial table describes these.
REFUSED = {
    "CosmosControlNetModel": _THETAS,
    "CosmosTransformer3DModel": _THETAS,
    "ErnieImageTransformer2DModel": "the two channels of a pair turn by different angles, which is no rotation",
    "Ideogram4Transformer2DModel": "its axes take turns on one ladder of frequencies",
    "LTX2VideoTransformer3DModel": _RISING,
    "LTXVideoTransformer3DModel": _RISING,
    "MochiTransformer3DModel": "its frequencies are learned",
}
