"""What the ops' validators share."""

import math
from typing import Any

import torch
from torch import Tensor

from .._base.checks import (
    FLOAT_DTYPES,
    STYLES,
    check_device,
    check_flag,
    check_int,
    check_real,
    check_table,
    check_tensor,
    is_int,
    wrong_type,
)
from .._base.options import NormGroup, Options, TableGroup, labelled
from ..backends.job import Norm, Operand, Rotation, Segment, Sink, Source
from .call import Call
from .tokens import TokenGrid

# What every differentiable op's schema has after its activations.
ROTATION_PARAMETERS = (
    "Tensor cos, Tensor sin, Tensor? positions, SymInt first_position, str style, str layout, "
    "int rotary_offset, bool inverse, str? backend"
)
NORM_PARAMETERS = "q_weight", "q_eps", "q_weight_offset", "k_weight", "k_eps", "k_weight_offset"


def table_of(options: Options) -> TableGroup:
    assert options.table is not None  # the public functions of the ops that need a table demand one
    return options.table


def table_tensors(call: Call) -> dict[str, Any]:
    return {"positions": call.positions} | labelled("table", TableGroup, call.options.table)


def table_rotation(grid: TokenGrid, options: Options, positions: Any) -> Rotation:
    table, device = table_of(options), grid.leader.device
    cos, sin, masks = table.cos, table.sin, table.axis_masks
    check_table(cos, sin, table.style)
    if device.type == "meta":  # a table never follows its model there
        cos, sin, masks = cos.to(device), sin.to(device), None if masks is None else masks.to(device)
    for part in (cos, masks):
        if part is not None and part.device != device:
            advice = "wrap tensors that have values" if part.is_meta else f"call table.to({str(device)!r})"
            raise ValueError(f"table is on {part.device}, but the other tensors are on {device}; {advice}")
    if masks is not None and (masks.dtype != torch.uint8 or masks.ndim != 2 or masks.shape[1] != cos.shape[1]):
        raise ValueError(f"table.axes must have an entry for each of the table's {cos.shape[1]} pairs")

    if isinstance(positions, Tensor):
        operand = grid.positions(positions, axis_count=None if masks is None else masks.shape[0])
        return rotation_by(cos, sin, operand, options, masks if operand.has_head_axis else None)
    if positions is not None and not is_int(positions):
        raise wrong_type("positions", positions, "a tensor, an int or None")
    return rotation_by(cos, sin, 0 if positions is None else check_int("positions", positions), options)


def rotation_by(
    cos: Tensor, sin: Tensor, positions: Operand | int, options: Options, axis_masks: Tensor | None = None
) -> Rotation:
    reads, writes = STYLES[table_of(options).style]
    if check_flag("inverse", options.inverse):
        reads, writes = writes, reads
    return Rotation(cos, sin, positions, reads, writes, options.inverse, axis_masks)


def check_offset(value: object, rotation: Rotation, rotated: dict[str, Operand]) -> int:
    offset = check_int("rotary_offset", value, minimum=0)
    for name, operand in rotated.items():
        if operand.tensor.shape[-1] < offset + rotation.width:
            raise ValueError(
                f"{name} must have at least rotary_offset + rotary_dim = {offset} + {rotation.width} channels "
                f"in each head, got {operand.tensor.shape[-1]} (cos and sin have one column for each pair)"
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


def check_norms(options: Options, operands: dict[str, Operand]) -> dict[str, NormGroup]:
    norms = {}
    for name, norm in (("q", options.q_norm), ("k", options.k_norm)):
        if norm is None:
            continue
        if name not in operands:
            raise ValueError(f"{name}_norm is given, but {name} is None")
        label, weight, heads = f"{name}_norm.weight", norm.weight, operands[name].tensor
        check_device(label, check_tensor(label, weight, FLOAT_DTYPES, sharded=True), name, heads.device)
        if weight.ndim != 1 or weight.shape[0] != heads.shape[-1]:
            raise ValueError(
                f"{label} must have shape [{heads.shape[-1]}], one entry for each channel of {name}'s heads, "
                f"got {list(weight.shape)}"
            )
        eps = check_real(f"{name}_norm.eps", norm.eps, minimum=0)
        norms[name] = NormGroup(weight, eps, check_real(f"{name}_norm.weight_offset", norm.weight_offset, -math.inf))
    return norms


def whole_heads(
    source: Operand,
    output: Tensor | None,
    rotary_offset: int | None = None,
    norm: NormGroup | None = None,
    cache: Sink | None = None,
) -> Segment:
    """The segment for every channel of the source. `output` has the source's shape."""
    sinks = [] if output is None else [Sink(Operand(output, source.axes))]
    sinks += [] if cache is None else [cache]
    job_norm = None if norm is None else Norm(*norm)  # type: ignore[arg-type]
    return Segment(source.size(2), source.tensor.shape[-1], Source(source), tuple(sinks), rotary_offset, job_norm)
