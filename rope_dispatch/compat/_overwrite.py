"""Rotations in place that autograd does not see as writes, as in flash-attn and Megatron.

So x may be a leaf, or an output of `chunk`. The gradient flows through the result, and not through x.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._dispatch import override
from ..backends._support.torch_internals import base_of, is_unwritable_view
from ._compiled import LIBRARY
from ._gradients import is_plain_eager, save_arguments, saved_arguments

# rotate(x, inplace, inverse, *arguments) returns x, or a new tensor through which autograd can follow it.
Rotate = Callable[..., Tensor]


def overwrite(rotate: Rotate, x: Tensor, *arguments: Any) -> Tensor:
    if not (x.requires_grad and torch.is_grad_enabled()):
        return rotate(x, True, False, *arguments)
    if not is_plain_eager(x):
        result = rotate(x, False, False, *arguments)
        (_write_while_compiling if is_dynamo_compiling() else _write)(x, result)
        return result
    output: Tensor = _UnseenRotation.apply(x, rotate, *arguments)
    return output


def autograd_forbids_writing(x: Tensor) -> bool:
    base = base_of(x)
    return x.requires_grad and (x.is_leaf or is_unwritable_view(x) or (base is not None and base.is_leaf))


class _UnseenRotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rotate: Rotate, *arguments: Any) -> Tensor:
        # `data` has its own version counter. Moving x's would make autograd refuse the other chunks of its base.
        rotate(x.data, True, False, *arguments)
        save_arguments(ctx, arguments)
        ctx.rotate = rotate
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        arguments = saved_arguments(ctx)
        previous, override.order = override.order, ctx.order
        try:
            return ctx.rotate(gradient, False, True, *arguments), None, *[None] * len(arguments)
        finally:
            override.order = previous


def _write(x: Tensor, result: Tensor) -> None:
    if autograd_forbids_writing(x):
        x.data.copy_(result.detach())
    else:
        x.copy_(result)


# Dynamo cannot ask how a view was made. The kernel of a composite op can, and AOTAutograd traces through it.
LIBRARY.define("overwrite(Tensor(a!) x, Tensor result) -> ()")
LIBRARY.impl("overwrite", _write, "CompositeImplicitAutograd")
_write_while_compiling = torch.ops.rope_dispatch_compat.overwrite.default
