"""From sequence positions to cache slots."""

from typing import Any

import torch
from torch import Tensor

from .._base.checks import INDEX_DTYPES, check_device, check_int, check_tensor
from .._compile.index_ops import registered_when_traced
from .._dispatch.bad_indices import check_after_call, first_true
from ..backends import faults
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
    slots: Tensor = _find_slots(positions, page_table, rows, page_count, page_size, cache.token_count, window, sinks)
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
) -> Tensor:
    device = positions.device
    sequence_count, max_pages = (page_count, 1) if page_table is None else page_table.shape
    positions, sequences = torch.broadcast_tensors(positions.long(), _sequences(positions, rows, sequence_count))

    places = positions
    if window is not None and sinks == 0:
        places = positions % window
    elif window is not None:
        places = torch.where(positions < sinks, positions, sinks + (positions - sinks) % (window - sinks))
    columns = places // page_size
    found = (positions >= 0) & (columns < max_pages) & (sequences >= 0) & (sequences < sequence_count)
    pages = sequences
    if page_table is not None and page_table.numel() > 0:
        pages = page_table[sequences * found, columns * found].long()
        found = found & (pages >= 0) & (pages < page_count)

    bad = ~found & (positions != -1)
    if not faults.checked_on_host(device):
        faults.record(faults.Fault.PAGE, bad)
        check_after_call(device)
    elif (token := first_true(bad)) is not None:
        raise IndexError(
            f"positions has {int(positions[token])} for sequence {int(sequences[token])}, with no page behind it: "
            f"the cache has {page_count} pages of {page_size}, and {sequence_count} sequences can hold up to "
            f"{max_pages} each" + ("" if page_table is None else " (those that page_table gives them)")
        )
    # A slot past the cache stores nothing, and makes the append record the fault as well.
    slots = torch.where(found, pages * page_size + places % page_size, torch.where(bad, slot_count, -1)).contiguous()
    may_wrap_onto_itself = window is not None and (rows is not None or positions.shape[-1] > 1)
    return slots.masked_fill(found & _is_overwritten(slots, positions), -1) if may_wrap_onto_itself else slots


def _is_overwritten(slots: Tensor, positions: Tensor) -> Tensor:
    """Which tokens share their slot with a later position. An append stores any one of the tokens of a slot."""
    groups = torch.searchsorted(slots.flatten().sort().values, slots)
    latest = slots.new_zeros(slots.numel()).scatter_reduce_(0, groups.flatten(), positions.flatten(), "amax")
    return positions < latest[groups]


def _fake_slots(positions: Tensor, page_table: Tensor | None, rows: Tensor | None, page_count: int, *_: Any) -> Tensor:
    sequence_count = page_count if page_table is None else page_table.shape[0]
    shape = (sequence_count, *positions.shape) if positions.ndim == 1 and rows is None else positions.shape
    return positions.new_empty(shape, dtype=torch.int64)


_find_slots = registered_when_traced(
    "find_slots(Tensor positions, Tensor? page_table, Tensor? rows, SymInt page_count, SymInt page_size, "
    "SymInt slot_count, SymInt? window, SymInt sinks=0) -> Tensor",
    _slots,
    _fake_slots,
)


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


def _sequences(positions: Tensor, rows: Tensor | None, sequence_count: int) -> Tensor:
    """Each token's sequence, in a shape that broadcasts with its position."""
    if rows is None:
        count = len(positions) if positions.ndim == 2 else sequence_count
        return torch.arange(count, device=positions.device).unsqueeze(1)
    return rows.long() if positions.ndim == 1 else rows.long().unsqueeze(1)


def _check_indices(name: str, value: object, device: torch.device, shapes: dict[int, str]) -> Tensor:
    tensor = check_tensor(name, value, INDEX_DTYPES)
    check_device(name, tensor, "the cache", device)
    if tensor.ndim not in shapes:
        raise ValueError(f"{name} must have shape {' or '.join(shapes.values())}, got {list(tensor.shape)}")
    return tensor
