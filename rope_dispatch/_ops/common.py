"""What the ops' validators share."""

import math
from typing import Any

import torch
from torch import Tensor

from .._base.checks import (
    STYLES,
    check_alike,
    check_flag,
    check_hadamard,
    check_int,
    check_real,
    check_style,
    check_table,
    check_tensor,
    is_int,
    wrong_type,
)
from .._base.doubled import check_rotary_dim
from .._base.options import CacheGroup, Options, TableGroup, labelled
from ..backends.job import ComputedAngles, Norm, Operand, Rotation, Segment, Sink, Source, StoredAngles
from .call import Call
from .outputs import Finish
from .tokens import TokenGrid


def widest_dtype(dtypes: list[torch.dtype]) -> torch.dtype:
    """The dtype of a job that reads a cache, from those of its tensors."""
    if torch.float64 in dtypes:
        return torch.float64
    return torch.float32 if torch.float32 in dtypes else torch.float16 if torch.float16 in dtypes else torch.bfloat16


def rotated_part(cache: CacheGroup, rotation: Rotation | None = None) -> int:
    """The place of the cache's tensor that holds rotated keys."""
    if cache.layout is None and rotation is not None:
        refuse_hadamard(rotation)
    if cache.layout is None and cache.v is None:
        raise ValueError("the table rotates an MLACache's rope, but this one's is None")
    return 1 if cache.layout is None else 0


def table_of(options: Options) -> TableGroup:
    assert options.table is not None  # the public functions of the ops that need a table demand one
    return options.table


def table_tensors(call: Call) -> dict[str, Any]:
    return {"positions": call.positions} | labelled("table", TableGroup, call.options.table)


def q_and_k(grid: TokenGrid, q: object, k: object) -> dict[str, Operand]:
    return {"q": grid.heads("q", q)} if k is None else {"q": grid.heads("q", q), "k": grid.heads("k", k)}


def rotation_of(
    grid: TokenGrid, call: Call, has_table: bool, rotated: dict[str, Operand]
) -> tuple[Rotation, dict[str, Any]]:
    """The rotation, and its tensors by name."""
    if has_table:
        return table_rotation(grid, call.options, call.positions), table_tensors(call)
    given = table_of(call.options)
    plane = grid.angles("cos", given.cos)
    cos, sin = plane.tensor, grid.angles("sin", given.sin).tensor
    check_alike("sin", sin, "cos", cos)
    if sin.shape != cos.shape:
        raise ValueError(f"sin must have cos's shape, {list(cos.shape)}, got {list(sin.shape)}")
    for name, operand in rotated.items():
        if plane.size(2) != 1 and plane.size(2) != operand.size(2):
            raise ValueError(
                f"cos must have 1 head, or the {operand.size(2)} heads of {name}, "
                f"got {list(cos.shape)} in layout {grid.layout!r}"
            )
    check_style(given.style)
    if given.by_channel and cos.shape[-1] % 2:
        raise ValueError(f"cos must have a column for each channel of each pair, got {list(cos.shape)}")
    if given.rotary_dim is not None and not given.by_channel:
        check_rotary_dim(given.rotary_dim, cos)
    angles = StoredAngles(cos, sin, plane.axes, bool(given.by_channel))
    return rotation_by(angles, 0, call.options), {"cos": cos, "sin": sin}


def table_rotation(grid: TokenGrid, options: Options, positions: Any) -> Rotation:
    table, device = table_of(options), grid.leader.device
    angles = table_angles(table, device)
    masks = None if table.axis_masks is None else _table_part(table.axis_masks, device)
    if masks is not None and (masks.dtype != torch.uint8 or masks.ndim != 2 or masks.shape[1] != angles.pairs):
        raise ValueError(f"table.axes must have an entry for each of the table's {angles.pairs} pairs")

    if isinstance(positions, Tensor):
        operand = grid.positions(positions, None if masks is None else masks.shape[0], table.turns is not None)
        if table.is_axial and not operand.has_head_axis:
            _check_one_row(positions)
        return rotation_by(angles, operand, options, masks if operand.has_head_axis else None)
    if positions is not None and not is_int(positions):
        raise wrong_type("positions", positions, "a tensor, an int or None")
    return rotation_by(angles, 0 if positions is None else check_int("positions", positions), options)


def _check_one_row(positions: Tensor) -> None:
    if positions.ndim == 2 and positions.stride(0) != 0 and positions.shape[0] != 1:
        raise ValueError(
            f"positions {list(positions.shape)} could be [axes, sequence] or [batch, sequence] for an axial table; "
            "pass positions[:, None] for the first, or positions.expand(axes, -1, -1) for the second"
        )


def optional_rotation(grid: TokenGrid, call: Call) -> Rotation | None:
    """For the ops with a cache, which may go without a table."""
    options = call.options
    if options.table is None:
        if call.positions is not None or check_int("rotary_offset", options.rotary_offset) != 0:
            raise ValueError("positions and rotary_offset need a table; leave all three out to go without rotating")
        return None
    if not isinstance(call.positions, Tensor):
        raise wrong_type("positions", call.positions, f"a tensor when {call.op.name} is given a table")
    return table_rotation(grid, options, call.positions)


