"""The vendor ops that write a paged cache, best first, each behind its limits."""

from abc import ABC, abstractmethod
from collections.abc import Collection

import torch
from torch import Tensor

from ..job import Job
from .vendor import FROM_A2, Chip, VendorOp, joined


def cache_groups(job: Job) -> list[list[Tensor]]:
    """The `element_view` of each cache, and then those of their scales, if any. One op may write a whole group."""
    sinks = [segment.cache for segment in job.segments if segment.cache is not None]
    codes = [sink.operand.element_view() for sink in sinks]
    scales = [sink.group_scales.operand.element_view() for sink in sinks if sink.group_scales is not None]
    may_share_rows = len(codes) == 2 and all(own.ndim == 4 and not own.is_contiguous() for own in codes)
    if may_share_rows and (both := joined(*codes)) is not None:
        codes = [both]  # as MLA's often are
    # The ops only move bytes, and more chips know int8 than fp32.
    return [
        group for group in (codes, [own.view(torch.int8) if own.is_contiguous() else own for own in scales]) if group
    ]


def vendor_slots(slots: Tensor, bad: Tensor | None) -> Tensor:
    """Slots in range, and -1, which the ops skip, for every other token."""
    slots = slots.clamp(min=-1)
    return (slots if bad is None else slots.masked_fill_(bad, -1)).flatten()


class Writer(VendorOp, ABC):
    chips: Collection[Chip] = FROM_A2
    is_for_pairs = True  # if not, it writes one cache a call

    def declines(self, job: Job, caches: list[Tensor]) -> str | None:
        if absence := self.absence(caches[0].dtype):
            return absence
        if self.is_for_pairs and (len(caches) != 2 or caches[0].dtype != caches[1].dtype):
            return "it writes two caches of one dtype"
        if not all(cache.ndim == 4 and cache.is_contiguous() for cache in caches):
            return "it needs contiguous caches in the nhd layout"
        if job.batch * job.sequence > job.slot_count:
            return "there are more tokens than slots"
        return self._limit(caches)

    def write(self, caches: list[Tensor], elements: list[Tensor], slots: Tensor) -> None:
        """Each of `elements` is [batch, sequence, head, element], and `slots` are from `vendor_slots`."""
        tokens = [own.flatten(0, 1).contiguous() for own in elements]
        self._scatter([_as_int8(own) for own in tokens], [_as_int8(cache) for cache in caches], slots)

    def _limit(self, caches: list[Tensor]) -> str | None:
        return None

    @abstractmethod
    def _scatter(self, tokens: list[Tensor], caches: list[Tensor], slots: Tensor) -> None: ...


def _as_int8(tensor: Tensor) -> Tensor:
    """The ops move all codes as int8, which more chips know. A float tensor stays as it is."""
    return tensor.view(torch.int8) if tensor.dtype == torch.uint8 else tensor


class ScatterPaged(Writer):
    name = "npu_scatter_pa_kv_cache"

    def _limit(self, caches: list[Tensor]) -> str | None:
        if not self.vendor.has(self.name, "cache_mode"):
            return "this torch_npu writes only the tiled NZ layout with it"
        if caches[0].dtype == torch.float32 and self.vendor.chip != Chip.A5:
            return "it takes float32 only on A5"
        return None

    def _scatter(self, tokens: list[Tensor], caches: list[Tensor], slots: Tensor) -> None:
        self.vendor.ops.npu_scatter_pa_kv_cache(*tokens, *caches, slots, cache_mode="Norm")


class ScatterOne(Writer):
    name = "npu_scatter_pa_cache"
    chips = (Chip.A5,)
    is_for_pairs = False

    def _scatter(self, tokens: list[Tensor], caches: list[Tensor], slots: Tensor) -> None:
        for keys, cache in zip(tokens, caches, strict=True):
            self.vendor.ops.npu_scatter_pa_cache(keys, slots, key_cache=cache)


class ReshapeAndCache(Writer):
    name = "_npu_reshape_and_cache"

    def _limit(self, caches: list[Tensor]) -> str | None:
        if any(cache.dtype == torch.float32 for cache in caches):
            return "it does not take float32"
        if any(cache.shape[2] * cache.shape[3] * cache.element_size() % 32 for cache in caches):
            return "a token's heads must fill whole 32-byte units"
        if caches[0].shape[0] * caches[0].shape[1] > 2**31:
            return "its slots are int32"
        return None

    def _scatter(self, tokens: list[Tensor], caches: list[Tensor], slots: Tensor) -> None:
        self.vendor.ops._npu_reshape_and_cache(*tokens, *caches, slots.int())


class ReshapeAndCacheOne(ReshapeAndCache):
    name = "_npu_reshape_and_cache_siso"
    is_for_pairs = False

    def _scatter(self, tokens: list[Tensor], caches: list[Tensor], slots: Tensor) -> None:
        slots = slots.int()
        for keys, cache in zip(tokens, caches, strict=True):
            self.vendor.ops._npu_reshape_and_cache_siso(keys, cache, slots)


WRITERS = (ScatterPaged, ScatterOne, ReshapeAndCache, ReshapeAndCacheOne)
