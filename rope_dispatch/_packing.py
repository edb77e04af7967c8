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
    bounds, device = cu_seqlens.contiguous(), cu_seqlens.device
    out_of_order = bounds != bounds.cummax(0).values.clamp_(0, min(total_tokens, torch.iinfo(bounds.dtype).max))
    # Lengths may happen to be in order, but they start above 0, and add up to at most the tokens.
    bad = out_of_order.any() | bounds[0].logical_and(bounds.sum() <= total_tokens)
    if faults.checked_on_host(device) and has_values(bad) and bad:
        place = int(out_of_order.byte().argmax())
        raise ValueError(
            f"cu_seqlens must rise from 0 to at most total_tokens = {total_tokens} (cumulative lengths), "
            f"got {int(bounds[place])} at index {place}; from lengths, make it with F.pad(lengths.cumsum(0), (1, 0))"
        )

    positions = torch.arange(total_tokens, device=device)
    if len(bounds) == 1:
        rows = positions.fill_(-1).clone()
    else:
        after = torch.searchsorted(bounds, positions, right=True).sub_(1)
        rows = after.clamp(0, len(bounds) - 2)
        positions.sub_((bounds if offsets is None else bounds[:-1] - offsets)[rows])
        padding = rows != after
        positions, rows = positions.masked_fill_(padding, -1), rows.masked_fill_(padding, -1)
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
