"""`torch.cat` of results that may be waiting, without its copy wherever a rotation can write the whole."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._base.tracing import is_traced, may_be_transformed, needs_grad
from .deferred import Deferred, Joined, Normed, NormedSlice, cat_now, computed, differ_only_along, resized
from .pending import LaunchInputs, Rotated, inputs_of


def cat(parts: Sequence[Any], dim: int) -> Any:
    if not any(isinstance(part, Deferred) for part in parts) or (shape := _joined_shape(parts, dim)) is None:
        return cat_now(parts, dim)
    dim %= len(shape)
    if dim < len(shape) - 1 and {(type(part), part.dtype) for part in parts} == {(Normed, parts[0].dtype)}:
        return Joined(parts, dim, shape)
    return _put_back(parts, dim) or cat_rotated(parts, dim, shape)


def cat_rotated(parts: Sequence[Any], dim: int, shape: torch.Size, are_private: bool = False) -> Any:
    """The rotations among the parts go on waiting, since each of q's may yet share a launch with one of k's.

    Args:
        are_private: The model's code has never held these parts.
    """
    dtype, device, waiting = parts[0].dtype, parts[0].device, list(map(inputs_of, parts))
    if not any(waiting) or len({part.dtype for part in parts}) > 1:
        return cat_now(parts, dim)
    others = [] if all(waiting) else [computed(part) for part in parts if not inputs_of(part)]
    if dim == len(shape) - 1 or not _can_write(list(filter(None, waiting)), others, dtype):
        # The method could change a tensor while the join waits.
        return cat_now(parts, dim) if others else Deferred(shape, dtype, device, lambda: cat_now(parts, dim))

    joined = torch.empty(shape, dtype=dtype, device=device)
    writers: list[Rotated] = []
    for part, place in zip(parts, joined.split_with_sizes([part.shape[dim] for part in parts], dim), strict=True):
        if (inputs := inputs_of(part)) is None:
            place.copy_(computed(part))
        elif are_private:
            inputs.out = place
            writers.append(part)
        else:
            writers.append(part.replaced(out=place))

    def write() -> Tensor:
        for writer in writers:
            writer.value()
        return joined

    return Deferred(shape, dtype, device, write)


def _joined_shape(parts: Sequence[Any], dim: int) -> torch.Size | None:
    """None for a call that is left to `torch.cat`, with its errors."""
    size = 0
    for part in parts:
        if not (type(part) is Tensor or isinstance(part, Deferred)) or not -len(part.shape) <= dim < len(part.shape):
            return None
        if part.device != parts[0].device or not differ_only_along(dim, part.shape, parts[0].shape):
            return None
        size += part.shape[dim]
    return resized(parts[0].shape, dim, size)


def _put_back(parts: Sequence[Any], dim: int) -> Rotated | None:
    """For a norm's result that was cut up so that one piece could be rotated, and is now joined again."""
    rotated: list[Rotated] = [part for part in parts if inputs_of(part)]
    arguments = [inputs.argument if (inputs := inputs_of(part)) else part for part in parts]
    pieces = [piece for piece in arguments if isinstance(piece, NormedSlice) and piece.axis == dim]
    if len(rotated) != 1 or len(pieces) != len(parts):
        return None
    whole = pieces[0].whole
    are_in_order = [piece.start for piece in pieces] + [whole.shape[dim]] == [0] + [piece.stop for piece in pieces]
    if not are_in_order or any(piece.whole is not whole for piece in pieces) or not whole.is_waiting:
        return None
    return rotated[0].of_the_whole()


def _can_write(rotations: list[LaunchInputs], others: list[Tensor], dtype: torch.dtype) -> bool:
    """Whether each launch can take an output of this dtype. Autograd cannot record such a launch."""
    tensors: list[Any] = others.copy()
    for inputs in rotations:
        heads, norm = inputs.heads, inputs.norm
        if type(heads) is not Tensor or heads.shape != inputs.argument.shape:
            return False
        if inputs.spec.working_dtype(heads) is not dtype:
            return False
        tensors += [tensor for tensor in (heads, norm and norm.weight, norm and norm.bias) if tensor is not None]
    return not (needs_grad(tensors) or is_traced() or may_be_transformed())
