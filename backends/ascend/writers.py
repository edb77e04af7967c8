"""The vendor ops that write a paged cache, best first, each behind its limits."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from .._reference.indexing import Slots
from .._reference.quantization import Stored
from ..job import ABSENT, Job
from .vendor import Chip, VendorOp, joined


def has_writable_format(job: Job) -> bool:
    """The ops write two tensors of one dtype, with no scales beside them, and each head's channels in one run."""
    sinks = [segment.cache for segment in job.segments if segment.cache is not None]
    is_pair = len(sinks) == 2 and sinks[0].operand.tensor.dtype == sinks[1].operand.tensor.dtype
    return is_pair and all(sink.group_scales is None and sink.operand.run_dim == ABSENT for sink in sinks)


class Writer(VendorOp, ABC):
    takes = "contiguous caches in the nhd layout"

    def declines(self, job: Job) -> str | None:
        caches = self._targets(job)
        if not caches or not all(cache.is_contiguous() for cache in caches):
            return f"it needs {self.takes}"
        if caches[0].dtype not in (job.dtype, torch.int8):
            return "the cache must have the dtype of k and v, or be quantised"
        if job.batch * job.sequence > job.slot_count:
            return "there are more tokens than slots"
        return self._limit(caches)

    def write(self, job: Job, slots: Slots, skip: Tensor | None, stored: list[Stored]) -> None:
        keys, values = (_as_int8(tokens.elements.flatten(0, 1).contiguous()) for tokens in stored)
        self._scatter(keys, values, self._targets(job), _distinct_slots(job, slots, skip))

    def _targets(self, job: Job) -> list[Tensor]:
        """Both caches, as [pages, page_size, heads, width]."""
        return [_as_int8(segment.cache.operand.element_view()) for segment in job.segments if segment.cache is not None]

    @abstractmethod
    def _limit(self, caches: list[Tensor]) -> str | None: ...

    @abstractmethod
    def _scatter(self, keys: Tensor, values: Tensor, caches: list[Tensor], slots: Tensor) -> None: ...


def _as_int8(tensor: Tensor) -> Tensor:
    """The ops move all codes as int8, which more chips know. A float tensor stays as it is."""
    return tensor.view(torch.int8) if tensor.dtype == torch.uint8 else tensor


def _distinct_slots(job: Job, found: Slots, skip: Tensor | None) -> Tensor:
    """Slots in range with no repeats, as the ops demand, and -1, which they skip, for every other token."""
    slots, live = found.indices.flatten(), (found.is_live if skip is None else found.is_live & ~skip).flatten()
    places = torch.where(live, slots, job.slot_count)
    tokens = torch.arange(len(slots), dtype=torch.int32, device=job.device)
    winners = tokens.new_empty(job.slot_count + 1)  # only the entries just written are read
    winners[places] = tokens
    return torch.where(live & (winners[places] == tokens), slots, -1)


class ScatterPaged(Writer):
    name = "npu_scatter_pa_kv_cache"

    def _limit(self, caches: list[Tensor]) -> str | None:
        if not self.vendor.has(self.name, "cache_mode"):
            return "this torch_npu lacks it, or writes only the tiled NZ layout with it"
        if self.vendor.chip not in (Chip.A2_OR_A3, Chip.A5):
            return f"it is not for {self.vendor.chip.value}"
        if caches[0].dtype == torch.float32 and self.vendor.chip != Chip.A5:
            return "it takes float32 only on A5"
        return None

    def _scatter(self, keys: Tensor, values: Tensor, caches: list[Tensor], slots: Tensor) -> None:
        self.vendor.ops.npu_scatter_pa_kv_cache(keys, values, *caches, slots, cache_mode="Norm")


class ReshapeAndCache(Writer):
    name = "_npu_reshape_and_cache"

    def _limit(self, caches: list[Tensor]) -> str | None:
        if not self.vendor.has(self.name):
            return "it needs the NNAL package"
        if self.vendor.chip not in (Chip.A2_OR_A3, Chip.A5):
            return f"it is not known to write the nhd layout on {self.vendor.chip.value}"
        if caches[0].dtype == torch.float32:
            return "it does not take float32"
        if any(cache.shape[2] * cache.shape[3] * cache.element_size() % 32 for cache in caches):
            return "a token's heads must fill whole 32-byte units"
        if caches[0].shape[0] * caches[0].shape[1] > 2**31:
            return "its slots are int32"
        return None

    def _scatter(self, keys: Tensor, values: Tensor, caches: list[Tensor], slots: Tensor) -> None:
        self.vendor.ops._npu_reshape_and_cache(keys, values, *caches, slots.int())


class ReshapeAndCacheJoined(ReshapeAndCache):
    name = "_npu_reshape_and_cache_siso"
    takes = "one contiguous cache whose rows hold both parts, as MLA's joined cache does"

    def _targets(self, job: Job) -> list[Tensor]:
        cache = joined(*super()._targets(job))
        return [] if cache is None else [cache]

    def _scatter(self, keys: Tensor, values: Tensor, caches: list[Tensor], slots: Tensor) -> None:
        self.vendor.ops._npu_reshape_and_cache_siso(torch.cat([keys, values], dim=2), caches[0], slots.int())


WRITERS = (ScatterPaged, ReshapeAndCache, ReshapeAndCacheJoined)
