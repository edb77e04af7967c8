"""`mla_rope` and its backward pass."""

from __future__ import annotations  # torch 2.9 cannot compile a `|` in the signature of an inner function

from collections.abc import Sequence

import torch
from torch import Tensor

from .._base.checks import check_flag
from .._base.options import TableGroup
from ..backends.base import Outputs
from ..backends.job import Operand, Segment, Sink, Source
from .call import Call, Checked, Forward, Op
from .common import (
    check_rotates_whole,
    empty_of_width,
    refuse_hadamard,
    rotary_width,
    table_rotation,
    table_tensors,
    trailing_offset,
    whole_heads,
)
from .rotary import ROTARY_EMBEDDING
from .tokens import TokenGrid


def _validate(call: Call) -> Checked:
    (q, kv, k_pe), options = call.activations, call.options
    grid = TokenGrid("q", q, options.layout, has_default_layout=True, has_indices=isinstance(call.positions, Tensor))
    queries, latents, shared = grid.heads("q", q), grid.heads("kv", kv), grid.shared_head("k_pe", k_pe)
    rotation = table_rotation(grid, options, call.positions)
    refuse_hadamard(rotation)
    check_rotates_whole(k_pe, rotation)
    rope, nope = rotation.width, trailing_offset(q, rotation)
    if kv.shape[-1] < nope:
        raise ValueError(f"kv must have at least the {nope} channels that q does not rotate, got {kv.shape[-1]}")
    inplace = check_flag("inplace", options.inplace)

    def allocate(q: Tensor, kv: Tensor, k_pe: Tensor) -> Outputs:
        return q if inplace else torch.empty_like(q), empty_of_width(kv, nope + rope), kv[..., nope:]

    def segments(q_out: Tensor, k: Tensor, v: Tensor) -> list[Segment]:
        return [
            whole_heads(queries, q_out, nope),
            Segment(latents.size(2), nope, Source(latents), (Sink(Operand(k, latents.axes)),)),
            Segment(latents.size(2), rope, Source(shared), (Sink(Operand(k, latents.axes, nope)),), rotary_offset=0),
        ]

    operands, written = {"q": queries, "kv": latents, "k_pe": shared}, ["q"] if inplace else []
    return Checked(grid, operands, rotation, nope, table_tensors(call), written, allocate, segments, {})


def _validate_backward(call: Call) -> Checked:
    """From the gradients of `mla_rope`'s q, k and v to those of q, kv and k_pe, the last with a head axis."""
    (q, k, v), options = call.activations, call.options
    grid = TokenGrid("q", q, options.layout, has_default_layout=True, has_indices=isinstance(call.positions, Tensor))
    queries, keys, values = grid.heads("q", q), grid.heads("k", k), grid.heads("v", v)
    rotation = table_rotation(grid, options, call.positions)
    rope, nope, heads = rotation.width, trailing_offset(q, rotation), keys.size(2)
    if k.shape[-1] != q.shape[-1] or values.size(2) != heads:
        raise ValueError(
            f"q, k and v must have mla_rope's output shapes, got {[list(part.shape) for part in (q, k, v)]}"
        )
    head_dim = keys.axes[2]

    def allocate(q: Tensor, k: Tensor, v: Tensor) -> Outputs:
        shape = [1 if dim == head_dim else size for dim, size in enumerate(k.shape[:-1])]
        k_pe = k.new_zeros(*shape, rope) if heads == 0 else k.new_empty(*shape, rope)
        return torch.empty_like(q), empty_of_width(k, nope + v.shape[-1]), k_pe

    def segments(q_out: Tensor, kv: Tensor, k_pe: Tensor) -> list[Segment]:
        summed = Source(Operand(keys.tensor, keys.axes, nope), sums_heads=True)
        return [
            # The sum takes longest, so it starts first.
            Segment(min(heads, 1), rope, summed, (Sink(Operand(k_pe, keys.axes)),), rotary_offset=0),
            Segment(heads, nope, Source(keys), (Sink(Operand(kv, keys.axes)),)),
            Segment(heads, v.shape[-1], Source(values), (Sink(Operand(kv, keys.axes, nope)),)),
            whole_heads(queries, q_out, nope),
        ]

    operands = {"q": queries, "k": keys, "v": values}
    return Checked(grid, operands, rotation, nope, table_tensors(call), [], allocate, segments, {})


def _v(q: Tensor, kv: Tensor, k_pe: Tensor) -> Tensor:
    return kv[..., q.shape[-1] - k_pe.shape[-1] :]


def _gradient(forward: Forward, gradients: Sequence[Tensor | None]) -> dict[str, Tensor | None]:
    (q, k, v), (rope, nope) = gradients, _widths(forward)
    if k is None and v is None:
        return {} if q is None else {"q": forward.transposed(ROTARY_EMBEDDING, (q, None), nope)[0]}
    widths = nope + rope, nope + rope, forward.shapes[1][-1] - nope
    q_gradient, kv, k_pe = forward.transposed(MLA_ROPE_BACKWARD, _zeros_for_unused(forward, gradients, widths, None))
    return {"q": None if q is None else q_gradient, "kv": kv, "k_pe": k_pe.reshape(forward.shapes[2])}


def _gradient_of_backward(forward: Forward, gradients: Sequence[Tensor | None]) -> dict[str, Tensor | None]:
    """The two ops are linear, and each is the other's transpose."""
    (q, kv, k_pe), (rope, nope) = gradients, _widths(forward)
    if kv is None and k_pe is None:
        return {} if q is None else {"q": forward.transposed(ROTARY_EMBEDDING, (q, None), nope)[0]}
    widths = nope + rope, nope + forward.shapes[2][-1], rope
    q_gradient, k, v = forward.transposed(MLA_ROPE, _zeros_for_unused(forward, gradients, widths, last_heads=1))
    return {"q": None if q is None else q_gradient, "k": k, "v": v}


def _widths(forward: Forward) -> tuple[int, int]:
    """How many of q's channels rotate, and how many do not."""
    rope = rotary_width(TableGroup(*forward.table))
    return rope, forward.shapes[0][-1] - rope


def _zeros_for_unused(
    forward: Forward, gradients: Sequence[Tensor | None], widths: Sequence[int], last_heads: int | None
) -> Outputs:
    """The zeros take no memory, and an unused q gets no heads. The last has the second's heads by default."""
    like, layout = gradients[2] if gradients[1] is None else gradients[1], forward.layout
    assert like is not None
    head_dim = layout.index("h")
    kv_heads = forward.shapes[1][head_dim]
    filled = []
    for gradient, width, heads in zip(gradients, widths, (0, kv_heads, last_heads or kv_heads), strict=True):
        if gradient is None:
            shape = [heads if dim == head_dim else size for dim, size in enumerate(like.shape[:-1])]
            gradient = torch.zeros(width, dtype=like.dtype, device=like.device).expand(*shape, width)
        filled.append(gradient)
    return tuple(filled)


MLA_ROPE = Op(
    "mla_rope",
    ("q", "kv", "k_pe"),
    _validate,
    (("q",), ("kv", "k_pe"), ("kv",)),
    gradient=_gradient,
    view_result=_v,
)
MLA_ROPE_BACKWARD = Op(
    "mla_rope_backward",
    ("q", "k", "v"),
    _validate_backward,
    (("q",), ("k", "v"), ("k",)),
    gradient=_gradient_of_backward,
)
