"""`torch.cat` of results that may be waiting, without its copy wherever a rotation can write the whole."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.tracing import is_traced, may_be_transformed, needs_grad
from ._deferred import Deferred, Joined, Normed, Part, computed, resized
from ._pending import Rotated, Rotation


def cat(parts: Sequence[Any], dim: int) -> Any:
    if any(isinstance(it, Deferred) for it in parts) and _line_up(parts, dim):
        dim %= parts[0].ndim
        if all(type(it) is Normed and it.dtype == parts[0].dtype for it in parts) and dim < parts[0].ndim - 1:
            return Joined(parts, dim)
        if (joined := _put_back(parts, dim) or _of_rotated_streams(parts, dim)) is not None:
            return joined
    return torch.cat([computed(part) for part in parts], dim)


def _line_up(parts: Sequence[Any], dim: int) -> bool:
    """Any other call is left to `torch.cat`, with its errors."""
    if not all(type(it) is Tensor or isinstance(it, Deferred) for it in parts):
        return False
    rank = parts[0].ndim
    outlines = [(it.ndim, it.device, resized(it.shape, dim % rank, 0)) for it in parts] if -rank <= dim < rank else []
    return bool(outlines) and all(it == outlines[0] for it in outlines)


def _rotation_of(part: Any) -> Rotation | None:
    return part.rotation if isinstance(part, Rotated) else None


def _put_back(parts: Sequence[Any], dim: int) -> Rotated | None:
    """For a norm's result that was cut up so that one piece could be rotated, and is now joined again."""
    rotated = [it for it in parts if _rotation_of(it)]
    sources = [rotation.source if (rotation := _rotation_of(it)) else it for it in parts]
    pieces = [it for it in sources if isinstance(it, Part) and it.axis == dim]
    if len(rotated) != 1 or len(pieces) != len(parts):
        return None
    whole = pieces[0].whole
    are_in_order = [it.start for it in pieces] + [whole.shape[dim]] == [0] + [it.stop for it in pieces]
    if not are_in_order or any(it.whole is not whole for it in pieces) or not whole.is_waiting:
        return None
    return rotated[0].of_the_whole()  # type: ignore[no-any-return]


def _of_rotated_streams(parts: Sequence[Any], dim: int) -> Deferred | None:
    """The rotations go on waiting, since each of q's may yet share a launch with one of k's."""
    rotations, first = [rotation for it in parts if (rotation := _rotation_of(it))], parts[0]
    if not rotations or any(it.dtype != first.dtype for it in parts):
        return None
    shape = resized(first.shape, dim, sum(it.shape[dim] for it in parts))
    others = [it if _rotation_of(it) else computed(it) for it in parts]
    tensors = [it for it in others if isinstance(it, Tensor)]
    if dim == first.ndim - 1 or needs_grad(tensors) or not all(_can_write(it, first.dtype) for it in rotations):
        if tensors:  # the method could change them while the join waits
            return None
        return Deferred(shape, first.dtype, first.device, lambda: torch.cat([it.value() for it in parts], dim))

    joined = torch.empty(shape, dtype=first.dtype, device=first.device)
    starts = itertools.accumulate((it.shape[dim] for it in parts), initial=0)
    places = [joined.narrow(dim, start, it.shape[dim]) for start, it in zip(starts, parts, strict=False)]
    writers = [
        it.replaced(out=place) if _rotation_of(it) else place.copy_(computed(it))
        for it, place in zip(others, places, strict=True)
    ]

    def write() -> Tensor:
        for writer in writers:
            computed(writer)
        return joined

    return Deferred(shape, first.dtype, first.device, write)


def _can_write(rotation: Rotation, dtype: torch.dtype) -> bool:
    """Whether its launch can take an output of this dtype. Autograd cannot record such a launch."""
    heads, norm = rotation.heads, rotation.norm
    inputs = [it for it in (heads, norm and norm.weight, norm and norm.bias) if isinstance(it, Tensor)]
    is_plain = type(heads) is Tensor and not (needs_grad(inputs) or is_traced() or may_be_transformed())
    return is_plain and heads.shape == rotation.source.shape and rotation.plan.working_dtype(heads) == dtype
