"""From sequence positions to cache slots."""

from typing import Any

import torch
from torch import Tensor

from .._base.checks import INDEX_DTYPES, check_device, check_int, check_tensor
from .._compile.index_ops import registered_when_traced
from .._dispatch.index_jobs import current_order, index_launcher, run_index_job
from ..backends._reference import index_jobs as reference
from ..backends.index_jobs import IndexLauncher, Paging, Repeats
from ..backends.job import ABSENT, Operand


def find_slots(
    cache: Operand,
    positions: Tensor,
    page_table: Tensor | None,
    rows: Tensor | None,
    page_size: int | None,
    window: int | None,
    sinks: int,
) -> Tensor:
    device = cache.tensor.device
    page_count, page_size = _pages(cache, page_size)
    _check_indices("positions", positions, device, {1: "[T] or [S]", 2: "[B, S]"})
    if page_table is not None:
        _check_indices("page_table", page_table, device, {2: "[sequences, max_pages]"})
    if rows is not None and _check_indices("rows", rows, device, {1: "[B] or [T]"}).shape[0] != positions.shape[0]:
        raise ValueError(
            f"rows must have shape [{positions.shape[0]}] to match positions {list(positions.shape)}, "
            f"got {list(rows.shape)}"
        )
    window = None if window is None else check_int("window", window, minimum=1)
    if (sinks := check_int("sinks", sinks, minimum=0)) > 0 and (window is None or sinks >= window):
        raise ValueError(f"sinks are the first rows of a ring, so sinks={sinks} needs a larger window, got {window}")
    sizes = page_count, page_size, cache.token_count, window, sinks
    slots: Tensor = _find_slots(positions, page_table, rows, *sizes, current_order())
    return slots


def _slots(
    positions: Tensor,
    page_table: Tensor | None,
    rows: Tensor | None,
    page_count: int,
    page_size: int,
    slot_count: int,
    window: int | None,
    sinks: int = 0,
    backend: str | None = None,
) -> Tensor:
    tensors, sizes = (positions, page_table, rows), (page_count, page_size, slot_count, window, sinks)
    return run_index_job(_launched, reference.slots_of, backend, tensors, *tensors, *sizes)


def _launched(
    launch: IndexLauncher,
    record: Tensor | None,
    positions: Tensor,
    page_table: Tensor | None,
    rows: Tensor | None,
    page_count: int,
    page_size: int,
    slot_count: int,
    window: int | None,
    sinks: int,
) -> Tensor | None:
    slots, latest = _new_slots(positions, page_table, rows, page_count), None
    if reference.may_wrap_onto_itself(positions, rows, window):
        latest = slots.new_empty(slot_count)
    grid = positions if positions.ndim == slots.ndim else positions.expand_as(slots)
    sequences, max_pages = (page_count, 1) if page_table is None else page_table.shape
    counts = slots.numel(), slots.shape[1] if slots.ndim == 2 else 1, sequences, max_pages
    sizes = page_count, page_size, slot_count, window or 0, sinks
    return slots if launch(Paging(*counts, *sizes, grid, rows, page_table, slots, latest, record)) else None


def _new_slots(positions: Tensor, page_table: Tensor | None, rows: Tensor | None, page_count: int, *_: Any) -> Tensor:
    sequence_count = page_count if page_table is None else page_table.shape[0]
    shape = (sequence_count, *positions.shape) if positions.ndim == 1 and rows is None else positions.shape
    return positions.new_empty(shape, dtype=torch.int64)


_find_slots = registered_when_traced(
    "find_slots(Tensor positions, Tensor? page_table, Tensor? rows, SymInt page_count, SymInt page_size, "
    "SymInt slot_count, SymInt? window, SymInt sinks=0, str? backend=None) -> Tensor",
    _slots,
    _new_slots,
)


def without_repeats(slots: Tensor, slot_count: int, order: object) -> Tensor:
    """All but one of the entries that name a slot of the cache become -1."""
    if (launch := index_launcher(order, slots.device, slots)) is not None:
        kept, owners = slots.new_empty(slots.shape), slots.new_empty(slot_count, dtype=torch.int64)
        if launch(Repeats(slots.shape[0], slot_count, slots, kept, owners)):
            return kept
    return reference.without_repeats(slots, slot_count)


def _pages(cache: Operand, page_size: int | None) -> tuple[int, int]:
    """The cache's page count and page size."""
    is_flat = cache.axes[0] == ABSENT
    if page_size is None:
        if is_flat:
            raise ValueError(f"page_size is needed to divide the flat cache {list(cache.tensor.shape)} into pages")
        return cache.size(0), cache.size(1)
    page_size = check_int("page_size", page_size, minimum=1)
    if not is_flat and page_size != cache.size(1):
        raise ValueError(f"page_size is for flat caches; this one has pages of {cache.size(1)}, got {page_size}")
    if page_size > cache.token_count:
        raise ValueError(f"page_size must be at most the cache's {cache.token_count} slots, got {page_size}")
    return cache.token_count // page_size, page_size


def _check_indices(name: str, value: object, device: torch.device, shapes: dict[int, str]) -> Tensor:
    tensor = check_tensor(name, value, INDEX_DTYPES)
    check_device(name, tensor, "the cache", device)
    if tensor.ndim not in shapes:
        raise ValueError(f"{name} must have shape {' or '.join(shapes.values())}, got {list(tensor.shape)}")
    return tensor
