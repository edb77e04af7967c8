"""Cuts a job on the CPU into runs of tokens. Their intermediate results are bounded, and stay in its caches."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from ..job import Job, Operand, Rotation, Segment, Sink, Source, StoredAngles, arithmetic_dtype

_BLOCK_ELEMENTS = 2**19

# Indices of the batch and of the sequence.
Tokens = tuple[range, range]
End = TypeVar("End", Source, Sink)


def token_blocks(job: Job) -> Iterator[Job]:
    """Each block must be run before the next is taken, because the parameters' gradients are added up here."""
    token_elements = max(max(segment.heads, segment.source.operand.size(2)) * segment.width for segment in job.segments)
    count = max(1, _BLOCK_ELEMENTS // token_elements)
    # A move's batch counts the layers, which are taken in turn anyway.
    if job.device.type != "cpu" or count >= job.sequence * (1 if job.is_move else job.batch):
        yield job
        return
    totals = [torch.zeros_like(own, dtype=arithmetic_dtype(job.dtype)) for own in _parameter_gradients(job)]
    batches = _runs(job.batch, job.batch if job.is_move else max(1, count // job.sequence))
    for tokens in itertools.product(batches, _runs(job.sequence, count)):
        block = replace(
            job,
            batch=len(tokens[0]),
            sequence=len(tokens[1]),
            segments=tuple(_segment_at(segment, tokens) for segment in job.segments),
            rotation=None if job.rotation is None else _rotation_at(job.rotation, tokens),
            slots=None if job.slots is None else _operand_at(job.slots, tokens),
            source_slots=None if job.source_slots is None else _operand_at(job.source_slots, tokens),
        )
        yield block
        for total, part in zip(totals, _parameter_gradients(block), strict=True):
            total += part
    for target, total in zip(_parameter_gradients(job), totals, strict=True):
        target.copy_(total)


def _parameter_gradients(job: Job) -> list[Tensor]:
    return [gradient for segment in job.segments for gradient in segment.parameter_gradients]


def _runs(size: int, length: int) -> list[range]:
    return [range(start, min(start + length, size)) for start in range(0, size, length)]


def _operand_at(operand: Operand, tokens: Tokens) -> Operand:
    tensor = operand.tensor
    for axis, run in enumerate(tokens):
        if operand.size(axis) not in (1, len(run)):
            tensor = tensor.narrow(operand.axes[axis], run.start, len(run))
    table = operand.page_table and replace(
        operand.page_table, requests=_operand_at(operand.page_table.requests, tokens)
    )
    return replace(operand, tensor=tensor, page_table=table)


def _end_at(end: End, tokens: Tokens) -> End:
    if end.by_slot:
        return end
    scales = end.group_scales and replace(end.group_scales, operand=_operand_at(end.group_scales.operand, tokens))
    return replace(end, operand=_operand_at(end.operand, tokens), group_scales=scales)


def _segment_at(segment: Segment, tokens: Tokens) -> Segment:
    source, gradient = _end_at(segment.source, tokens), segment.norm_gradient

    def sink_at(sink: Sink) -> Sink:
        if segment.in_place and not sink.by_slot:  # `in_place` tests the tensors' identity, so it must be kept
            return replace(sink, operand=replace(sink.operand, tensor=source.operand.tensor))
        return _end_at(sink, tokens)

    if gradient is not None:
        of_weight, of_bias = (
            None if own is None else torch.empty_like(own, dtype=arithmetic_dtype(source.operand.tensor.dtype))
            for own in (gradient.of_weight, gradient.of_bias)
        )
        gradient = replace(gradient, input=_operand_at(gradient.input, tokens), of_weight=of_weight, of_bias=of_bias)
    if source.front is not None:
        source = replace(source, front=_operand_at(source.front, tokens))
    sinks, factor = tuple(map(sink_at, segment.sinks)), segment.factor and _operand_at(segment.factor, tokens)
    return replace(segment, source=source, sinks=sinks, norm_gradient=gradient, factor=factor)


def _rotation_at(rotation: Rotation, tokens: Tokens) -> Rotation:
    if isinstance(rotation.positions, Operand):
        return replace(rotation, positions=_operand_at(rotation.positions, tokens))
    if rotation.is_shift:  # the int is every token's
        return rotation
    angles = rotation.angles
    if isinstance(angles, StoredAngles):  # the position selects the sequence's rows
        cos, sin = (_operand_at(plane, (tokens[0], range(angles.rows))).tensor for plane in angles.operands)
        angles = replace(angles, cos=cos, sin=sin)
    return replace(rotation, angles=angles, positions=rotation.positions + tokens[1].start)
