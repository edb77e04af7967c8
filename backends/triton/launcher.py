"""Launches the kernel on one device, or in Triton's interpreter."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
from torch import Tensor

from ..cache_folder import cache_folder
from ..job import Job
from .compiler import compile_kernel, kernel_for, variant
from .kernel import rope_kernel
from .plan import describe, program_count

# Triton reads TRITON_INTERPRET when a kernel is defined.
INTERPRETED = not isinstance(rope_kernel, triton.JITFunction)


class Launcher:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._kernels: dict[tuple[object, ...], Any] = {}
        self._overlaps_launches = False
        if not INTERPRETED:
            with torch.cuda.device(device), _our_cache():  # the driver compiles a module of its own
                self._target = triton.runtime.driver.active.get_current_target()
            self._overlaps_launches = self._target.backend == "cuda" and self._target.arch >= 90

    def load(self, job: Job, faults: Tensor) -> Callable[[], None]:
        """Compile the job's kernel if need be, and return what launches it."""
        plan, arguments = describe(job, faults, self._overlaps_launches, INTERPRETED)
        grid = (program_count(plan, arguments), 1, 1)
        if INTERPRETED:
            return lambda: _interpret(kernel_for(plan)[grid], *arguments, plan)
        key = variant(plan, arguments)
        if (kernel := self._kernels.get(key)) is None:
            with torch.cuda.device(self._device), _our_cache():
                kernel = compile_kernel(plan, arguments, self._target)
                kernel[grid]  # builds its launcher and loads it, on this device
            self._kernels[key] = kernel

        def launch() -> None:
            with torch.cuda.device(self._device):
                kernel[grid](*arguments, plan)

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
