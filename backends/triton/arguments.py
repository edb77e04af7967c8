"""What the kernels are told at each launch. An empty tuple stands for what a job lacks, and costs no parameter."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._reference.fp8 import FORMATS
from ..job import ABSENT, Job, NormGradient, Operand, Rotation, Segment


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
    faults: Any


def members(value: Any, kind: type) -> Iterator[Any]:
    """Those of one kind, at any depth."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, tuple):
        for member in value:
            yield from members(member, kind)


def view_from(tensor: Tensor, first_channel: int) -> Tensor:
    view = tensor[..., first_channel:] if first_channel else tensor
    return view.view(torch.uint8) if view.dtype in FORMATS else view


def arguments_of(job: Job, faults: object, pointer: Callable[[Tensor, int], object] = view_from) -> Arguments:
    """`pointer` makes what stands for a tensor from one of its channels on."""

    def strided(operand: Operand) -> Strided:
        strides = *map(operand.stride, range(3)), operand.tensor.stride(-1)
        return Strided(pointer(operand.tensor, operand.first_channel), *strides)

    def indices(operand: Operand | int | None) -> Any:
        return (
            Indices(pointer(operand.tensor, 0), *map(operand.stride, range(3))) if isinstance(operand, Operand) else ()
        )

    def table(rotation: Rotation) -> Table:
        cos, sin = map(strided, rotation.angles.operands)
        masks = rotation.axis_masks
        return Table(
            cos, sin, indices(rotation.positions), () if masks is None else Masks(pointer(masks, 0), *masks.stride())
        )

    def norm_gradient(gradient: NormGradient) -> Gradient:
        return Gradient(strided(gradient.input), pointer(gradient.parameter_sums, 0), len(gradient.parameter_sums))

    def operands(segment: Segment) -> Operands:
        output, cache, norm, gradient = segment.output, segment.cache, segment.norm, segment.norm_gradient
        scale = None if cache is None else cache.scale
        return Operands(
            strided(segment.source.operand),
            () if output is None else strided(output.operand),
            () if cache is None else strided(cache.operand),
            scale=() if scale is None else Scale(pointer(scale, 0), scale.stride(0) if scale.numel() > 1 else 0),
            weight=() if norm is None else strided(Operand(norm.weight, (ABSENT,) * 3)),
            norm=() if norm is None else NormConstants(norm.eps, norm.weight_offset),
            gradient=() if gradient is None else norm_gradient(gradient),
        )

    rotation = job.rotation
    first_position = rotation.positions if rotation is not None and isinstance(rotation.positions, int) else 0
    table_rows = 0 if rotation is None else rotation.rows
    page_size = 1 if job.cache is None else job.cache.size(1)
    sizes = Sizes(job.batch * job.sequence, job.sequence, first_position, table_rows, page_size, job.slot_count)
    segments = tuple(map(operands, job.segments))
    return Arguments(segments, () if rotation is None else table(rotation), indices(job.slots), sizes, faults)
