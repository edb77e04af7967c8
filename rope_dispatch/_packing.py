"""Positions of sequences that are packed end to end."""

import torch
from torch import Tensor

from ._base.checks import INDEX_DTYPES, check_device, check_int, check_tensor
from ._compile.index_ops import registered_when_traced
from ._dispatch.index_jobs import current_order, run_index_job
from .backends._reference import index_jobs as reference
from .backends.index_jobs import IndexLauncher, Packing


def packed_positions(cu_seqlens: Tensor, total_tokens: int, offsets: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Find the position and the sequence of each token that is packed end to end, without waiting for the device.

    Args:
        cu_seqlens: `[sequences + 1]`: where each sequence starts, then where the last one ends. Lengths are refused.
        total_tokens: The length of the results. Tokens past `cu_seqlens[-1]` get -1 in both.
        offsets: `[sequences]`: the position of each sequence's first token. Default 0.

    Returns:
        `(positions, rows)`, two int64 `[total_tokens]` tensors. `rows` says which sequence each token is in.

    Raises:
        TypeError, ValueError: An argument has the wrong type, dtype, shape or device.
        ValueError: `cu_seqlens` falls, passes `total_tokens`, or looks like lengths. An accelerator reports that
            later, as an `IndexError`: see `check_indices`.

    Example:
        >>> rd.packed_positions(torch.tensor([0, 3, 5]), 6)
        (tensor([ 0,  1,  2,  0,  1, -1]), tensor([ 0,  0,  0,  1,  1, -1]))
    """
    check_tensor("cu_seqlens", cu_seqlens, INDEX_DTYPES)
    total_tokens = check_int("total_tokens", total_tokens, minimum=0)
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(f"cu_seqlens must have shape [sequences + 1], got {list(cu_seqlens.shape)}")
    if offsets is not None:
        check_device("offsets", check_tensor("offsets", offsets, INDEX_DTYPES), "cu_seqlens", cu_seqlens.device)
        if offsets.shape != ((count := cu_seqlens.shape[0] - 1),):
            raise ValueError(f"offsets must have shape [{count}], one entry a sequence, got {list(offsets.shape)}")
    positions, rows = _packed_positions(cu_seqlens, total_tokens, offsets, current_order())
    return positions, rows


def _unpack(
    cu_seqlens: Tensor, total_tokens: int, offsets: Tensor | None, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    return run_index_job(_launched, reference.unpack, backend, (cu_seqlens, offsets), cu_seqlens, total_tokens, offsets)


def _launched(
    launch: IndexLauncher, record: Tensor | None, cu_seqlens: Tensor, total_tokens: int, offsets: Tensor | None
) -> tuple[Tensor, Tensor] | None:
    positions, rows = results = _new_results(cu_seqlens, total_tokens)
    job = Packing(total_tokens, cu_seqlens.shape[0] - 1, cu_seqlens, offsets, positions, rows, record)
    return results if launch(job) else None


def _new_results(cu_seqlens: Tensor, total_tokens: int, *_: object) -> tuple[Tensor, Tensor]:
    positions = cu_seqlens.new_empty(total_tokens, dtype=torch.int64)
    return positions, torch.empty_like(positions)


_packed_positions = registered_when_traced(
    "packed_positions(Tensor cu_seqlens, SymInt total_tokens, Tensor? offsets, str? backend=None) -> (Tensor, Tensor)",
    _unpack,
    _new_results,
)
