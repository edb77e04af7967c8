"""The backward pass of a norm and a rotation. `norm_backward.cuh` in `_gpu` has the formulas.

A program serves one group of tokens, and writes its share of the parameters' gradients to a row of its
own. A second launch adds the rows up. No atomic is used, so every run adds in the same order.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .access import channel_pointers, head_pointers, load_indices, load_pairs, split_token, store
from .angles import find_angles, find_position, rotate, rotate_back
from .arguments import Gradient, Indices, Operands, Sizes, Strided, Table
from .hadamard import transformed
from .heads import head_channels, load_elements, pairs_of, rotates, store_elements, with_pairs
from .moments import mean_of
from .norm import load_weight_pairs, load_weights


@triton.jit
def _rest_channels(segment: tl.constexpr) -> "tuple[tl.tensor, tl.tensor]":
    """The channels that do not rotate, and which columns have one. A transform needs them in a whole head's columns."""
    if segment.head_columns > 0:
        channels = head_channels(segment)
        is_rest = (channels < segment.width) & ~rotates(channels, segment)
    else:
        place = tl.arange(0, segment.copy_block)[None, :]
        channels, is_rest = place + 2 * segment.pairs, place < segment.width - 2 * segment.pairs
        if segment.rotary_offset > 0:
            channels = tl.where(place < segment.rotary_offset, place, channels)
    return channels, is_rest


@triton.jit
def _load_head(
    heads: "tl.tensor",
    operand: "Strided",
    exists: "tl.tensor",
    interleaved: tl.constexpr,
    hadamard: tl.constexpr,
    segment: tl.constexpr,
    tiling: tl.constexpr,
) -> "tuple[tl.tensor, ...]":
    """x, y and the rest, in fp32."""
    source_form: tl.constexpr = segment.source_format
    if hadamard > 0:
        whole = load_elements((heads, heads, exists), operand, (), source_form, segment, tiling)
        whole = transformed(whole.to(tl.float32), hadamard)
        x, y = pairs_of(whole, interleaved, segment)
        rest = tl.where(_rest_channels(segment)[1], whole, 0.0) if segment.copy_block > 0 else x
    else:
        x, y = load_pairs(heads, operand, exists, interleaved, segment, tiling)
        rest = x  # a stand-in
        if segment.copy_block > 0:
            channels, is_rest = _rest_channels(segment)
            rest = tl.load(channel_pointers(heads, operand, channels, tiling), exists & is_rest, other=0).to(tl.float32)
    return x, y, rest


@triton.jit
def _store_head(
    heads: "tl.tensor",
    operand: "Strided",
    values: "tuple[tl.tensor, ...]",
    exists: "tl.tensor",
    segment: tl.constexpr,
    tiling: tl.constexpr,
) -> None:
    output_form: tl.constexpr = segment.output_format
    x, y, rest = values
    if segment.hadamard_last > 0:
        whole = with_pairs(rest if segment.copy_block > 0 else 0.0, x, y, tiling.writes_interleaved, segment)
        store_elements(
            transformed(whole, segment.hadamard_last), (heads, heads, exists), operand, (), output_form, segment, tiling
        )
    else:
        if tiling.writes_interleaved:
            channel = tl.arange(0, 2 * segment.pair_block)[None, :]
            pointers = channel_pointers(heads, operand, segment.rotary_offset + channel, tiling)
            both = tl.reshape(tl.join(x, y), (segment.rows, 2 * segment.pair_block))
            store(pointers, both, exists & (channel < 2 * segment.pairs), tiling)
        else:
            pair = tl.arange(0, segment.pair_block)[None, :]
            first, is_pair = segment.rotary_offset + pair, exists & (pair < segment.pairs)
            store(channel_pointers(heads, operand, first, tiling), x, is_pair, tiling)
            store(channel_pointers(heads, operand, first + segment.pairs, tiling), y, is_pair, tiling)
        if segment.copy_block > 0:
            channels, is_rest = _rest_channels(segment)
            store(channel_pointers(heads, operand, channels, tiling), rest, exists & is_rest, tiling)


