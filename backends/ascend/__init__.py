"""The `ascend` backend: torch_npu's fused ops where their limits hold, and the reference for the rest of a job."""

import threading
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from .. import features
from .._reference import steps
from .._reference.angles import TokenAngles
from .._reference.indexing import checked_tokens
from .._reference.quantization import Stored
from .._reference.reading import read_cache
from .._reference.scatter import Scatter
from .._reference.writing import write_dense
from .._replay.taped import remember_taped
from .._torch import devices
from ..base import Backend, CallKey, Prepared, Replayer
from ..job import ABSENT, Job, Rotation, Segment
from .mla import NormRopeCache
from .norms import FusedNorms
from .operands import Operands
from .rotators import ROTATORS, InterleaveRope, Rotator
from .scales import DynamicQuant
from .trials import trial_jobs
from .vendor import Vendor
from .writers import WRITERS, Writer, cache_groups, vendor_slots

Op = TypeVar("Op", Rotator, Writer)


class _Choice(NamedTuple):
    """None stands for the reference."""

    job: Job  # in the dtype that it is computed in
    rotator: Rotator | None
    writes: list[tuple[list[Tensor], Writer | None]]  # for each of its `cache_groups`
    refusals: list[str]


class AscendBackend(Backend):
    serves = features.COMMON
    # The ops take the table and a norm's result in the activations' dtype, and may round each product to it.
    half_precision_ulps = 3
    _vendor: Vendor

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._rotators: list[Rotator] = []
        self._writers: list[Writer] = []
        self._is_tried = False
        self._failure: str | None = None

    def unavailable(self, device: torch.device) -> str | None:
        if device.type != "npu":
            return f"it needs an Ascend NPU, and the device is {device}"
        with self._lock:
            if not self._is_tried and self._failure is None:
                try:
                    self._start(device)
                except Exception as error:  # without CANN, or with one that is too old, torch_npu fails in several ways
                    self._failure = f"torch_npu is not usable: {error}"
        return self._failure

    def _start(self, device: torch.device) -> None:
        """torch_npu registers its ops whether or not the installed CANN has their kernels, so this tries them."""
        if not self._rotators:
            self._vendor = Vendor()
            self._writers = [writer(self._vendor) for writer in WRITERS]
            self._rotators = [rotator(self._vendor) for rotator in ROTATORS]
        if devices.is_capturing(device):  # the graph would repeat the trial, so a later call makes it
            return
        with devices.outside_modes():
            # The private rotation would keep the trial's table.
            for job in trial_jobs(device, rotates=self._vendor.has_public_rotation()):
                if self.declines(job) is None:
                    self.run(job)
        devices.synchronize(device)
        self._is_tried = True

    def exceeded_limit(self, job: Job) -> str | None:
        """A job is declined only if some op refuses it and none takes a part. Then `torch` makes the same calls."""
        if any(self._vendor.is_tiled(tensor) for tensor in job.written()):
            return "torch_npu's fused ops write only untiled tensors, and npu_format_cast has tiled one of these"
        if job.reads_cache:
            return None
        choice = self._choose(job)
        if choice.rotator is not None or any(writer is not None for _, writer in choice.writes):
            return None
        quantizer = DynamicQuant(self._vendor)
        for segment in job.segments:
            if self._normalizes(job, segment) or (segment.cache and quantizer.takes(segment.cache, job.dtype)):
                return None
        return "; ".join(choice.refusals) or None

    def _choose(self, job: Job) -> _Choice:
        widened = replace(job, dtype=torch.float32) if self._needs_fp32(job) else job
        rotator, writes, refusals = None, [], list[str]()
        with self._lock:
            if (rotation := job.rotation) is not None and _suits_a_rotator(job, rotation):
                rotator = _first_willing(((op, op.declines(widened, rotation)) for op in self._rotators), refusals)
        for caches in cache_groups(job):
            reasons = refusals if _has_plain_caches(job) else []
            writes.append((caches, _first_willing(((op, op.declines(job, caches)) for op in self._writers), reasons)))
        return _Choice(widened, rotator, writes, refusals)

    def _normalizes(self, job: Job, segment: Segment) -> bool:
        return segment.norm is not None and FusedNorms(self._vendor, job.dtype).takes(segment.norm, segment.width)

    def _needs_fp32(self, job: Job) -> bool:
        """Only a fused norm that comes before the rotation may round in between. Other steps round once."""
        return any(tensor.dtype != job.dtype for tensor in job.written()) or any(
            segment.factor
            or job.transforms(segment)
            or (segment.norm and (segment.norm.after_rotation or not self._normalizes(job, segment)))
            or segment.norm_gradient
            for segment in job.segments
        )

    def run(self, job: Job) -> None:
        if job.reads_cache:
            read_cache(job)
        else:
            self._compute(self._choose(job))
        torch.autograd.graph.increment_version(job.written())

    def remember(self, call: CallKey, prepared: Prepared) -> Replayer | None:
        if not self._vendor.has_public_rotation():  # the private one must check its table at each call
            return None
        return remember_taped(self, call, prepared, lambda tensor: not self._vendor.is_tiled(tensor))

    def _compute(self, choice: _Choice) -> None:
        job, rotator = choice.job, choice.rotator
        slots, angles, bad = checked_tokens(job)
        rotate: steps.Rotate = steps.no_rotation
        segments, places = list(job.segments), list[Tensor | None]()
        if job.rotation is not None and angles is not None:
            if rotator is None:
                rotate = TokenAngles(job.rotation, *angles, bad, job.dtype).rotate_each
            else:
                operands = Operands(job, job.rotation, *angles, bad, self._vendor.chip)
                rotate, places = (lambda runs, _: rotator.rotate(operands, runs)), operands.places
                fused = NormRopeCache(self._vendor)
                if slots is not None and isinstance(rotator, InterleaveRope) and (cached := fused.segments_of(job)):
                    fused.write(operands, *cached, vendor_slots(slots, bad))
                    segments = [segment for segment in segments if segment not in cached]
        results = steps.compute(segments, job.rotation, rotate, FusedNorms(self._vendor, job.dtype))
        stored = []
        for segment, result in zip(segments, results, strict=True):
            runs = write_dense(job, segment, result, places)
            if segment.cache is not None:
                stored.append(DynamicQuant(self._vendor).encoded(runs, segment.cache))
        if slots is not None and stored:
            _store(choice, stored, slots, bad)


