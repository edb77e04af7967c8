"""The Triton kernel behind every op that reads no cache, and every gradient but a norm's.

Tokens are cut into tiles, so that a token's table row is still cached when its other tensors need
it. Within a tile each program serves a block of rows of one segment; a row is one token's head.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .access import (
    channel_pointers,
    find_rows,
    head_pointers,
    load_indices,
    load_pairs,
    load_scale,
    paged_slots,
    split_token,
    store,
)
from .angles import find_angles, find_position, rotate
from .arguments import Operands, Sizes, Strided, Table
from .codes import codes_of, over_scale
from .heads import head_elements, scale_pointers, store_head, with_pairs
from .norm import load_parameter, load_parameter_pairs, load_weight_pairs, load_weights, mean_of


@triton.jit
def _as_stored(values: "tl.tensor", scale: "tl.tensor", form: tl.constexpr) -> "tl.tensor":
    if form.has_scale:
        values = over_scale(values.to(tl.float32), scale, form)
    if form.is_quantized:
        values = codes_of(values.to(tl.float32), form)
    return values


@triton.jit
def _write(
    values: "tl.tensor",
    channels: "tl.tensor",
    in_head: "tl.tensor",
    operands: "Operands",
    targets: "tuple[tl.tensor, ...]",
    to_output: tl.constexpr,
    segment: tl.constexpr,
    tiling: tl.constexpr,
) -> None:
    output_form: tl.constexpr = segment.output_format
    cache_form: tl.constexpr = segment.cache_format
    output, exists, cache, is_stored, scale, output_scale = targets
    if to_output:
        results = _as_stored(values, output_scale, output_form)
        store(channel_pointers(output, operands.output, channels, tiling), results, exists & in_head, tiling)
    if segment.has_cache and not segment.stores_whole_heads:
        stored = _as_stored(values, scale, cache_form)
        store(channel_pointers(cache, operands.cache, channels, tiling), stored, is_stored & in_head, tiling)


@triton.jit
def _terms(
    values: "tl.tensor", mask: "tl.tensor", mean: "tl.tensor", power: tl.constexpr, segment: tl.constexpr
) -> "tl.tensor":
    """The values, or the squares of their deviations. Those outside the mask are 0."""
    if power == 2 and segment.centered:
        values = tl.where(mask, values - mean, 0)
    return values * values if power == 2 else values


@triton.jit
def _sum_run(
    first: tl.constexpr,
    stop: tl.constexpr,
    heads: "tl.tensor",
    operand: "Strided",
    exists: "tl.tensor",
    mean: "tl.tensor",
    power: tl.constexpr,
    segment: tl.constexpr,
    tiling: tl.constexpr,
) -> "tl.tensor":
    sums = tl.full((segment.rows,), 0, tl.float32)
    if first < stop:
        for start in range(first, stop, segment.copy_block):
            channels = start + tl.arange(0, segment.copy_block)[None, :]
            values = tl.load(channel_pointers(heads, operand, channels, tiling), exists & (channels < stop), other=0)
            sums += tl.sum(_terms(values.to(tl.float32), channels < stop, mean, power, segment), 1)
    return sums


@triton.jit
def _moment(
    x: "tl.tensor",
    y: "tl.tensor",
    sources: "tuple[tl.tensor, ...]",
    operands: "Operands",
    mean: "tl.tensor",
    power: tl.constexpr,
    segment: tl.constexpr,
    tiling: tl.constexpr,
) -> "tl.tensor":
    """The mean or the variance. x and y are the rotating channels, and the others are read for it."""
    front, source, exists = sources
    stop: tl.constexpr = segment.rotary_offset + 2 * segment.pairs
    sums = _sum_run(
        segment.front_width, segment.rotary_offset, source, operands.source, exists, mean, power, segment, tiling
    )
    sums += _sum_run(stop, segment.width, source, operands.source, exists, mean, power, segment, tiling)
    if segment.front_width > 0:
        sums += _sum_run(0, segment.front_width, front, operands.front, exists, mean, power, segment, tiling)
    if segment.pairs > 0:
        is_pair = tl.arange(0, segment.pair_block)[None, :] < segment.pairs
        sums += tl.sum(_terms(x, is_pair, mean, power, segment) + _terms(y, is_pair, mean, power, segment), 1)
    return mean_of(sums, exists, segment)


@triton.jit
def _unrotated(
    pointers: "tl.tensor",
    channels: "tl.tensor",
    masks: "tuple[tl.tensor, tl.tensor]",
    statistics: "tuple[tl.tensor, ...]",
    operands: "Operands",
    segment: tl.constexpr,
    tiling: tl.constexpr,
) -> "tl.tensor":
    """The results of channels that do not rotate. `masks` are those of the rows and of the channels."""
    head, mean, inverse_std = statistics
    values = tl.load(pointers, masks[0] & masks[1])
    if segment.has_norm:
        weights = load_weights(operands, head, channels, masks[1], segment, tiling)
        values = (values.to(tl.float32) - mean) * inverse_std * weights
    if segment.has_bias:
        values += load_parameter(operands.bias, head, channels, masks[1], segment, tiling)
    return values


@triton.jit
def _pass_through(
    first: tl.constexpr,
    stop: tl.constexpr,
    heads: "tl.tensor",
    operand: "Strided",
    statistics: "tuple[tl.tensor, ...]",
    operands: "Operands",
    targets: "tuple[tl.tensor, ...]",
    segment: tl.constexpr,
    tiling: tl.constexpr,
) -> None:
    if first < stop:
        for start in range(first, stop, segment.copy_block):
            channels = start + tl.arange(0, segment.copy_block)[None, :]
            in_run = channels < stop
            pointers = channel_pointers(heads, operand, channels, tiling)
            values = _unrotated(pointers, channels, (targets[1], in_run), statistics, operands, segment, tiling)
            to_output: tl.constexpr = segment.has_output and not segment.keeps_rest
            _write(values, channels, in_run, operands, targets, to_output, segment, tiling)


@triton.jit
def _serve(
    first_row: "tl.tensor",
    first_token: "tl.tensor",
    operands: "Operands",
    table: "Table",
    slots: "Any",
    sizes: "Sizes",
    faults: "tl.tensor",
    index: tl.constexpr,
    tiling: tl.constexpr,
) -> None:
    segment: tl.constexpr = tiling.segments[index]
    cache_form: tl.constexpr = segment.cache_format
    output_form: tl.constexpr = segment.output_format
    rotary_stop: tl.constexpr = segment.rotary_offset + 2 * segment.pairs
    rows = first_row + tl.arange(0, segment.rows)[:, None]
    if segment.across_heads:  # one token, whose indices and angles are found once
        token = tl.full((1, 1), 0, tl.int32) + first_token + first_row // segment.rows
        has_token = token < sizes.tokens
        head, exists = rows % segment.rows % segment.heads, rows % segment.rows < segment.heads
    else:
        token, head = first_token + rows // segment.heads, rows % segment.heads
        has_token = (rows < segment.tokens_per_tile * segment.heads) & (token < sizes.tokens)
        exists = has_token
    batch, sequence = split_token(token, sizes, tiling)
    tokens = (batch, sequence, has_token)
    source = head_pointers(operands.source, batch, sequence, head)
    front, output = source, source  # here and below, stand-ins for what the segment lacks
    if segment.front_width > 0:  # channels are counted from the front's first
        front = head_pointers(operands.front, batch, sequence, head)
        source -= segment.front_width * (1 if tiling.aligned else operands.source.channel)
    if segment.has_output:
        output = head_pointers(operands.output, batch, sequence, head)
    if tiling.overlaps_launches:  # the previous kernel may still run: touch no tensor before the wait
        gdc_wait()
        gdc_launch_dependents()

    # These loads do not depend on each other, so they are all issued before the first is used.
    x, y, scale, output_scale = exists, exists, exists, exists
    if segment.pairs > 0:
        x, y = load_pairs(source, operands.source, exists, tiling.reads_interleaved, segment, tiling)
        interleaved: tl.constexpr = tiling.writes_interleaved if segment.after_rotation else tiling.reads_interleaved
        if segment.has_norm:
            x_weight, y_weight = load_weight_pairs(operands, head, interleaved, segment, tiling)
        if segment.has_bias:
            x_bias, y_bias = load_parameter_pairs(operands.bias, head, interleaved, segment, tiling)
    if tiling.has_page_table:
        slot = paged_slots(slots, batch, sequence, has_token, sizes)
    elif tiling.has_slots:
        slot = load_indices(slots, batch, sequence, has_token, 0)
    if cache_form.has_scale:
        scale = load_scale(operands.scale, head, exists, 0, cache_form)
    if output_form.has_scale:
        output_scale = load_scale(operands.output_scale, head, exists, 0, output_form)
    position, is_bad = find_position(table, tokens, sizes, tiling)
    shows_nan = is_bad
    if tiling.has_slots:
        shows_nan |= slot >= sizes.slot_count
    if segment.pairs > 0:
        angles = find_angles(table, tokens, head, (position, shows_nan), sizes, segment, tiling)

    cache, is_stored = output, exists
    if segment.has_cache:
        is_live = (slot >= 0) & ~shows_nan
        place, is_stored = tl.where(is_live, slot, 0).to(tl.int32), is_live & exists
        page, row = place // sizes.page_size, place % sizes.page_size
        cache = head_pointers(operands.cache, page, row, head)
    targets = (output, exists, cache, is_stored, scale, output_scale)

    # Normalise and rotate.
    if segment.after_rotation:
        x, y = rotate(x, y, angles)
        is_pair = tl.arange(0, segment.pair_block)[None, :] < segment.pairs
        x, y = tl.where(is_pair, x, 0), tl.where(is_pair, y, 0)
    mean, inverse_std = tl.full((1, 1), 0, tl.float32), exists
    if segment.centered:
        mean = _moment(x, y, (front, source, exists), operands, mean, 1, segment, tiling)
    if segment.has_norm:
        variance = _moment(x, y, (front, source, exists), operands, mean, 2, segment, tiling)
        inverse_std = tl.math.rsqrt(variance + operands.norm.eps)
    if segment.pairs > 0:
        if segment.has_norm:
            x, y = (x - mean) * inverse_std * x_weight, (y - mean) * inverse_std * y_weight
        if segment.has_bias:
            x, y = x + x_bias, y + y_bias
        if not segment.after_rotation:
            x, y = rotate(x, y, angles)

    norm, own = (head, mean, inverse_std), operands.source
    if segment.stores_whole_heads:
        channels, in_head = head_elements(segment, 1)
        passes = in_head & ((channels < segment.rotary_offset) | (channels >= rotary_stop))
        pointers = channel_pointers(source, own, channels, tiling)
        whole = _unrotated(pointers, channels, (exists, passes), norm, operands, segment, tiling).to(tl.float32)
        if segment.pairs > 0:
            whole = with_pairs(whole, x, y, segment, tiling)
        end = (cache, scale_pointers(operands.coding, page, row, head, cache_form), is_stored)
        store_head(whole, end, scale, operands.cache, operands.coding, cache_form, segment, tiling, (scale, scale))

    # Write the rotated channels, and then the others.
    if segment.needs_barrier:
        tl.debug_barrier()
    if segment.pairs > 0:
        if tiling.writes_interleaved:
            channel = tl.arange(0, 2 * segment.pair_block)[None, :]
            values = tl.reshape(tl.join(x, y), (segment.rows, 2 * segment.pair_block))
            both, is_channel = segment.rotary_offset + channel, channel < 2 * segment.pairs
            _write(values, both, is_channel, operands, targets, segment.has_output, segment, tiling)
        else:
            pair = tl.arange(0, segment.pair_block)[None, :]
            first, is_pair = segment.rotary_offset + pair, pair < segment.pairs
            _write(x, first, is_pair, operands, targets, segment.has_output, segment, tiling)
            _write(y, first + segment.pairs, is_pair, operands, targets, segment.has_output, segment, tiling)
    if segment.copy_block > 0:
        if segment.front_width > 0:
            _pass_through(0, segment.front_width, front, operands.front, norm, operands, targets, segment, tiling)
        _pass_through(segment.front_width, segment.rotary_offset, source, own, norm, operands, targets, segment, tiling)
        _pass_through(rotary_stop, segment.width, source, own, norm, operands, targets, segment, tiling)

    if tiling.position_axes > 0:
        tl.store(faults + token * 0, 1, is_bad)
    if segment.has_cache:
        tl.store(faults + 1 + token * 0, 1, slot >= sizes.slot_count)


@triton.jit
def rope_kernel(
    segments: "tuple[Operands, ...]",
    table: "Table",
    slots: "Any",
    sizes: "Sizes",
    faults: "tl.tensor",
    tiling: tl.constexpr,
) -> None:
    for i in tl.static_range(len(segments)):
        first_row, first_token, has_rows = find_rows(sizes, i, tiling)
        if has_rows:
            _serve(first_row, first_token, segments[i], table, slots, sizes, faults, i, tiling)