def table_angles(table: TableGroup, device: torch.device) -> StoredAngles | ComputedAngles:
    return _stored_angles(table, device) if table.turns is None else _computed_angles(table, device)


def _stored_angles(table: Any, device: torch.device) -> StoredAngles:
    check_table(table.cos, table.sin, table.style)
    return StoredAngles(_table_part(table.cos, device), _table_part(table.sin, device))


def _computed_angles(table: TableGroup, device: torch.device) -> ComputedAngles:
    turns = check_tensor("table.turns", table.turns, [torch.int64])
    if turns.ndim != 2 or turns.shape[0] != 2 or turns.shape[1] == 0:
        raise ValueError(f"table.turns must have shape [2, rotary_dim / 2], got {list(turns.shape)}")
    if table.cos is not None or table.sin is not None:
        raise ValueError("a table that computes its angles cannot have cos or sin")
    check_style(table.style)
    rows = check_int("table.max_positions", table.max_positions, minimum=1)
    amplitude = check_real("table.attention_factor", table.attention_factor, -math.inf)
    return ComputedAngles(_table_part(turns, device), rows, amplitude)


def _table_part(part: Tensor, device: torch.device) -> Tensor:
    if device.type == "meta":  # a table never follows its model there
        return part.to(device)
    if part.device != device:
        advice = "wrap tensors that have values" if part.is_meta else f"call table.to({str(device)!r})"
        raise ValueError(f"table is on {part.device}, but the other tensors are on {device}; {advice}")
    return part


def rotary_width(table: Any) -> int:
    """Of a valid `TableGroup`."""
    width: int = 2 * (table.cos if table.turns is None else table.turns).shape[-1]
    return width


def rotation_by(
    angles: StoredAngles | ComputedAngles, positions: Operand | int, options: Options, axis_masks: Tensor | None = None
) -> Rotation:
    reads, writes = STYLES[table_of(options).style]
    if check_flag("inverse", options.inverse):
        reads, writes = writes, reads
    hadamard = hadamard_of(table_of(options))
    return Rotation(angles, positions, reads, writes, options.inverse, axis_masks, hadamard=hadamard)


def hadamard_of(table: TableGroup) -> int:
    return 0 if table.hadamard is None else check_hadamard(table.hadamard)


def refuse_hadamard(rotation: Rotation) -> None:
    if rotation.hadamard:
        raise ValueError(
            f"MLA takes no table with a Hadamard transform, as its keys lie in two tensors; this one has "
            f"hadamard={rotation.hadamard}, so pass the table that it was made from"
        )


def check_offset(value: object, rotation: Rotation, rotated: dict[str, Operand]) -> int:
    offset = check_int("rotary_offset", value, minimum=0)
    for name, operand in rotated.items():
        if operand.width < offset + rotation.width:
            raise ValueError(
                f"{name} must have at least rotary_offset + rotary_dim = {offset} + {rotation.width} channels "
                f"in each head, got {operand.width} (cos and sin have one column for each pair: of transformers', "
                "pass the first half)"
            )
        if rotation.hadamard and operand.width % rotation.hadamard:
            raise ValueError(
                f"table.hadamard = {rotation.hadamard} must divide the {operand.width} channels of {name}'s heads"
            )
    return offset


def trailing_offset(q: Tensor, rotation: Rotation) -> int:
    """Where MLA's rotating channels start."""
    if q.shape[-1] < rotation.width:
        raise ValueError(f"q must have at least table.rotary_dim = {rotation.width} channels, got {q.shape[-1]}")
    return q.shape[-1] - rotation.width


def check_rotates_whole(k_pe: Tensor, rotation: Rotation) -> None:
    if k_pe.shape[-1] != rotation.width:
        raise ValueError(f"k_pe must have table.rotary_dim = {rotation.width} channels, got {k_pe.shape[-1]}")


def empty_of_width(like: Tensor, width: int, dtype: torch.dtype | None = None) -> Tensor:
    """Its other dimensions are in the same order in memory as `like`'s."""
    strides = like.stride()
    order: list[int] = []
    for dim in range(like.ndim - 1):  # torch.compile cannot trace sorted() on symbolic strides
        order.insert(len([earlier for earlier in order if strides[earlier] >= strides[dim]]), dim)
    shape = (*like.shape[:-1], width)
    return torch.empty_permuted(shape, (*order, like.ndim - 1), dtype=dtype or like.dtype, device=like.device)


def whole_heads(
    source: Operand,
    output: Tensor | None,
    rotary_offset: int | None = None,
    norm: Norm | None = None,
    cache: Sink | None = None,
    front: Operand | None = None,
    finish: Finish | None = None,
) -> Segment:
    """The segment for every channel of `front` and the source. `output` is in the source's layout."""
    scale, group_scales, factor = (None, None, None) if finish is None else finish
    sinks = [] if output is None else [Sink(Operand(output, source.axes), False, scale, group_scales)]
    sinks += [] if cache is None else [cache]
    joined = Source(source, front=front)
    width = joined.front_width + source.tensor.shape[-1]
    return Segment(source.size(2), width, joined, tuple(sinks), rotary_offset, norm, factor=factor)
