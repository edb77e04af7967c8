"""Stores of one-byte elements as they are. Our ops read only floats."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..backends._torch.devices import has_values


def are_bytes(*tensors: object) -> bool:
    """Whether all are tensors of the same one-byte dtype."""
    dtype = getattr(tensors[0], "dtype", None)
    return getattr(dtype, "itemsize", 0) == 1 and all(isinstance(it, Tensor) and it.dtype is dtype for it in tensors)


def store_bytes(
    store: Callable[..., object], first: Tensor, second: Tensor, first_cache: Tensor, second_cache: Tensor
) -> None:
    """`store` takes the four tensors in other dtypes."""
    tensors = first, second, first_cache, second_cache
    if (words := _as_words(tensors)) is not None:
        try:
            store(*words)
            return
        except ValueError:  # it counts words, so the store below says it again in the caller's sizes
            pass
    first, second, first_cache, second_cache = (it.view(torch.int8) for it in tensors)
    store(first.half(), second.half(), first_cache, second_cache)  # fp16 holds every int8


def _as_words(tensors: tuple[Tensor, ...]) -> list[Tensor] | None:
    """No backend converts fp32, so every bit survives, even in a word that reads as NaN."""
    try:
        return [it.view(torch.float32) for it in tensors] if has_values(tensors[0]) else None
    except RuntimeError:  # a width, a stride or an offset is no multiple of 4
        return None
