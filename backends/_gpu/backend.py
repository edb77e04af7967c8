"""The backend that `cuda` and `hip` both are. Each supplies its vendor's driver and compilers."""

import functools
import os
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType

import torch

from .. import features
from .._abi.describe import exceeded_count
from .._abi.layers import launch_arguments
from .._abi.places import Places
from .._abi.structs import HEADERS
from .._build.build import BuildError, Toolchain, host_toolchain
from .._build.starts import Starts
from .._replay.compiled import load_replaying_extension, unless_left_to_python
from .._replay.plans import remember
from .._replay.python import replayer_of
from .._torch.notices import warn_caller
from ..base import Backend, CallKey, Prepared, Replayer
from ..faults import KernelFlags
from ..index_jobs import IndexLauncher
from ..job import Job, Segment
from .driver import Driver, DriverError
from .forms import SOURCES, Form, GeneralForm, SpecializedForm
from .launcher import Launcher
from .runtime_compiler import RuntimeCompiler

# ctypes raises OSError for a missing library, and AttributeError for a missing function.
_FAILURES = BuildError, DriverError, OSError, AttributeError


def load_launcher() -> ModuleType:
    sources = [*HEADERS, SOURCES / "host" / "previous_kernel.h", SOURCES / "host" / "binding.cpp"]
    return load_replaying_extension(host_toolchain("kernel launcher"), sources)


class NativeBackend(Backend):
    serves = features.COMMON

    def __init__(self) -> None:
        self._starts = Starts(self._start, _FAILURES)
        self._launchers = self._starts.started
        self._flags: KernelFlags | None = None

    @abstractmethod
    def driver(self, device: torch.device) -> Driver: ...

    @abstractmethod
    def runtime_compiler(self, device: torch.device) -> RuntimeCompiler: ...

    @abstractmethod
    def toolchain(self) -> Toolchain:
        """The toolkit's compiler, for the general form."""

    def unavailable(self, device: torch.device) -> str | None:
        return self._starts.failure(device)

    def _start(self, device: torch.device) -> Launcher:
        driver, extension = self.driver(device), self.extension
        if self._flags is None:
            self._flags = KernelFlags(driver.pinned_zeros(KernelFlags.BYTES), self._launchers)
        address = self._flags.address

        def launcher_of(make_form: Callable[[], Form]) -> Launcher | str:
            try:
                return Launcher(extension, driver, device.index or 0, make_form(), address)
            except DriverError as error:
                return f"its kernels were built, but {device} cannot launch them: {error}; is the driver too old?"
            except _FAILURES as error:
                return str(error)

        specialized: Launcher | str = "ROPE_DISPATCH_JIT turns it off"
        if wants_jit := os.environ.get("ROPE_DISPATCH_JIT", "").strip().lower() not in ("0", "false", "no", "off"):
            specialized = launcher_of(lambda: SpecializedForm(driver, self.runtime_compiler(device)))
        if isinstance(specialized, Launcher):
            return specialized
        general = launcher_of(lambda: GeneralForm(driver, self.toolchain()))
        if isinstance(general, str):
            raise BuildError(f"with the run-time compiler: {specialized}. Without it: {general}")
        if wants_jit:
            warn_caller(f"rope_dispatch uses its slower general kernels, as run-time compilation failed: {specialized}")
        return general

    @functools.cached_property
    def extension(self) -> ModuleType | None:
        """The compiled launcher, if it is in the build cache or can be built."""
        return unless_left_to_python(load_launcher, "launches its kernels from Python")

    def details(self, device: torch.device) -> str | None:
        return self._launchers[device].form.name + (", launched from Python" if self.extension is None else "")

    def exceeded_limit(self, job: Job) -> str | None:
        if reason := exceeded_count(job):
            return reason
        return self._launchers[job.device].exceeded_limit(job) if job.segments else None

    def run(self, job: Job) -> None:
        tensors, table = launch_arguments(job)
        if (parts := self._launchers[job.device].parts(job, Places(tensors))) is None:
            return self.run(replace(job, segments=tuple(map(_reading_a_copy, job.segments))))
        self._launchers[job.device].launch(parts, tensors + table)

    def remember(self, call: CallKey, prepared: Prepared) -> Replayer | None:
        launcher = self._launchers[prepared.jobs[0].device]
        return remember(self.extension or replayer_of(self), call, prepared, launcher.parts_to_replay)

    def index_launcher(self, device: torch.device) -> IndexLauncher | None:
        return None if self._starts.failure(device) else self._launchers[device].index_launcher


def _reading_a_copy(segment: Segment) -> Segment:
    if not segment.in_place:
        return segment
    operand = replace(segment.source.operand, tensor=segment.source.operand.tensor.clone())
    return replace(segment, source=replace(segment.source, operand=operand))
