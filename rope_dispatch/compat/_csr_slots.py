"""From FlashInfer's ragged page table to cache slots, with no host sync."""

import torch
from torch import Tensor

from .._dispatch.bad_indices import first_true
from ..backends import faults


def csr_slots(
    batch_indices: Tensor, positions: Tensor, kv_indices: Tensor, kv_indptr: Tensor, page_count: int, page_size: int
) -> Tensor:
    """Position -1 is padding. A position with no page behind it gets a slot past the cache, which is a fault."""
    request_count, entry_count = kv_indptr.shape[0] - 1, kv_indices.shape[0]
    if request_count == 0 or entry_count == 0:
        slots, missing = torch.zeros_like(positions, dtype=torch.int64), torch.ones_like(positions, dtype=torch.bool)
    else:
        requests = batch_indices.clamp(0, request_count - 1)
        wanted = kv_indptr.index_select(0, requests) + positions // page_size
        entries = wanted.clamp(0, entry_count - 1)
        pages = kv_indices.index_select(0, entries).long()
        slots = (positions % page_size).add(pages, alpha=page_size)
        missing = (requests != batch_indices) | (positions < 0) | (entries != wanted)
        missing |= (entries >= kv_indptr[1:].index_select(0, requests)) | (pages < 0) | (pages >= page_count)

    padding = positions == -1
    if faults.checked_on_host(positions.device) and (token := first_true(missing & ~padding)) is not None:
        raise IndexError(
            f"positions{list(token)} is {int(positions[token])} for request {int(batch_indices[token])}, with no page "
            f"behind it in kv_indices: kv_indptr has {request_count} requests, and the cache {page_count} pages of "
            f"{page_size}"
        )
    return slots.masked_fill_(missing, page_count * page_size).masked_fill_(padding, -1)