@triton.jit
def _serve_rows(
    tokens: "tuple[tl.tensor, ...]",
    head: "tl.tensor",
    exists: "tl.tensor",
    operands: "Operands",
    table: "Table",
    sizes: "Sizes",
    faults: "tl.tensor",
    segment: tl.constexpr,
    tiling: tl.constexpr,
) -> "tuple[tuple[tl.tensor, ...], tuple[tl.tensor, ...]]":
    """Writes the rows' gradients. Returns their terms of the weight's and of the bias's, each as (x, y, the rest)."""
    inputs, pair = operands.gradient.input, tl.arange(0, segment.pair_block)[None, :]
    source = head_pointers(operands.source, tokens[0], tokens[1], head)
    saved = head_pointers(inputs, tokens[0], tokens[1], head)
    output = head_pointers(operands.output, tokens[0], tokens[1], head)
    is_pair = exists & (pair < segment.pairs)

    # Bring the input and the gradient to the side of the rotation that the norm was on.
    dx, dy, d_rest = _load_head(
        source, operands.source, exists, tiling.reads_interleaved, segment.hadamard_first, segment, tiling
    )
    x, y, rest = _load_head(saved, inputs, exists, tiling.writes_interleaved, segment.hadamard_last, segment, tiling)
    if segment.has_factor:
        factor = load_indices(operands.factor, tokens[0], tokens[1], tokens[2], 0)
        dx, dy, d_rest = dx * factor, dy * factor, d_rest * factor
    interleaved: tl.constexpr = tiling.reads_interleaved if segment.after_rotation else tiling.writes_interleaved
    x_weight, y_weight = load_weight_pairs(operands, head, interleaved, segment, tiling)
    position, is_bad = find_position(table, tokens, sizes, tiling)
    angles = find_angles(table, tokens, head, (position, is_bad), sizes, segment, tiling)
    if segment.after_rotation:
        x, y = rotate_back(x, y, angles)
        x, y = tl.where(is_pair, x, 0), tl.where(is_pair, y, 0)
    else:
        dx, dy = rotate(dx, dy, angles)
        dx, dy = tl.where(is_pair, dx, 0), tl.where(is_pair, dy, 0)
    wx, wy = dx * x_weight, dy * y_weight
    w_rest = wx  # a stand-in
    if segment.copy_block > 0:
        channels, is_rest = _rest_channels(segment)
        w_rest = d_rest * load_weights(operands, head, channels, is_rest, segment, tiling)

    # Take the means.
    weighted_mean = tl.full((1, 1), 0, tl.float32)
    if segment.centered:
        totals, weighted_totals = tl.sum(x + y, 1), tl.sum(wx + wy, 1)
        if segment.copy_block > 0:
            totals, weighted_totals = totals + tl.sum(rest, 1), weighted_totals + tl.sum(w_rest, 1)
        mean, weighted_mean = (
            mean_of(totals[:, None], exists, segment),
            mean_of(weighted_totals[:, None], exists, segment),
        )
        x, y = tl.where(is_pair, x - mean, 0), tl.where(is_pair, y - mean, 0)
        if segment.copy_block > 0:
            rest = tl.where(exists & is_rest, rest - mean, 0)
    squares, products = tl.sum(x * x + y * y, 1), tl.sum(wx * x + wy * y, 1)
    if segment.copy_block > 0:
        squares, products = squares + tl.sum(rest * rest, 1), products + tl.sum(w_rest * rest, 1)
    inverse_std = tl.where(exists, tl.math.rsqrt(mean_of(squares[:, None], exists, segment) + operands.norm.eps), 0)
    along_unit = mean_of(products[:, None], exists, segment) * inverse_std

    # Write the input's gradient.
    x, y = x * inverse_std, y * inverse_std
    wx, wy = inverse_std * (wx - weighted_mean - x * along_unit), inverse_std * (wy - weighted_mean - y * along_unit)
    if segment.after_rotation:
        wx, wy = rotate(wx, wy, angles)
    if segment.copy_block > 0:
        rest *= inverse_std
        w_rest = inverse_std * (w_rest - weighted_mean - rest * along_unit)
    _store_head(output, operands.output, (wx, wy, w_rest), exists, segment, tiling)
    if tiling.position_axes > 0:
        tl.store(faults + tokens[1] * 0, 1, is_bad)
    return (dx * x, dy * y, d_rest * rest), (dx, dy, d_rest)


@triton.jit
def _added(sums: "tuple[tl.tensor, ...]", terms: "tuple[tl.tensor, ...]") -> "tuple[tl.tensor, ...]":
    return sums[0] + terms[0], sums[1] + terms[1], sums[2] + terms[2]


@triton.jit
def _store_run(
    pointers: "tl.tensor", sums: "tl.tensor", mask: "tl.tensor", head: "tl.tensor", segment: tl.constexpr
) -> None:
    if segment.has_sums_by_head:
        tl.store(pointers + head * segment.width, sums, mask & (head < segment.heads))
    else:
        tl.store(pointers, tl.sum(sums, 0)[None, :], mask)


@triton.jit
def _store_sums(
    row: "tl.tensor", sums: "tuple[tl.tensor, ...]", head: "tl.tensor", segment: tl.constexpr, tiling: tl.constexpr
) -> None:
    interleaved: tl.constexpr = tiling.reads_interleaved if segment.after_rotation else tiling.writes_interleaved
    pair = tl.arange(0, segment.pair_block)[None, :]
    first = row + segment.rotary_offset + (2 * pair if interleaved else pair)
    _store_run(first, sums[0], pair < segment.pairs, head, segment)
    _store_run(first + (1 if interleaved else segment.pairs), sums[1], pair < segment.pairs, head, segment)
    if segment.copy_block > 0:
        channels, is_rest = _rest_channels(segment)
        _store_run(row + channels, sums[2], is_rest, head, segment)


