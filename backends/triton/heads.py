"""Whole heads in one block: for group scales, fp4, 5-D keys and the Hadamard transform, and to read a cache.

The block has a column for each channel, and then padding.
`end` is a tuple of a tensor's pointers to each row's head, those to its group scales, and the rows to access.
"""

import triton
import triton.language as tl

from .access import channel_pointers, head_pointers, store
from .arguments import Coding, Strided


@triton.jit
def head_channels(segment: tl.constexpr) -> "tl.tensor":
    return tl.arange(0, segment.head_columns)[None, :]


@triton.jit
def rotates(channels: "tl.tensor", segment: tl.constexpr) -> "tl.tensor":
    return (channels >= segment.rotary_offset) & (channels < segment.rotary_offset + 2 * segment.pairs)


@triton.jit
def picked(block: "tl.tensor", columns: "tl.tensor", is_wanted: "tl.tensor") -> "tl.tensor":
    return tl.gather(block, tl.broadcast_to(tl.where(is_wanted, columns, 0), (block.shape[0], columns.shape[1])), 1)


@triton.jit
def _members(block: "tl.tensor", interleaved: tl.constexpr) -> "tuple[tl.tensor, tl.tensor]":
    """The even and the odd columns, or the two halves."""
    if interleaved:
        first, second = tl.split(tl.reshape(block, (block.shape[0], block.shape[1] // 2, 2)))
    else:
        first, second = tl.split(tl.permute(tl.reshape(block, (block.shape[0], 2, block.shape[1] // 2)), (0, 2, 1)))
    return first, second


@triton.jit
def _joined(first: "tl.tensor", second: "tl.tensor", interleaved: tl.constexpr) -> "tl.tensor":
    """Undoes `_members`."""
    both = tl.join(first, second)
    if not interleaved:
        both = tl.permute(both, (0, 2, 1))
    return tl.reshape(both, (first.shape[0], 2 * first.shape[1]))


@triton.jit
def pairs_of(values: "tl.tensor", interleaved: tl.constexpr, segment: tl.constexpr) -> "tuple[tl.tensor, tl.tensor]":
    """The two members of each rotating pair. Columns without a pair hold 0."""
    if segment.pairs_fill_block:  # a gather would go through shared memory
        x, y = _members(values, interleaved)
    else:
        pair = tl.arange(0, segment.pair_block)[None, :]
        first, is_pair = segment.rotary_offset + (2 * pair if interleaved else pair), pair < segment.pairs
        x = tl.where(is_pair, picked(values, first, is_pair), 0.0)
        y = tl.where(is_pair, picked(values, first + (1 if interleaved else segment.pairs), is_pair), 0.0)
    return x, y


@triton.jit
def with_pairs(
    values: "tl.tensor", x: "tl.tensor", y: "tl.tensor", interleaved: tl.constexpr, segment: tl.constexpr
) -> "tl.tensor":
    """The head with these as its rotated channels."""
    both = _joined(x, y, interleaved)
    if not segment.pairs_fill_block:
        width: tl.constexpr = 2 * segment.pair_block
        shape: tl.constexpr = (segment.rows, segment.head_columns)
        channels = head_channels(segment)
        both = tl.reshape(
            tl.broadcast_to(both[:, None, :], (segment.rows, segment.head_columns // width, width)), shape
        )
        if segment.pairs < segment.pair_block or segment.rotary_offset % width > 0:  # else a copy lies in their place
            place = channels - segment.rotary_offset
            columns = place if interleaved else place // segment.pairs * segment.pair_block + place % segment.pairs
            both = picked(both, columns, rotates(channels, segment))
        both = tl.where(rotates(channels, segment), both, values)
    return both


@triton.jit
def scale_pointers(
    coding: "Coding", outer: "tl.tensor", inner: "tl.tensor", head: "tl.tensor", form: tl.constexpr
) -> "tl.tensor":
    return head_pointers(coding.group_scales, outer, inner, head) if form.has_group_scales else head


@triton.jit
def later_heads(
    end: "tuple[tl.tensor, ...]", ahead: "tl.tensor", operand: "Strided", coding: "Coding", form: tl.constexpr
) -> "tuple[tl.tensor, ...]":
    """The same end, so many heads further on."""
    scales = end[1] + ahead * coding.group_scales.head if form.has_group_scales else end[1]
    return end[0] + ahead * operand.head, scales, end[2]


@triton.jit
def _part_pointers(
    end: "tuple[tl.tensor, ...]",
    operand: "Strided",
    coding: "Coding",
    part: tl.constexpr,
    form: tl.constexpr,
    segment: tl.constexpr,
    tiling: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor]":
    """To the elements of one of the block's `parts`, and their mask."""
    count: tl.constexpr = segment.head_columns // segment.parts // form.per_element
    elements = part * count + tl.arange(0, count)[None, :]
    heads, mask = end[0], end[2] & (elements < segment.width // form.per_element)
    if form.run_elements > 0:
        heads += (elements // form.run_elements).to(tl.int64) * coding.run
        elements %= form.run_elements
    return channel_pointers(heads, operand, elements, tiling), mask


@triton.jit
def load_elements(
    end: "tuple[tl.tensor, ...]",
    operand: "Strided",
    coding: "Coding",
    form: tl.constexpr,
    segment: tl.constexpr,
    tiling: tl.constexpr,
) -> "tl.tensor":
    """Loaded in two halves, a block has both members of a pair in one thread, and fewer threads to a head."""
    pointers, mask = _part_pointers(end, operand, coding, 0, form, segment, tiling)
    elements = tl.load(pointers, mask, other=0)
    if segment.parts == 2:
        pointers, mask = _part_pointers(end, operand, coding, 1, form, segment, tiling)
        elements = _joined(elements, tl.load(pointers, mask, other=0), False)
    return elements


@triton.jit
def store_elements(
    elements: "tl.tensor",
    end: "tuple[tl.tensor, ...]",
    operand: "Strided",
    coding: "Coding",
    form: tl.constexpr,
    segment: tl.constexpr,
    tiling: tl.constexpr,
) -> None:
    parts = _members(elements, False) if segment.parts == 2 else (elements,)
    for part in tl.static_range(len(parts)):
        pointers, mask = _part_pointers(end, operand, coding, part, form, segment, tiling)
        store(pointers, parts[part], mask, tiling)
