"""FlashInfer's norm and rotation for the attention of video models, such as Wan."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._base.checks import check_int, check_real, name_of
from ..._base.options import NormGroup
from ..._base.tracing import is_traced
from ..._config.fields import check_positive
from .._shared import bridge, compiled, constants, private_ops
from .._shared.arguments import check_number, flag, norm_weights, shape_of, split_qkv
from .._shared.private_ops import SegmentSpec
from .._shared.replay import replayed

_OP = private_ops.op_of(
    "fused_qk_rmsnorm_rope", SegmentSpec("q", rotates=True), SegmentSpec("k", rotates=True), SegmentSpec("v")
)
_NAMES = bridge.NORM_NAMES | {"q": "qkv's q", "k": "qkv's k", "table.attention_factor": "attention_factor"}
_OUTPUTS = "q_out", "k_out", "v_out"
_GRID = "ppf", "pph", "ppw"
_WIDTHS = "num_frame_channels", "num_height_channels", "num_width_channels"
_SIZES = *_GRID, *_WIDTHS, "num_heads_q", "num_heads_k", "num_heads_v", "head_dim"
_NUMBERS = "base", "factor", "low", "high", "attention_factor", "eps", "output_quant_scale", "v_quant_scale"


@replayed("qkv", *_OUTPUTS, grid="qkv")
def fused_qk_rmsnorm_rope(
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    *,
    ppf: int,
    pph: int,
    ppw: int,
    num_frame_channels: int,
    num_height_channels: int,
    num_width_channels: int,
    num_heads_q: int,
    num_heads_k: int,
    num_heads_v: int,
    head_dim: int,
    eps: float = 1e-6,
    base: float = 10000.0,
    interleave: bool = True,
    factor: float = 1.0,
    low: float = 0.0,
    high: float = 0.0,
    attention_factor: float = 1.0,
    is_qk_norm: bool = True,
    output_fp8: bool = False,
    output_quant_scale: float = 1.0,
    v_quant_scale: float = 1.0,
    q_out: Tensor | None = None,
    k_out: Tensor | None = None,
    v_out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `(q, k, v)` as `[..., heads, head_dim]`. q and k get an RMSNorm across their heads, and then rotate.

    Args:
        qkv: `[B, S, width]` or `[B * S, width]`, with the heads of q, k and v side by side.
        q_weight, k_weight: `[heads * head_dim]`.
        ppf, pph, ppw: The patches along time, height and width. S is their product, and width runs fastest.
        num_frame_channels, num_height_channels, num_width_channels: The channels of each axis, which add up to
            head_dim. The i-th pair of an axis turns by `base ** (-2i / its channels)` at each position.
        interleave: Pair channel 2j with 2j + 1, rather than j with j + head_dim / 2.
        factor, low, high, attention_factor: YaRN. An axis's pairs from `high` on are slowed by `factor`, and those
            from `low` to there are blended. attention_factor multiplies q and k.
        is_qk_norm: If False, there is no norm.
        output_fp8: Return `float8_e4m3fn`: q and k times output_quant_scale, and v times v_quant_scale.
        q_out, k_out, v_out: Tensors to write to, with any strides.
    """
    sizes = ppf, pph, ppw, num_frame_channels, num_height_channels, num_width_channels
    sizes += num_heads_q, num_heads_k, num_heads_v, head_dim  # type: ignore[assignment]
    numbers = base, factor, low, high, attention_factor, eps, output_quant_scale, v_quant_scale
    floats = [check_number(name, number) for name, number in zip(_NUMBERS, numbers, strict=True)]
    flags = flag("interleave", interleave), flag("is_qk_norm", is_qk_norm), flag("output_fp8", output_fp8)
    weights = norm_weights(q_weight, k_weight, detaches=True)  # the call is for inference
    return _run(qkv, *weights, sizes, floats, *flags, q_out=q_out, k_out=k_out, v_out=v_out)


