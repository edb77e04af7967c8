"""`mla_rope` and its backward pass."""

from __future__ import annotations  # torch 2.9 cannot compile a `|` in the signature of an inner function

import torch
from torch import Tensor

from .._checks import check_flag
from .._tokens import TokenGrid
from ..backends.base import Call, Outputs
from ..backends.job import Operand, Segment
from .common import Checked, Settings, check_rotates_whole, rewriting, table_rotation, table_tensors, trailing_offset


def mla_rope(call: Call) -> Checked:
    (q, kv, k_pe), settings = call.activations, Settings(*call.settings)
    grid = TokenGrid("q", q, settings.layout, confirmed=isinstance(call.positions, Tensor))
    queries, latents, shared = grid.heads("q", q), grid.heads("kv", kv), grid.shared_head("k_pe", k_pe)
    rotation = table_rotation(grid, settings, call.positions)
    check_rotates_whole(k_pe, rotation)
    rope, nope = rotation.width, trailing_offset(q, rotation)
    if kv.shape[-1] < nope:
        raise ValueError(f"kv must have at least the {nope} channels that q does not rotate, got {kv.shape[-1]}")
    inplace = check_flag("inplace", settings.inplace)

    def allocate(q: Tensor, kv: Tensor, k_pe: Tensor) -> Outputs:
        return q if inplace else torch.empty_like(q), _empty_of_width(kv, nope + rope), kv[..., nope:]

    def segments(q_out: Tensor, k: Tensor, v: Tensor) -> list[Segment]:
        return [
            rewriting(queries, q_out, nope),
            Segment(latents.size(2), nope, latents, Operand(k, latents.axes)),
            Segment(latents.size(2), rope, shared, Operand(k, latents.axes, nope), rotary_offset=0),
        ]

    operands, written = {"q": queries, "kv": latents, "k_pe": shared}, ["q"] if inplace else []
    return Checked(grid, operands, rotation, nope, table_tensors(call, settings), written, allocate, segments, {})


def mla_rope_backward(call: Call) -> Checked:
    """From the gradients of `mla_rope`'s q, k and v to those of q, kv and k_pe, the last with a head axis."""
    (q, k, v), settings = call.activations, Settings(*call.settings)
    grid = TokenGrid("q", q, settings.layout, confirmed=isinstance(call.positions, Tensor))
    queries, keys, values = grid.heads("q", q), grid.heads("k", k), grid.heads("v", v)
    rotation = table_rotation(grid, settings, call.positions)
    rope, nope, heads = rotation.width, trailing_offset(q, rotation), keys.size(2)
    if k.shape[-1] != q.shape[-1] or values.size(2) != heads:
        raise ValueError(f"q, k and v must have mla_rope's output shapes, got {[list(it.shape) for it in (q, k, v)]}")
    head_dim = keys.axes[2]

    def allocate(q: Tensor, k: Tensor, v: Tensor) -> Outputs:
        shape = [1 if dim == head_dim else size for dim, size in enumerate(k.shape[:-1])]
        k_pe = k.new_zeros(*shape, rope) if heads == 0 else k.new_empty(*shape, rope)
        return torch.empty_like(q), _empty_of_width(k, nope + v.shape[-1]), k_pe

    def segments(q_out: Tensor, kv: Tensor, k_pe: Tensor) -> list[Segment]:
        rotated_k, summed = Operand(keys.tensor, keys.axes, nope), Operand(k_pe, keys.axes)
        return [
            # The sum takes longest, so it starts first.
            Segment(min(heads, 1), rope, rotated_k, summed, rotary_offset=0, sums_heads=True),
            Segment(heads, nope, keys, Operand(kv, keys.axes)),
            Segment(heads, v.shape[-1], values, Operand(kv, keys.axes, nope)),
            rewriting(queries, q_out, nope),
        ]

    operands = {"q": queries, "k": keys, "v": values}
    return Checked(grid, operands, rotation, nope, table_tensors(call, settings), [], allocate, segments, {})


def _empty_of_width(like: Tensor, width: int) -> Tensor:
    """Its other dimensions are in the same order in memory as `like`'s."""
    strides = like.stride()
    order: list[int] = []
    for dim in range(like.ndim - 1):  # torch.compile cannot trace sorted() on symbolic strides
        order.insert(len([earlier for earlier in order if strides[earlier] >= strides[dim]]), dim)
    shape = (*like.shape[:-1], width)
    return torch.empty_permuted(shape, (*order, like.ndim - 1), dtype=like.dtype, device=like.device)
