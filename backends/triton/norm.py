"""The weight and the bias, for both of a norm's passes."""

import triton
import triton.language as tl

from .access import channel_pointers, load_pairs
from .arguments import Operands, Strided


@triton.jit
def _rows_of(parameter: "Strided", head: "tl.tensor", segment: tl.constexpr, tiling: tl.constexpr) -> "tl.tensor":
    """Loaded as one row, a parameter may pass through shared memory. Only a backward pass's many rows repay that."""
    if segment.differs_by_head:
        rows = parameter.data + head.to(tl.int64) * parameter.head
    elif tiling.is_norm_backward and segment.head_columns == 0:
        rows = parameter.data
    else:
        rows = tl.broadcast_to(parameter.data, head.shape)
    return rows


@triton.jit
def load_parameter(
    parameter: "Strided",
    head: "tl.tensor",
    channels: "tl.tensor",
    mask: "tl.tensor",
    segment: tl.constexpr,
    tiling: tl.constexpr,
) -> "tl.tensor":
    pointers = channel_pointers(_rows_of(parameter, head, segment, tiling), parameter, channels, tiling)
    return tl.load(pointers, mask, other=0).to(tl.float32)


@triton.jit
def load_parameter_pairs(
    parameter: "Strided", head: "tl.tensor", interleaved: tl.constexpr, segment: tl.constexpr, tiling: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor]":
    everywhere = tl.full((1, 1), 1, tl.int1)
    x, y = load_pairs(_rows_of(parameter, head, segment, tiling), parameter, everywhere, interleaved, segment, tiling)
    return x, y


@triton.jit
def load_weights(
    operands: "Operands",
    head: "tl.tensor",
    channels: "tl.tensor",
    mask: "tl.tensor",
    segment: tl.constexpr,
    tiling: tl.constexpr,
) -> "tl.tensor":
    if segment.has_weight:
        weights = load_parameter(operands.weight, head, channels, mask, segment, tiling) + operands.norm.weight_offset
    else:
        weights = tl.full((1, 1), 1, tl.float32)
    return weights


@triton.jit
def load_weight_pairs(
    operands: "Operands", head: "tl.tensor", interleaved: tl.constexpr, segment: tl.constexpr, tiling: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor]":
    if segment.has_weight:
        x, y = load_parameter_pairs(operands.weight, head, interleaved, segment, tiling)
        x, y = x + operands.norm.weight_offset, y + operands.norm.weight_offset
    else:
        x, y = tl.full((1, 1), 1, tl.float32), tl.full((1, 1), 1, tl.float32)
    return x, y
