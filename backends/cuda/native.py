"""Runs jobs through the compiled extension, whichever toolchain built it."""

import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import torch

from .. import faults
from ..base import Backend, Call, Prepared, Replay, beyond_kernels
from ..extension.build import BuildError, Toolchain, load_extension
from ..extension.replay import places_in, remember, replay_places
from ..job import Job, Segment
from . import recipe

SOURCES = Path(__file__).parent / "csrc"

# The kernel counts in 32 bits, and turns those counts into 64-bit offsets.
_MAX_COUNT = 2**31 - 1
_MAX_HEADS = 2**15
_MAX_WIDTH = 2**22
# One block must hold all of a head's rotating channels to reorder them in place.
_MAX_REORDER_WIDTH = 256


class NativeBackend(Backend):
    def __init__(self, find_toolchain: Callable[[], Toolchain]) -> None:
        self._find_toolchain = find_toolchain
        self._lock = threading.Lock()
        self._extension: ModuleType | None = None
        self._failure: str | None = None
        self._launch_failures: dict[torch.device, str | None] = {}
        self._devices_used: set[torch.device] = set()

    def unavailable(self, device: torch.device) -> str | None:
        with self._lock:
            if self._extension is None and self._failure is None:
                try:
                    self._extension = load_extension(self._find_toolchain(), SOURCES)
                except BuildError as error:
                    self._failure = str(error)
            if self._failure is None and device not in self._launch_failures:
                self._launch_failures[device] = self._launch_failure(device)
        return self._failure or self._launch_failures[device]

    def _launch_failure(self, device: torch.device) -> str | None:
        index = -1  # the tests run these kernels on the CPU
        if device.type == "cuda":
            index = torch.cuda.current_device() if device.index is None else device.index
        with torch.cuda.device(index):
            error = self.extension.launch_failure(index)
        if error is None:
            return None
        return (
            f"its kernels were built, but {device} cannot launch them: {error}; "
            f"check that the driver is no older than {self._find_toolchain().compiler}"
        )

    @property
    def extension(self) -> ModuleType:
        if self._extension is None:
            raise RuntimeError("the extension is used before unavailable() has loaded it")
        return self._extension

    def declines(self, job: Job) -> str | None:
        if reason := beyond_kernels(job):
            return reason
        counts = [job.batch * job.sequence, job.slot_count]
        if job.rotation is not None:
            for plane in (job.rotation.cos, job.rotation.sin):
                counts += [job.rotation.rows, *(stride * plane.element_size() for stride in plane.stride()[-2:])]
        if job.is_norm_backward or any(segment.sums_heads for segment in job.segments):
            counts.append(4 * counts[0])  # their tiles run past the last token
        if max(counts) > _MAX_COUNT:
            return "the tokens, the slots, or the table's rows or byte strides number 2^31 or more"
        if any(segment.heads > _MAX_HEADS or segment.width > _MAX_WIDTH for segment in job.segments):
            return f"it takes at most {_MAX_HEADS} heads of at most {_MAX_WIDTH} channels"
        return None

    def run(self, job: Job) -> None:
        if fault := self.extension.unreported_faults():
            faults.warn_of_earlier(faults.Fault(fault))
        self._devices_used.add(job.device)
        if _needs_staging(job):
            job = job._replace(segments=tuple(map(_staged, job.segments)))
        tensors = tuple(job.tensors())
        start = job.rotation.positions if job.rotation is not None else 0
        self.extension.launch(recipe.encode(job, places_in(tensors)), tensors, start if isinstance(start, int) else 0)

    def remember(self, call: Call, prepared: Prepared) -> Replay | None:
        if _needs_staging(prepared.job):
            return None
        return remember(self.extension, call, prepared, recipe.encode(prepared.job, replay_places(call, prepared)))

    def take_faults(self) -> faults.Fault:
        for device in list(self._devices_used):
            faults.synchronize(device)
        return faults.Fault(self.extension.take_faults() if self._devices_used else 0)


def _needs_staging(job: Job) -> bool:
    rotation = job.rotation
    return (
        rotation is not None
        and rotation.reorders
        and rotation.width > _MAX_REORDER_WIDTH
        and any(segment.in_place for segment in job.segments)
    )


def _staged(segment: Segment) -> Segment:
    if not segment.in_place:
        return segment
    return segment._replace(source=replace(segment.source, tensor=segment.source.tensor.clone()))
