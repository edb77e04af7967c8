"""Compiles the kernel for a tiling, with no GPU needed.

Triton's JIT would specialise on the value of each int and the alignment of each pointer, and so
compile again as the token count changes. Here the tiling and the dtypes alone decide.
"""

from typing import Any

import torch

from . import internals
from .arguments import Arguments, Sizes, Strided, members
from .encoding import alignment_bytes
from .kernel import rope_kernel
from .norm_backward import norm_backward_kernel
from .reading import reading_kernel
from .tiling import Tiling

_POINTER_TYPES = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.uint8: "*u8",
    torch.int32: "*i32",
    torch.int64: "*i64",
}


def variant(tiling: Tiling, arguments: Arguments) -> tuple[object, ...]:
    """All that `compile_kernel` depends on, but for the target."""
    return tiling, *(tensor.dtype for tensor in members(arguments, torch.Tensor))


def kernel_for(tiling: Tiling) -> Any:
    return norm_backward_kernel if tiling.is_norm_backward else reading_kernel if tiling.reads_cache else rope_kernel


def compile_kernel(tiling: Tiling, arguments: Arguments, target: Any) -> Any:
    divisors: internals.Divisors = {}

    def types(value: Any, path: tuple[int, ...]) -> Any:
        if isinstance(value, torch.Tensor):
            return _POINTER_TYPES[value.dtype]
        if isinstance(value, int | float):
            return "i64" if isinstance(value, int) else "fp32"
        if isinstance(value, Sizes):
            return Sizes(*["i32"] * len(value))
        if tiling.aligned and type(value) is Strided:
            alignment = alignment_bytes(value.data)
            for place, divisor in enumerate((alignment, *[alignment // value.data.element_size()] * 3)):
                divisors[(*path, place)] = divisor
        parts = [types(part, (*path, place)) for place, part in enumerate(value)]
        return tuple(parts) if type(value) is tuple else type(value)(*parts)

    signature = types(arguments, ())._asdict() | {"tiling": "constexpr"}
    options = {"num_warps": tiling.threads // target.warp_size, "num_stages": 1}
    # Left to fuse products and sums, the compiler chooses by the code around them, and two ops would round apart.
    options["enable_fp_fusion"] = tiling.is_norm_backward or tiling.is_shift
    if tiling.overlaps_launches:
        options["launch_pdl"] = True
    return internals.compile_for(target, kernel_for(tiling), signature, {"tiling": tiling}, divisors, options)
