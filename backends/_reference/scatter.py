"""Writing tokens to cache slots, skipping some, and reading them."""

import math

import torch
from torch import Tensor

from .. import faults
from .._torch.memory import bytes_needed
from ..job import Job, Sink
from .indexing import Slots
from .quantization import Stored


class Scatter:
    """The CPU drops skipped tokens. On an accelerator that would need their count on the host.

    There a skipped token repeats the write of a live one, so that duplicates carry identical bytes.
    Sending it to slot 0 with the old contents would race with a live token that is bound for slot 0.
    """

    def __init__(self, job: Job, found: Slots, skip: Tensor | None) -> None:
        slots, live = found.indices, found.is_live if skip is None else found.is_live & ~skip
        self._any_live: Tensor | None = None  # None if every token that is left is live
        if faults.checked_on_host(job.device):
            self._tokens = live.nonzero(as_tuple=True)
            self._slots = slots[self._tokens]
            return
        live = live.flatten()
        tokens = torch.where(live, torch.arange(len(live), device=job.device), live.to(torch.uint8).argmax())
        self._any_live = live.any()
        self._tokens = (tokens // job.sequence, tokens % job.sequence)
        self._slots = torch.where(self._any_live, slots[self._tokens], 0)

    def store(self, sink: Sink, stored: Stored) -> None:
        """`stored` has an entry for each token of [batch, sequence]."""
        self._store(sink.operand.element_view(), stored.elements)
        if sink.group_scales is not None and stored.scales is not None:
            self._store(sink.group_scales.operand.element_view(), stored.scales)

    def _store(self, cache: Tensor, elements: Tensor) -> None:
        page_size, elements = cache.shape[1], elements[self._tokens].unflatten(2, cache.shape[3:])
        if self._any_live is not None:  # with no live token at all, slot 0 is rewritten with itself
            elements = torch.where(self._any_live, elements, cache[0, 0])
        pages, rows = self._slots // page_size, self._slots % page_size
        if _is_copied_whole(cache):
            memory, places = _places_in_memory(cache, pages, rows)
            memory[places] = elements.reshape(len(places), memory.shape[1])
        else:
            cache[pages, rows] = elements


def gathered(cache: Tensor, slots: Tensor) -> Tensor:
    """[*slots.shape, head, element], from the `element_view` of a cache and slots that are within it."""
    pages, rows = slots // cache.shape[1], slots % cache.shape[1]
    if _is_copied_whole(cache):
        memory, places = _places_in_memory(cache, pages.flatten(), rows.flatten())
        return memory[places].view(*slots.shape, cache.shape[2], -1)
    return cache[pages, rows].flatten(slots.ndim + 1)


def _is_copied_whole(cache: Tensor) -> bool:
    """Ascend's indexing ops copy a strided tensor whole. So they get the memory under the cache."""
    return cache.device.type == "npu" and not cache.is_contiguous()


def _places_in_memory(cache: Tensor, pages: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """That memory as rows of adjacent elements, and the rows that hold these tokens, in order."""
    strides = [stride if size > 1 else 0 for size, stride in zip(cache.shape, cache.stride(), strict=True)]
    run = math.gcd(cache.shape[-1], *strides[:-1]) if strides[-1] == 1 else 1
    memory = cache.as_strided((bytes_needed(cache) // cache.element_size() // run, run), (run, 1))
    starts = pages * strides[0] + rows * strides[1]
    for dim in range(2, cache.ndim):
        indices = torch.arange(0, cache.shape[dim], run if dim == cache.ndim - 1 else 1, device=cache.device)
        starts = starts.unsqueeze(-1) + indices * strides[dim]
    return memory, starts.flatten() // run
