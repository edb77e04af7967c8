"""Which tracers, transforms and subclasses need to see an op."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..backends._torch.internals import (
    PLAIN_TENSORS,
    has_storage,
    in_forward_ad,
    in_functorch,
    in_tracer_or_dispatch_mode,
    is_batch_of_gradients,
    is_functorch_wrapper,
    is_jit_tracing,
)


def is_traced() -> bool:
    """Whether a compiler, a tracer or a dispatch mode is active. They see only registered ops."""
    return torch.compiler.is_compiling() or in_tracer_or_dispatch_mode()


def is_traced_for_onnx() -> bool:
    """Whether `torch.onnx.export(dynamo=False)` is tracing. It decomposes no op, and its sizes are 0-D tensors."""
    return not torch.compiler.is_compiling() and is_jit_tracing() and torch.onnx.is_in_onnx_export()


def has_subclass(tensors: Iterable[Tensor]) -> bool:
    return any(type(tensor) not in PLAIN_TENSORS for tensor in tensors)


def has_address(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TENSORS and not is_functorch_wrapper(tensor) and has_storage(tensor)


def needs_grad(tensors: Iterable[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def may_be_transformed() -> bool:
    return in_forward_ad() or in_functorch()


def active_transform(tensors: dict[str, Tensor]) -> str | None:
    """The transform that needs to see every step of the arithmetic, if there is one."""
    if in_functorch():
        return "a torch.func transform is active"
    for name, tensor in tensors.items():
        if in_forward_ad() and forward_ad.unpack_dual(tensor).tangent is not None:
            if name == "positions":
                raise ValueError("positions have no derivative, but have a forward-mode tangent")
            return f"{name} has a forward-mode tangent"
        if not torch.compiler.is_compiling() and is_batch_of_gradients(tensor):
            return f"{name} is a batch of gradients"
    return None
