"""Positions of sequences that are packed end to end."""

import torch
from torch import Tensor

from ._base.checks import INDEX_DTYPES, check_device, check_int, check_tensor
from ._compile.index_ops import registered_when_traced
from ._dispatch.bad_indices import check_after_call
from .backends import faults
from .backends._torch.devices import has_values

_BAD_POSITION = -(2**30)  # still bad after a cast to int32, or with a sequence's length added


def packed_positions(cu_seqlens: Tensor, total_tokens: int, offsets: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each packed token's position and sequence, as two int64 `[total_tokens]` tensors, with no host sync.

    Args:
        cu_seqlens: `[sequences + 1]`: where each sequence starts, then where the last one ends. Lengths are refused.
        total_tokens: The length of the results. Tokens past `cu_seqlens[-1]` get -1 in both.
        offsets: `[sequences]`: the position of each sequence's first token. Default 0.
    """
    check_tensor("cu_seqlens", cu_seqlens, INDEX_DTYPES)
    total_tokens = check_int("total_tokens", total_tokens, minimum=0)
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(f"cu_seqlens must have shape [sequences + 1], got {list(cu_seqlens.shape)}")
    if offsets is not None:
        check_device("offsets", check_tensor("offsets", offsets, INDEX_DTYPES), "cu_seqlens", cu_seqlens.device)
        if offsets.shape != ((count := cu_seqlens.shape[0] - 1),):
            raise ValueError(f"offsets must have shape [{count}], one entry a sequence, got {list(offsets.shape)}")
    positions, rows = _packed_positions(cu_seqlens, total_tokens, offsets)
    return positions, rows


def _unpack(cu_seqlens: Tensor, total_tokens: int, offsets: Tensor | None) -> tuple[Tensor, Tensor]:
    """On a GPU the cost is the count of ops, so each constant is a view of one `arange`."""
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
        positions.masked_fill_(bad, _BAD_POSITION)
        faults.record(faults.Fault.BOUNDS, bad)
        check_after_call(device)
    return positions, rows


def _fake_unpack(cu_seqlens: Tensor, total_tokens: int, offsets: Tensor | None) -> tuple[Tensor, ...]:
    return tuple(cu_seqlens.new_empty(total_tokens, dtype=torch.int64) for _ in range(2))


_packed_positions = registered_when_traced(
    "packed_positions(Tensor cu_seqlens, SymInt total_tokens, Tensor? offsets) -> (Tensor, Tensor)",
    _unpack,
    _fake_unpack,
)
