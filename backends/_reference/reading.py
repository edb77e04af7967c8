"""The jobs that read a cache, in tensor ops: a gather, and either half of a move."""

from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from ..job import Job, LayerTensors, Operand, Segment, Sink, Source
from . import steps
from .angles import TokenAngles
from .indexing import checked_slots, either, live_tokens, token_angles
from .quantization import Shift, Stored, decoded, encoded
from .scatter import Scatter, gathered
from .shifts import dither_of
from .writing import write_stored

End = TypeVar("End", Source, Sink)


def read_cache(job: Job) -> None:
    assert job.source_slots is not None
    slots, bad = checked_slots(job, job.source_slots)
    is_read = live_tokens(slots, bad)
    places, rotation = slots.long() * is_read, job.rotation
    angles = None if rotation is None else TokenAngles(rotation, *token_angles(job, rotation), job.dtype)
    scatter = None
    if job.slots is not None:
        destinations, bad = checked_slots(job, job.slots)
        scatter = Scatter(job, destinations, either(either(~is_read, bad), None if angles is None else angles.bad))
    for segment in (layer for whole in job.segments for layer in _layers(whole)):
        (sink,), stored = segment.sinks, _read(segment.source, places)
        if not segment.is_copy:
            stored = _converted(stored, segment, angles)
        if scatter is None:
            unread = torch.where(slots < 0, 0, torch.nan).to(stored.elements.dtype)
            stored = Stored(torch.where(is_read[..., None, None], stored.elements, unread[..., None, None]))
        if scatter is not None and sink.by_slot:
            scatter.store(sink, stored)
        else:
            write_stored(sink, stored)


def _read(source: Source, slots: Tensor) -> Stored:
    def tokens_of(operand: Operand) -> Tensor:
        return gathered(operand.element_view(), slots) if source.by_slot else operand.element_view()

    scales = source.group_scales
    return Stored(tokens_of(source.operand), None if scales is None else tokens_of(scales.operand))


def _converted(stored: Stored, segment: Segment, angles: TokenAngles | None) -> Stored:
    heads, (sink,) = decoded(stored, segment.source), segment.sinks
    if angles is None or segment.rotary_offset is None:
        return encoded([heads], sink)
    rotation = angles.rotation
    shift = Shift(dither_of(steps.split(segment, heads, rotation)[1]), stored.scales) if rotation.is_shift else None
    before, rotating, after = steps.split(segment, steps.begun(segment, rotation, heads), rotation)
    runs = [before, *angles.rotate_each([rotating], False), after]
    return encoded(steps.finished(segment, rotation, runs), sink, shift)


def _layers(segment: Segment) -> list[Segment]:
    if segment.layers is None:
        return [segment]
    return [
        replace(segment, source=_in_layer(segment.source, *layer), sinks=(_in_layer(segment.sinks[0], *layer),))
        for layer in enumerate(segment.layers)
    ]


def _in_layer(end: End, index: int, layer: LayerTensors) -> End:
    def moved(operand: Operand, cache: Tensor | None) -> Operand:
        if end.by_slot and cache is not None:
            return replace(operand, tensor=cache)
        return replace(operand, tensor=operand.tensor.narrow(operand.axes[0], index, 1))

    codes, scale, scales = layer
    groups = end.group_scales and replace(end.group_scales, operand=moved(end.group_scales.operand, scales))
    return replace(end, operand=moved(end.operand, codes), scale=scale, group_scales=groups)
