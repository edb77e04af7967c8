"""The Triton kernel that reads a cache: `gather`, and either half of `move_tokens`.

Its programs share out the rows as `kernel.py`'s do. In a move, the batch counts the layers.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .access import find_rows, find_turns, head_pointers, load_indices, load_scale, page_and_row, split_token
from .angles import find_angles, find_position, rotate
from .arguments import Coding, Operands, Sizes, Slots, Strided, Table
from .hadamard import transformed
from .heads import later_heads, load_elements, pairs_of, scale_pointers, store_elements, with_pairs
from .scales import decoded, load_group_scales, store_group_scales, store_head
from .shifts import dither_of


@triton.jit
def _end(
    operand: "Strided",
    coding: "Coding",
    rows: "tuple[tl.tensor, ...]",
    slot: "tl.tensor",
    mask: "tl.tensor",
    sizes: "Sizes",
    form: tl.constexpr,
    tiling: tl.constexpr,
) -> "tuple[tl.tensor, ...]":
    """The source or the sink, as `heads.py` takes it."""
    outer, inner, head, layer = rows
    if form.by_slot:
        outer, inner = page_and_row(slot, mask, sizes)
    heads, scales = head_pointers(operand, outer, inner, head), scale_pointers(coding, outer, inner, head, form)
    if form.by_slot and tiling.is_move:
        step: tl.constexpr = form.alignment if tiling.aligned else form.element_bytes  # shows Triton the alignment
        heads += tl.load(layer) // step * (step // form.element_bytes)
        if form.has_group_scales:
            scales += tl.load(layer + 2) // form.scale_bytes
    return heads, scales, mask


@triton.jit
def _load_heads(
    source: "tuple[tl.tensor, ...]",
    ahead: "tl.tensor",
    operands: "Operands",
    segment: tl.constexpr,
    tiling: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor]":
    """The elements and the group scales of the heads that lie so many `ahead`."""
    form: tl.constexpr = segment.source_format
    end = later_heads(source, ahead, operands.source, operands.source_coding, form)
    elements = load_elements(end, operands.source, operands.source_coding, form, segment, tiling)
    if form.has_group_scales:
        group_scales = load_group_scales(elements, end, operands.source_coding, form, segment, tiling)
    else:
        group_scales = tl.full((), 0, tl.float32)  # a stand-in
    return elements, group_scales


@triton.jit
def _fixed_scale(head: "tl.tensor", offset: "tl.tensor", operands: "Operands", segment: tl.constexpr) -> "tl.tensor":
    form: tl.constexpr = segment.source_format
    return load_scale(operands.scale, head, head < segment.heads, offset, form) if form.has_scale else head


@triton.jit
def _decoded_heads(
    loaded: "tuple[tl.tensor, tl.tensor]", scale: "tl.tensor", segment: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor]":
    """The values, or for a copy the elements; and the group scales."""
    form: tl.constexpr = segment.source_format
    elements, scales = loaded
    return elements if segment.is_copy else decoded(elements, scales, scale, form, segment), scales


@triton.jit
def _serve_heads(
    heads: "tuple[tl.tensor, tl.tensor]",
    ahead: "tl.tensor",
    shared: "tuple[Any, ...]",
    operands: "Operands",
    segment: tl.constexpr,
    tiling: tl.constexpr,
) -> None:
    """Copies the heads of one turn, or rotates and stores them."""
    sink_form: tl.constexpr = segment.cache_format
    values, scales = heads
    head, scale_offset, first_sink, angles, source_slot, exists = shared
    sink = later_heads(first_sink, ahead, operands.cache, operands.coding, sink_form)
    scale = _fixed_scale(head + ahead, scale_offset, operands, segment)
    if segment.needs_barrier:
        tl.debug_barrier()
    if segment.is_copy:
        store_elements(values, sink, operands.cache, operands.coding, sink_form, segment, tiling)
        if sink_form.has_group_scales:
            store_group_scales(scales, sink, operands.coding, sink_form, segment, tiling)
    else:
        dither = dither_of(values, segment) if tiling.is_shift and sink_form.is_dithered else scale
        if segment.hadamard_first > 0:
            values = transformed(values, segment.hadamard_first)
        if segment.pairs > 0:
            x, y = pairs_of(values, tiling.reads_interleaved, segment)
            x, y = rotate(x, y, angles)
            values = with_pairs(values, x, y, tiling.writes_interleaved, segment)
        if segment.hadamard_last > 0:
            values = transformed(values, segment.hadamard_last)
        store_head(values, sink, scale, operands.cache, operands.coding, sink_form, segment, tiling, (dither, scales))
    if not tiling.is_move:  # a gather also fills the rows whose slots it does not read
        unread = tl.broadcast_to(tl.where(source_slot < 0, 0.0, float("nan")), (segment.rows, segment.head_columns))
        others = (sink[0], sink[1], exists & ~sink[2])
        store_elements(unread, others, operands.cache, operands.coding, sink_form, segment, tiling)


@triton.jit
def _serve(
    first_row: "tl.tensor",
    first_token: "tl.tensor",
    turns: "tuple[tl.tensor, tl.tensor]",
    operands: "Operands",
    table: "Table",
    slots: "Slots",
    sizes: "Sizes",
    faults: "tl.tensor",
    index: tl.constexpr,
    tiling: tl.constexpr,
) -> None:
    segment: tl.constexpr = tiling.segments[index]
    source_form: tl.constexpr = segment.source_format
    sink_form: tl.constexpr = segment.cache_format
    row = first_row + tl.arange(0, segment.rows)[:, None]
    token, head = first_token + row // segment.rows_per_token, row % segment.rows_per_token
    exists = (row < segment.tokens_per_tile * segment.rows_per_token) & (token < sizes.tokens)
    batch, sequence = split_token(tl.where(exists, token, 0), sizes, tiling)
    tokens = (batch, sequence, exists)
    if tiling.overlaps_launches:  # the previous kernel may still run: touch no tensor before the wait
        gdc_wait()
        gdc_launch_dependents()

    # Load the indices.
    source_slot = load_indices(slots.source, batch, sequence, exists, 0)
    is_read = (source_slot >= 0) & (source_slot < sizes.slot_count)
    position, is_bad = find_position(table, tokens, sizes, tiling)
    slot, is_written, layer = source_slot, is_read, batch  # the last two stand in for what a gather lacks
    if tiling.is_move:
        slot = load_indices(slots.destination, batch, sequence, exists, 0)
        is_written = is_read & (slot >= 0) & (slot < sizes.slot_count) & ~is_bad
        layer = slots.layers + (batch * len(tiling.segments) + index) * 3
    rows = (batch, sequence, head, layer)
    source = _end(operands.source, operands.source_coding, rows, source_slot, is_read, sizes, source_form, tiling)
    sink = _end(operands.cache, operands.coding, rows, slot, is_written, sizes, sink_form, tiling)

    # Load the angles, and then the heads. Where their layouts differ, Triton keeps the later one.
    angles = tokens  # a stand-in
    if segment.pairs > 0:
        angles = find_angles(table, tokens, head, (position, is_bad), sizes, segment, tiling)
    ahead = turns[0] * segment.rows_per_token if segment.turns > 1 else 0
    loaded = _load_heads(source, ahead, operands, segment, tiling)
    scale_offset = tl.load(layer + 1) // 4 if tiling.is_move else 0
    heads = _decoded_heads(loaded, _fixed_scale(head + ahead, scale_offset, operands, segment), segment)

    # Serve the heads. Each turn loads those of the next, and decodes them: a loop would carry each byte by itself.
    shared = (head, scale_offset, sink, angles, source_slot, exists)
    if segment.turns == 1:
        _serve_heads(heads, ahead, shared, operands, segment, tiling)
    else:
        while ahead < segment.heads:
            further = ahead + turns[1] * segment.rows_per_token
            due = (source[0], source[1], is_read & (head + further < segment.heads))
            following = _load_heads(due, further, operands, segment, tiling)
            scale = _fixed_scale(head + further, scale_offset, operands, segment)
            _serve_heads(heads, ahead, shared, operands, segment, tiling)
            heads, ahead = _decoded_heads(following, scale, segment), further

    if tiling.position_axes > 0:
        tl.store(faults + token * 0, 1, is_bad)
    tl.store(faults + 1 + token * 0, 1, (source_slot >= sizes.slot_count) | (slot >= sizes.slot_count))


@triton.jit
def reading_kernel(
    segments: "tuple[Operands, ...]",
    table: "Table",
    slots: "Slots",
    sizes: "Sizes",
    faults: "tl.tensor",
    tiling: tl.constexpr,
) -> None:
    program, turns = find_turns(sizes, tiling)
    for i in tl.static_range(len(segments)):
        first_row, first_token, has_rows = find_rows(program, sizes, i, tiling)
        if has_rows & (turns[0] < tiling.segments[i].turns):
            _serve(first_row, first_token, turns, segments[i], table, slots, sizes, faults, i, tiling)
