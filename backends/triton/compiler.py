"""Compiles the kernel for a plan, with no GPU needed.

Triton's JIT would specialise on the value of each int and the alignment of each pointer, and so
compile again as the token count changes. Here the plan and the dtypes alone decide.
"""

from typing import Any

import torch
import triton
from triton.compiler import ASTSource

from .kernel import rope_kernel
from .plan import THREADS, VECTOR_BYTES, Arguments, Plan, Sizes, Strided

_POINTER_TYPES = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.int32: "*i32",
    torch.int64: "*i64",
}


def variant(plan: Plan, arguments: Arguments) -> tuple[object, ...]:
    """All that `compile_kernel` depends on, but for the target."""
    indices = arguments.positions.data.dtype, arguments.slots.data.dtype
    return plan, *indices, *(operand.data.dtype for operand in arguments.strided())


def compile_kernel(plan: Plan, arguments: Arguments, target: Any) -> Any:
    attributes: dict[tuple[int, ...], list[list[object]]] = {}

    def types(value: Any, path: tuple[int, ...]) -> Any:
        if isinstance(value, torch.Tensor):
            return _POINTER_TYPES[value.dtype]
        if isinstance(value, int):
            return "i64"
        if isinstance(value, Sizes):
            return Sizes(*["i32"] * len(value))
        if plan.aligned and type(value) is Strided:
            vector = VECTOR_BYTES // value[0].element_size()
            for place, divisor in enumerate((VECTOR_BYTES, vector, vector, vector)):
                attributes[*path, place] = [["tt.divisibility", divisor]]
        members = [types(member, (*path, place)) for place, member in enumerate(value)]
        return tuple(members) if type(value) is tuple else type(value)(*members)

    signature = types(arguments, ())._asdict() | {"plan": "constexpr"}
    options = {"num_warps": THREADS // target.warp_size, "num_stages": 1, "enable_fp_fusion": True}
    if plan.overlaps_launches:
        options["launch_pdl"] = True
    return triton.compile(ASTSource(rope_kernel, signature, {"plan": plan}, attributes), target, options)
