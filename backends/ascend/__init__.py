"""The `ascend` backend: torch_npu's fused ops, on contiguous copies and with indices made safe."""

import threading
from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import Tensor

from .. import faults
from ..base import Backend, beyond_kernels
from ..fp8 import FORMATS, quantized
from ..job import Job, Rotation, Segment
from ..norm import finish_backward, normalized, with_rotated
from .rotators import ROTATORS, Rotator, pairs_adjacent
from .trial import trial_jobs
from .vendor import Vendor
from .writers import WRITERS, Writer

Op = TypeVar("Op", Rotator, Writer)


class _DeclinedError(Exception):
    pass


class AscendBackend(Backend):
    # The ops take the table in the activations' dtype, and may round each product to it.
    half_precision_ulps = 3

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._rotators: list[Rotator] = []
        self._writers: list[Writer] = []
        self._failure: str | None = None

    def unavailable(self, device: torch.device) -> str | None:
        if device.type != "npu":
            return f"it needs an Ascend NPU, and the device is {device}"
        with self._lock:
            if not self._rotators and self._failure is None:
                try:
                    self._start(device)
                except Exception as error:  # without CANN, or with one that is too old, torch_npu fails in several ways
                    self._failure = f"torch_npu is not usable: {error}"
        return self._failure

    def _start(self, device: torch.device) -> None:
        """torch_npu registers its ops whether or not the installed CANN has their kernels, so this tries them."""
        vendor = Vendor()
        self._writers = [writer(vendor) for writer in WRITERS]
        self._rotators = [rotator(vendor) for rotator in ROTATORS]
        for job in trial_jobs(device):
            is_safe = job.rotation is None or vendor.has_public_rotation()  # the private op would keep our table
            if is_safe and self.declines(job) is None:
                self.run(job)
        if not faults.is_capturing(device):
            faults.synchronize(device)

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
                widened = _widened(job)
                rotator = _first_willing((rotator, rotator.declines(widened, rotation)) for rotator in self._rotators)
        return rotator, writer

    def run(self, job: Job) -> None:
        rotator, writer = self._choose(job)
        sources = [_normalized_source(segment) for segment in job.segments]
        rotated: dict[int, Tensor] = {}
        bad = None
        if rotator is not None and job.rotation is not None:
            rotated, bad = _rotate(_widened(job), job.rotation, rotator, sources)
        stored = []
        for place, (segment, heads) in enumerate(zip(job.segments, sources, strict=True)):
            if place in rotated and (segment.cache is not None or not segment.keeps_rest):
                heads = with_rotated(heads, segment.rotary_offset or 0, rotated[place])
            if segment.norm_gradient is not None:
                finish_backward(segment, heads)
            elif segment.output is not None and segment.keeps_rest:
                output = segment.output.view(segment.width)
                output.narrow(3, segment.rotary_offset or 0, rotated[place].shape[3]).copy_(rotated[place])
            elif segment.output is not None:
                segment.output.view(segment.width).copy_(heads)
            if segment.cache is not None:
                stored.append(_as_stored(heads, segment.scale, segment.cache.tensor.dtype).flatten(0, 1).contiguous())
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


def _widened(job: Job) -> Job:
    """The job as its rotator sees it. Beside a norm or an fp8 cache it runs in fp32, so that nothing rounds twice."""
    quantizes = job.cache is not None and job.cache.tensor.dtype in FORMATS
    return job._replace(dtype=torch.float32) if quantizes or any(it.norm for it in job.segments) else job


def _normalized_source(segment: Segment) -> Tensor:
    heads = segment.source.view(segment.width)
    if segment.sums_heads:
        return heads.sum(2, keepdim=True, dtype=torch.float32).to(heads.dtype)
    return heads if segment.norm is None or segment.norm_gradient is not None else normalized(heads, segment.norm)


def _as_stored(heads: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    return quantized(heads, scale, dtype).view(torch.int8) if dtype in FORMATS else heads.to(dtype)


def _rotate(
    job: Job, rotation: Rotation, rotator: Rotator, heads: list[Tensor]
) -> tuple[dict[int, Tensor], Tensor | None]:
    """The [batch, sequence, head, rotary_dim] result of each rotating segment, by its place, and the bad tokens."""
    reordered = not pairs_adjacent(rotation)
    sources = {}
    for place, segment in enumerate(job.segments):
        if segment.rotary_offset is not None:
            channels = heads[place].narrow(3, segment.rotary_offset, rotation.width).to(job.dtype)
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


backend = AscendBackend()
