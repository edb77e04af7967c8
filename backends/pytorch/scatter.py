"""Writing tokens to cache slots, skipping some, with shapes that do not depend on the data."""

import torch
from torch import Tensor

from ..fp8 import FORMATS, quantized
from ..indexing import live_slots
from ..job import Job, Operand


class Scatter:
    """A skipped token repeats the write of a live one, so that duplicates carry identical bytes.

    Dropping skipped tokens would need their count on the host. Sending them to slot 0 with its old
    contents would race with a live token that is bound for slot 0.
    """

    def __init__(self, job: Job, slot_operand: Operand, skip: Tensor | None) -> None:
        slots, live = live_slots(job, slot_operand, skip)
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
        # With no live token at all, slot 0 is rewritten with itself.
        rows = torch.where(self._any_live, values.to(cache.dtype), cache[0, 0])
        cache[self._slots // page_size, self._slots % page_size] = rows