@compiled.as_op(
    "fused_qk_rmsnorm_rope",
    "Tensor qkv, Tensor q_weight, Tensor k_weight, int[] sizes, float[] numbers, bool interleave, bool is_qk_norm, "
    "bool output_fp8",
    "(Tensor, Tensor, Tensor)",
    when=is_traced,
)
def _run(
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    sizes: Sequence[int],
    numbers: Sequence[float],
    interleave: bool,
    is_normed: bool,
    is_fp8: bool,
    **given: Tensor | None,
) -> tuple[Any, ...]:
    for name, size in zip(_SIZES, sizes, strict=True):
        check_int(name, size, minimum=0 if name in _WIDTHS else 1)
    grid, widths, (q_heads, k_heads, v_heads, head_dim) = sizes[:3], sizes[3:6], sizes[6:]
    base, factor, low, high, amplitude, eps, qk_factor, v_factor = numbers
    shape, patches = shape_of("qkv", qkv), math.prod(grid)
    if not ((len(shape) == 3 and shape[1] == patches) or (len(shape) == 2 and shape[0] % patches == 0)):
        raise ValueError(f"qkv must be [batch, ppf * pph * ppw = {patches}, width], or flat, got {list(shape)}")
    if sum(widths) != head_dim or any(width % 2 for width in widths):
        raise ValueError(f"{', '.join(_WIDTHS)} must be even and add up to head_dim = {head_dim}, got {list(widths)}")
    if factor == 1 and amplitude != 1:
        raise ValueError(f"attention_factor must be 1 where factor is 1, got {amplitude}")

    def by_batch(tensor: Tensor) -> Tensor:
        return tensor if len(shape) == 3 else tensor.unflatten(0, (shape[0] // patches, patches))

    sources = split_qkv(by_batch(qkv), (q_heads, k_heads, v_heads), head_dim)
    dtype = torch.float8_e4m3fn if is_fp8 else qkv.dtype
    outputs = tuple(
        _output(name, given.get(name), (*shape[:-1], heads, head_dim), dtype, qkv)
        for name, heads in zip(_OUTPUTS, (q_heads, k_heads, v_heads), strict=True)
    )
    qk_scale = constants.scale("output_quant_scale", qk_factor, qkv, multiplies=True) if is_fp8 else None
    v_scale = constants.scale("v_quant_scale", v_factor, qkv, multiplies=True) if is_fp8 else None
    turns = constants.constant(_turns, qkv, base, factor, low, high, *widths)
    weights = {"q_norm": q_weight, "k_norm": k_weight} if is_normed else {}
    norms: dict[str, Any] = {name: NormGroup(weight, eps, 0.0, across_heads=True) for name, weight in weights.items()}
    table = constants.computed_table(turns, interleave, constants.constant(_axis_masks, qkv, *widths), amplitude)
    tensors = *sources, *map(by_batch, outputs), qk_scale, qk_scale, v_scale
    positions = constants.constant(_positions, qkv, *grid)
    bridge.run(_NAMES, _OP, tensors, table, positions, layout="bshd", result_dtype=name_of(dtype), **norms)
    return outputs


def _output(name: str, given: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, qkv: Tensor) -> Tensor:
    if given is None:
        return qkv.new_empty(shape, dtype=dtype)
    if shape_of(name, given) != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(given.shape)}")
    return given


def _turns(device: torch.device, base: float, factor: float, low: float, high: float, *widths: int) -> Tensor:
    base, factor = check_positive("base", base), check_positive("factor", factor)
    span = check_real("high", high, -math.inf) - check_real("low", low, -math.inf)
    span += 0.001 if abs(span) <= 1e-6 else 0
    pairs = [(pair, width) for width in widths for pair in range(width // 2)]
    frequencies = [base ** (-2 * pair / width) for pair, width in pairs]
    return constants.blended_turns(device, frequencies, [1 - (pair - low) / span for pair, _ in pairs], factor)


def _axis_masks(device: torch.device, *widths: int) -> Tensor:
    masks = torch.zeros(len(widths), sum(widths) // 2, dtype=torch.uint8, device=device)
    for axis, run in enumerate(masks.split([width // 2 for width in widths], dim=1)):
        run[axis].fill_(1)
    return masks


def _positions(device: torch.device, *grid: int) -> Tensor:
    """Each patch's position along each axis, as `[axes, 1, patches]`."""
    axes = torch.meshgrid(*(torch.arange(size, dtype=torch.int32, device=device) for size in grid), indexing="ij")
    return torch.stack(axes).view(len(grid), 1, -1)
