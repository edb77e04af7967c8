"""Cuts a job on the CPU into runs of tokens. Their intermediate results are bounded, and stay in its caches."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..job import Job, Operand, Rotation, Segment, Sink

_BLOCK_ELEMENTS = 2**19

# Indices of the batch and of the sequence.
Tokens = tuple[range, range]


def token_blocks(job: Job) -> Iterator[Job]:
    """Each block must be run before the next is taken, because a norm's weight gradients are added up here."""
    count = max(1, _BLOCK_ELEMENTS // max(segment.source.operand.size(2) * segment.width for segment in job.segments))
    if job.device.type != "cpu" or count >= job.batch * job.sequence:
        yield job
        return
    sums = [segment.norm_gradient.weight_sums for segment in job.segments if segment.norm_gradient is not None]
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


def _narrowed(tensor: Tensor, dim: int, run: range) -> Tensor:
    return tensor if tensor.shape[dim] in (1, len(run)) else tensor.narrow(dim, run.start, len(run))


def _operand_at(operand: Operand, tokens: Tokens) -> Operand:
    tensor = operand.tensor
    for axis, run in enumerate(tokens):
        if operand.size(axis) > 1:
            tensor = _narrowed(tensor, operand.axes[axis], run)
    return replace(operand, tensor=tensor)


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
    return replace(segment, source=replace(segment.source, operand=source), sinks=sinks, norm_gradient=gradient)


def _rotation_at(rotation: Rotation, tokens: Tokens) -> Rotation:
    if isinstance(rotation.positions, Operand):
        return replace(rotation, positions=_operand_at(rotation.positions, tokens))
    cos, sin = (_narrowed(it, 0, tokens[0]) if it.ndim == 3 else it for it in (rotation.cos, rotation.sin))
    return replace(rotation, cos=cos, sin=sin, positions=rotation.positions + tokens[1].start)
