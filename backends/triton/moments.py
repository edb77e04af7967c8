"""A norm's mean and variance, added in an order that only the head's shape and rotation decide."""

import triton
import triton.language as tl

from .access import either, load_run, log2
from .arguments import Operands
from .heads import head_channels, rotates


@triton.constexpr_function
def _by_bits(rows: int, columns: int) -> list[int]:
    return [rows] + [2] * log2(columns)


@triton.jit
def _spread_sums(values: "tl.tensor") -> "tl.tensor":
    """The bits of each row's sum, in all of its columns.

    Neighbours are added in a tree, so neither the block's layout nor its padding changes a bit. The order of one
    `tl.sum` over more than two columns would follow the threads and the width of the loads.
    """
    levels: tl.constexpr = log2(values.shape[1])
    tree = tl.reshape(values, _by_bits(values.shape[0], values.shape[1]))
    sums = tree
    for level in tl.static_range(levels):
        sums = tl.sum(sums, levels - level, keep_dims=True)
    return tl.reshape(tl.broadcast_to(sums, tree.shape), values.shape).to(tl.int32, bitcast=True)


@triton.jit
def _row_sums(values: "tl.tensor", tiling: tl.constexpr) -> "tl.tensor":
    """[rows, 1]. Taken straight from the tree, they would give their layout to the heads that they multiply."""
    spread = _spread_sums(values)
    if tiling.interpreted:  # which would call `either` for each element
        spread = tl.max(spread, 1, keep_dims=True)
    return tl.reduce(spread, 1, either, keep_dims=True).to(tl.float32, bitcast=True)


@triton.jit
def mean_of(sums: "tl.tensor", exists: "tl.tensor", segment: tl.constexpr) -> "tl.tensor":
    """From each row's sum, [rows, 1], to the mean that its norm takes."""
    if segment.across_heads:  # the rows are one token's heads
        by_head = tl.reshape(tl.where(exists, sums, 0), (1, segment.rows))
        # This gather brings the sums into each warp. Else each level of the tree would go through shared memory.
        by_head = tl.gather(by_head, tl.arange(0, segment.rows)[None, :], 1)
        total = tl.max(_spread_sums(by_head)).to(tl.float32, bitcast=True)
        mean = tl.broadcast_to(total * (1.0 / (segment.heads * segment.width)), (segment.rows, 1))
    else:
        mean = sums * (1.0 / segment.width)
    return mean


@triton.jit
def _terms(
    values: "tl.tensor", mask: "tl.tensor", mean: "tl.tensor", power: tl.constexpr, segment: tl.constexpr
) -> "tl.tensor":
    """The values, or their deviations if those are to be squared. Those outside the mask are 0."""
    return tl.where(mask, values - mean, 0) if power == 2 and segment.centered else values


@triton.jit
def _sum_of(
    values: "tl.tensor",
    mask: "tl.tensor",
    mean: "tl.tensor",
    power: tl.constexpr,
    segment: tl.constexpr,
    tiling: tl.constexpr,
) -> "tl.tensor":
    terms = _terms(values.to(tl.float32), mask, mean, power, segment)
    return _row_sums(terms * terms if power == 2 else terms, tiling)


@triton.jit
def moment(
    values: "tuple[tl.tensor, ...]",
    sources: "tuple[tl.tensor, ...]",
    operands: "Operands",
    mean: "tl.tensor",
    power: tl.constexpr,
    segment: tl.constexpr,
    tiling: tl.constexpr,
) -> "tl.tensor":
    """The mean or the variance. `values` are x, y and the whole heads, and `sources` are for `load_run`."""
    x, y, whole = values
    rotary_stop: tl.constexpr = segment.rotary_offset + 2 * segment.pairs
    sums = tl.full((segment.rows, 1), 0, tl.float32)
    if segment.hadamard_first > 0:  # the source no longer holds the values
        if 2 * segment.pairs < segment.width:
            passes = (head_channels(segment) < segment.width) & ~rotates(head_channels(segment), segment)
            sums += _sum_of(tl.where(passes, whole, 0), passes, mean, power, segment, tiling)
    else:
        if segment.rotary_offset > 0:
            channels = tl.arange(0, segment.copy_block)[None, :]
            before = load_run(sources, channels, 0, segment.rotary_offset, operands, segment, tiling)
            sums += _sum_of(before, channels < segment.rotary_offset, mean, power, segment, tiling)
        if rotary_stop < segment.width:
            channels = rotary_stop + tl.arange(0, segment.copy_block)[None, :]
            after = load_run(sources, channels, rotary_stop, segment.width, operands, segment, tiling)
            sums += _sum_of(after, channels < segment.width, mean, power, segment, tiling)
    if segment.pairs > 0:
        is_pair = tl.arange(0, segment.pair_block)[None, :] < segment.pairs
        x, y = _terms(x, is_pair, mean, power, segment), _terms(y, is_pair, mean, power, segment)
        sums += _row_sums(tl.fma(x, x, y * y) if power == 2 else x + y, tiling)
    return mean_of(sums, sources[2], segment)
