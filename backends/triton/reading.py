"""The Triton kernel that reads a cache: `gather`, and either half of `move_tokens`.

Its programs share out the rows as `kernel.py`'s do. In a move, the batch counts the layers.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .access import find_rows, head_pointers, load_indices, load_scale, split_token
from .angles import find_angles, find_position, rotate
from .arguments import Coding, Operands, Sizes, Slots, Strided, Table
from .heads import (
    decoded,
    element_pointers,
    group_pointers,
    head_elements,
    pairs_of,
    scale_pointers,
    store_head,
    with_pairs,
)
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
        place = tl.where(mask, slot, 0).to(tl.int32)
        outer, inner = place // sizes.page_size, place % sizes.page_size
    heads, scales = head_pointers(operand, outer, inner, head), scale_pointers(coding, outer, inner, head, form)
    if form.by_slot and tiling.is_move:
        step: tl.constexpr = form.alignment if tiling.aligned else form.element_bytes  # shows Triton the alignment
        heads += tl.load(layer) // step * (step // form.element_bytes)
        if form.has_group_scales:
            scales += tl.load(layer + 2) // (1 if form.has_e8m0_scales or form.has_e4m3_scales else 4)
    return heads, scales, mask


@triton.jit
def _serve(
    first_row: "tl.tensor",
    first_token: "tl.tensor",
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
    token, head = first_token + row // segment.heads, row % segment.heads
    exists = (row < segment.tokens_per_tile * segment.heads) & (token < sizes.tokens)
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

    # Load the heads and their scales.
    pointers, mask = element_pointers(source, operands.source, operands.source_coding, source_form, segment, tiling)
    elements, scales, scale = tl.load(pointers, mask, other=0), exists, exists
    if source_form.has_group_scales:
        to_scales, is_group = group_pointers(source, operands.source_coding, segment)
        scales = tl.load(to_scales, is_group, other=0)
    if source_form.has_scale:
        scale = load_scale(operands.scale, head, exists, tl.load(layer + 1) // 4 if tiling.is_move else 0, source_form)

    # Copy them, or decode, rotate and store them.
    targets, is_target = element_pointers(sink, operands.cache, operands.coding, sink_form, segment, tiling)
    if segment.is_copy:
        tl.store(targets, elements, is_target)
        if sink_form.has_group_scales:
            to_copies, is_copied = group_pointers(sink, operands.coding, segment)
            tl.store(to_copies, scales, is_copied)
    else:
        values, dither = decoded(elements, scales, scale, source_form, segment), exists
        if tiling.is_shift and sink_form.is_dithered:
            dither = dither_of(values, head_elements(segment, 1), segment)
        if segment.pairs > 0:
            angles = find_angles(table, tokens, head, (position, is_bad), sizes, segment, tiling)
            x, y = pairs_of(values, segment, tiling)
            x, y = rotate(x, y, angles)
            values = with_pairs(values, x, y, segment, tiling)
        if segment.needs_barrier:
            tl.debug_barrier()
        store_head(values, sink, scale, operands.cache, operands.coding, sink_form, segment, tiling, (dither, scales))
    if not tiling.is_move:
        unread = tl.broadcast_to(tl.where(source_slot < 0, 0.0, float("nan")), targets.shape)
        unread_end = (sink[0], sink[1], exists & ~is_read)
        store_head(
            unread, unread_end, scale, operands.cache, operands.coding, sink_form, segment, tiling, (scale, scale)
        )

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
    for i in tl.static_range(len(segments)):
        first_row, first_token, has_rows = find_rows(sizes, i, tiling)
        if has_rows:
            _serve(first_row, first_token, segments[i], table, slots, sizes, faults, i, tiling)
