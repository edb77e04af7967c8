"""Launches through ctypes."""

import ctypes
import functools
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from ctypes import c_int, c_void_p
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version

from .._abi.index_jobs import KINDS, grid_of, words_of
from .._abi.structs import CONSTANTS, Launch, LaunchAttribute, LaunchConfig, Struct
from ..index_jobs import IndexJob
from .driver import Driver
from .forms import Form

_WORD = ctypes.sizeof(c_void_p)
_PDL = LaunchAttribute(id=CONSTANTS["kPdlAttribute"], value=(1,))
# It declares no parameters, since ctypes takes longer to convert declared ones. So each pointer must be a `c_void_p`.
_DriverFunction = ctypes.CFUNCTYPE(c_int)
_Grid = tuple[int, int, int]


class _Launch(ABC):
    def __init__(self, driver: Driver, index: int, functions: Struct, describe: Callable[[int], str]) -> None:
        self._driver, self._index, self._describe = driver, index, describe
        self._current_device, self._current_stream = driver.torch_getters()
        self._launch = _DriverFunction(functions.launch)
        self._launch_with_pdl = _DriverFunction(functions.launch_with_pdl) if functions.launch_with_pdl else None

    @abstractmethod
    def start(self, stream: int, work: Any) -> Any:
        """Returns the driver's status."""

    def _start_on_current_stream(self, work: Any) -> None:
        stream = self._current_stream(self._index)
        # A new thread has no context until it calls the CUDA runtime, and the driver then refuses the launch.
        if self._current_device() != self._index or self.start(stream, work):
            with self._driver.made_current():
                if status := self.start(stream, work):
                    raise RuntimeError(f"rope_dispatch could not launch its kernel: {self._describe(status)}")

    def _start_kernel(self, function: c_void_p, grid: _Grid, threads: int, stream: int, parameters: c_void_p) -> Any:
        if self._launch_with_pdl is None:
            return self._launch(function, *grid, threads, 1, 1, 0, c_void_p(stream), parameters, None)
        return self._launch_with_pdl(_config(grid, threads, stream), function, parameters, None)


class IndexLaunch(_Launch):
    """Launches index jobs, whose sizes change at every step. So it describes each anew, and keeps no plan."""

    def __init__(self, driver: Driver, index: int, form: Form, extension: ModuleType | None) -> None:
        super().__init__(driver, index, form.functions, form.describe)
        self._extension = extension
        self._functions = dict(zip(KINDS, map(c_void_p, form.index_kernels()), strict=True))

    def run(self, job: IndexJob) -> bool:
        self._start_on_current_stream(job)
        if self._extension is not None:
            self._extension.note_index_kernel()
        return True

    def start(self, stream: int, job: IndexJob) -> Any:
        words, (blocks, threads) = words_of(job), grid_of(job)
        words.extend((0, 0))
        return self._start_kernel(self._functions[type(job)], (blocks, 1, 1), threads, stream, _parameters(words))


class PythonLaunch(_Launch):
    """Stands in for `csrc/host/binding.cpp`, on a machine that can neither build it nor load it from a cache.

    It is made from the members of `LaunchParts`, for the token count that they were validated with.
    """

    def __init__(
        self, driver: Driver, index: int, launch: bytes, written_places: Sequence[int], describe: Callable[[int], str]
    ) -> None:
        parts = Launch.from_buffer_copy(launch)
        super().__init__(driver, index, parts.functions, describe)
        self._written_places, unbound, job = written_places, parts.unbound, parts.unbound.job
        if parts.tokens_without_pdl.begin <= job.tokens < parts.tokens_without_pdl.end:
            self._launch_with_pdl = None
        self._kernel = parts.for_few_tokens if 0 < job.tokens <= parts.most_few_tokens else parts.for_many_tokens
        self._function, self._threads = c_void_p(self._kernel.function), self._kernel.kind.block_threads
        self._job_type = type(job)
        self._grid, self._grid_of_sums = _grids(self._kernel.kind, job)
        self._first_position = c_int(job.first_position).value if job.table_rows else None
        self._faults = ctypes.c_int64.from_address(job.faults) if job.faults else None

        # The job, and then the kernel's two parameters: the job's address, and the kind's.
        self._words = array("Q", bytes(job)) + array("Q", (0, ctypes.addressof(self._kernel.kind)))
        relocations = unbound.relocations[: unbound.relocation_count]
        self._pointers = [(own.offset // _WORD, own.place, self._words[own.offset // _WORD]) for own in relocations]

    def replay(self, tensors: Sequence[Tensor], addresses: Sequence[int], first_position: int, is_first: bool) -> bool:
        if is_first and self._faults:  # a validated call raises them
            return False
        if self._written_places:
            increment_version([tensors[place] for place in self._written_places])
        words = self._words[:]  # other threads run during a launch
        for word, place, offset in self._pointers:
            words[word] = addresses[place] + offset
        if self._first_position not in (None, first_position):
            self._job_type.from_buffer(words).first_position = first_position
        self._start_on_current_stream(words)
        return True

    def run_as_validated(self, tensors: Sequence[Tensor]) -> None:
        self.replay(tensors, [tensor.data_ptr() for tensor in tensors], self._first_position or 0, False)

    def start(self, stream: int, words: Any = None) -> Any:
        """The trial at start-up has no tensors, and so no words of its own."""
        words = words or self._words[:]
        parameters, threads, function = _parameters(words), self._threads, self._function
        status = self._start_kernel(function, self._grid, threads, stream, parameters)
        if status == 0 and self._grid_of_sums[0]:
            self._job_type.from_buffer(words).adds_up = True
            status = self._launch(function, *self._grid_of_sums, threads, 1, 1, 0, c_void_p(stream), parameters, None)
        return status


def _parameters(words: "array[int]") -> c_void_p:
    """The list of a kernel's parameters, in the last two words. The first parameter is the words before those."""
    words[-2], count = words.buffer_info()
    return c_void_p(words[-2] + _WORD * (count - 2))


def _grids(kind: Struct, job: Struct) -> tuple[_Grid, _Grid]:
    """That of the launch, and that of a second which adds up a norm's gradients, unless it is empty."""
    longest = max(gradient.length for own in job.gradients for gradient in (own.of_weight, own.of_bias))
    of_sums = -(-longest // CONSTANTS["kSummedColumns"]), kind.segment_count, 1
    if kind.is_norm_backward:
        return (max(job.segments[0].groups, job.segments[1].groups), kind.segment_count, 1), of_sums
    tokens = max(job.tokens, 1)
    blocks = -(-min(tokens, kind.tokens_per_tile) * kind.threads_per_token // kind.block_threads)
    return (blocks, -(-tokens // kind.tokens_per_tile), 1), of_sums


@functools.lru_cache(maxsize=256)
def _config(grid: _Grid, threads: int, stream: int) -> bytes:
    return bytes(LaunchConfig(grid, (threads, 1, 1), 0, stream, ctypes.addressof(_PDL), 1))
