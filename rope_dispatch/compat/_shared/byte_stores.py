"""Copies one-byte elements into a cache unchanged. Our ops read only floats, so the bytes pose as floats."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...backends._torch.devices import has_values


def are_bytes(*tensors: object) -> bool:
    """Whether all are tensors of the same one-byte dtype."""
    dtype = getattr(tensors[0], "dtype", None)
    is_one_byte = getattr(dtype, "itemsize", 0) == 1
    return is_one_byte and all(isinstance(tensor, Tensor) and tensor.dtype is dtype for tensor in tensors)


def store_bytes(
    store: Callable[..., object], first: Tensor, second: Tensor, first_cache: Tensor, second_cache: Tensor
) -> None:
    """Calls `store` with the four tensors as fp32 words if they can be viewed so, and else as fp16 and int8."""
    tensors = first, second, first_cache, second_cache
    if (words := _as_words(tensors)) is not None:
        try:
            store(*words)
            return
        except ValueError:  # its sizes count words; the store below raises again with the caller's sizes
            pass
    first, second, first_cache, second_cache = (tensor.view(torch.int8) for tensor in tensors)
    store(first.half(), second.half(), first_cache, second_cache)  # fp16 holds every int8


def _as_words(tensors: tuple[Tensor, ...]) -> list[Tensor] | None:
    """No backend converts fp32, so every bit survives, even in a word that reads as NaN."""
    try:
        return [tensor.view(torch.float32) for tensor in tensors] if has_values(tensors[0]) else None
    except RuntimeError:  # a width, a stride or an offset is no multiple of 4
        return None
