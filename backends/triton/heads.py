"""Whole heads in one block, for the formats that need them: group scales, fp4 and 5-D keys, and to read a cache.

The block's columns take the head's groups in turn, each padded to a power of two. A head without scales is one group.
`end` is a tuple of a tensor's pointers to each row's head, those to its group scales, and the rows to access.
"""

import triton
import triton.language as tl

from .access import channel_pointers, head_pointers, store
from .arguments import Coding, Strided
from .codes import codes_of, minifloat_codes, minifloat_values, over_scale, values_of
from .shifts import dithered


@triton.jit
def head_elements(segment: tl.constexpr, per_element: tl.constexpr) -> "tuple[tl.tensor, tl.tensor]":
    """Each column's element of the head, and whether it has one. With one channel to an element, those are channels."""
    block: tl.constexpr = segment.group_block // per_element
    width: tl.constexpr = segment.width // segment.groups // per_element
    columns = tl.arange(0, segment.groups_block * block)[None, :]
    if block == width:
        elements, in_head = columns, columns < segment.groups * width
    else:
        elements = columns // block * width + columns % block
        in_head = (columns % block < width) & (columns < segment.groups * block)
    return elements, in_head


@triton.jit
def _picked(block: "tl.tensor", columns: "tl.tensor", is_wanted: "tl.tensor") -> "tl.tensor":
    return tl.gather(block, tl.broadcast_to(tl.where(is_wanted, columns, 0), (block.shape[0], columns.shape[1])), 1)


