"""Rotations in place that also take what autograd lets no op write, as in flash-attn and Megatron.

Wherever autograd allows the write, it is told of it. `hidden_writes.py` guards the other writes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._base.tracing import is_traced_for_onnx
from ..._dispatch import override
from ...backends._torch.internals import base_of, is_unwritable_view
from .compiled import LIBRARY
from .gradients import is_plain_eager, save_arguments, saved_arguments
from .hidden_writes import needs_new_version, refuse_bypassing_gradients

# rotate(x, inplace, inverse, *arguments) returns x, or a new tensor through which autograd can follow it.
Rotate = Callable[..., Tensor]


def overwrite(rotate: Rotate, x: Tensor, *arguments: Any) -> Tensor:
    if not (x.requires_grad and torch.is_grad_enabled()) or is_traced_for_onnx():
        return rotate(x, True, False, *arguments)
    result: Tensor
    if not is_plain_eager(x):
        source = x.view_as(x)
        result = rotate(source, False, False, *arguments)
        (_write_while_compiling if is_dynamo_compiling() else _write)(x, result, source)
        return result
    if autograd_forbids_writing(x):
        result = _Rotation.apply(x, x.shape, False, rotate, *arguments)
        refuse_bypassing_gradients(x, result)
        return result
    whole = _unreshaped(x)  # the backward pass of a write to a view copies the gradient twice more
    result = _Rotation.apply(whole, x.shape, True, rotate, *arguments)
    return result if whole is x else result.view(x.shape)


def autograd_forbids_writing(x: Tensor) -> bool:
    base = base_of(x)
    return x.requires_grad and (x.is_leaf or is_unwritable_view(x) or (base is not None and base.is_leaf))


def _unreshaped(x: Tensor) -> Tensor:
    """x's base if x is all of it in another shape, and otherwise x."""
    base = base_of(x)
    if base is None or base.dtype is not x.dtype or base.numel() != x.numel():
        return x
    return base if base.is_contiguous() and x.is_contiguous() else x


class _Rotation(torch.autograd.Function):
    """Overwrites a tensor, which `rotate` sees in the given shape. Only a recorded write is known to autograd."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: torch.Size, is_recorded: bool, rotate: Rotate, *arguments: Any) -> Tensor:
        # `data` has its own version counter. Moving x's would make autograd refuse the other chunks of its base.
        rotate(x.data.view(shape), True, False, *arguments)
        save_arguments(ctx, arguments)
        ctx.rotate, ctx.shape = rotate, shape
        if is_recorded:
            ctx.mark_dirty(x)
        elif needs_new_version(x):
            torch.autograd.graph.increment_version(x)
            return x.detach()
        return x  # if it is not marked, autograd returns a view of it, and a write to that view is hidden too

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        arguments = saved_arguments(ctx)
        previous, override.order = override.order, ctx.order
        try:
            rotated_back = ctx.rotate(gradient.reshape(ctx.shape), False, True, *arguments)
            return rotated_back.reshape(gradient.shape), None, None, None, *[None] * len(arguments)
        finally:
            override.order = previous


def _write(x: Tensor, result: Tensor, source: Tensor | None = None) -> None:
    """`source` is the view of x from which the result was made."""
    if not autograd_forbids_writing(x):
        x.copy_(result)
        return
    x.data.copy_(result.detach())
    if source is not None:
        refuse_bypassing_gradients(x, source)
    if needs_new_version(x):
        torch.autograd.graph.increment_version(x)


# Dynamo cannot ask how a view was made. The kernel of a composite op can, and AOTAutograd traces through it.
LIBRARY.define("overwrite(Tensor(a!) x, Tensor result, Tensor? source=None) -> ()")
LIBRARY.impl("overwrite", _write, "CompositeImplicitAutograd")
_write_while_compiling = torch.ops.rope_dispatch_compat.overwrite.default
