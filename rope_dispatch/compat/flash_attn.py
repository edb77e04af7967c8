"""Calls of `flash_attn.layers.rotary`."""

import torch
from torch import Tensor

from .._base.checks import INDEX_DTYPES, check_device, check_int, check_tensor
from .._packing import packed_positions
from . import _arguments, _bridge

__all__ = ["apply_rotary_emb"]

_NAMES = {"q": "x", "table.cos": "cos", "table.sin": "sin"}


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotate the first rotary_dim channels of each head of x. It is differentiable in x alone.

    Args:
        x: `[B, S, heads, head_dim]`, or `[T, heads, head_dim]` with `cu_seqlens`.
        cos, sin: `[max_positions, rotary_dim / 2]`.
        interleaved: Pair channel 2j with 2j + 1, rather than j with j + rotary_dim / 2.
        inplace: Overwrite x, and return it. Autograd's rules for in-place writes apply.
        seqlen_offsets: The position of each sequence's first token: an int, or a `[B]` tensor.
        cu_seqlens: `[B + 1]`: where each sequence starts, then where the last one ends.
        max_seqlen: Required with `cu_seqlens`. Its value has no effect.
    """
    shape = _arguments.shape_of("x", x)
    if len(shape) != (4 if cu_seqlens is None else 3):
        raise ValueError(
            f"x must be [batch, sequence, heads, head_dim], or [tokens, heads, head_dim] with cu_seqlens, "
            f"got {list(shape)} {'without' if cu_seqlens is None else 'with'} cu_seqlens"
        )
    if not isinstance(seqlen_offsets, Tensor) and (type(seqlen_offsets) is not int or seqlen_offsets < 0):
        seqlen_offsets = check_int("seqlen_offsets", seqlen_offsets)
        if seqlen_offsets < 0:
            raise IndexError(f"seqlen_offsets must be at least 0, got {seqlen_offsets}")

    positions: Tensor | int
    if cu_seqlens is not None:
        if max_seqlen is None:
            raise ValueError("max_seqlen is needed with cu_seqlens")
        layout, positions = "thd", _packed_positions(x, cu_seqlens, seqlen_offsets)
    elif isinstance(seqlen_offsets, Tensor):
        layout, positions = "bshd", _check_offsets(seqlen_offsets, x, shape[0]).unsqueeze(1)
        if shape[1] != 1:
            positions = positions + torch.arange(shape[1], device=x.device)
    else:
        layout, positions = "bshd", seqlen_offsets

    table = _constant(cos), _constant(sin), "interleaved" if _arguments.flag("interleaved", interleaved) else "half"
    output: Tensor = _bridge.rotate(_NAMES, x, None, table, positions, layout, _arguments.flag("inplace", inplace))[0]
    return output


def _constant(plane: Tensor) -> Tensor:
    return plane.detach() if isinstance(plane, Tensor) and plane.requires_grad else plane


def _packed_positions(x: Tensor, cu_seqlens: Tensor, offsets: int | Tensor) -> Tensor:
    check_device("cu_seqlens", check_tensor("cu_seqlens", cu_seqlens, INDEX_DTYPES), "x", x.device)
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(f"cu_seqlens must have shape [batch + 1], got {list(cu_seqlens.shape)}")
    batch = cu_seqlens.shape[0] - 1
    if isinstance(offsets, Tensor):
        firsts: Tensor | None = _check_offsets(offsets, x, batch)
    else:  # adding the int afterwards would move the padding too
        firsts = None if offsets == 0 else cu_seqlens.new_full((batch,), offsets, dtype=torch.int64)
    return packed_positions(cu_seqlens, x.shape[0], firsts)[0]


def _check_offsets(offsets: Tensor, x: Tensor, batch: int) -> Tensor:
    check_device("seqlen_offsets", check_tensor("seqlen_offsets", offsets, INDEX_DTYPES), "x", x.device)
    if offsets.ndim != 1 or offsets.shape[0] != batch:
        raise ValueError(f"seqlen_offsets must be an int or have shape [{batch}], got {list(offsets.shape)}")
    return offsets
