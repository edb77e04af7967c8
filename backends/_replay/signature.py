"""`csrc/signature.h` in Python: everything about a call that validation looks at. It holds no rule of its own.

It is stricter than that header, as it holds the token count and the lengths of a page table's lists too.
"""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._torch.internals import in_functorch, in_tracer_or_dispatch_mode
from ..base import CallKey

_SCALARS = frozenset((bool, int, float, str, torch.dtype, type(...)))
_ATTRIBUTES = attrgetter("shape", "dtype", "requires_grad")
_METHODS = Tensor.stride, Tensor.get_device, Tensor.is_inference, Tensor.is_neg


def form_of(call: CallKey, tensors: list[Tensor]) -> tuple[Any, ...] | None:
    """All but where the tensors lie. Appends those to `tensors`. None if the call is never replayed."""
    op, order, activations, positions, slots, options = call
    if is_compiling() or in_tracer_or_dispatch_mode() or in_functorch():
        return None
    words = [op, torch.is_grad_enabled(), torch.is_inference_mode_enabled(), type(slots) is tuple]
    try:
        _flatten((order, activations, 0 if type(positions) is int else positions, slots, options), words, tensors)
        words += map(_ATTRIBUTES, tensors)
        for method in _METHODS:
            words += map(method, tensors)
    except (TypeError, RuntimeError):  # a sparse or nested tensor has no strides
        return None
    return tuple(words)


def tells_all(tensor: Tensor) -> bool:
    """Whether a form does. It has no word for a lazy conjugate, and an empty tensor has no place."""
    return tensor.numel() > 0 and not tensor.is_complex()


def _flatten(values: Iterable[Any], words: list[Any], tensors: list[Tensor]) -> None:
    """A group of options may leave out its trailing Nones, so only the other members count, each with its place."""
    for place, value in enumerate(values):
        if value is None:
            continue
        if (cls := type(value)) is Tensor or cls is nn.Parameter:
            tensors.append(value)
            words.append(place)
        elif cls in _SCALARS:
            words += place, cls, value
        elif isinstance(value, tuple):
            words += place, tuple
            _flatten(value, words, tensors)
            words.append(None)
        else:
            raise TypeError(cls)


def placement_of(tensors: Sequence[Tensor], sizes: Sequence[int], addresses: list[int]) -> tuple[Any, ...] | None:
    """The tensors' alignments and overlaps. Appends their addresses. None if one has less memory than its size.

    Whether two tensors overlap depends on their addresses only where their byte ranges meet. So each tensor in a chain
    of such ranges counts with its distance from the chain's first.
    """
    try:
        addresses += map(Tensor.data_ptr, tensors)
        links, chain_start, chain_end, chain_first = [], 0, 0, 0
        for address, place in sorted(zip(addresses, range(len(addresses)), strict=True)):
            end, storage = address + sizes[place], tensors[place].untyped_storage()
            if not (start := storage.data_ptr()) or end > start + storage.nbytes():
                return None
            if address >= chain_end:
                chain_start, chain_first = address, place
            if chain_first != place or address % 16:  # the alignment decides which kernel is launched
                links.append((place, chain_first, address - chain_start, address % 16))
            chain_end = end if end > chain_end else chain_end
    except RuntimeError:  # a wrapper or a lazy device's tensor has no storage
        return None
    return tuple(sorted(links))
