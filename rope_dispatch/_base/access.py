"""Whether a call may read and write its tensors: autograd's rules, and missing or overlapping memory."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ..backends._torch.devices import has_values
from ..backends._torch.internals import base_of, is_unwritable_view, is_zero_tensor
from ..backends._torch.memory import bytes_held, bytes_needed
from .overlap import overlapping_pairs, overlaps_itself
from .tracing import has_address


def check_overwritable(tensors: Mapping[str, Tensor], written: Iterable[str]) -> None:
    """Autograd's own refusals, made before the first tensor is written rather than after."""
    for name in written:
        tensor, source = tensors[name], name.removesuffix("_out")
        angles = "cos", "sin", "table.cos", "table.sin"
        factors = name, source, f"{source}_norm.weight", f"{source}_norm.bias", *angles
        learned = [factor for factor in factors if factor in tensors and tensors[factor].requires_grad]
        if learned and name != source:
            raise RuntimeError(
                f"{name} cannot record a gradient, as with PyTorch's out=, but {learned[0]} requires grad; "
                f"leave {name} out, or call under torch.no_grad()"
            )
        if not learned or torch.compiler.is_compiling():  # the compiler refuses the rest before any write
            continue
        if is_unwritable_view(tensor):
            kind = "an output of split, chunk or unbind, or a view made under no_grad or in a custom Function"
        elif tensor.requires_grad and (tensor.is_leaf or ((base := base_of(tensor)) is not None and base.is_leaf)):
            kind = "a leaf that requires grad, or a view of one"
        else:
            continue
        raise RuntimeError(f"{name} is {kind}, so autograd allows no in-place write to it; pass inplace=False")


def check_access(tensors: Mapping[str, Tensor], written: Iterable[str]) -> None:
    others = {name: tensor for name, tensor in tensors.items() if has_values(tensor)}
    for name, tensor in others.items():
        if has_address(tensor) and not is_zero_tensor(tensor) and bytes_held(tensor) < bytes_needed(tensor):
            raise RuntimeError(
                f"{name} needs {bytes_needed(tensor)} bytes, but its storage was freed or shrunk, "
                f"and holds {bytes_held(tensor)}"
            )
    names, written = list(others), [name for name in written if name in others]
    for name in written:
        _check_writable(name, others[name])
    if written and (pairs := overlapping_pairs(list(others.values()), {names.index(name) for name in written})):
        ordered = [(names[one], names[other]) for a, b in pairs for one, other in ((a, b), (b, a))]
        raise _overlap_error(*next(pair for name in written for pair in ordered if pair[0] == name))


def check_distinct(tensors: Mapping[str, Tensor], written: Iterable[str]) -> None:
    """The one overlap that a compiler can see: a tensor passed twice."""
    for name in written:
        for other_name, other in tensors.items():
            if name != other_name and tensors.get(name) is other:
                raise _overlap_error(name, other_name)


def _overlap_error(name: str, other_name: str) -> ValueError:
    return ValueError(f"{name} is written, but overlaps {other_name} in memory; they must share no element")


def _check_writable(name: str, tensor: Tensor) -> None:
    if is_zero_tensor(tensor):
        raise RuntimeError(f"{name} is written, but is one of autograd's zero tensors, which have no memory; clone it")
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(f"{name} was made under torch.inference_mode(), so it can only be written under it")
    if overlaps_itself(tensor):
        raise ValueError(
            f"{name} is written, but its elements overlap in memory "
            f"(shape {list(tensor.shape)}, strides {list(tensor.stride())}); pass one that is not expanded"
        )
