"""What the kernels are told at each launch. An empty tuple stands for what a job lacks, and costs no parameter."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._reference.fp8 import FORMATS
from ..job import ROWS, ComputedAngles, Job, NormGradient, Operand, Rotation, Segment, parameter_strides


class Strided(NamedTuple):
    """[batch, sequence, head, channel], [page, row, head, channel] or [batch, position, head, pair], in elements."""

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
    parameter_sums: Any
    groups: Any


class Operands(NamedTuple):
    source: Strided
    front: Any
    output: Any
    cache: Any
    scale: Any
    weight: Any
    bias: Any
    norm: Any
    gradient: Any


class Masks(NamedTuple):
    data: Any
    axis: Any
    pair: Any


class Table(NamedTuple):
    cos: Any
    sin: Any
    turns: Any
    amplitude: Any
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
        angles, masks = rotation.angles, rotation.axis_masks
        positions = indices(rotation.positions), () if masks is None else Masks(pointer(masks, 0), *masks.stride())
        if isinstance(angles, ComputedAngles):
            return Table((), (), strided(Operand(angles.turns, ROWS)), angles.amplitude, *positions)
        return Table(strided(angles.operands[0]), strided(angles.operands[1]), (), (), *positions)

    def parameter(tensor: Tensor | None, width: int) -> Any:
        return () if tensor is None else Strided(pointer(tensor, 0), 0, 0, *parameter_strides(tensor, width))

    def norm_gradient(gradient: NormGradient) -> Gradient:
        sums = gradient.parameter_sums
        return Gradient(strided(gradient.input), pointer(sums, 0) if sums.numel() else (), len(sums))

    def operands(segment: Segment) -> Operands:
        output, cache, norm, gradient = segment.output, segment.cache, segment.norm, segment.norm_gradient
        scale = None if cache is None else cache.scale
        return Operands(
            strided(segment.source.operand),
            () if segment.source.front is None else strided(segment.source.front),
            () if output is None else strided(output.operand),
            () if cache is None else strided(cache.operand),
            scale=() if scale is None else Scale(pointer(scale, 0), scale.stride(0) if scale.numel() > 1 else 0),
            weight=() if norm is None else parameter(norm.weight, segment.width),
            bias=() if norm is None else parameter(norm.bias, segment.width),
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
