"""The `ascend` backend: torch_npu's fused ops, on contiguous copies and with indices made safe."""

import threading
from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from .. import features
from .._reference import steps
from .._reference.angles import TokenAngles
from .._reference.indexing import checked_slots, either, token_angles
from .._reference.quantization import encoded
from .._reference.reading import read_cache
from .._reference.scatter import Scatter
from .._reference.writing import write_dense
from .._torch import devices
from ..base import Backend
from ..job import ABSENT, ROWS, Job, Operand, Rotation, Segment, Sink, Source, StoredAngles
from .rotators import ROTATORS, Rotator, pairs_adjacent
from .vendor import Vendor
from .writers import WRITERS, Writer, has_writable_format

Op = TypeVar("Op", Rotator, Writer)


class _DeclinedError(Exception):
    pass


class AscendBackend(Backend):
    serves = features.COMMON | {"Segment.factor", "Rotation.hadamard", "outputs with dynamic scales"}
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
        for job in _trial_jobs(device):
            is_safe = job.rotation is None or vendor.has_public_rotation()  # the private op would keep our table
            if is_safe and self.declines(job) is None:
                self.run(job)
        if not devices.is_capturing(device):
            devices.synchronize(device)

    def exceeded_limit(self, job: Job) -> str | None:
        try:
            self._choose(job)
        except _DeclinedError as declined:
            return str(declined)
        return None

    def _choose(self, job: Job) -> tuple[Rotator | None, Writer | None]:
        """None stands for the reference, where the vendor has no op."""
        rotator = writer = None
        if job.reads_cache:
            return None, None
        with self._lock:
            if has_writable_format(job):
                writer = _first_willing((writer, writer.declines(job)) for writer in self._writers)
            if (rotation := job.rotation) is not None and job.segments and not _needs_reference(job, rotation):
                widened = _widened(job)
                rotator = _first_willing((rotator, rotator.declines(widened, rotation)) for rotator in self._rotators)
        return rotator, writer

    def run(self, job: Job) -> None:
        if job.reads_cache:
            read_cache(job)
        else:
            self._compute(job)
        torch.autograd.graph.increment_version(job.written())

    def _compute(self, job: Job) -> None:
        rotator, writer = self._choose(job)
        rotate: steps.Rotate = steps.no_rotation
        rotation, bad = job.rotation, None
        slots = None if job.slots is None else checked_slots(job, job.slots)
        bad_slots = None if slots is None else slots.bad
        if rotation is not None and rotator is not None:
            rotate, bad = _vendor_rotation(_widened(job), rotation, rotator, bad_slots)
        elif rotation is not None:
            cos, sin, bad = token_angles(job, rotation)
            rotate = TokenAngles(rotation, cos, sin, either(bad, bad_slots), job.dtype).rotate_each
        stored = []
        for segment, result in zip(job.segments, steps.compute(job.segments, rotation, rotate), strict=True):
            write_dense(job, segment, result)
            if segment.cache is not None:
                stored.append((segment.cache, encoded(result.runs, segment.cache)))
        if writer is not None and slots is not None:
            writer.write(job, slots, bad, [tokens for _, tokens in stored])
        elif slots is not None:
            scatter = Scatter(job, slots, bad)
            for sink, tokens in stored:
                scatter.store(sink, tokens)


def _trial_jobs(device: torch.device) -> tuple[Job, Job]:
    """A rotation and an append, of one token, on memory of their own."""
    width, dtype = 128, torch.float16  # every chip rotates these

    def zeros(*shape: int) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=device)

    token = Operand(zeros(1, 1, width), (ABSENT, 0, 1))
    rotation = Rotation(StoredAngles(zeros(1, width // 2), zeros(1, width // 2)), 0, False, False, False)
    rotating = Segment(1, width, Source(token), (Sink(token),), rotary_offset=0)
    caches = [Sink(Operand(zeros(1, 16, 1, width), (0, 1, 2)), by_slot=True) for _ in "kv"]
    stored = tuple(Segment(1, width, Source(token), (cache,)) for cache in caches)
    slots = Operand(torch.zeros(1, dtype=torch.int64, device=device), ROWS)
    return Job(device, dtype, 1, 1, (rotating,), rotation), Job(device, dtype, 1, 1, stored, slots=slots)


def _first_willing(candidates: Iterable[tuple[Op, str | None]]) -> Op:
    reasons = []
    for op, reason in candidates:
        if reason is None:
            return op
        reasons.append(f"{op.name}: {reason}")
    raise _DeclinedError("; ".join(reasons))


def _needs_reference(job: Job, rotation: Rotation) -> bool:
    """The vendor's ops give all heads one angle, and turn one way. A norm after the rotation turns both in backward."""
    has_norm_after = any(segment.norm and segment.norm.after_rotation for segment in job.segments)
    return rotation.angles.differ_by_head or (job.is_norm_backward and has_norm_after)


def _widened(job: Job) -> Job:
    """The job as its rotator sees it. Beside other steps or another dtype it runs in fp32, to round only once."""
    converts = any(tensor.dtype != job.dtype for tensor in job.written())
    has_more_steps = any(segment.norm or segment.factor or job.transforms(segment) for segment in job.segments)
    return replace(job, dtype=torch.float32) if converts or has_more_steps else job


def _vendor_rotation(
    job: Job, rotation: Rotation, rotator: Rotator, bad_slots: Tensor | None
) -> tuple[steps.Rotate, Tensor | None]:
    """The rotator in the form that the reference calls, and the tokens with a bad index."""
    reordered, (rotate_tokens, bad_positions) = not pairs_adjacent(rotation), rotator.bind(job, rotation)
    bad = either(bad_positions, bad_slots)

    def as_read(channels: Tensor) -> Tensor:
        if reordered and rotation.reads_interleaved:
            channels = channels.unflatten(3, (-1, 2)).transpose(3, 4)
        return channels.to(job.dtype).flatten(3).flatten(0, 1).contiguous()

    def as_written(result: Tensor) -> Tensor:
        channels: Tensor = result.unflatten(0, (job.batch, job.sequence))
        if reordered and rotation.writes_interleaved:
            channels = channels.unflatten(3, (2, -1)).transpose(3, 4).flatten(3)
        return channels if bad is None else channels.masked_fill_(bad[..., None, None], torch.nan)

    return lambda runs, _: [as_written(result) for result in rotate_tokens([as_read(run) for run in runs])], bad


backend = AscendBackend()