@triton.jit
def _serve_group(
    group: "tl.tensor",
    operands: "Operands",
    table: "Table",
    sizes: "Sizes",
    faults: "tl.tensor",
    index: tl.constexpr,
    tiling: tl.constexpr,
) -> None:
    """Where heads have sums of their own, each row keeps to one head through all of the group's tokens."""
    segment: tl.constexpr = tiling.segments[index]
    summed_heads: tl.constexpr = segment.heads if segment.has_sums_by_head else 1
    rest_block: tl.constexpr = segment.copy_block if segment.copy_block > 0 else segment.pair_block
    groups = operands.gradient.groups.to(tl.int32)
    tokens_per_group = (sizes.tokens + groups - 1) // groups
    for first_head in range(0, summed_heads, segment.rows):
        lanes = first_head + tl.arange(0, segment.rows)[:, None]
        zeros = tl.full((segment.rows, segment.pair_block), 0, tl.float32)
        weight_sums = (zeros, zeros, tl.full((segment.rows, rest_block), 0, tl.float32))
        bias_sums = weight_sums
        first_row = group * 0  # counted across the group's tokens
        while first_row < tokens_per_group * segment.heads:
            if segment.has_sums_by_head:
                token = tl.full((1, 1), 0, tl.int32) + group * tokens_per_group + first_row // segment.heads
                head, has_token = lanes % segment.heads, token < sizes.tokens
                exists = has_token & (lanes < segment.heads)
            else:
                rows = first_row + lanes
                token, head = group * tokens_per_group + rows // segment.heads, rows % segment.heads
                has_token = (rows < tokens_per_group * segment.heads) & (token < sizes.tokens)
                exists = has_token
            first_row += segment.heads if segment.has_sums_by_head else segment.rows
            batch, sequence = split_token(token, sizes, tiling)
            tokens = (batch, sequence, has_token)
            terms = _serve_rows(tokens, head, exists, operands, table, sizes, faults, segment, tiling)
            weight_sums, bias_sums = _added(weight_sums, terms[0]), _added(bias_sums, terms[1])

        columns: tl.constexpr = summed_heads * segment.width  # of one parameter
        start = group.to(tl.int64) * (2 * columns if segment.weight_length > 0 and segment.bias_length > 0 else columns)
        if segment.weight_length > 0:
            _store_sums(operands.gradient.partial_sums + start, weight_sums, lanes, segment, tiling)
            start += columns
        if segment.bias_length > 0:
            _store_sums(operands.gradient.partial_sums + start, bias_sums, lanes, segment, tiling)


@triton.jit
def _add_up(
    target: "tl.tensor",
    partial: "tl.tensor",
    groups: "tl.tensor",
    length: tl.constexpr,
    columns: tl.constexpr,
    stride: tl.constexpr,
    tiling: tl.constexpr,
) -> None:
    """`partial` is at the first of the parameter's `columns`. Heads that share it may each have their own."""
    block: tl.constexpr = tiling.summed_columns
    column = tl.program_id(0) // len(tiling.segments) * block + tl.arange(0, block)[None, :]
    totals = tl.full((256, block), 0, tl.float32)
    for first_column in range(0, columns, length):
        first_group = groups * 0
        while first_group < groups:
            group = first_group + tl.arange(0, 256)[:, None]
            totals += tl.load(partial + group * stride + first_column + column, (group < groups) & (column < length), 0)
            first_group += 256
    store(target + column, tl.sum(totals, 0)[None, :], column < length, tiling)


@triton.jit
def _serve_sums(gradient: "Gradient", index: tl.constexpr, tiling: tl.constexpr) -> None:
    segment: tl.constexpr = tiling.segments[index]
    columns: tl.constexpr = (segment.heads if segment.has_sums_by_head else 1) * segment.width
    stride: tl.constexpr = 2 * columns if segment.weight_length > 0 and segment.bias_length > 0 else columns
    groups = gradient.groups.to(tl.int64)
    if segment.weight_length > 0:
        _add_up(gradient.of_weight, gradient.partial_sums, groups, segment.weight_length, columns, stride, tiling)
    if segment.bias_length > 0:
        partial = gradient.partial_sums + (stride - columns)
        _add_up(gradient.of_bias, partial, groups, segment.bias_length, columns, stride, tiling)


@triton.jit
def norm_backward_kernel(
    segments: "tuple[Operands, ...]",
    table: "Table",
    slots: "Indices",
    sizes: "Sizes",
    faults: "tl.tensor",
    tiling: tl.constexpr,
) -> None:
    if tiling.overlaps_launches:
        gdc_wait()
        gdc_launch_dependents()
    group = tl.program_id(0)
    for i in tl.static_range(len(segments)):
        if tiling.adds_up:
            if group % len(segments) == i:
                _serve_sums(segments[i].gradient, i, tiling)
        else:
            groups = segments[i].gradient.groups.to(tl.int32)
            if (group >= 0) & (group < groups):
                _serve_group(group, segments[i], table, sizes, faults, i, tiling)
            group -= groups
