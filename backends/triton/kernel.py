"""The Triton kernel behind every op that reads no cache, and every gradient but a norm's.

Tokens are cut into tiles, so that a token's table row is still cached when its other tensors need
it. Within a tile each program serves a block of rows of one segment; a row is one token's head,
or a few of its heads in turn.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .access import (
    channel_pointers,
    find_rows,
    find_turns,
    head_pointers,
    load_indices,
    load_pairs,
    load_run,
    load_scale,
    page_and_row,
    paged_slots,
    split_token,
    store,
)
from .angles import find_angles, find_position, rotate
from .arguments import Operands, Sizes, Strided, Table
from .codes import codes_of, over_scale
from .hadamard import transformed
from .heads import head_channels, later_heads, load_elements, pairs_of, scale_pointers, with_pairs
from .moments import moment
from .norm import load_parameter, load_parameter_pairs, load_weight_pairs, load_weights
from .scales import store_head


@triton.jit
def _load_heads(
    source: "tl.tensor",
    front: "tl.tensor",
    exists: "tl.tensor",
    operands: "Operands",
    segment: tl.constexpr,
    tiling: tl.constexpr,
) -> "tuple[tl.tensor, ...]":
    """x, y, and the whole heads unless those two fill them."""
    source_form: tl.constexpr = segment.source_format
    stand_in = tl.full((), 0, tl.float32)
    x, y, whole = stand_in, stand_in, stand_in
    if segment.pairs > 0:
        x, y = load_pairs(source, operands.source, exists, tiling.reads_interleaved, segment, tiling)
    if segment.head_columns > 0 and not segment.pairs_fill_block:
        if segment.parts == 2:
            whole = load_elements((source, source, exists), operands.source, (), source_form, segment, tiling)
        else:
            sources = (front, source, exists)
            whole = load_run(sources, head_channels(segment), 0, segment.width, operands, segment, tiling)
    return x, y, whole.to(tl.float32)


@triton.jit
def _load_scales(
    head: "tl.tensor", exists: "tl.tensor", operands: "Operands", segment: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor]":
    """The fixed scales of the output and of the cache."""
    output_form: tl.constexpr = segment.output_format
    cache_form: tl.constexpr = segment.cache_format
    output_scale, scale = exists, exists  # stand-ins
    if output_form.has_scale:
        output_scale = load_scale(operands.output_scale, head, exists, 0, output_form)
    if cache_form.has_scale:
        scale = load_scale(operands.scale, head, exists, 0, cache_form)
    return output_scale, scale


@triton.jit
def _unrotated(
    values: "tl.tensor",
    channels: "tl.tensor",
    in_head: "tl.tensor",
    statistics: "tuple[tl.tensor, ...]",
    operands: "Operands",
    segment: tl.constexpr,
    tiling: tl.constexpr,
) -> "tl.tensor":
    """The results of channels that do not rotate."""
    head, mean, inverse_std, factor = statistics
    if segment.has_norm:
        weights = load_weights(operands, head, channels, in_head, segment, tiling)
        values = (values.to(tl.float32) - mean) * inverse_std * weights
    if segment.has_bias:
        values += load_parameter(operands.bias, head, channels, in_head, segment, tiling)
    if segment.has_factor:
        values = values.to(tl.float32) * factor
    return values


@triton.jit
def _write_to(
    sink: "tuple[Any, ...]",
    operand: "Strided",
    values: "tl.tensor",
    channels: "tl.tensor",
    in_head: "tl.tensor",
    form: tl.constexpr,
    tiling: tl.constexpr,
) -> None:
    end, scale = sink
    if form.has_scale:
        values = over_scale(values.to(tl.float32), scale, tiling)
    if form.is_quantized:
        values = codes_of(values.to(tl.float32), form)
    store(channel_pointers(end[0], operand, channels, tiling), values, end[2] & in_head, tiling)


@triton.jit
def _write(
    values: "tl.tensor",
    channels: "tl.tensor",
    in_head: "tl.tensor",
    operands: "Operands",
    sinks: "tuple[Any, ...]",
    to_output: tl.constexpr,
    segment: tl.constexpr,
    tiling: tl.constexpr,
) -> None:
    """To the sinks that do not take whole heads."""
    output_form: tl.constexpr = segment.output_format
    cache_form: tl.constexpr = segment.cache_format
    if to_output and not output_form.takes_whole_heads:
        _write_to(sinks[0], operands.output, values, channels, in_head, output_form, tiling)
    if segment.has_cache and not cache_form.takes_whole_heads:
        _write_to(sinks[1], operands.cache, values, channels, in_head, cache_form, tiling)


@triton.jit
def _pass_through(
    first: tl.constexpr,
    stop: tl.constexpr,
    sources: "tuple[tl.tensor, ...]",
    statistics: "tuple[tl.tensor, ...]",
    operands: "Operands",
    sinks: "tuple[Any, ...]",
    segment: tl.constexpr,
    tiling: tl.constexpr,
) -> None:
    if first < stop:
        for start in range(first, stop, segment.copy_block):
            channels = start + tl.arange(0, segment.copy_block)[None, :]
            values = load_run(sources, channels, first, stop, operands, segment, tiling)
            values = _unrotated(values, channels, channels < stop, statistics, operands, segment, tiling)
            to_output: tl.constexpr = segment.has_output and not segment.keeps_rest
            _write(values, channels, channels < stop, operands, sinks, to_output, segment, tiling)


@triton.jit
def _serve_heads(
    loaded: "tuple[tl.tensor, ...]",
    fixed_scales: "tuple[tl.tensor, tl.tensor]",
    ahead: "tl.tensor",
    first_turn: "tuple[Any, ...]",
    shared: "tuple[Any, ...]",
    operands: "Operands",
    segment: tl.constexpr,
    tiling: tl.constexpr,
) -> None:
    """One turn, whose heads are so many `ahead` of the first turn's. `shared` is the same in every turn."""
    output_form: tl.constexpr = segment.output_format
    cache_form: tl.constexpr = segment.cache_format
    rotary_stop: tl.constexpr = segment.rotary_offset + 2 * segment.pairs
    x, y, whole = loaded
    output_scale, scale = fixed_scales
    head, sources, output, cache = first_turn
    angles, weights, biases, factor = shared
    front, source, exists = sources
    head, sources = head + ahead, (front, source + ahead * operands.source.head, exists)
    if segment.hadamard_first > 0:
        if segment.pairs_fill_block:
            whole = with_pairs(whole, x, y, tiling.reads_interleaved, segment)
        whole = transformed(whole, segment.hadamard_first)
        x, y = pairs_of(whole, tiling.reads_interleaved, segment)

    # Normalise and rotate.
    if segment.after_rotation:
        x, y = rotate(x, y, angles)
        is_pair = tl.arange(0, segment.pair_block)[None, :] < segment.pairs
        x, y = tl.where(is_pair, x, 0), tl.where(is_pair, y, 0)
    mean, inverse_std = tl.full((1, 1), 0, tl.float32), exists
    if segment.centered:
        mean = moment((x, y, whole), sources, operands, mean, 1, segment, tiling)
    if segment.has_norm:
        variance = moment((x, y, whole), sources, operands, mean, 2, segment, tiling)
        inverse_std = tl.math.rsqrt(variance + operands.norm.eps)
    if segment.pairs > 0:
        if segment.has_norm:
            x, y = (x - mean) * inverse_std * weights[0], (y - mean) * inverse_std * weights[1]
        if segment.has_bias:
            x, y = x + biases[0], y + biases[1]
        if not segment.after_rotation:
            x, y = rotate(x, y, angles)
        if segment.has_factor:
            x, y = x * factor, y * factor
    statistics = (head, mean, inverse_std, factor)
    if segment.head_columns > 0:
        if not segment.pairs_fill_block:
            channels = head_channels(segment)
            whole = _unrotated(whole, channels, channels < segment.width, statistics, operands, segment, tiling)
        if segment.pairs > 0:
            whole = with_pairs(whole, x, y, tiling.writes_interleaved, segment)
        if segment.hadamard_last > 0:
            whole = transformed(whole, segment.hadamard_last)

    # Write whole heads to the sinks that need them.
    if segment.has_output:
        output = later_heads(output, ahead, operands.output, operands.output_coding, output_form)
    if segment.has_cache:
        cache = later_heads(cache, ahead, operands.cache, operands.coding, cache_form)
    if segment.needs_barrier:
        tl.debug_barrier()
    if output_form.takes_whole_heads:
        store_head(
            whole, output, output_scale, operands.output, operands.output_coding, output_form, segment, tiling, ()
        )
    if cache_form.takes_whole_heads:
        store_head(whole, cache, scale, operands.cache, operands.coding, cache_form, segment, tiling, ())

    # To the others, write the rotated channels, and then the rest.
    sinks = ((output, output_scale), (cache, scale))
    if segment.pairs > 0:
        if tiling.writes_interleaved:
            channel = tl.arange(0, 2 * segment.pair_block)[None, :]
            values = tl.reshape(tl.join(x, y), (segment.rows, 2 * segment.pair_block))
            both, is_channel = segment.rotary_offset + channel, channel < 2 * segment.pairs
            _write(values, both, is_channel, operands, sinks, segment.has_output, segment, tiling)
        else:
            pair = tl.arange(0, segment.pair_block)[None, :]
            first, is_pair = segment.rotary_offset + pair, pair < segment.pairs
            _write(x, first, is_pair, operands, sinks, segment.has_output, segment, tiling)
            _write(y, first + segment.pairs, is_pair, operands, sinks, segment.has_output, segment, tiling)
    if segment.passes_through:
        _pass_through(0, segment.front_width, sources, statistics, operands, sinks, segment, tiling)
        _pass_through(segment.front_width, segment.rotary_offset, sources, statistics, operands, sinks, segment, tiling)
        _pass_through(rotary_stop, segment.width, sources, statistics, operands, sinks, segment, tiling)


