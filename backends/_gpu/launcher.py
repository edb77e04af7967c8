"""Turns jobs into launches on one GPU."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from .._abi.describe import Description, kind_of
from .._abi.places import Places
from .._abi.structs import CONSTANTS, Kernel, Launch, Struct
from .._build.build import BuildError
from .._torch.notices import warn_caller
from ..index_jobs import IndexLauncher
from ..job import Job, trial_job
from .driver import Driver, DriverError
from .forms import Form
from .python_launch import IndexLaunch, PythonLaunch
from .tiling import (
    MAX_THREADS_PER_TOKEN,
    holds_reordered_heads,
    holds_whole_heads,
    most_few_tokens,
    tilings_for,
    tokens_without_pdl,
)


class NoKernelError(RuntimeError):
    """Other jobs have kernels on this GPU, but this one has none."""


class LaunchParts(NamedTuple):
    """What `NativeLaunch` in `binding.cpp` is made from, or else a `PythonLaunch`."""

    launch: bytes
    written_places: tuple[int, ...]
    describe_status: Callable[[int], str]


class Launcher:
    """Making one raises if the form's kernels cannot be built, or cannot be launched on the GPU.

    Without `extension`, the compiled launcher, it launches from Python.
    """

    def __init__(self, extension: ModuleType | None, driver: Driver, index: int, form: Form, faults: int) -> None:
        self.form, self._faults, self._extension = form, faults, extension
        self._driver, self._index = driver, index
        self._in_python = functools.partial(PythonLaunch, driver, index)
        self._kernels: dict[bytes, list[Struct] | str] = {}  # by kind: its kernels, widest chunk first, or a refusal
        tilings = tilings_for(kind_of(trial_job(torch.device("cpu"))))
        trial = bytes(Launch(functions=form.functions, for_many_tokens=self._built(tilings)[0]))
        with driver.new_stream() as stream:
            if extension is None:
                status = self._in_python(trial, (), form.describe).start(stream)
            else:
                status = extension.try_launch(trial, stream)
        if status:
            raise DriverError(form.describe(status))

    @functools.cached_property
    def index_launcher(self) -> IndexLauncher | None:
        try:
            return IndexLaunch(self._driver, self._index, self.form, self._extension).run
        except (BuildError, DriverError) as error:
            warn_caller(f"rope_dispatch finds indices with tensor ops, as it could not build their kernels: {error}")
            return None

    def launch(self, parts: LaunchParts, tensors: tuple[Tensor, ...]) -> None:
        if self._extension is None:
            self._in_python(*parts).run_as_validated(tensors)
        else:
            self._extension.launch(parts, tensors)

    def parts_to_replay(self, job: Job, places: Places) -> object:
        if (parts := self.parts(job, places)) is None or self._extension is not None:
            return parts
        return self._in_python(parts.launch, places.given_among(parts.written_places), parts.describe_status).replay

    def kernels(self, job: Job) -> list[Struct]:
        """Compiles them if need be. Threads that race for one kind each compile it, and one result is kept."""
        kind = kind_of(job)
        key = bytes(kind)
        found = self._kernels.get(key) or self._kernels.setdefault(key, self._built_or_refusal(kind))
        if isinstance(found, str):
            raise NoKernelError(found)
        return found

    def _built_or_refusal(self, kind: Struct) -> list[Struct] | str:
        tilings = tilings_for(kind)
        if any(tiling.threads_per_token > MAX_THREADS_PER_TOKEN for tiling in tilings):
            return f"it takes at most {2 * MAX_THREADS_PER_TOKEN} channels in one token"
        try:
            return self._built(tilings)
        except (BuildError, DriverError) as error:
            warn_caller(
                f"rope_dispatch could not build the native kernel for a call, so tries the next backend: {error}"
            )
            return f"it could not build the kernel for this shape: {error}"

    def _built(self, tilings: list[Struct]) -> list[Struct]:
        return [Kernel(function, tiling) for function, tiling in zip(self.form.kernels(tilings), tilings, strict=True)]

    def exceeded_limit(self, job: Job) -> str | None:
        """Compiles the job's kernels if need be."""
        try:
            kernels = self.kernels(job)
        except NoKernelError as error:
            return str(error)
        if holds_whole_heads(kernels[-1].kind):  # the narrowest chunks need the most threads
            return None
        chunk = Description(job).widest_chunk
        widest = next(kernel.kind for kernel in kernels if kernel.kind.chunk <= chunk)
        if holds_whole_heads(widest):
            return None
        most = 2 * widest.chunk * CONSTANTS["kMaxBlockThreads"]
        return (
            f"with these widths and strides it shifts, transforms or finds scales for at most {most} channels of a head"
        )

    def parts(self, job: Job, places: Places) -> LaunchParts | None:
        """None if the job reorders more channels in place than a team of threads can hold."""
        description = Description(job)
        launch = Launch(unbound=description.unbound(places))
        widest, *narrower = (kernel for kernel in self.kernels(job) if kernel.kind.chunk <= description.widest_chunk)
        if not holds_reordered_heads(widest.kind):
            return None
        launch.for_many_tokens, launch.tokens_without_pdl = widest, tokens_without_pdl(widest.kind)
        if narrower and holds_reordered_heads(narrower[0].kind) and holds_whole_heads(narrower[0].kind):
            launch.for_few_tokens, launch.most_few_tokens = narrower[0], most_few_tokens(widest.kind)
        launch.functions, launch.unbound.job.faults = self.form.functions, self._faults
        return LaunchParts(bytes(launch), places.written_by(job), self.form.describe)
