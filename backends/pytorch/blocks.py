"""Cuts a job on the CPU into runs of tokens. Their intermediate results are bounded, and stay in its caches."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch

from ..job import Job, Operand, Rotation, Segment, Sink, StoredAngles

_BLOCK_ELEMENTS = 2**19

# Indices of the batch and of the sequence.
Tokens = tuple[range, range]


def token_blocks(job: Job) -> Iterator[Job]:
    """Each block must be run before the next is taken, because a norm's parameter sums are added up here."""
    count = max(1, _BLOCK_ELEMENTS // max(segment.source.operand.size(2) * segment.width for segment in job.segments))
    if job.device.type != "cpu" or count >= job.batch * job.sequence:
        yield job
        return
    sums = [segment.norm_gradient.parameter_sums for segment in job.segments if segment.norm_gradient is not None]
    totals = [torch.zeros_like(it[0]) for it in sums]
    for tokens in itertools.product(_runs(job.batch, max(1, count // job.sequence)), _runs(job.sequence, count)):
        yield replace(
            job,
            batch=len(tokens[0]),
            sequence=len(tokens[1]),
            segments=tuple(_segment_at(segment, tokens) for segment in job.segments),
            rotation=None if job.rotation is None else _rotation_at(job.rotation, tokens),
            slots=None if job.slots is None else _operand_at(job.slots, tokens),
        )
        for total, rows in zip(totals, sums, strict=True):
            total += rows[0]
    for total, rows in zip(totals, sums, strict=True):
        rows[0] = total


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


def _segment_at(segment: Segment, tokens: Tokens) -> Segment:
    source, gradient = _operand_at(segment.source.operand, tokens), segment.norm_gradient

    def sink_at(sink: Sink) -> Sink:
        if sink.by_slot:
            return sink
        operand = replace(sink.operand, tensor=source.tensor) if segment.in_place else _operand_at(sink.operand, tokens)
        return replace(sink, operand=operand)

    if gradient is not None:
        gradient = replace(gradient, input=_operand_at(gradient.input, tokens))
    sinks = tuple(map(sink_at, segment.sinks))
    front = segment.source.front and _operand_at(segment.source.front, tokens)
    return replace(
        segment, source=replace(segment.source, operand=source, front=front), sinks=sinks, norm_gradient=gradient
    )


def _rotation_at(rotation: Rotation, tokens: Tokens) -> Rotation:
    if isinstance(rotation.positions, Operand):
        return replace(rotation, positions=_operand_at(rotation.positions, tokens))
    angles = rotation.angles
    if isinstance(angles, StoredAngles):  # the position selects the sequence's rows
        cos, sin = (_operand_at(plane, (tokens[0], range(angles.rows))).tensor for plane in angles.operands)
        angles = replace(angles, cos=cos, sin=sin)
    return replace(rotation, angles=angles, positions=rotation.positions + tokens[1].start)
