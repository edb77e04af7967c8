"""The `cpu` backend: the kernels of `csrc/`, built once for the processor's vector instructions."""

from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from .. import features
from .._abi.describe import Description, exceeded_count, kind_of
from .._abi.layers import launch_tensors
from .._abi.structs import SHARED_HEADERS, UNBOUND_JOB_HEADER
from .._build.build import BuildError
from .._build.starts import Starts
from .._replay.compiled import load_replaying_extension, places_in, remember, replay_places
from ..base import Backend, CallKey, Prepared, Replay
from ..job import Job
from .toolchain import cpu_toolchain, instruction_set

_CPU = torch.device("cpu")
CPU_SOURCES = [
    *SHARED_HEADERS,
    UNBOUND_JOB_HEADER,
    *sorted((Path(__file__).parent / "csrc").glob("*.*")),
]


class CpuBackend(Backend):
    serves = features.COMMON

    def __init__(self) -> None:
        self._starts = Starts(lambda _: load_replaying_extension(cpu_toolchain(), CPU_SOURCES), (BuildError,))

    def unavailable(self, device: torch.device) -> str | None:
        return self._starts.failure(_CPU) if device.type == "cpu" else f"it needs the CPU, and the device is {device}"

    @property
    def extension(self) -> ModuleType:
        return self._starts.started[_CPU]

    def details(self, device: torch.device) -> str | None:
        return f"C++ kernels for {instruction_set()}"

    def exceeded_limit(self, job: Job) -> str | None:
        return exceeded_count(job)

    def run(self, job: Job) -> None:
        tensors, layers = launch_tensors(job)
        self.extension.launch(_launch_parts(job, places_in(tensors), layers), tensors)

    def remember(self, call: CallKey, prepared: Prepared) -> Replay | None:
        return remember(self.extension, call, prepared, _launch_parts(prepared.job, replay_places(call, prepared)))


def _launch_parts(job: Job, places: dict[int, int], layers: Tensor | None = None) -> tuple[object, ...]:
    """What `CpuLaunch` in `binding.cpp` is made from."""
    written = tuple(places[id(tensor)] for tensor in job.written())
    return bytes(kind_of(job)), bytes(Description(job, layers).unbound(places)), written


backend = CpuBackend()
