"""Whether a call may read and write its tensors: autograd's rules, and overlapping memory."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._overlap import overlap, overlaps_itself
from .backends.faults import has_values


def _tensors(inputs: Mapping[str, object]) -> dict[str, Tensor]:
    return {name: value for name, value in inputs.items() if isinstance(value, Tensor)}


def refuse_gradients(op: str, inputs: Mapping[str, object], differentiable: bool) -> None:
    """Raise rather than return results that autograd would silently take for constants."""
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError(f"{op} does not support torch.func transforms yet")
    for name, tensor in _tensors(inputs).items():
        if tensor.requires_grad and torch.is_grad_enabled():
            cause = f"{name} requires grad; call it under torch.no_grad() or torch.inference_mode()"
        elif forward_ad.unpack_dual(tensor).tangent is not None:
            cause = f"{name} has a forward-mode tangent"
        else:
            continue
        if differentiable:
            raise NotImplementedError(f"{op} has no gradient yet, but {cause}")
        raise RuntimeError(f"{op} is for inference and has no gradient, but {cause}")


def check_access(inputs: Mapping[str, object], written: Iterable[str]) -> None:
    others = {name: tensor for name, tensor in _tensors(inputs).items() if has_values(tensor)}
    for name in written:
        tensor = others.pop(name, None)
        if tensor is None:
            continue
        if tensor.is_inference() and not torch.is_inference_mode_enabled():
            raise RuntimeError(f"{name} was made under torch.inference_mode(), so it can only be written under it")
        check_writable(name, tensor, others)


def check_writable(name: str, tensor: Tensor, others: Mapping[str, Tensor]) -> None:
    if overlaps_itself(tensor):
        raise ValueError(
            f"{name} is written, but its elements overlap in memory "
            f"(shape {list(tensor.shape)}, strides {list(tensor.stride())}); pass one that is not expanded"
        )
    for other_name, other in others.items():
        if overlap(tensor, other):
            raise ValueError(f"{name} is written, but overlaps {other_name} in memory; they must share no element")
