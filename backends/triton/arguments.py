"""What the kernels are told at each launch. An empty tuple stands for what a job lacks, and costs no parameter."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..job import (
    ABSENT,
    ROWS,
    ComputedAngles,
    Job,
    NormGradient,
    Operand,
    Rotation,
    Segment,
    Sink,
    Source,
    parameter_strides,
)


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


class GroupScales(NamedTuple):
    """As `Strided`, with groups for channels. No alignment is asked of it."""

    data: Any
    outer: Any
    inner: Any
    head: Any
    channel: Any


class Coding(NamedTuple):
    """What only some formats need."""

    group_scales: Any
    min_scale: Any
    run: Any  # the stride between the runs of a 5-D cache


class Slots(NamedTuple):
    """Of a job that reads a cache."""

    source: Indices
    destination: Any
    layers: Any


class IndexList(NamedTuple):
    data: Any
    stride: Any
    length: Any


class PageTable(NamedTuple):
    """Takes the place of the slots."""

    positions: Indices
    requests: Indices
    pages: IndexList
    starts: IndexList


class NormConstants(NamedTuple):
    eps: Any
    weight_offset: Any


class Gradient(NamedTuple):
    input: Strided
    groups: Any
    of_weight: Any
    of_bias: Any
    partial_sums: Any


class Operands(NamedTuple):
    source: Strided
    front: Any
    output: Any
    cache: Any  # in a job that reads a cache, its one sink, even if that is dense
    scale: Any  # there, the source's
    output_scale: Any
    coding: Any
    output_coding: Any
    source_coding: Any
    weight: Any
    bias: Any
    norm: Any
    gradient: Any
    factor: Any


class Masks(NamedTuple):
    data: Any
    axis: Any
    channel: Any  # between pairs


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
    return view.view(torch.uint8) if view.element_size() == 1 else view


def arguments_of(
    job: Job,
    faults: object,
    pointer: Callable[[Tensor, int], object] = view_from,
    length: Callable[[Tensor], object] = len,
) -> Arguments:
    """`pointer` makes what stands for a tensor from one of its channels on, and `length` for a list's length."""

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
        sums = gradient.of_weight, gradient.of_bias, gradient.partial_sums
        return Gradient(
            strided(gradient.input), gradient.groups, *(() if own is None else pointer(own, 0) for own in sums)
        )

    def scale_of(end: Source | Sink | None) -> Any:
        if end is None or (scale := end.scale) is None:
            return ()
        return Scale(pointer(scale, 0), scale.stride(0) if scale.numel() > 1 else 0)

    def coding_of(end: Source | Sink | None) -> Any:
        if end is None or (end.group_scales is None and end.operand.run_dim == ABSENT):
            return ()
        operand, scales = end.operand, end.group_scales
        run = () if operand.run_dim == ABSENT else operand.tensor.stride(operand.run_dim)
        return (
            Coding((), (), run)
            if scales is None
            else Coding(GroupScales(*strided(scales.operand)), scales.min_scale, run)
        )

    def operands(segment: Segment) -> Operands:
        (output, cache), norm, gradient = job.sinks_of(segment), segment.norm, segment.norm_gradient
        return Operands(
            strided(segment.source.operand),
            () if segment.source.front is None else strided(segment.source.front),
            () if output is None else strided(output.operand),
            () if cache is None else strided(cache.operand),
            scale=scale_of(segment.source if job.reads_cache else cache),
            output_scale=scale_of(output),
            coding=coding_of(cache),
            output_coding=coding_of(output),
            source_coding=coding_of(segment.source),
            weight=() if norm is None else parameter(norm.weight, segment.width),
            bias=() if norm is None else parameter(norm.bias, segment.width),
            norm=() if norm is None else NormConstants(norm.eps, norm.weight_offset),
            gradient=() if gradient is None else norm_gradient(gradient),
            factor=indices(segment.factor),
        )

    rotation = job.rotation
    first_position = rotation.positions if rotation is not None and isinstance(rotation.positions, int) else 0
    table_rows = 0 if rotation is None else rotation.rows
    page_size = 1 if job.cache is None else job.cache.size(1)
    sizes = Sizes(job.batch * job.sequence, job.sequence, first_position, table_rows, page_size, job.slot_count)
    segments = tuple(map(operands, job.segments))
    slots = indices(job.slots)
    if (pages := job.page_table) is not None:
        lists = (
            IndexList(pointer(listed, 0), listed.stride(0), length(listed)) for listed in (pages.pages, pages.starts)
        )
        slots = PageTable(slots, indices(pages.requests), *lists)
    if job.reads_cache:  # a move's table of layers takes the empty tensor's place at the launch
        layers = () if job.slots is None else torch.empty(0, dtype=torch.int64, device="cpu")
        slots = Slots(indices(job.source_slots), slots, layers)
    return Arguments(segments, () if rotation is None else table(rotation), slots, sizes, faults)
