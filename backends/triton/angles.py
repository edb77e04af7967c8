"""The angles of a block of rows, read from a table or computed, and the rotation by them."""

import triton
import triton.language as tl

from .access import channel_pointers, head_pointers, load_indices, load_pairs
from .arguments import Sizes, Strided, Table
from .codes import over_scale


@triton.jit
def _load_position(
    table: "Table", tokens: "tuple[tl.tensor, ...]", sizes: "Sizes", axis: tl.constexpr, tiling: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor]":
    """The position, with 0 for padding or a bad one, and whether it is bad."""
    batch, sequence, has_token = tokens
    position = load_indices(table.positions, batch, sequence, has_token, axis)
    if tiling.has_float_positions:
        is_bad = (position.to(tl.int32, bitcast=True) & 0x7F800000) == 0x7F800000
        position = tl.where(is_bad, 0.0, position)
    elif tiling.is_shift:  # `find_angles` takes the sign
        is_bad = has_token & ((position <= -sizes.table_rows) | (position >= sizes.table_rows))
        position = tl.where(has_token & ~is_bad, position, 0).to(tl.int32)
    else:
        is_bad = (position < -1) | (position >= sizes.table_rows)
        position = tl.where(is_bad | (position == -1), 0, position).to(tl.int32)
    return position, is_bad


@triton.jit
def find_position(
    table: "Table", tokens: "tuple[tl.tensor, ...]", sizes: "Sizes", tiling: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor]":
    """Each token's position on its first axis, and whether that of any axis is bad.

    `tokens` holds their batch and sequence indices, and which of them exist.
    """
    if tiling.position_axes == 0:
        position, is_bad = sizes.first_position + tokens[1] * (0 if tiling.is_shift else 1), tokens[1] < 0
    else:
        position, is_bad = _load_position(table, tokens, sizes, 0, tiling)
        for axis in tl.static_range(1, tl.constexpr(tiling.position_axes)):
            is_bad |= _load_position(table, tokens, sizes, axis, tiling)[1]
    return position, is_bad


@triton.jit
def _load_plane(
    plane: "Strided", place: "tuple[tl.tensor, ...]", row: "tl.tensor", tiling: tl.constexpr
) -> "tl.tensor":
    batch, head, pair, mask = place
    pointers = channel_pointers(head_pointers(plane, batch, row, head), plane, pair, tiling)
    return tl.load(pointers, mask, other=0).to(tl.float32)


@triton.jit
def _load_both(
    plane: "Strided",
    tokens: "tuple[tl.tensor, ...]",
    row: "tl.tensor",
    head: "tl.tensor",
    segment: tl.constexpr,
    tiling: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor]":
    """From a plane with a column for each channel."""
    interleaved: tl.constexpr = tiling.reads_interleaved if tiling.negates_sin else tiling.writes_interleaved
    rows = head_pointers(plane, tokens[0], row, head)
    rows = channel_pointers(rows, plane, tl.full((1, 1), -segment.rotary_offset, tl.int32), tiling)  # as a head's
    x, y = load_pairs(rows, plane, tokens[2], interleaved, segment, tiling)
    return x, y


@triton.jit
def _phases(
    turns: "Strided", position: "tl.tensor", pair: "tl.tensor", is_pair: "tl.tensor", tiling: tl.constexpr
) -> "tl.tensor":
    """The angles in 2^-32 turns. `ComputedAngles` in `job.py` explains the two rows."""
    pointers = channel_pointers(turns.data, turns, pair, tiling)
    fraction = tl.load(pointers, is_pair, other=0)
    if tiling.has_float_positions:
        position = tl.minimum(tl.maximum(position, -(2.0**62)), 2.0**62)
        whole = position.to(tl.int64)
        rest = ((position - whole.to(tl.float32)) * 2.0**63).to(tl.int64)
        fixed = whole * fraction + rest * tl.load(pointers + turns.inner, is_pair, other=0)
        phase = (fixed >> 32) + ((rest >> 32) * (fraction >> 32) >> 31)
    else:
        phase = position.to(tl.int64) * fraction >> 32
    return phase.to(tl.int32)


