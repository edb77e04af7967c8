"""Stores with no scale. One-byte elements move unchanged, and as our ops read only floats, the bytes pose as floats."""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._base.options import CacheGroup
from ..._ops import APPEND_KV, APPEND_MLA
from ..._ops.call import Call, Checked, Op
from ...backends._torch.devices import has_values
from . import bridge
from .arguments import check_needs_no_scale


def are_bytes(*tensors: object) -> bool:
    """Whether all are tensors of the same one-byte dtype."""
    dtype = getattr(tensors[0], "dtype", None)
    is_one_byte = getattr(dtype, "itemsize", 0) == 1
    return is_one_byte and all(isinstance(tensor, Tensor) and tensor.dtype is dtype for tensor in tensors)


def _validate_with_reserved(call: Call) -> Checked:
    checked, reserved = APPEND_MLA.validate(call), call.activations[-1]
    if checked.slots is not None and reserved <= torch.iinfo(checked.slots.tensor.dtype).max:
        checked.slots.reserved_slot = reserved
    return checked


# `append_mla`, with a slot that counts as padding.
_STORE_ROWS = Op("store_rows", (*APPEND_MLA.activations, "reserved"), _validate_with_reserved, is_inference=True)


def store(
    names: bridge.Names,
    slots: object,
    tensors: Sequence[Tensor],
    as_bytes: bool,
    layout: str | None = None,
    reserved: int = -1,
) -> None:
    """`tensors` are two sources, and then their caches. These are K and V in the `layout`, or else latent and rope.

    The latter may have a `reserved` slot, which is never written. A tracer must then see the caller as an op.
    """

    def append(first: Tensor, second: Tensor, first_cache: Tensor, second_cache: Tensor) -> None:
        sources: tuple[object, ...]
        op, sources = (APPEND_KV, (first, second, None)) if layout else (APPEND_MLA, (first, second, None, None))
        if reserved >= 0:
            op, sources = _STORE_ROWS, (*sources, reserved)
        bridge.run(names, op, sources, slots=slots, cache=CacheGroup(first_cache, second_cache, layout))

    if not as_bytes:
        check_needs_no_scale(names["cache.k" if layout else "cache.latent"], tensors[2], tensors[0])
        check_needs_no_scale(names["cache.v" if layout else "cache.rope"], tensors[3], tensors[1])
        return append(*tensors)
    if (words := _as_words(tensors)) is not None:
        with contextlib.suppress(ValueError):  # its sizes count words; the append below raises with the caller's
            return append(*words)
    first, second, *caches = (tensor.view(torch.int8) for tensor in tensors)
    append(first.half(), second.half(), *caches)  # fp16 holds every int8


def _as_words(tensors: Sequence[Tensor]) -> list[Tensor] | None:
    """No backend converts fp32, so every bit survives, even in a word that reads as NaN."""
    try:
        return [tensor.view(torch.float32) for tensor in tensors] if has_values(tensors[0]) else None
    except RuntimeError:  # a width, a stride or an offset is no multiple of 4
        return None
