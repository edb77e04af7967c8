"""Writing tokens to cache slots, skipping some."""

import math

import torch
from torch import Tensor

from .. import faults
from .._reference.fp8 import FORMATS, quantized
from .._reference.indexing import live_slots
from .._support.memory import bytes_needed
from ..job import Job, Operand


class Scatter:
    """The CPU drops skipped tokens. On an accelerator that would need their count on the host.

    There a skipped token repeats the write of a live one, so that duplicates carry identical bytes.
    Sending it to slot 0 with the old contents would race with a live token that is bound for slot 0.
    """

    def __init__(self, job: Job, slot_operand: Operand, skip: Tensor | None) -> None:
        slots, live = live_slots(job, slot_operand, skip)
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

    def store(self, cache: Tensor, values: Tensor, scale: Tensor | None) -> None:
        """Store [batch, sequence, head, channel] values in a [page, row, head, channel] cache."""
        page_size, values = cache.shape[1], values[self._tokens]
        if cache.dtype in FORMATS:
            cache, values = cache.view(torch.uint8), quantized(values, scale, cache.dtype)
        values = values.to(cache.dtype)
        if self._any_live is not None:  # with no live token at all, slot 0 is rewritten with itself
            values = torch.where(self._any_live, values, cache[0, 0])
        pages, rows = self._slots // page_size, self._slots % page_size
        if cache.device.type == "npu" and not cache.is_contiguous():
            _store_through_memory(cache, pages, rows, values)
        else:
            cache[pages, rows] = values


def _store_through_memory(cache: Tensor, pages: Tensor, rows: Tensor, values: Tensor) -> None:
    """Ascend's `index_put_` copies a strided tensor whole, and then back. So it gets the memory under the cache."""
    _, _, heads, width = cache.shape
    strides = [stride if size > 1 else 0 for size, stride in zip(cache.shape, cache.stride(), strict=True)]
    run = math.gcd(width, *strides[:3]) if strides[3] == 1 else 1  # adjacent channels that move together
    memory = cache.as_strided((bytes_needed(cache) // cache.element_size() // run, run), (run, 1))
    head_starts = torch.arange(heads, device=cache.device) * strides[2]
    run_starts = torch.arange(0, width, run, device=cache.device) * strides[3]
    starts = (pages * strides[0] + rows * strides[1])[:, None, None] + head_starts[:, None] + run_starts
    memory[starts.flatten() // run] = values.reshape(-1, run)
