"""What the kernels are told at each launch. An empty tuple stands for what a job lacks, and costs no parameter."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..fp8 import FORMATS
from ..job import ABSENT, Job, Operand, Rotation, Segment


class Strided(NamedTuple):
    """[batch, sequence, head, channel], [page, row, head, channel] or [batch, position, 1, pair], in elements."""

    data: Any
    outer: Any
    inner: Any
    head: Any
    channel: Any


class Indices(NamedTuple):
    data: Any
    batch: Any
    sequence: Any
    axis: Any


class Scale(NamedTuple):
    data: Any
    head: Any


class NormConstants(NamedTuple):
    eps: Any
    weight_offset: Any


class Gradient(NamedTuple):
    input: Strided
    weight_sums: Any
    groups: Any


class Operands(NamedTuple):
    source: Strided
    output: Any
    cache: Any
    scale: Any
    weight: Any
    norm: Any
    gradient: Any


class Masks(NamedTuple):
    data: Any
    axis: Any
    pair: Any


class Table(NamedTuple):
    cos: Strided
    sin: Strided
    positions: Any
    axis_masks: Any


class Sizes(NamedTuple):
    tokens: Any
    sequence: Any
    first_position: Any
    table_rows: Any
    page_size: Any
    slot_count: Any


class Arguments(NamedTuple):
    segments: tuple[Operands, ...]
    table: Any
    slots: Any
    sizes: Sizes
    faults: Tensor


def members(value: Any, kind: type) -> Iterator[Any]:
    """Those of one kind, at any depth."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, tuple):
        for member in value:
            yield from members(member, kind)


def arguments_of(job: Job, faults: Tensor) -> Arguments:
    rotation = job.rotation
    first_position = rotation.positions if rotation is not None and isinstance(rotation.positions, int) else 0
    table_rows = 0 if rotation is None else rotation.rows
    page_size = 1 if job.cache is None else job.cache.size(1)
    sizes = Sizes(job.batch * job.sequence, job.sequence, first_position, table_rows, page_size, job.slot_count)
    table = () if rotation is None else _table(rotation)
    return Arguments(tuple(map(_operands, job.segments)), table, _indices(job.slots), sizes, faults)


def _table(rotation: Rotation) -> Table:
    cos, sin = (_strided(Operand(plane, rotation.plane_axes)) for plane in (rotation.cos, rotation.sin))
    masks = rotation.axis_masks
    return Table(cos, sin, _indices(rotation.positions), () if masks is None else Masks(masks, *masks.stride()))


def _operands(segment: Segment) -> Operands:
    scale, norm, gradient = segment.scale, segment.norm, segment.norm_gradient
    return Operands(
        _strided(segment.source),
        _strided(segment.output),
        _strided(segment.cache),
        scale=() if scale is None else Scale(scale, scale.stride(0) if scale.numel() > 1 else 0),
        weight=() if norm is None else _strided(Operand(norm.weight, (ABSENT,) * 3)),
        norm=() if norm is None else NormConstants(norm.eps, norm.weight_offset),
        gradient=() if gradient is None else Gradient(_strided(gradient[0]), gradient[1], len(gradient[1])),
    )


def _strided(operand: Operand | None) -> Any:
    if operand is None:
        return ()
    data = operand.tensor[..., operand.first_channel :] if operand.first_channel else operand.tensor
    data = data.view(torch.uint8) if data.dtype in FORMATS else data
    return Strided(data, operand.stride(0), operand.stride(1), operand.stride(2), data.stride(-1))


def _indices(operand: Operand | int | None) -> Any:
    return Indices(operand.tensor, *map(operand.stride, range(3))) if isinstance(operand, Operand) else ()
