"""From the values of a block of whole heads to their codes and scales, and back. `heads.py` has the block."""

import triton
import triton.language as tl

from .access import either
from .arguments import Coding, Strided
from .codes import codes_of, over_scale, values_of
from .heads import head_channels, picked, store_elements
from .shifts import dithered


@triton.jit
def _group_pointers(
    end: "tuple[tl.tensor, ...]", coding: "Coding", segment: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor]":
    """To the group scales, and their mask."""
    groups = tl.arange(0, segment.groups_block)[None, :]
    return end[1] + groups.to(tl.int64) * coding.group_scales.channel, end[2] & (groups < segment.groups)


@triton.jit
def load_group_scales(
    elements: "tl.tensor",
    end: "tuple[tl.tensor, ...]",
    coding: "Coding",
    form: tl.constexpr,
    segment: tl.constexpr,
    tiling: tl.constexpr,
) -> "tl.tensor":
    """Triton's own access would have a layout of its own, and pass the scales through shared memory. PTX has none."""
    pointers, mask = _group_pointers(end, coding, segment)
    if tiling.is_nvidia:
        # An input that the PTX never reads gives it the layout of the elements.
        by_group = tl.reshape(elements, (segment.rows, segment.groups_block, elements.shape[1] // segment.groups_block))
        inputs = [pointers.to(tl.int64), mask.to(tl.int32), tl.reduce(by_group.to(tl.int32), 2, either)]
        bits = tl.inline_asm_elementwise(form.scale_load, "=r,l,r,r", inputs, tl.int32, is_pure=False, pack=1)
        scales = bits.to(tl.uint8) if form.scale_bytes == 1 else bits.to(tl.float32, bitcast=True)
    else:
        scales = tl.load(pointers, mask, other=0)
    return scales


@triton.jit
def store_group_scales(
    scales: "tl.tensor",
    end: "tuple[tl.tensor, ...]",
    coding: "Coding",
    form: tl.constexpr,
    segment: tl.constexpr,
    tiling: tl.constexpr,
) -> None:
    pointers, mask = _group_pointers(end, coding, segment)
    if tiling.is_nvidia:
        bits = scales.to(tl.int32) if form.scale_bytes == 1 else scales.to(tl.int32, bitcast=True)
        inputs = [pointers.to(tl.int64), mask.to(tl.int32), bits]
        tl.inline_asm_elementwise(form.scale_store, "=r,l,r,r", inputs, tl.int32, is_pure=False, pack=1)
    else:
        tl.store(pointers, scales, mask)


@triton.jit
def _by_channel(divisors: "tl.tensor", segment: tl.constexpr) -> "tl.tensor":
    """From a column for each group to one for each channel."""
    block: tl.constexpr = segment.head_columns // segment.groups_block
    width: tl.constexpr = segment.width // segment.groups
    spread = tl.broadcast_to(divisors[:, :, None], (segment.rows, segment.groups_block, block))
    divisors = tl.reshape(spread, (segment.rows, segment.head_columns))
    if segment.groups > 1 and width < block:
        channels = head_channels(segment)
        divisors = picked(divisors, channels // width * block, channels < segment.width)
    return divisors


@triton.jit
def _amax(values: "tl.tensor", segment: tl.constexpr, tiling: tl.constexpr) -> "tl.tensor":
    """Of each group, NaN aside."""
    block: tl.constexpr = segment.head_columns // segment.groups_block
    width: tl.constexpr = segment.width // segment.groups
    columns = head_channels(segment)
    if width < block:  # pad each group to a power of two
        in_group = (columns % block < width) & (columns < segment.groups * block)
        if segment.groups > 1:
            values = picked(values, columns // block * width + columns % block, in_group)
        values = tl.where(in_group, values, 0.0)
    if not tiling.is_nvidia:  # whose own maximum passes over every NaN
        values = tl.where(values == values, values, 0.0)
    return tl.maximum(tl.max(tl.reshape(tl.abs(values), (segment.rows, segment.groups_block, block)), 2), 0.0)


@triton.jit
def _divisors(scales: "tl.tensor", scale: "tl.tensor", form: tl.constexpr) -> "tl.tensor":
    """[rows, groups], from the stored scales."""
    e4m3: tl.constexpr = form.of_scales
    if form.has_e8m0_scales:
        bits = tl.where(scales == 0xFF, 0x7FFFFFFF, tl.maximum(scales.to(tl.int32) << 23, 1 << 22))
        divisors = bits.to(tl.float32, bitcast=True)
    elif form.has_e4m3_scales:
        divisors = values_of(scales, e4m3)
        if form.has_scale:
            divisors *= scale
    else:
        divisors = scales
    return divisors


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
    e4m3: tl.constexpr = form.of_scales
    amax = tl.minimum(amax, 3.4028234663852886e38)
    scales = tl.maximum(tl.math.div_rn(amax, tl.full(amax.shape, form.largest_code, tl.float32)), coding.min_scale)
    if power_of_two:
        scales = ((scales.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    if form.has_e4m3_scales and form.has_scale:
        scales = tl.math.div_rn(scales, tl.broadcast_to(scale, scales.shape))
    if form.has_e8m0_scales:
        stored = (scales.to(tl.int32, bitcast=True) >> 23).to(tl.uint8)
    elif form.has_e4m3_scales:
        stored = codes_of(scales, e4m3)
    else:
        stored = scales
    return stored


@triton.jit
def decoded(
    elements: "tl.tensor", scales: "tl.tensor", scale: "tl.tensor", form: tl.constexpr, segment: tl.constexpr
) -> "tl.tensor":
    values = values_of(elements, form) if form.is_quantized else elements.to(tl.float32)
    if form.has_group_scales:
        values *= _by_channel(_divisors(scales, scale, form), segment)
    elif form.has_scale:
        values *= scale
    return values


@triton.jit
def _quotients(values: "tl.tensor", divisors: "tl.tensor", form: tl.constexpr, tiling: tl.constexpr) -> "tl.tensor":
    """A dither leaves no tie to get right."""
    return values * (1.0 / divisors) if tiling.is_shift and form.is_dithered else over_scale(values, divisors, tiling)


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
        amax = _amax(values, segment, tiling)
        if tiling.is_shift:
            scales = _shifted_scales(unshifted[1], amax, scale, coding, form)
        else:
            scales = _found_scales(amax, scale, coding, form.power_of_two, form)
        store_group_scales(scales, end, coding, form, segment, tiling)
        divisors = _divisors(scales, scale, form)
        # A slot that was never written keeps its scale of 0, and its zeros.
        if tiling.is_shift and form.scale_bytes == 4:
            divisors = tl.where(divisors == 0, 1.0, divisors)
        divisors = _by_channel(divisors, segment)
        values = _quotients(values, divisors, form, tiling)
        if form.has_e4m3_scales:  # no other scale that is found can be 0
            values = tl.where(divisors == 0, 0.0, values)
    elif form.has_scale:
        values = _quotients(values, scale, form, tiling)
    if tiling.is_shift and form.is_dithered:
        values = dithered(values, unshifted[0], head_channels(segment), form)
    if form.is_quantized:
        values = codes_of(values, form)
    store_elements(values, end, operand, coding, form, segment, tiling)
