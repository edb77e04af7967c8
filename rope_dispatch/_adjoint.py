"""The backward pass of each op. But for a norm, each is linear: its backward is an op with the rotation transposed."""

from __future__ import annotations  # torch 2.9 cannot compile a `|` in the signature of an inner function

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _validate
from ._tokens import DEFAULT_LAYOUTS
from ._validate import Settings
from .backends.base import Call, Outputs

Apply = Callable[[Call], Any]


def inputs(call: Call) -> Outputs:
    """What gets a gradient: the activations, then both norms' weights if there is a norm."""
    settings = Settings(*call.settings)
    return (*call.activations, settings.q_weight, settings.k_weight) if settings.has_norm() else call.activations


def save(ctx: Any, call: Call) -> None:
    """Keeps the table, the positions and the shapes, and an activation only if it has a norm."""
    settings = Settings(*call.settings)
    layout = settings.layout or DEFAULT_LAYOUTS[call.activations[0].ndim]
    positions = call.positions if isinstance(call.positions, Tensor) else None
    saved = [settings.cos, settings.sin, settings.axis_masks, positions]
    if settings.has_norm():
        for tensor, (weight, _, _) in zip(call.activations, settings.norms(), strict=True):
            saved += [None if weight is None else tensor, weight]
        ctx.norm_constants = [norm[1:] for norm in settings.norms()]
    ctx.save_for_backward(*[_saveable(tensor) for tensor in saved])
    ctx.op, ctx.order, ctx.positions = call.op, call.order, call.positions if positions is None else None
    ctx.style, ctx.layout, ctx.offset, ctx.inverse = settings.style, layout, settings.offset, settings.inverse
    ctx.shapes = [None if tensor is None else tensor.shape for tensor in call.activations]
    ctx.input_count = len(inputs(call))


def _saveable(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or torch.compiler.is_compiling() or not tensor.is_inference():
        return tensor
    return tensor.clone()


def input_gradients(ctx: Any, gradients: Sequence[Tensor | None], apply: Apply) -> Outputs:
    """One gradient for each of the saved call's `inputs`. An unused output's gradient may be None."""
    if all(gradient is None for gradient in gradients):
        return (None,) * int(ctx.input_count)
    cos, sin, axis_masks, positions, *normed = ctx.saved_tensors

    def transposed(op: Callable[[Call], Any], activations: Outputs, offset: int = 0, norms: Sequence[Any] = ()) -> Any:
        settings: tuple[Any, ...] = (cos, sin, ctx.style, ctx.layout, offset, not ctx.inverse, False, axis_masks)
        if norms:
            settings += _validate.NO_CACHE + tuple(norms)
        return apply(
            Call(op, ctx.order, activations, ctx.positions if positions is None else positions, None, settings)
        )

    if ctx.op is _validate.mla_rope or ctx.op is _validate.mla_rope_backward:
        return _mla_gradients(ctx, gradients, 2 * cos.shape[-1], transposed)
    if normed:
        return _normed_gradients(ctx, gradients, normed[0::2], normed[1::2], transposed)
    q, k = gradients
    if q is None:
        return None, transposed(ctx.op, (k, None), ctx.offset)[0]
    outputs: Outputs = transposed(ctx.op, (q, k), ctx.offset)
    return outputs


def _normed_gradients(
    ctx: Any,
    gradients: Sequence[Tensor | None],
    sources: Sequence[Tensor],
    weights: Sequence[Tensor],
    transposed: Callable[..., Any],
) -> Outputs:
    """Those of q, k and their weights. Of q and k, one may have no norm, or no gradient."""
    results: list[Tensor | None] = [None] * 4
    used = [place for place, gradient in enumerate(gradients) if gradient is not None]
    normed = [place for place in used if weights[place] is not None]
    for place in set(used) - set(normed):
        results[place] = transposed(ctx.op, (gradients[place], None), ctx.offset)[0]
    if normed:
        absent = [None] * (2 - len(normed))
        activations = *(sources[it] for it in normed), *absent, *(gradients[it] for it in normed), *absent
        norms = [value for place in normed for value in (weights[place], *ctx.norm_constants[place])]
        outputs = transposed(_validate.norm_backward, activations, ctx.offset, norms)
        for place, gradient, sums in zip(normed, outputs, outputs[2:], strict=False):
            results[place], results[2 + place] = gradient, sums.sum(0).to(weights[place].dtype)
    return tuple(results)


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
    """Those that depend on no input that requires grad."""
    flags = [tensor is not None and tensor.requires_grad for tensor in inputs(call)]
    if call.op is _validate.mla_rope or call.op is _validate.mla_rope_backward:
        flags = [flags[0], flags[1] or flags[2], flags[1]]
    elif len(flags) == 4:
        flags = [flags[0] or flags[2], flags[1] or flags[3]]
    return [output for output, flag in zip(outputs, flags, strict=False) if output is not None and not flag]
