"""Launches the kernel on one device, or in Triton's interpreter."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._torch.internals import raw_stream_getter
from .._torch.notices import warn_caller
from ..job import Job, trial_job
from . import internals
from .arguments import Arguments, arguments_of
from .compiler import compile_kernel, kernel_for, variant
from .kernel import rope_kernel
from .replay import RawLaunch
from .tiling import Tiling, describe

INTERPRETED = internals.is_interpreted(rope_kernel)


class VariantError(RuntimeError):
    """Triton builds other kernels on this device, but not this one."""


class Loaded(NamedTuple):
    tiling: Tiling
    arguments: Arguments
    launch: RawLaunch  # on the current device


class TritonLauncher:
    """Making one raises if Triton cannot build and launch a kernel on the device."""

    def __init__(self, device: torch.device, faults: Tensor) -> None:
        self._device, self._faults = device, faults
        self._launches: dict[tuple[object, ...], RawLaunch] = {}
        self._refusals: dict[tuple[object, ...], str] = {}
        self._capability = 0
        if not INTERPRETED:
            with torch.cuda.device(device):
                self._target = internals.current_target()
                self._capability = self._target.arch if self._target.backend == "cuda" else 0
                self._prove_launch()

    def _prove_launch(self) -> None:
        """Launches on a stream that no graph is capturing."""
        job = trial_job(self._device)
        # The kernel is kept, because unloading it would break a capture.
        self._trial = self._build(*describe(job, self._faults, self._capability, interpreted=False))
        with torch.cuda.stream(torch.cuda.Stream()):
            self._trial(1, *arguments_of(job, self._faults, pointer=lambda tensor, first_channel: 0))

    def load(self, job: Job) -> Loaded:
        """Compiles the job's kernel if need be."""
        tiling, arguments = describe(job, self._faults, self._capability, INTERPRETED)
        if INTERPRETED:
            return Loaded(tiling, arguments, self._build(tiling, arguments))
        key = variant(tiling, arguments)
        if key not in self._launches and key not in self._refusals:
            try:
                self._launches[key] = self._build(tiling, arguments)
            except Exception as error:  # Triton's compiler reports its faults in many ways
                self._refusals[key] = f"Triton could not build the kernel for this shape: {error!r}"
                warn_caller(f"rope_dispatch's triton backend cannot take a call. {self._refusals[key]}")
        if key not in self._launches:
            raise VariantError(self._refusals[key])
        return Loaded(tiling, arguments, self._launches[key])

    def _build(self, tiling: Tiling, arguments: Arguments) -> RawLaunch:
        launch, summing_programs = self._build_kernel(tiling, arguments), tiling.summing_programs
        if not summing_programs:
            return launch
        add_up = self._build_kernel(replace(tiling, adds_up=True, overlaps_launches=False), arguments)

        def launch_both(count: int, *values: object) -> None:
            launch(count, *values)
            add_up(summing_programs, *values)

        return launch_both

    def _build_kernel(self, tiling: Tiling, arguments: Arguments) -> RawLaunch:
        if INTERPRETED:
            return lambda count, *values: _interpret(kernel_for(tiling)[count, 1, 1], *values, tiling)
        with torch.cuda.device(self._device):
            launch = internals.load(compile_kernel(tiling, arguments, self._target))
            index, current_stream = torch.cuda.current_device(), raw_stream_getter()
        return lambda count, *values: launch(count, current_stream(index), *values, tiling)


def _interpret(kernel: Callable[..., None], *arguments: object) -> None:
    import numpy  # the interpreter's own arithmetic

    with numpy.errstate(all="ignore"), torch.no_grad():
        kernel(*arguments)
