"""The `cpu` backend: the kernels of `csrc/`, built once for the processor's vector instructions."""

from pathlib import Path
from types import ModuleType

import torch

from .. import features
from .._abi.describe import Description, exceeded_count, kind_of
from .._abi.index_jobs import words_of
from .._abi.layers import launch_arguments
from .._abi.places import Places
from .._abi.structs import SHARED_HEADERS, UNBOUND_JOB_HEADER
from .._build.build import BuildError, build_variants
from .._build.starts import Starts
from .._replay.compiled import HEADERS, load_replaying_extension
from .._replay.plans import remember
from ..base import Backend, CallKey, Prepared, Replayer
from ..index_jobs import IndexJob, IndexLauncher, Packing, Repeats
from ..job import Job
from .toolchain import cpu_toolchain, instruction_set, instruction_sets

_CPU = torch.device("cpu")
CPU_SOURCES = [
    *SHARED_HEADERS,
    UNBOUND_JOB_HEADER,
    *sorted((Path(__file__).parent / "csrc").glob("*.*")),
]


def _load_kernels() -> ModuleType:
    return load_replaying_extension(cpu_toolchain(instruction_set()), CPU_SOURCES)


def build_kernels() -> list[Path]:
    """The libraries for every processor of this architecture."""
    toolchains = list(map(cpu_toolchain, instruction_sets()))
    return build_variants(toolchains, [*HEADERS, *CPU_SOURCES]) if toolchains else []


class CpuBackend(Backend):
    serves = features.COMMON

    def __init__(self) -> None:
        self._starts = Starts(lambda _: _load_kernels(), (BuildError,))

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
        tensors, table = launch_arguments(job)
        self.extension.launch(_launch_parts(job, Places(tensors)), tensors + table)

    def remember(self, call: CallKey, prepared: Prepared) -> Replayer | None:
        return remember(self.extension, call, prepared, _launch_parts)

    def index_launcher(self, device: torch.device) -> IndexLauncher:
        return self._find_indices

    def _find_indices(self, job: IndexJob) -> bool:
        """Which repeat a kernel keeps depends on what its scratch memory held. Tensor ops keep the last."""
        if isinstance(job, Repeats):
            return False
        find = self.extension.find_positions if isinstance(job, Packing) else self.extension.find_slots
        return bool(find(words_of(job).tobytes()))


def _launch_parts(job: Job, places: Places) -> tuple[object, ...]:
    """What `CpuLaunch` in `binding.cpp` is made from."""
    return bytes(kind_of(job)), bytes(Description(job).unbound(places)), places.written_by(job)


backend = CpuBackend()
