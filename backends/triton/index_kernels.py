"""The kernels of index jobs, which follow `_abi/csrc/shared/index_jobs.h`.

A kernel takes its job with an `IndexTensor` for each tensor, so no dtype, stride or size compiles it again.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..faults import Fault
from ..index_jobs import BAD_POSITION

_BAD_POSITION = tl.constexpr(BAD_POSITION)
_PAGE_FAULT, _BOUNDS_FAULT = tl.constexpr(Fault.PAGE.value), tl.constexpr(Fault.BOUNDS.value)


@triton.jit
def _pointers(address: "tl.tensor", dtype: tl.constexpr) -> "tl.tensor":
    return address.to(tl.int64).to(tl.pointer_type(dtype))


@triton.jit
def _load(tensor: "Any", row: "tl.tensor", column: "tl.tensor", mask: "tl.tensor") -> "tl.tensor":
    """0 where the mask is off, or the tensor is absent."""
    address, size = tensor.address + row * tensor.outer + column * tensor.inner, tl.where(mask, tensor.entry_bytes, 0)
    wide = tl.load(_pointers(address, tl.int64), size == 8, other=0)
    return wide + tl.load(_pointers(address, tl.int32), size == 4, other=0)


@triton.jit
def _store(tensor: "Any", row: "tl.tensor", value: "tl.tensor", mask: "tl.tensor") -> None:
    address, size = tensor.address + row * tensor.outer, tl.where(mask, tensor.entry_bytes, 0)
    tl.store(_pointers(address, tl.int64), value, size == 8)
    tl.store(_pointers(address, tl.int32), value.to(tl.int32), size == 4)


@triton.jit
def _record(faults: "Any", fault: tl.constexpr, is_bad: "tl.tensor") -> None:
    nothing = tl.zeros(is_bad.shape, tl.int32)
    tl.atomic_or(_pointers(faults.address, tl.int32) + nothing, nothing + fault, is_bad, sem="relaxed")


@triton.jit
def _begin(threads: tl.constexpr, overlaps_launches: tl.constexpr) -> "tuple[tl.tensor, ...]":
    """The threads' numbers in their block, the block's first token, and the tokens of one round of all blocks."""
    if overlaps_launches:  # the previous kernel may still run: touch no tensor before the wait
        gdc_wait()
        gdc_launch_dependents()
    return tl.arange(0, threads).to(tl.int64), tl.program_id(0).to(tl.int64) * threads, tl.num_programs(0) * threads


@triton.jit
def _has_bad_bounds(job: "Any", thread: "tl.tensor", threads: tl.constexpr) -> "tl.tensor":
    falls, sums, first = thread * 0, thread * 0, tl.zeros((), tl.int64)
    while first <= job.sequences:
        place = first + thread
        bound, has_next = _load(job.bounds, place, 0, place <= job.sequences), place < job.sequences
        falls += (bound < 0) | (bound > tl.where(has_next, _load(job.bounds, place + 1, 0, has_next), job.tokens))
        sums += bound
        first += threads
    is_bad = tl.sum(falls) > 0
    if _load(job.bounds, first * 0, 0, job.sequences >= 0) > 0:
        is_bad |= tl.sum(sums) <= job.tokens
    return is_bad


@triton.jit
def packing_kernel(job: "Any", threads: tl.constexpr, overlaps_launches: tl.constexpr) -> None:
    thread, first, step = _begin(threads, overlaps_launches)
    is_bad = _has_bad_bounds(job, thread, threads)
    if is_bad:
        _record(job.faults, _BOUNDS_FAULT, thread == 0)
    while first < job.tokens:
        token = first + thread
        low, high, longest = thread * 0, thread * 0 + job.sequences + 1, job.sequences + 1
        while longest > 0:
            middle, is_open = (low + high) >> 1, low < high
            has_begun = is_open & (_load(job.bounds, middle, 0, is_open) <= token)
            low, high, longest = tl.where(has_begun, middle + 1, low), tl.where(has_begun, high, middle), longest >> 1
        row = tl.where(low <= job.sequences, low - 1, -1)
        start = _load(job.bounds, row + job.offsets_are_ends, 0, row >= 0)
        position = tl.where(row >= 0, _load(job.offsets, row, 0, row >= 0) + token - start, job.padding)
        has_position = (token < job.tokens) & (tl.where(row < 0, job.keeps_padding, 0) == 0)
        _store(job.rows, token, row, token < job.tokens)
        _store(job.positions, token, tl.where(is_bad, _BAD_POSITION, position), has_position)
        first += step


@triton.jit
def _paged_tokens(job: "Any", token: "tl.tensor", exists: "tl.tensor") -> "tuple[tl.tensor, tl.tensor]":
    """Their positions, and their slots, which are -1 if there is no page."""
    row = token
    if job.length != 1:
        row = token // job.length
    position = _load(job.positions, row, token - row * job.length, exists)
    sequence = tl.where(job.rows.entry_bytes != 0, _load(job.rows, row, 0, exists), row)
    place = tl.maximum(position, 0)
    if job.window != 0:
        place = tl.where(place < job.window, place, job.sinks + (place - job.sinks) % (job.window - job.sinks))
    column = place // job.page_size
    found = exists & (position >= 0) & (sequence >= 0) & (sequence < job.sequences) & (column < job.max_pages)
    page = tl.where(job.page_table.entry_bytes != 0, _load(job.page_table, sequence, column, found), sequence)
    found &= (page >= 0) & (page < job.page_count)
    return position, tl.where(found, (page - column) * job.page_size + place, -1)


@triton.jit
def _checked_slots(job: "Any", position: "tl.tensor", slot: "tl.tensor", mask: "tl.tensor") -> "tl.tensor":
    is_bad = mask & (slot < 0) & (position != -1)
    _record(job.faults, _PAGE_FAULT, is_bad)
    return tl.where(is_bad, job.slot_count, slot)


@triton.jit
def _find_ring_slots(job: "Any", thread: "tl.tensor", threads: tl.constexpr) -> None:
    slots, latest = _pointers(job.slots.address, tl.int64), _pointers(job.latest.address, tl.int64)

    # Find the block's tokens. Until its result is known, each names the thread's token before it.
    first, last = tl.zeros((), tl.int64), thread * 0 - 1
    while first < job.tokens:
        token = first + thread
        exists = (token < job.tokens) & (thread < threads - 1)
        position, slot = _paged_tokens(job, token, exists)
        key = (tl.where(slot < 0, token, slot) * 0x9E3779B9) & 0xFFFFFFFF
        is_dealt = exists & ((key * tl.num_programs(0)) >> 32 == tl.program_id(0))
        tl.store(slots + token, tl.where(slot < 0, _checked_slots(job, position, slot, is_dealt), last), is_dealt)
        tl.store(latest + slot, 0, is_dealt & (slot >= 0))
        first, last = first + threads - 1, tl.where(is_dealt & (slot >= 0), token, last)

    # Find each slot's latest position, and then the results.
    for writes_results in tl.static_range(2):
        tl.debug_barrier()
        token = last
        while tl.max(token) >= 0:
            position, slot = _paged_tokens(job, token, token >= 0)
            earlier = tl.load(slots + token, token >= 0, other=-1)
            if writes_results:
                is_overwritten = position < tl.load(latest + slot, token >= 0, other=0, volatile=True)
                tl.store(slots + token, tl.where(is_overwritten, -1, slot), token >= 0)
            else:
                tl.atomic_max(latest + slot, position, token >= 0, sem="relaxed")
            token = earlier


@triton.jit
def paging_kernel(job: "Any", threads: tl.constexpr, overlaps_launches: tl.constexpr) -> None:
    thread, first, step = _begin(threads, overlaps_launches)
    if job.latest.entry_bytes != 0:
        _find_ring_slots(job, thread, threads)
    else:
        while first < job.tokens:
            token = first + thread
            position, slot = _paged_tokens(job, token, token < job.tokens)
            slot = _checked_slots(job, position, slot, token < job.tokens)
            tl.store(_pointers(job.slots.address, tl.int64) + token, slot, token < job.tokens)
            first += step


@triton.jit
def repeats_kernel(job: "Any", threads: tl.constexpr, overlaps_launches: tl.constexpr) -> None:
    thread, first, step = _begin(threads, overlaps_launches)
    while first < job.tokens:
        token = first + thread
        slot = _load(job.slots, token, 0, token < job.tokens)
        in_cache = (token < job.tokens) & (slot >= 0) & (slot < job.slot_count)
        # A swap has no mask, so a thread with no claim to make swaps some entry's value for itself.
        entry = _pointers(job.owners.address, tl.int64) + tl.where(in_cache, slot, token % job.slot_count)
        seen = tl.load(entry)
        is_token = in_cache & (seen >= 0) & (seen < job.tokens)
        claims = in_cache & ~(is_token & (_load(job.slots, seen, 0, is_token) == slot))
        found = tl.atomic_cas(entry, seen, tl.where(claims, token, seen), sem="relaxed")
        is_owner = tl.where(claims, found == seen, seen == token)
        _store(job.kept, token, tl.where(in_cache & ~is_owner, -1, slot), token < job.tokens)
        first += step
