"""The `ascend` backend: torch_npu's fused ops, on contiguous copies and with indices made safe."""

import threading
from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import Tensor

from ..base import Backend, beyond_kernels
from ..job import Job, Rotation, Segment
from .rotators import ROTATORS, Rotator, pairs_adjacent
from .vendor import Vendor
from .writers import WRITERS, Writer

Op = TypeVar("Op", Rotator, Writer)


class _DeclinedError(Exception):
    pass


class AscendBackend(Backend):
    # The ops take the table in the activations' dtype, and may round each product to it.
    half_precision_ulps = 3

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._rotators: list[Rotator] = []
        self._writers: list[Writer] = []
        self._failure: str | None = None

    def unavailable(self, device: torch.device) -> str | None:
        if device.type != "npu":
            return f"it needs an Ascend NPU, and the device is {device}"
        with self._lock:
            if not self._rotators and self._failure is None:
                try:
                    vendor = Vendor()
                except Exception as error:  # without CANN, torch_npu fails in several ways
                    self._failure = f"torch_npu is not usable: {error}"
                else:
                    self._rotators = [rotator(vendor) for rotator in ROTATORS]
                    self._writers = [writer(vendor) for writer in WRITERS]
        return self._failure

    def declines(self, job: Job) -> str | None:
        if reason := beyond_kernels(job):
            return reason
        try:
            self._choose(job)
        except _DeclinedError as declined:
            return str(declined)
        return None

    def _choose(self, job: Job) -> tuple[Rotator | None, Writer | None]:
        rotator = writer = None
        with self._lock:
            if job.cache is not None:
                writer = _first_willing((writer, writer.declines(job)) for writer in self._writers)
            if (rotation := job.rotation) is not None and job.segments:
                rotator = _first_willing((rotator, rotator.declines(job, rotation)) for rotator in self._rotators)
        return rotator, writer

    def run(self, job: Job) -> None:
        rotator, writer = self._choose(job)
        rotated: dict[int, Tensor] = {}
        bad = None
        if rotator is not None and job.rotation is not None:
            rotated, bad = _rotate(job, job.rotation, rotator)
        stored = []
        for place, segment in enumerate(job.segments):
            if segment.output is not None:
                _fill(segment.output.view(segment.width), segment, rotated.get(place))
            if segment.cache is not None:
                stored.append((segment.output or segment.source).view(segment.width).flatten(0, 1).contiguous())
        if writer is not None and job.slots is not None:
            writer.write(job, job.slots, bad, *stored)
        torch.autograd.graph.increment_version(job.written())


def _first_willing(candidates: Iterable[tuple[Op, str | None]]) -> Op:
    reasons = []
    for op, reason in candidates:
        if reason is None:
            return op
        reasons.append(f"{op.name}: {reason}")
    raise _DeclinedError("; ".join(reasons))


def _rotate(job: Job, rotation: Rotation, rotator: Rotator) -> tuple[dict[int, Tensor], Tensor | None]:
    """The [batch, sequence, head, rotary_dim] result of each rotating segment, by its place, and the bad tokens."""
    reordered = not pairs_adjacent(rotation)
    sources = {}
    for place, segment in enumerate(job.segments):
        if segment.rotary_offset is not None:
            channels = segment.source.view(segment.width).narrow(3, segment.rotary_offset, rotation.width)
            if segment.sums_heads:
                channels = channels.sum(2, keepdim=True, dtype=torch.float32).to(job.dtype)
            if reordered and rotation.reads_interleaved:
                channels = channels.unflatten(3, (-1, 2)).transpose(3, 4)
            sources[place] = channels.flatten(3).flatten(0, 1).contiguous()

    rotate, bad = rotator.bind(job, rotation)
    results = {}
    for place, result in zip(sources, rotate(list(sources.values())) if sources else (), strict=True):
        channels = result.unflatten(0, (job.batch, job.sequence))
        if reordered and rotation.writes_interleaved:
            channels = channels.unflatten(3, (2, -1)).transpose(3, 4).flatten(3)
        results[place] = channels if bad is None else channels.masked_fill_(bad[..., None, None], torch.nan)
    return results, bad


def _fill(output: Tensor, segment: Segment, rotated: Tensor | None) -> None:
    if not segment.in_place and (rotated is None or rotated.shape[3] < segment.width):
        output.copy_(segment.source.view(segment.width))
    if rotated is not None:
        output.narrow(3, segment.rotary_offset or 0, rotated.shape[3]).copy_(rotated)


backend = AscendBackend()
