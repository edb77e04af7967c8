"""The one Triton kernel behind every op.

Tokens are cut into tiles, so that a token's table row is still cached when its other tensors need
it. Within a tile each program serves a block of rows of one segment; a row is one token's head.

The annotations are strings because Triton evaluates any other.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .plan import Indices, Operands, Sizes, Strided


@triton.jit
def _heads(operand: "Strided", outer: "tl.tensor", inner: "tl.tensor", head: "tl.tensor") -> "tl.tensor":
    offsets = outer.to(tl.int64) * operand.outer + inner.to(tl.int64) * operand.inner
    return operand.data + offsets + head.to(tl.int64) * operand.head


@triton.jit
def _channels(heads: "tl.tensor", operand: "Strided", channels: "tl.tensor", plan: tl.constexpr) -> "tl.tensor":
    return heads + (channels if plan.aligned else channels.to(tl.int64) * operand.channel)


@triton.jit
def _load_indices(indices: "Indices", batch: "tl.tensor", sequence: "tl.tensor", mask: "tl.tensor") -> "tl.tensor":
    offsets = batch.to(tl.int64) * indices.batch + sequence.to(tl.int64) * indices.sequence
    return tl.load(indices.data + offsets, mask, other=-1).to(tl.int64)


@triton.jit
def _load(pointers: "tl.tensor", mask: "tl.tensor", operand: "Strided", segment: tl.constexpr) -> "tl.tensor":
    if segment.summed_heads > 1:  # the order of the additions is fixed, so the sum is the same on every run
        heads = tl.arange(0, segment.head_block)[None, :, None]
        block = pointers[:, None, :] + heads.to(tl.int64) * operand.head
        sums = tl.full(block.shape, 0, tl.float32)
        for first in range(0, segment.summed_heads, segment.head_block):
            sums += tl.load(block, mask[:, None, :] & (first + heads < segment.summed_heads), other=0).to(tl.float32)
            block += operand.head.to(tl.int64) * segment.head_block
        values = tl.sum(sums, 1)
    else:
        values = tl.load(pointers, mask).to(tl.float32)
    return values


@triton.jit
def _store(pointers: "tl.tensor", values: "tl.tensor", mask: "tl.tensor", plan: tl.constexpr) -> None:
    dtype: tl.constexpr = pointers.dtype.element_ty
    if values.dtype == dtype:
        tl.store(pointers, values, mask)
    elif plan.interpreted and dtype == tl.bfloat16:  # the interpreter's own cast truncates
        wide = values.to(tl.float32)
        bits = wide.to(tl.uint32, bitcast=True)
        rounded = tl.where(wide == wide, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FFF)
        tl.store(pointers, rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True), mask)
    else:
        tl.store(pointers, values.to(tl.float32).to(dtype), mask)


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
    output, exists, cache, is_stored = targets
    if to_output:
        _store(_channels(output, operands.output, channels, plan), values, exists & in_head, plan)
    if segment.has_cache:
        _store(_channels(cache, operands.cache, channels, plan), values, is_stored & in_head, plan)


@triton.jit
def _copy(
    first: tl.constexpr,
    stop: tl.constexpr,
    source: "tl.tensor",
    operands: "Operands",
    targets: "tuple[tl.tensor, ...]",
    segment: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    if first < stop:
        for start in range(first, stop, segment.copy_block):
            channels = start + tl.arange(0, segment.copy_block)[None, :]
            values = tl.load(_channels(source, operands.source, channels, plan), targets[1] & (channels < stop))
            to_output: tl.constexpr = segment.has_output and not segment.in_place
            _write(values, channels, channels < stop, operands, targets, to_output, segment, plan)


@triton.jit
def _serve(
    rows: "tl.tensor",
    first_token: "tl.tensor",
    operands: "Operands",
    cos: "Strided",
    sin: "Strided",
    positions: "Indices",
    slots: "Indices",
    sizes: "Sizes",
    faults: "tl.tensor",
    index: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    segment: tl.constexpr = plan.segments[index]
    token, head = first_token + rows // segment.heads, rows % segment.heads
    exists = (rows < segment.tokens_per_tile * segment.heads) & (token < sizes.tokens)
    batch, sequence = tl.full(rows.shape, 0, tl.int32), token
    if plan.has_batch:
        batch, sequence = token // sizes.sequence, token % sizes.sequence
    source = _heads(operands.source, batch, sequence, head)
    output = _heads(operands.output, batch, sequence, head)
    if plan.overlaps_launches:  # the previous kernel may still run: touch no tensor before the wait
        gdc_wait()
        gdc_launch_dependents()

    pair = tl.arange(0, segment.pair_block)[None, :]
    channel = tl.arange(0, 2 * segment.pair_block)[None, :]
    is_pair, is_channel = pair < segment.pairs, channel < 2 * segment.pairs
    first_half, second_half = segment.rotary_offset + pair, segment.rotary_offset + segment.pairs + pair
    both_halves = segment.rotary_offset + channel

    # These loads do not depend on each other, so they are all issued before the first is used.
    if plan.has_positions:
        position = _load_indices(positions, batch, sequence, exists)
    if segment.has_cache:
        slot = _load_indices(slots, batch, sequence, exists)
    if segment.pairs > 0:
        read = operands.source
        if plan.reads_interleaved:
            values = _load(_channels(source, read, both_halves, plan), exists & is_channel, read, segment)
            x, y = tl.split(tl.reshape(values, (segment.rows, segment.pair_block, 2)))
        else:
            x = _load(_channels(source, read, first_half, plan), exists & is_pair, read, segment)
            y = _load(_channels(source, read, second_half, plan), exists & is_pair, read, segment)

    if plan.has_positions:
        is_bad = (position < -1) | (position >= sizes.table_rows)
        table_row = tl.where(is_bad | (position == -1), 0, position)
    else:
        is_bad = rows < 0
        table_row = sizes.first_position + sequence
    cache, is_stored = output, exists
    if segment.has_cache:
        is_stored = (slot >= 0) & (slot < sizes.slot_count) & ~is_bad
        place = tl.where(is_stored, slot, 0).to(tl.int32)
        cache = _heads(operands.cache, place // sizes.page_size, place % sizes.page_size, head)
    targets = (output, exists, cache, is_stored)

    if segment.pairs > 0:
        cosine = tl.load(_channels(_heads(cos, batch, table_row, rows * 0), cos, pair, plan), exists & is_pair)
        sine = tl.load(_channels(_heads(sin, batch, table_row, rows * 0), sin, pair, plan), exists & is_pair)
        cosine = cosine.to(tl.float32)
        sine = sine.to(tl.float32) * tl.where(is_bad, float("nan"), -1.0 if plan.negates_sin else 1.0)
        x, y = x * cosine - y * sine, x * sine + y * cosine
        if segment.in_place and plan.reads_interleaved != plan.writes_interleaved:
            tl.debug_barrier()  # reordering overwrites channels that other threads read
        if plan.writes_interleaved:
            values = tl.reshape(tl.join(x, y), (segment.rows, 2 * segment.pair_block))
            _write(values, both_halves, is_channel, operands, targets, segment.has_output, segment, plan)
        else:
            _write(x, first_half, is_pair, operands, targets, segment.has_output, segment, plan)
            _write(y, second_half, is_pair, operands, targets, segment.has_output, segment, plan)
    if segment.copy_block > 0:
        _copy(0, segment.rotary_offset, source, operands, targets, segment, plan)
        _copy(segment.rotary_offset + 2 * segment.pairs, segment.width, source, operands, targets, segment, plan)

    if plan.has_positions:
        tl.store(faults + rows * 0, 1, is_bad)
    if segment.has_cache:
        tl.store(faults + 1 + rows * 0, 1, slot >= sizes.slot_count)


@triton.jit
def rope_kernel(
    segments: "tuple[Operands, ...]",
    cos: "Strided",
    sin: "Strided",
    positions: "Indices",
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
            _serve(rows, first_token, segments[i], cos, sin, positions, slots, sizes, faults, i, plan)
