"""Launches the kernel on one device, or in Triton's interpreter."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ..cache_folder import cache_folder
from ..job import Job
from ..notices import warn_caller
from .arguments import Arguments
from .compiler import compile_kernel, kernel_for, variant
from .kernel import rope_kernel
from .plan import Plan, describe
from .replay import RawLaunch

# Triton reads TRITON_INTERPRET when a kernel is defined.
INTERPRETED = not isinstance(rope_kernel, triton.JITFunction)


class VariantError(RuntimeError):
    """Triton builds other kernels on this device, but not this one."""


class Loaded(NamedTuple):
    plan: Plan
    arguments: Arguments
    launch: RawLaunch  # on the current device


class Launcher:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._launches: dict[tuple[object, ...], RawLaunch] = {}
        self._refusals: dict[tuple[object, ...], str] = {}
        self._capability = 0
        if not INTERPRETED:
            with torch.cuda.device(device), _our_cache():  # the driver compiles a module of its own
                self._target = triton.runtime.driver.active.get_current_target()
            self._capability = self._target.arch if self._target.backend == "cuda" else 0

    def load(self, job: Job, faults: Tensor) -> Loaded:
        """Compiles the job's kernel if need be."""
        plan, arguments = describe(job, faults, self._capability, INTERPRETED)
        if INTERPRETED:
            return Loaded(
                plan, arguments, lambda count, *values: _interpret(kernel_for(plan)[count, 1, 1], *values, plan)
            )
        key = variant(plan, arguments)
        if key not in self._launches:
            self._launches[key] = self._build(key, plan, arguments)
        return Loaded(plan, arguments, self._launches[key])

    def _build(self, key: tuple[object, ...], plan: Plan, arguments: Arguments) -> RawLaunch:
        if key not in self._refusals:
            try:
                with torch.cuda.device(self._device), _our_cache():
                    return self._raw_launch(compile_kernel(plan, arguments, self._target), plan)
            except Exception as error:
                if not self._launches:  # the toolchain itself may be broken
                    raise
                self._refusals[key] = f"Triton could not build the kernel for this shape: {error!r}"
                warn_caller(f"rope_dispatch's triton backend declines a call. {self._refusals[key]}")
        raise VariantError(self._refusals[key])

    def _raw_launch(self, kernel: Any, plan: Plan) -> RawLaunch:
        """`kernel[grid]` would take longer than the launch itself to find all this again."""
        run = kernel.run  # builds its launcher and loads it, on the current device
        function, metadata, index = kernel.function, kernel.packed_metadata, self._device.index
        current_stream = torch._C._cuda_getCurrentRawStream

        def launch(count: int, *values: object) -> None:
            run(count, 1, 1, current_stream(index), function, metadata, None, None, None, *values, plan)

        return launch


def _interpret(kernel: Callable[..., None], *arguments: object) -> None:
    import numpy  # the interpreter's own arithmetic

    with numpy.errstate(all="ignore"), torch.no_grad():
        kernel(*arguments)


@contextlib.contextmanager
def _our_cache() -> Iterator[None]:
    if "TRITON_CACHE_DIR" in os.environ:
        yield
        return
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(cache_folder() / "triton")
        yield