@triton.jit
def _cos_and_sin(phase: "tl.tensor", amplitude: "tl.tensor") -> "tuple[tl.tensor, tl.tensor]":
    """By Taylor's series about the nearest quarter turn.

    The chips' own instructions are too coarse for fp32, and a choice by dtype would give two ops other bits.
    """
    angle = (phase << 2).to(tl.float32) * (3.141592653589793 / 2**33)
    square = angle * angle
    cos = tl.fma(tl.fma(tl.fma(tl.fma(square, 1 / 40320, -1 / 720), square, 1 / 24), square, -1 / 2), square, 1.0)
    sin = tl.fma(tl.fma(tl.fma(square, 1 / 362880, -1 / 5040), square, 1 / 120), square, -1 / 6)
    sin = tl.fma(sin * square, angle, angle)
    quarters = phase + (1 << 29)  # in the top two bits
    is_odd, amplitude = (quarters & (1 << 30)) != 0, tl.where(quarters < 0, -amplitude, amplitude)
    return tl.where(is_odd, sin * -1.0, cos) * amplitude, tl.where(is_odd, cos, sin) * amplitude


@triton.jit
def _reads_axis(
    table: "Table", axis: tl.constexpr, pair: "tl.tensor", is_pair: "tl.tensor", tiling: tl.constexpr
) -> "tl.tensor":
    masks = table.axis_masks
    return tl.load(channel_pointers(masks.data + axis * masks.axis, masks, pair, tiling), is_pair, other=0) != 0


@triton.jit
def find_angles(
    table: "Table",
    tokens: "tuple[tl.tensor, ...]",
    head: "tl.tensor",
    found: "tuple[tl.tensor, tl.tensor]",
    sizes: "Sizes",
    segment: tl.constexpr,
    tiling: tl.constexpr,
) -> "tuple[tl.tensor, ...]":
    """cos and the signed sin of a pair's first result, and then those of its second. A bad index makes sin NaN.

    `found` is from `find_position`.
    """
    position, is_bad = found
    sign = -1.0 if tiling.negates_sin else 1.0
    if tiling.is_shift:
        position, sign = tl.abs(position), tl.where(position < 0, -1.0, 1.0)
    pair = tl.arange(0, segment.pair_block)[None, :]
    is_pair, own_head = pair < segment.pairs, head if tiling.has_angles_by_head else tokens[0] * 0
    if tiling.has_angles_by_channel:
        cos, second_cos = _load_both(table.cos, tokens, position, own_head, segment, tiling)
        sin, second_sin = _load_both(table.sin, tokens, position, own_head, segment, tiling)
        if tiling.negates_sin:
            sin, second_sin = second_sin, sin
    elif tiling.computes_angles:
        for axis in tl.static_range(1, tl.constexpr(tiling.position_axes)):
            other = _load_position(table, tokens, sizes, axis, tiling)[0]
            position = tl.where(_reads_axis(table, axis, pair, is_pair, tiling), other, position)
        cos, sin = _cos_and_sin(_phases(table.turns, position, pair, is_pair, tiling), table.amplitude)
    else:
        place = (tokens[0], own_head, pair, tokens[2] & is_pair)
        cos, sin = _load_plane(table.cos, place, position, tiling), _load_plane(table.sin, place, position, tiling)
        for axis in tl.static_range(1, tl.constexpr(tiling.position_axes)):
            other = _load_position(table, tokens, sizes, axis, tiling)[0]
            reads_axis = _reads_axis(table, axis, pair, is_pair, tiling)
            cos = tl.where(reads_axis, _load_plane(table.cos, place, other, tiling), cos)
            sin = tl.where(reads_axis, _load_plane(table.sin, place, other, tiling), sin)
        if tiling.is_shift:
            amplitude = tl.load(table.cos.data).to(tl.float32)
            cos, sin = over_scale(cos, amplitude, tiling), over_scale(sin, amplitude, tiling)
    if not tiling.has_angles_by_channel:
        second_cos, second_sin = cos, sin
    factor = tl.where(is_bad, float("nan"), sign)
    return cos, sin * factor, second_cos, second_sin * factor


@triton.jit
def rotate(x: "tl.tensor", y: "tl.tensor", angles: "tuple[tl.tensor, ...]") -> "tuple[tl.tensor, tl.tensor]":
    cos, sin, second_cos, second_sin = angles
    return tl.fma(x, cos, y * sin * -1.0), tl.fma(x, second_sin, y * second_cos)


@triton.jit
def rotate_back(x: "tl.tensor", y: "tl.tensor", angles: "tuple[tl.tensor, ...]") -> "tuple[tl.tensor, tl.tensor]":
    cos, sin, second_cos, second_sin = angles
    x, y = rotate(x, y, (cos, -second_sin, second_cos, -sin))
    return x, y
