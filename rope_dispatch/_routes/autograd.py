"""Gradients in eager mode."""

from typing import Any

import torch
from torch import Tensor

from .._ops import gradients
from .._ops.call import Call
from .._ops.run import run as run_unrecorded
from ..backends._torch.internals import base_of
from ..backends.base import Outputs


class _Recorded(torch.autograd.Function):
    """For an input that it overwrites, it returns a placeholder without memory, which `_Overwritten` links up.

    A Function with several outputs may not mark a view as overwritten, and one Function for each
    tensor would make one backward launch for each.
    """

    @staticmethod
    def forward(
        ctx: Any,
        call: Call,
        options: dict[str, Any],
        written: int,
        apply: gradients.Apply,
        inputs: dict[str, Tensor | None],
        *_: Tensor | None,
    ) -> Outputs:
        """The last arguments are the values of `inputs`, where autograd can see them."""
        outputs = list(run_unrecorded(call))
        for place in range(written):
            outputs[place] = outputs[place].new_empty(()).expand(outputs[place].shape)
        gradients.save(ctx, call, options)
        ctx.apply_call, ctx.input_names = apply, tuple(inputs)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*gradients.constant_outputs(call.op, inputs, tuple(outputs)))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *result_gradients: Tensor | None) -> Outputs:
        by_name = gradients.input_gradients(ctx, result_gradients, ctx.apply_call)
        return None, None, None, None, None, *map(by_name.get, ctx.input_names)


class _Overwritten(torch.autograd.Function):
    """Like `tensor.copy_(placeholder)`, for a tensor that already holds the result."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, placeholder: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        ctx.is_view = base_of(tensor) is not None
        ctx.set_materialize_grads(False)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Outputs:
        if ctx.is_view and gradient is not None:  # None would drop the gradient of the rest of the base too
            return gradient.new_zeros(()).expand(gradient.shape), gradient
        return None, gradient


def run(call: Call, options: dict[str, Any], written: int, apply: gradients.Apply) -> Outputs:
    """The call overwrites its first `written` activations. `options` are its own, flat."""
    op, inputs = call.op, gradients.inputs(call, options)
    outputs = list(_Recorded.apply(call, options, written, apply, inputs, *inputs.values()))
    for place in range(written):
        tensor = call.activations[place]
        outputs[place] = _Overwritten.apply(tensor, outputs[place]) if tensor.requires_grad else tensor
    if op.view_result is not None and written:
        viewed = call.activations[op.activations.index(op.results[-1][0])]
        # Autograd refuses a Function's view of a base that was written.
        if any(viewed.untyped_storage() is it.untyped_storage() for it in call.activations[:written]):
            outputs[-1] = op.view_result(*call.activations)
    return tuple(outputs)
