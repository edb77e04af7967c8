"""The jobs of `backends/index_jobs.py` in tensor ops. Where the host checks indices, these raise for a bad one."""

import torch
from torch import Tensor

from .. import faults
from .._torch.devices import has_values
from ..index_jobs import BAD_POSITION


def unpack(cu_seqlens: Tensor, total_tokens: int, offsets: Tensor | None) -> tuple[Tensor, Tensor]:
    """On an accelerator the cost is the count of ops, so each constant is a view of one `arange`."""
    bounds, count, device = cu_seqlens.long().contiguous(), len(cu_seqlens) - 1, cu_seqlens.device
    numbers = torch.arange(-1, max(total_tokens, count) + 2, device=device)
    pad, zero, one, total = (numbers[value + 1 : value + 2] for value in (-1, 0, 1, total_tokens))
    tokens, sequences = numbers[1 : total_tokens + 1], numbers[1 : count + 1]

    # Lengths may happen to be in order, but they add up to at most the tokens. Bounds that do so must start at 0.
    latest_start = torch.threshold(bounds.sum(0, keepdim=True), total_tokens, 0)
    lower, upper = torch.cat([zero, bounds, bounds[:1], bounds, total, latest_start]).view(2, -1)
    bad = (lower > upper).any()
    if faults.checked_on_host(device) and has_values(bad) and bad:
        place = int((bounds != bounds.cummax(0).values.clamp(0, total_tokens)).byte().argmax())
        raise ValueError(
            f"cu_seqlens must rise from 0 to at most total_tokens = {total_tokens} (cumulative lengths), "
            f"got {int(bounds[place])} at index {place}; from lengths, make it with F.pad(lengths.cumsum(0), (1, 0))"
        )

    # A position is `shift + step * token`. The table has a column for each sequence, between two for padding.
    shifts = -bounds[:-1] if offsets is None else offsets - bounds[:-1]
    table = torch.cat([pad, sequences, pad, pad, shifts, pad, zero, one.expand(count), zero]).view(3, -1)
    rows, shifts, steps = table.index_select(1, torch.searchsorted(bounds, tokens, right=True))
    positions = torch.addcmul(shifts, steps, tokens)
    if not faults.checked_on_host(device):
        positions.masked_fill_(bad, BAD_POSITION)
        faults.record(faults.Fault.BOUNDS, bad)
    return positions, rows


def slots_of(
    positions: Tensor,
    page_table: Tensor | None,
    rows: Tensor | None,
    page_count: int,
    page_size: int,
    slot_count: int,
    window: int | None,
    sinks: int,
) -> Tensor:
    may_wrap = may_wrap_onto_itself(positions, rows, window)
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
    if not faults.checked_on_host(positions.device):
        faults.record(faults.Fault.PAGE, bad)
    elif has_values(bad) and bad.any():
        token = tuple(bad.nonzero()[0].tolist())
        remedy = "with no page_table, sequence i has only page i"
        if page_table is not None:
            remedy = f"page_table, of shape {list(page_table.shape)}, must name one of them for it"
        raise IndexError(
            f"positions has {int(positions[token])} for sequence {int(sequences[token])}, with no page behind it: "
            f"the cache has {page_count} pages of {page_size} slots; {remedy}"
        )
    # A slot past the cache stores nothing, and makes the append record the fault as well.
    slots = torch.where(found, pages * page_size + places % page_size, torch.where(bad, slot_count, -1)).contiguous()
    return slots.masked_fill(found & _is_overwritten(slots, positions), -1) if may_wrap else slots


def may_wrap_onto_itself(positions: Tensor, rows: Tensor | None, window: int | None) -> bool:
    """Whether a ring may get more than one of the call's tokens."""
    return window is not None and (rows is not None or positions.shape[-1] > 1)


def _sequences(positions: Tensor, rows: Tensor | None, sequence_count: int) -> Tensor:
    """Each token's sequence, in a shape that broadcasts with its position."""
    if rows is None:
        count = len(positions) if positions.ndim == 2 else sequence_count
        return torch.arange(count, device=positions.device).unsqueeze(1)
    return rows.long() if positions.ndim == 1 else rows.long().unsqueeze(1)


def _is_overwritten(slots: Tensor, positions: Tensor) -> Tensor:
    """Which tokens share their slot with a later position. An append stores any one of the tokens of a slot."""
    groups = torch.searchsorted(slots.flatten().sort().values, slots)
    latest = slots.new_zeros(slots.numel()).scatter_reduce_(0, groups.flatten(), positions.flatten(), "amax")
    return positions < latest[groups]


def without_repeats(slots: Tensor, slot_count: int) -> Tensor:
    places = slots.clamp(-1, min(slot_count, torch.iinfo(slots.dtype).max))
    entries = torch.arange(len(slots), device=slots.device)
    owners = entries.new_empty(slot_count + 2)  # only the entries just written are read
    owners[places] = entries
    return places.masked_fill_(owners[places] != entries, -1)