@triton.jit
def _serve(
    first_row: "tl.tensor",
    first_token: "tl.tensor",
    turns: "tuple[tl.tensor, tl.tensor]",
    operands: "Operands",
    table: "Table",
    slots: "Any",
    sizes: "Sizes",
    faults: "tl.tensor",
    index: tl.constexpr,
    tiling: tl.constexpr,
) -> None:
    segment: tl.constexpr = tiling.segments[index]
    output_form: tl.constexpr = segment.output_format
    cache_form: tl.constexpr = segment.cache_format
    rows = first_row + tl.arange(0, segment.rows)[:, None]
    if segment.across_heads:  # one token, whose indices and angles are found once
        token = tl.full((1, 1), 0, tl.int32) + first_token + first_row // segment.rows
        has_token = token < sizes.tokens
        head, exists = rows % segment.rows % segment.heads, rows % segment.rows < segment.heads
    else:
        token, head = first_token + rows // segment.rows_per_token, rows % segment.rows_per_token
        has_token = (rows < segment.tokens_per_tile * segment.rows_per_token) & (token < sizes.tokens)
        exists = has_token
    batch, sequence = split_token(token, sizes, tiling)
    tokens = (batch, sequence, has_token)
    source = head_pointers(operands.source, batch, sequence, head)
    front, output, cache = source, tokens, tokens  # here and below, stand-ins for what the segment lacks
    if segment.front_width > 0:  # channels are counted from the front's first
        front = head_pointers(operands.front, batch, sequence, head)
        source -= segment.front_width * (1 if tiling.aligned else operands.source.channel)
    if segment.has_output:
        scales = scale_pointers(operands.output_coding, batch, sequence, head, output_form)
        output = (head_pointers(operands.output, batch, sequence, head), scales, exists)
    if tiling.overlaps_launches:  # the previous kernel may still run: touch no tensor before the wait
        gdc_wait()
        gdc_launch_dependents()

    # These loads do not depend on each other, so they are all issued before the first is used.
    ahead = turns[0] * segment.rows_per_token if segment.turns > 1 else 0
    loaded = _load_heads(source + ahead * operands.source.head, front, exists, operands, segment, tiling)
    angles, weights, biases, factor = tokens, tokens, tokens, exists
    interleaved: tl.constexpr = tiling.writes_interleaved if segment.after_rotation else tiling.reads_interleaved
    if segment.pairs > 0 and segment.has_norm:
        weights = load_weight_pairs(operands, head, interleaved, segment, tiling)
    if segment.pairs > 0 and segment.has_bias:
        biases = load_parameter_pairs(operands.bias, head, interleaved, segment, tiling)
    if segment.has_factor:
        factor = load_indices(operands.factor, batch, sequence, has_token, 0)
    if tiling.has_page_table:
        slot = paged_slots(slots, batch, sequence, has_token, sizes)
    elif tiling.has_slots:
        slot = load_indices(slots, batch, sequence, has_token, 0)
        if tiling.reserved_slot >= 0:
            slot = tl.where(slot == tiling.reserved_slot, -1, slot)
    fixed_scales = _load_scales(head, exists, operands, segment)
    position, is_bad = find_position(table, tokens, sizes, tiling)

    # Find the angles, and the token's place in the cache.
    shows_nan = is_bad
    if tiling.has_slots:
        shows_nan |= slot >= sizes.slot_count
    if segment.pairs > 0:
        angles = find_angles(table, tokens, head, (position, shows_nan), sizes, segment, tiling)
    if segment.has_cache:
        is_live = (slot >= 0) & ~shows_nan
        page, row = page_and_row(slot, is_live, sizes)
        scales = scale_pointers(operands.coding, page, row, head, cache_form)
        cache = (head_pointers(operands.cache, page, row, head), scales, is_live & exists)

    # Serve the heads. Each turn loads those of the next.
    first_turn, shared = (head, (front, source, exists), output, cache), (angles, weights, biases, factor)
    if segment.turns == 1:
        _serve_heads(loaded, fixed_scales, ahead, first_turn, shared, operands, segment, tiling)
    else:
        while ahead < segment.heads:
            further = ahead + turns[1] * segment.rows_per_token
            upcoming, is_due = source + further * operands.source.head, exists & (head + further < segment.heads)
            following = _load_heads(upcoming, front, is_due, operands, segment, tiling)
            own_scales = _load_scales(head + ahead, exists, operands, segment)
            _serve_heads(loaded, own_scales, ahead, first_turn, shared, operands, segment, tiling)
            loaded, ahead = following, further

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
    program, turns = find_turns(sizes, tiling)
    for i in tl.static_range(len(segments)):
        first_row, first_token, has_rows = find_rows(program, sizes, i, tiling)
        if has_rows & (turns[0] < tiling.segments[i].turns):
            _serve(first_row, first_token, turns, segments[i], table, slots, sizes, faults, i, tiling)
