"""The Triton kernel behind every op and gradient but a norm's.

Tokens are cut into tiles, so that a token's table row is still cached when its other tensors need
it. Within a tile each program serves a block of rows of one segment; a row is one token's head.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .access import (
    channel_pointers,
    find_rows,
    head_pointers,
    load_indices,
    load_pairs,
    load_weight_pairs,
    load_weights,
    rotate,
    split_token,
    store,
)
from .arguments import Indices, Operands, Sizes, Table
from .fp8 import fp8_codes, over_scale


@triton.jit
def _write(
    values: "tl.tensor",
    channels: "tl.tensor",
    in_head: "tl.tensor",
    operands: "Operands",
    targets: "tuple[tl.tensor, ...]",
    to_output: tl.constexpr,
    segment: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    output, exists, cache, is_stored, scale = targets
    if to_output:
        store(channel_pointers(output, operands.output, channels, plan), values, exists & in_head, plan)
    if segment.has_cache:
        if segment.has_scale:
            values = over_scale(values.to(tl.float32), scale, plan)
        if plan.quantizes:
            values = fp8_codes(values.to(tl.float32), plan)
        store(channel_pointers(cache, operands.cache, channels, plan), values, is_stored & in_head, plan)


@triton.jit
def _squares(
    first: tl.constexpr,
    stop: tl.constexpr,
    source: "tl.tensor",
    operands: "Operands",
    exists: "tl.tensor",
    segment: tl.constexpr,
    plan: tl.constexpr,
) -> "tl.tensor":
    sums = tl.full(exists.shape, 0, tl.float32)
    if first < stop:
        for start in range(first, stop, segment.copy_block):
            channels = start + tl.arange(0, segment.copy_block)[None, :]
            pointers = channel_pointers(source, operands.source, channels, plan)
            values = tl.load(pointers, exists & (channels < stop), other=0).to(tl.float32)
            sums += tl.sum(values * values, 1)[:, None]
    return sums


@triton.jit
def _pass_through(
    first: tl.constexpr,
    stop: tl.constexpr,
    source: "tl.tensor",
    inverse_rms: "tl.tensor",
    operands: "Operands",
    targets: "tuple[tl.tensor, ...]",
    segment: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    if first < stop:
        for start in range(first, stop, segment.copy_block):
            channels = start + tl.arange(0, segment.copy_block)[None, :]
            values = tl.load(channel_pointers(source, operands.source, channels, plan), targets[1] & (channels < stop))
            if segment.has_norm:
                values = values.to(tl.float32) * inverse_rms * load_weights(operands, channels, channels < stop, plan)
            to_output: tl.constexpr = segment.has_output and not segment.keeps_rest
            _write(values, channels, channels < stop, operands, targets, to_output, segment, plan)


@triton.jit
def _serve(
    rows: "tl.tensor",
    first_token: "tl.tensor",
    operands: "Operands",
    table: "Table",
    slots: "Indices",
    sizes: "Sizes",
    faults: "tl.tensor",
    index: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    segment: tl.constexpr = plan.segments[index]
    rotary_stop: tl.constexpr = segment.rotary_offset + 2 * segment.pairs
    token, head = first_token + rows // segment.heads, rows % segment.heads
    exists = (rows < segment.tokens_per_tile * segment.heads) & (token < sizes.tokens)
    batch, sequence = split_token(token, sizes, plan)
    source = head_pointers(operands.source, batch, sequence, head)
    output = source  # here and below, a stand-in for what the segment lacks
    if segment.has_output:
        output = head_pointers(operands.output, batch, sequence, head)
    if plan.overlaps_launches:  # the previous kernel may still run: touch no tensor before the wait
        gdc_wait()
        gdc_launch_dependents()

    # These loads do not depend on each other, so they are all issued before the first is used.
    scale = exists
    if segment.pairs > 0:
        x, y = load_pairs(source, operands.source, exists, plan.reads_interleaved, segment, plan)
        if segment.has_norm:
            x_weight, y_weight = load_weight_pairs(operands, plan.reads_interleaved, segment, plan)
    if segment.has_cache:
        slot = load_indices(slots, batch, sequence, exists, 0)
    if segment.has_scale:
        scale = tl.load(operands.scale.data + head * operands.scale.head, exists, other=1)
    table_row, is_bad = find_rows(table, batch, sequence, exists, sizes, plan)

    cache, is_stored = output, exists
    if segment.has_cache:
        is_stored = (slot >= 0) & (slot < sizes.slot_count) & ~is_bad
        place = tl.where(is_stored, slot, 0).to(tl.int32)
        cache = head_pointers(operands.cache, place // sizes.page_size, place % sizes.page_size, head)
    targets = (output, exists, cache, is_stored, scale)

    inverse_rms = exists
    if segment.has_norm:
        squares = _squares(0, segment.rotary_offset, source, operands, exists, segment, plan)
        squares += _squares(rotary_stop, segment.width, source, operands, exists, segment, plan)
        if segment.pairs > 0:
            squares += tl.sum(x * x + y * y, 1)[:, None]
            x, y = x * x_weight, y * y_weight
        inverse_rms = tl.math.rsqrt(squares * (1.0 / segment.width) + operands.norm.eps)

    if segment.pairs > 0:
        x, y = rotate(x, y, table, (batch, sequence, exists, table_row, is_bad), segment, plan)
        if segment.has_norm:
            x, y = x * inverse_rms, y * inverse_rms
    if segment.needs_barrier:
        tl.debug_barrier()
    if segment.pairs > 0:
        if plan.writes_interleaved:
            channel = tl.arange(0, 2 * segment.pair_block)[None, :]
            values = tl.reshape(tl.join(x, y), (segment.rows, 2 * segment.pair_block))
            both, is_channel = segment.rotary_offset + channel, channel < 2 * segment.pairs
            _write(values, both, is_channel, operands, targets, segment.has_output, segment, plan)
        else:
            pair = tl.arange(0, segment.pair_block)[None, :]
            first, is_pair = segment.rotary_offset + pair, pair < segment.pairs
            _write(x, first, is_pair, operands, targets, segment.has_output, segment, plan)
            _write(y, first + segment.pairs, is_pair, operands, targets, segment.has_output, segment, plan)
    if segment.copy_block > 0:
        _pass_through(0, segment.rotary_offset, source, inverse_rms, operands, targets, segment, plan)
        _pass_through(rotary_stop, segment.width, source, inverse_rms, operands, targets, segment, plan)

    if plan.position_axes > 0:
        tl.store(faults + rows * 0, 1, is_bad)
    if segment.has_cache:
        tl.store(faults + 1 + rows * 0, 1, slot >= sizes.slot_count)


@triton.jit
def rope_kernel(
    segments: "tuple[Operands, ...]",
    table: "Table",
    slots: "Indices",
    sizes: "Sizes",
    faults: "tl.tensor",
    plan: tl.constexpr,
) -> None:
    tile, program = tl.program_id(0) // plan.programs_per_tile, tl.program_id(0) % plan.programs_per_tile
    for i in tl.static_range(len(segments)):
        block = program - plan.segments[i].first_program
        first_token, first_row = tile * plan.segments[i].tokens_per_tile, block * plan.segments[i].rows
        has_tokens = first_token + first_row // plan.segments[i].heads < sizes.tokens
        if (block >= 0) & (block < plan.segments[i].programs) & has_tokens:
            rows = first_row + tl.arange(0, plan.segments[i].rows)[:, None]
            _serve(rows, first_token, segments[i], table, slots, sizes, faults, i, plan)
