"""Positions of sequences that are packed end to end."""

import torch
from torch import Tensor

from ._base.checks import INDEX_DTYPES, check_device, check_int, check_tensor
from ._dispatch.bad_indices import first_true
from ._dispatch.index_ops import registered_when_traced
from .backends import faults


def packed_positions(cu_seqlens: Tensor, total_tokens: int, offsets: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each packed token's position and sequence, as two int64 `[total_tokens]` tensors, with no host sync.

    Args:
        cu_seqlens: `[sequences + 1]`: where each sequence starts, then where the last one ends.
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
    bounds = cu_seqlens.long().contiguous()
    count = len(bounds) - 1
    if faults.checked_on_host(bounds.device):
        _check_bounds(bounds, total_tokens)
    shifts = -bounds
    if offsets is not None:
        shifts[:count] += offsets

    tokens = torch.arange(total_tokens, device=bounds.device)
    rows = torch.searchsorted(bounds, tokens, right=True) - 1
    padding = (rows < 0) | (rows >= count)
    return (tokens + shifts[rows]).masked_fill(padding, -1), rows.masked_fill(padding, -1)


def _fake_unpack(cu_seqlens: Tensor, total_tokens: int, offsets: Tensor | None) -> tuple[Tensor, ...]:
    return tuple(cu_seqlens.new_empty(total_tokens, dtype=torch.int64) for _ in range(2))


_packed_positions = registered_when_traced(
    "packed_positions(Tensor cu_seqlens, SymInt total_tokens, Tensor? offsets) -> (Tensor, Tensor)",
    _unpack,
    _fake_unpack,
)


def _check_bounds(bounds: Tensor, total_tokens: int) -> None:
    falls = bounds.diff(prepend=bounds.new_zeros(1)) < 0
    if (place := first_true(falls | (bounds > total_tokens))) is not None:
        raise ValueError(
            f"cu_seqlens must rise from 0 to at most total_tokens = {total_tokens} (cumulative lengths), "
            f"got {int(bounds[place])} at index {place[0]}"
        )
