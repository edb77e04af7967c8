"""The backward pass of a norm and the rotation after it. `norm_backward.cuh` in `_native` has the formulas.

A program serves one group of tokens, and writes its share of the weight's gradient to a row of its
own. No atomic is used, so every run adds in the same order.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .access import (
    channel_pointers,
    find_rows,
    head_pointers,
    load_pairs,
    load_weight_pairs,
    load_weights,
    rotate,
    split_token,
    store,
)
from .arguments import Indices, Operands, Sizes, Table


@triton.jit
def _serve_group(
    group: "tl.tensor",
    operands: "Operands",
    table: "Table",
    sizes: "Sizes",
    faults: "tl.tensor",
    index: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    segment: tl.constexpr = plan.segments[index]
    interleaved: tl.constexpr = plan.writes_interleaved  # the norm's input has the order that the rotation writes
    norm, inputs, groups = operands.norm, operands.gradient.input, operands.gradient.groups.to(tl.int32)
    tokens_per_group = (sizes.tokens + groups - 1) // groups

    pair = tl.arange(0, segment.pair_block)[None, :]
    x_channel = segment.rotary_offset + (2 * pair if interleaved else pair)
    y_channel = x_channel + (1 if interleaved else segment.pairs)
    x_weight, y_weight = load_weight_pairs(operands, interleaved, segment, plan)
    x_sums = tl.full((segment.rows, segment.pair_block), 0, tl.float32)
    y_sums = tl.full((segment.rows, segment.pair_block), 0, tl.float32)
    if segment.copy_block > 0:  # the rest: channels that do not rotate
        place = tl.arange(0, segment.copy_block)[None, :]
        is_rest, rest_channel = place < segment.width - 2 * segment.pairs, place + 2 * segment.pairs
        if segment.rotary_offset > 0:
            rest_channel = tl.where(place < segment.rotary_offset, place, rest_channel)
        rest_weight = load_weights(operands, rest_channel, is_rest, plan)
        rest_sums = tl.full((segment.rows, segment.copy_block), 0, tl.float32)

    first_row = group * 0
    while first_row < tokens_per_group * segment.heads:
        rows = first_row + tl.arange(0, segment.rows)[:, None]
        first_row += segment.rows
        token, head = group * tokens_per_group + rows // segment.heads, rows % segment.heads
        exists = (rows < tokens_per_group * segment.heads) & (token < sizes.tokens)
        batch, sequence = split_token(token, sizes, plan)
        source = head_pointers(operands.source, batch, sequence, head)
        saved = head_pointers(inputs, batch, sequence, head)
        output = head_pointers(operands.output, batch, sequence, head)

        dx, dy = load_pairs(source, operands.source, exists, plan.reads_interleaved, segment, plan)
        x, y = load_pairs(saved, inputs, exists, interleaved, segment, plan)
        table_row, is_bad = find_rows(table, batch, sequence, exists, sizes, plan)
        dx, dy = rotate(dx, dy, table, (batch, sequence, exists, table_row, is_bad), segment, plan)
        squares = tl.sum(x * x + y * y, 1)[:, None]
        products = tl.sum(tl.where(pair < segment.pairs, dx * x_weight * x + dy * y_weight * y, 0), 1)[:, None]
        if segment.copy_block > 0:
            d_rest = tl.load(channel_pointers(source, operands.source, rest_channel, plan), exists & is_rest, other=0)
            rest = tl.load(channel_pointers(saved, inputs, rest_channel, plan), exists & is_rest, other=0)
            d_rest, rest = d_rest.to(tl.float32), rest.to(tl.float32)
            squares += tl.sum(rest * rest, 1)[:, None]
            products += tl.sum(d_rest * rest_weight * rest, 1)[:, None]
        inverse_rms = tl.where(exists, tl.math.rsqrt(squares * (1.0 / segment.width) + norm.eps), 0)
        along_unit = products * (1.0 / segment.width) * inverse_rms

        x, y = x * inverse_rms, y * inverse_rms
        x_sums += dx * x
        y_sums += dy * y
        dx, dy = inverse_rms * (dx * x_weight - x * along_unit), inverse_rms * (dy * y_weight - y * along_unit)
        if interleaved:
            channel = tl.arange(0, 2 * segment.pair_block)[None, :]
            pointers = channel_pointers(output, operands.output, segment.rotary_offset + channel, plan)
            values = tl.reshape(tl.join(dx, dy), (segment.rows, 2 * segment.pair_block))
            store(pointers, values, exists & (channel < 2 * segment.pairs), plan)
        else:
            store(channel_pointers(output, operands.output, x_channel, plan), dx, exists & (pair < segment.pairs), plan)
            store(channel_pointers(output, operands.output, y_channel, plan), dy, exists & (pair < segment.pairs), plan)
        if segment.copy_block > 0:
            rest *= inverse_rms
            rest_sums += d_rest * rest
            d_rest = inverse_rms * (d_rest * rest_weight - rest * along_unit)
            store(channel_pointers(output, operands.output, rest_channel, plan), d_rest, exists & is_rest, plan)
        if plan.position_axes > 0:
            tl.store(faults + rows * 0, 1, is_bad)

    sums = operands.gradient.weight_sums + group.to(tl.int64) * segment.width
    tl.store(sums + x_channel, tl.sum(x_sums, 0)[None, :], pair < segment.pairs)
    tl.store(sums + y_channel, tl.sum(y_sums, 0)[None, :], pair < segment.pairs)
    if segment.copy_block > 0:
        tl.store(sums + rest_channel, tl.sum(rest_sums, 0)[None, :], is_rest)


@triton.jit
def norm_backward_kernel(
    segments: "tuple[Operands, ...]",
    table: "Table",
    slots: "Indices",
    sizes: "Sizes",
    faults: "tl.tensor",
    plan: tl.constexpr,
) -> None:
    if plan.overlaps_launches:
        gdc_wait()
        gdc_launch_dependents()
    group = tl.program_id(0)
    for i in tl.static_range(len(segments)):
        groups = segments[i].gradient.groups.to(tl.int32)
        if (group >= 0) & (group < groups):
            _serve_group(group, segments[i], table, sizes, faults, i, plan)
        group -= groups