def _store(choice: _Choice, stored: list[Stored], slots: Tensor, bad: Tensor | None) -> None:
    writers = [writer for _, writer in choice.writes]
    scatter = Scatter(choice.job, slots, bad) if None in writers else None
    slots = vendor_slots(slots, bad) if any(writers) else slots
    groups = [own.elements for own in stored], [own.scales for own in stored if own.scales is not None]
    for (caches, writer), elements in zip(choice.writes, groups, strict=False):
        if len(elements) > len(caches):
            elements = [torch.cat(elements, dim=3)]
        pairs = zip(elements, caches, strict=True)
        elements = [own if own.dtype == cache.dtype else own.contiguous().view(cache.dtype) for own, cache in pairs]
        if writer is not None:
            writer.write(caches, elements, slots)
        elif scatter is not None:
            for cache, own in zip(caches, elements, strict=True):
                scatter.write(cache, own)


def _first_willing(candidates: Iterable[tuple[Op, str | None]], refusals: list[str]) -> Op | None:
    for op, reason in candidates:
        if reason is None:
            return op
        refusals.append(f"{op.name}: {reason}")
    return None


def _suits_a_rotator(job: Job, rotation: Rotation) -> bool:
    """The vendor's ops give all heads one angle, and turn one way. A norm after the rotation turns both in backward."""
    has_norm_after = any(segment.norm and segment.norm.after_rotation for segment in job.segments)
    rotates = any(segment.rotary_offset is not None for segment in job.segments)
    return rotates and not rotation.angles.differ_by_head and not (job.is_norm_backward and has_norm_after)


def _has_plain_caches(job: Job) -> bool:
    """Two tensors of one dtype, with no scales beside them. No op is meant for other formats, so none refuses them."""
    sinks = [segment.cache for segment in job.segments if segment.cache is not None]
    is_pair = len(sinks) == 2 and sinks[0].operand.tensor.dtype == sinks[1].operand.tensor.dtype
    return is_pair and all(sink.group_scales is None and sink.operand.run_dim == ABSENT for sink in sinks)


backend = AscendBackend()
