"""Compiles and launches the kernels of index jobs."""

from collections.abc import Callable
from typing import Any

import torch

from .._abi.index_jobs import IndexTensor, grid_of, numbers_of
from .._torch.internals import raw_stream_getter
from .._torch.notices import warn_caller
from ..index_jobs import IndexJob, Packing, Paging, Repeats
from . import internals
from .index_kernels import packing_kernel, paging_kernel, repeats_kernel

_KERNELS = {Packing: packing_kernel, Paging: paging_kernel, Repeats: repeats_kernel}


def compile_index_kernel(kind: Any, threads: int, target: Any) -> Any:
    fields = kind.__annotations__.values()
    types = kind._make("i64" if field in (int, bool) else IndexTensor._make(["i64"] * 4) for field in fields)
    constants = {"threads": threads, "overlaps_launches": target.backend == "cuda" and target.arch >= 90}
    options = {"num_warps": threads // target.warp_size, "num_stages": 1, "enable_fp_fusion": True}
    if constants["overlaps_launches"]:
        options["launch_pdl"] = True
    signature = {"job": types} | dict.fromkeys(constants, "constexpr")
    return internals.compile_for(target, _KERNELS[kind], signature, constants, {}, options)


class TritonIndexLauncher:
    """An `IndexLauncher`, which compiles each kernel at its first job."""

    def __init__(self, device: torch.device) -> None:
        self._index = device.index if device.type == "cuda" else -1
        self._launches: dict[tuple[type, int], Callable[..., None] | None] = {}

    def __call__(self, job: IndexJob) -> bool:
        (blocks, threads), kind = grid_of(job), type(job)
        fields = [int(field) if isinstance(field, int) else numbers_of(field) for field in job]
        with torch.cuda.device(self._index):
            if (kind, threads) not in self._launches:
                self._launches[kind, threads] = self._built(kind, threads)
            if (launch := self._launches[kind, threads]) is not None:
                launch(blocks, tuple(fields))
        return launch is not None

    def _built(self, kind: Any, threads: int) -> Callable[..., None] | None:
        if internals.is_interpreted(kernel := _KERNELS[kind]):
            return lambda blocks, fields: kernel[blocks, 1, 1](_with_names(kind, fields), threads, False)
        try:
            launch = internals.load(compile_index_kernel(kind, threads, internals.current_target()))
        except Exception as error:  # Triton's compiler reports its faults in many ways
            warn_caller(f"rope_dispatch finds indices with tensor ops, as Triton could not build a kernel: {error!r}")
            return None
        current_stream = raw_stream_getter()
        return lambda blocks, fields: launch(blocks, current_stream(self._index), fields, None, None)


def _with_names(kind: Any, fields: tuple[Any, ...]) -> Any:
    return kind._make(field if isinstance(field, int) else IndexTensor(*field) for field in fields)
