"""What, besides the caller, needs to see an op."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.autograd import forward_ad

_PLAIN = (Tensor, torch.nn.Parameter)


def is_observed() -> bool:
    """Whether a compiler, a tracer or a dispatch mode is active. They see only registered ops."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    )


def has_subclass(tensors: Iterable[Tensor]) -> bool:
    return any(type(tensor) not in _PLAIN for tensor in tensors)


def has_address(tensor: Tensor) -> bool:
    is_wrapper = type(tensor) not in _PLAIN or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return not is_wrapper and torch._C._has_storage(tensor)


def needs_grad(tensors: Iterable[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def may_be_transformed() -> bool:
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def active_transform(tensors: dict[str, Tensor]) -> str | None:
    """The transform that needs to see every step of the arithmetic, if there is one."""
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform is active"
    for name, tensor in tensors.items():
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
            return f"{name} has a forward-mode tangent"
        if not torch.compiler.is_compiling() and torch._C._functorch.is_legacy_batchedtensor(tensor):
            return f"{name} is a batch of gradients"
    return None
