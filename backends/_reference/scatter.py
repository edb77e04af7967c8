"""Writing tokens to cache slots, skipping some, and reading them."""

import functools
import math

import torch
from torch import Tensor

from .. import faults
from .._torch.memory import bytes_needed
from ..job import Job, Sink
from .indexing import is_copied_whole, live_tokens
from .quantization import Stored


class Scatter:
    """The CPU drops skipped tokens. On an accelerator that would need their count on the host.

    There a skipped token repeats the write of a live one, so that duplicates carry identical bytes.
    Sending it to slot 0 with the old contents would race with a live token that is bound for slot 0.
    """

    def __init__(self, job: Job, slots: Tensor, skipped: Tensor | None) -> None:
        live = live_tokens(slots, skipped).flatten()
        self._any_live: Tensor | None = None  # None if every token that is left is live
        if faults.checked_on_host(job.device):
            self._tokens = live.nonzero().flatten()
        else:
            self._any_live, first_live = live.max(0)
            self._tokens = torch.where(live, torch.arange(live.shape[0], device=job.device), first_live)
        self._slots = slots.flatten().index_select(0, self._tokens).long()
        if self._any_live is not None:  # with no live token at all, slot 0 is rewritten with itself
            self._slots.mul_(self._any_live)
        self._job = job

    def store(self, sink: Sink, stored: Stored) -> None:
        self.write(sink.operand.element_view(), stored.elements)
        if sink.group_scales is not None and stored.scales is not None:
            self.write(sink.group_scales.operand.element_view(), stored.scales)

    def write(self, cache: Tensor, elements: Tensor) -> None:
        """From [batch, sequence, head, element] to the `element_view` of a cache."""
        elements = elements.flatten(0, 1).index_select(0, self._tokens)
        if cache.ndim == 5:
            elements = elements.unflatten(2, cache.shape[3:])
        is_flat = 1 in cache.shape[:2] or cache.stride(0) == cache.shape[1] * cache.stride(1)
        by_slot = cache.flatten(0, 1) if is_flat else cache[0]
        if self._any_live is not None:
            elements = torch.where(self._any_live, elements, by_slot[0])
        if is_copied_whole(cache):
            memory, places = _places_in_memory(cache, *self._pages_and_rows)
            memory[places] = elements.reshape(len(places), memory.shape[1])
        elif is_flat:
            by_slot.index_put_((self._slots,), elements)
        else:
            cache.index_put_(self._pages_and_rows, elements)

    @functools.cached_property
    def _pages_and_rows(self) -> tuple[Tensor, Tensor]:
        assert self._job.cache is not None
        return _pages_and_rows(self._slots, self._job.cache.size(1))


def gathered(cache: Tensor, slots: Tensor) -> Tensor:
    """[*slots.shape, head, element], from the `element_view` of a cache and int64 slots that are within it."""
    pages, rows = _pages_and_rows(slots, cache.shape[1])
    if is_copied_whole(cache):
        memory, places = _places_in_memory(cache, pages.flatten(), rows.flatten())
        return memory[places].view(*slots.shape, cache.shape[2], -1)
    return cache[pages, rows].flatten(slots.ndim + 1)


def _pages_and_rows(slots: Tensor, page_size: int) -> tuple[Tensor, Tensor]:
    pages = slots // page_size
    return pages, slots.sub(pages, alpha=page_size)


def _places_in_memory(cache: Tensor, pages: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The memory under the cache as rows of adjacent elements, and the rows that hold these tokens, in order."""
    strides = [stride if size > 1 else 0 for size, stride in zip(cache.shape, cache.stride(), strict=True)]
    run = math.gcd(cache.shape[-1], *strides[:-1]) if strides[-1] == 1 else 1
    memory = cache.as_strided((bytes_needed(cache) // cache.element_size() // run, run), (run, 1))
    starts = pages * strides[0] + rows * strides[1]
    for dim in range(2, cache.ndim):
        indices = torch.arange(0, cache.shape[dim], run if dim == cache.ndim - 1 else 1, device=cache.device)
        starts = starts.unsqueeze(-1) + indices * strides[dim]
    return memory, starts.flatten() // run