@triton.jit
def pairs_of(values: "tl.tensor", segment: tl.constexpr, tiling: tl.constexpr) -> "tuple[tl.tensor, tl.tensor]":
    """The two members of each rotating pair."""
    if segment.pairs_fill_block and not tiling.reads_interleaved:  # a gather would go through shared memory
        x, y = tl.split(tl.permute(tl.reshape(values, (segment.rows, 2, segment.pairs)), (0, 2, 1)))
    else:
        width: tl.constexpr = segment.width // segment.groups
        pair = tl.arange(0, segment.pair_block)[None, :]
        first = segment.rotary_offset + (2 * pair if tiling.reads_interleaved else pair)
        second = first + (1 if tiling.reads_interleaved else segment.pairs)
        x = _picked(values, first // width * segment.group_block + first % width, pair < segment.pairs)
        y = _picked(values, second // width * segment.group_block + second % width, pair < segment.pairs)
    return x, y


@triton.jit
def with_pairs(
    values: "tl.tensor", x: "tl.tensor", y: "tl.tensor", segment: tl.constexpr, tiling: tl.constexpr
) -> "tl.tensor":
    """The head with these as its rotated channels."""
    if segment.pairs_fill_block and not tiling.writes_interleaved:
        return tl.reshape(tl.permute(tl.join(x, y), (0, 2, 1)), values.shape)
    place = head_elements(segment, 1)[0] - segment.rotary_offset
    rotates = (place >= 0) & (place < 2 * segment.pairs)
    width: tl.constexpr = 2 * segment.pair_block
    both = tl.reshape(tl.join(x, y), (segment.rows, width))
    if width < values.shape[1]:  # Triton 3.6 fails to compile a gather from a narrower block
        both = tl.reshape(
            tl.broadcast_to(both[:, None, :], (segment.rows, values.shape[1] // width, width)), values.shape
        )
    columns = place if tiling.writes_interleaved else place % segment.pairs * 2 + place // segment.pairs
    return tl.where(rotates, _picked(both, columns, rotates), values)


@triton.jit
def scale_pointers(
    coding: "Coding", outer: "tl.tensor", inner: "tl.tensor", head: "tl.tensor", form: tl.constexpr
) -> "tl.tensor":
    return head_pointers(coding.group_scales, outer, inner, head) if form.has_group_scales else head


@triton.jit
def element_pointers(
    end: "tuple[tl.tensor, ...]",
    operand: "Strided",
    coding: "Coding",
    form: tl.constexpr,
    segment: tl.constexpr,
    tiling: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor]":
    """And their mask."""
    elements, in_head = head_elements(segment, form.per_element)
    heads = end[0]
    if form.run_elements > 0:
        heads += (elements // form.run_elements).to(tl.int64) * coding.run
        elements %= form.run_elements
    return channel_pointers(heads, operand, elements, tiling), end[2] & in_head


@triton.jit
def group_pointers(
    end: "tuple[tl.tensor, ...]", coding: "Coding", segment: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor]":
    """To the group scales, and their mask."""
    groups = tl.arange(0, segment.groups_block)[None, :]
    return end[1] + groups.to(tl.int64) * coding.group_scales.channel, end[2] & (groups < segment.groups)


@triton.jit
def _in_groups(values: "tl.tensor", segment: tl.constexpr) -> "tl.tensor":
    return tl.reshape(values, (segment.rows, segment.groups_block, segment.group_block))


@triton.jit
def _divisors(scales: "tl.tensor", scale: "tl.tensor", form: tl.constexpr) -> "tl.tensor":
    """[rows, groups], from the stored scales."""
    e4m3: tl.constexpr = form.e4m3
    if form.has_e8m0_scales:
        bits = tl.where(scales == 0xFF, 0x7FFFFFFF, tl.maximum(scales.to(tl.int32) << 23, 1 << 22))
        divisors = bits.to(tl.float32, bitcast=True)
    elif form.has_e4m3_scales:
        divisors = minifloat_values(scales, e4m3)
        if form.has_scale:
            divisors *= scale
    else:
        divisors = scales
    return divisors


@triton.jit
def _amax(values: "tl.tensor", segment: tl.constexpr) -> "tl.tensor":
    """Of each group, NaN aside."""
    magnitudes = tl.where(head_elements(segment, 1)[1] & (values == values), tl.abs(values), 0.0)
    return tl.max(_in_groups(magnitudes, segment), 2)


@triton.jit
def _shifted_scales(
    earlier: "tl.tensor", amax: "tl.tensor", scale: "tl.tensor", coding: "Coding", form: tl.constexpr
) -> "tl.tensor":
    fits = amax <= tl.abs(_divisors(earlier, scale, form)) * form.code_limit
    power_of_two: tl.constexpr = form.power_of_two or not form.is_dithered
    return tl.where(fits, earlier, _found_scales(amax, scale, coding, power_of_two, form))


@triton.jit
def _found_scales(
    amax: "tl.tensor", scale: "tl.tensor", coding: "Coding", power_of_two: tl.constexpr, form: tl.constexpr
) -> "tl.tensor":
    e4m3: tl.constexpr = form.e4m3
    amax = tl.minimum(amax, 3.4028234663852886e38)
    scales = tl.maximum(tl.math.div_rn(amax, tl.full(amax.shape, form.largest_code, tl.float32)), coding.min_scale)
    if power_of_two:
        scales = ((scales.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    if form.has_e4m3_scales and form.has_scale:
        scales = tl.math.div_rn(scales, tl.broadcast_to(scale, scales.shape))
    if form.has_e8m0_scales:
        stored = (scales.to(tl.int32, bitcast=True) >> 23).to(tl.uint8)
    elif form.has_e4m3_scales:
        stored = minifloat_codes(scales, e4m3)
    else:
        stored = scales
    return stored


@triton.jit
def decoded(
    elements: "tl.tensor", scales: "tl.tensor", scale: "tl.tensor", form: tl.constexpr, segment: tl.constexpr
) -> "tl.tensor":
    shape: tl.constexpr = (segment.rows, segment.groups_block * segment.group_block)
    if form.per_element == 2:
        elements = tl.reshape(tl.join(elements & 0xF, elements >> 4), shape)
    values = values_of(elements, form) if form.is_quantized else elements.to(tl.float32)
    if form.has_group_scales:
        values = tl.reshape(_in_groups(values, segment) * _divisors(scales, scale, form)[:, :, None], shape)
    elif form.has_scale:
        values *= scale
    return values


@triton.jit
def _quotients(values: "tl.tensor", divisors: "tl.tensor", form: tl.constexpr, tiling: tl.constexpr) -> "tl.tensor":
    """A dither leaves no tie to get right."""
    return values * (1.0 / divisors) if tiling.is_shift and form.is_dithered else over_scale(values, divisors, form)


@triton.jit
def store_head(
    values: "tl.tensor",
    end: "tuple[tl.tensor, ...]",
    scale: "tl.tensor",
    operand: "Strided",
    coding: "Coding",
    form: tl.constexpr,
    segment: tl.constexpr,
    tiling: tl.constexpr,
    unshifted: "tuple[tl.tensor, ...]",
) -> None:
    """`unshifted` matters only in a shift. It holds the heads' dither, and their earlier scales."""
    if form.has_group_scales:
        if tiling.is_shift:
            scales = _shifted_scales(unshifted[1], _amax(values, segment), scale, coding, form)
        else:
            scales = _found_scales(_amax(values, segment), scale, coding, form.power_of_two, form)
        to_scales, is_group = group_pointers(end, coding, segment)
        tl.store(to_scales, scales, is_group)
        divisors = _divisors(scales, scale, form)[:, :, None]
        quotients = _quotients(_in_groups(values, segment), divisors, form, tiling)
        values = tl.reshape(tl.where(divisors == 0, 0.0, quotients), values.shape)
    elif form.has_scale:
        values = _quotients(values, scale, form, tiling)
    if tiling.is_shift and form.is_dithered:
        values = dithered(values, unshifted[0], head_elements(segment, 1)[0], form)
    if form.is_quantized:
        values = codes_of(values, form)
    if form.per_element == 2:
        low, high = tl.split(tl.reshape(values, (segment.rows, segment.groups_block * segment.group_block // 2, 2)))
        values = low | (high << 4)
    pointers, mask = element_pointers(end, operand, coding, form, segment, tiling)
    store(pointers, values, mask, tiling)
