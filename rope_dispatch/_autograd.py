"""Gradients in eager mode."""

from typing import Any

import torch
from torch import Tensor

from . import _adjoint, _run, _validate
from .backends.base import Call, Outputs


class _Op(torch.autograd.Function):
    """For an input that it overwrites, it returns a stand-in without memory, which `_Overwritten` links up.

    A Function with several outputs may not mark a view as overwritten, and one Function for each
    tensor would make one backward launch for each.
    """

    @staticmethod
    def forward(ctx: Any, call: Call, written: int, apply: _adjoint.Apply, *inputs: Tensor | None) -> Outputs:
        outputs = list(_run.run(call))
        for place in range(written):
            outputs[place] = outputs[place].new_empty(()).expand(outputs[place].shape)
        _adjoint.save(ctx, call)
        ctx.apply_call = apply
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*_adjoint.constant_outputs(call, tuple(outputs)))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Outputs:
        return None, None, None, *_adjoint.input_gradients(ctx, gradients, ctx.apply_call)


class _Overwritten(torch.autograd.Function):
    """Like `tensor.copy_(stand_in)`, for a tensor that already holds the result."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, stand_in: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        ctx.is_view = tensor._base is not None
        ctx.set_materialize_grads(False)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Outputs:
        if ctx.is_view and gradient is not None:  # None would drop the gradient of the rest of the base too
            return gradient.new_zeros(()).expand(gradient.shape), gradient
        return None, gradient


def run(call: Call, written: int, apply: _adjoint.Apply) -> Outputs:
    """The call overwrites its first `written` activations."""
    outputs = list(_Op.apply(call, written, apply, *_adjoint.inputs(call)))
    for place in range(written):
        tensor = call.activations[place]
        outputs[place] = _Overwritten.apply(tensor, outputs[place]) if tensor.requires_grad else tensor
    if call.op is _validate.mla_rope and written:
        q, kv, k_pe = call.activations
        if q.untyped_storage() is kv.untyped_storage():  # autograd refuses a Function's view of a written base
            outputs[2] = kv[..., q.shape[-1] - k_pe.shape[-1] :]
    return tuple(outputs)
