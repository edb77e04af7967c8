"""The backward pass of each op. Every op is linear, so it is another op, with the rotation transposed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _validate
from ._tokens import DEFAULT_LAYOUTS
from ._validate import Settings
from .backends.base import Call, Outputs

Apply = Callable[[Call], Any]


def save(ctx: Any, call: Call) -> None:
    """Keeps the table, the positions and the shapes, and no activation."""
    settings = Settings(*call.settings)
    layout = settings.layout or DEFAULT_LAYOUTS[call.activations[0].ndim]
    positions = call.positions if isinstance(call.positions, Tensor) else None
    ctx.save_for_backward(*(_saveable(tensor) for tensor in (settings.cos, settings.sin, positions)))
    ctx.op, ctx.order, ctx.positions = call.op, call.order, call.positions if positions is None else None
    ctx.style, ctx.layout, ctx.offset, ctx.inverse = settings.style, layout, settings.offset, settings.inverse
    ctx.shapes = [None if tensor is None else tensor.shape for tensor in call.activations]


def _saveable(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or torch.compiler.is_compiling() or not tensor.is_inference():
        return tensor
    return tensor.clone()


def input_gradients(ctx: Any, gradients: Sequence[Tensor | None], apply: Apply) -> Outputs:
    """One gradient for each activation of the saved call. An unused output's gradient may be None."""
    if all(gradient is None for gradient in gradients):
        return (None,) * len(ctx.shapes)
    cos, sin, positions = ctx.saved_tensors

    def transposed(op: Callable[[Call], Any], activations: Outputs, offset: int = 0) -> Any:
        settings = (cos, sin, ctx.style, ctx.layout, offset, not ctx.inverse, False)
        return apply(
            Call(op, ctx.order, activations, ctx.positions if positions is None else positions, None, settings)
        )

    if ctx.op is _validate.mla_rope or ctx.op is _validate.mla_rope_backward:
        return _mla_gradients(ctx, gradients, 2 * cos.shape[-1], transposed)
    q, k = gradients
    if q is None:
        return None, transposed(ctx.op, (k, None), ctx.offset)[0]
    outputs: Outputs = transposed(ctx.op, (q, k), ctx.offset)
    return outputs


def _mla_gradients(ctx: Any, gradients: Sequence[Tensor | None], rope: int, transposed: Callable[..., Any]) -> Outputs:
    q, second, third = gradients
    nope, head_dim = ctx.shapes[0][-1] - rope, ctx.layout.index("h")
    if second is None and third is None:
        return transposed(_validate.rotary_embedding, (q, None), nope)[0], None, None
    like = third if second is None else second
    assert like is not None

    def or_zeros(gradient: Tensor | None, width: int, heads: int = ctx.shapes[1][head_dim]) -> Tensor:
        if gradient is not None:
            return gradient
        shape = [heads if dim == head_dim else size for dim, size in enumerate(like.shape[:-1])]
        return torch.zeros(width, dtype=like.dtype, device=like.device).expand(*shape, width)

    queries = or_zeros(q, nope + rope, heads=0)
    if ctx.op is _validate.mla_rope:
        k, v = or_zeros(second, nope + rope), or_zeros(third, ctx.shapes[1][-1] - nope)
        queries, second, third = transposed(_validate.mla_rope_backward, (queries, k, v))
        third = third.reshape(ctx.shapes[2])
    else:
        kv, k_pe = or_zeros(second, nope + ctx.shapes[2][-1]), or_zeros(third, rope, heads=1)
        queries, second, third = transposed(_validate.mla_rope, (queries, kv, k_pe))
    return None if q is None else queries, second, third


def constant_outputs(call: Call, outputs: Outputs) -> list[Tensor]:
    """Those that depend on no activation that requires grad."""
    flags = [tensor is not None and tensor.requires_grad for tensor in call.activations]
    if call.op is _validate.mla_rope or call.op is _validate.mla_rope_backward:
        flags = [flags[0], flags[1] or flags[2], flags[1]]
    return [output for output, flag in zip(outputs, flags, strict=False) if output is not None and not flag]
