"""The differentiable ops as PyTorch's compilers see them: out of place, and choosing their backend inside.

A schema cannot return an optional tensor, so an empty one stands for an absent result.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._base.options import flat
from .._base.tracing import needs_grad
from .._ops import OPS, composite, gradients
from .._ops.call import OWN_ANGLES, Call, Checked, Op
from .._ops.common import table_of
from .._ops.run import run_without_grad
from ..backends.base import Outputs
from .arguments import PARAMETER_NAMES, arguments_of, call_of, empty_results, result_count, schema_of, values_of
from .library import LIBRARY, register


def run(call: Call, checked: Checked) -> Outputs:
    op, positions = call.op, call.positions
    if checked.rotation is not None and not isinstance(positions, Tensor) and positions is not OWN_ANGLES:
        positions = checked.rotation.positions
    call = Call(op, call.order, call.activations, positions, None, checked.explicit(call.options))
    if op.view_result is not None and needs_grad([checked.operands[op.results[-1][0]].tensor]) and not checked.written:
        outputs: Outputs = _WithViewResult.apply(op.name, *arguments_of(call))
        return outputs
    return _apply(call)


def _apply(call: Call) -> Outputs:
    """For a call with no defaults left in it. Dynamo could not trace validation in a backward pass."""
    op, arguments = call.op, arguments_of(call)
    if op.gradient is None and needs_grad([it for it in arguments if isinstance(it, Tensor)]):
        return composite.run(call, op.validate(call))
    outputs = list(_REGISTERED[op.name](*arguments))
    if op.view_result is not None:
        outputs.append(op.view_result(*call.activations))
    is_absent = [call.activations[op.activations.index(inputs[0])] is None for inputs in op.results]
    return tuple(None if absent else output for output, absent in zip(outputs, is_absent, strict=True))


def _argument_gradients(ctx: Any, result_gradients: Outputs) -> Outputs:
    by_name = gradients.input_gradients(ctx, result_gradients, _apply)
    return tuple(by_name.get(name) for name in PARAMETER_NAMES[ctx.op_name])


def _register(op: Op) -> Any:
    def real(call: Call) -> Any:
        outputs = run_without_grad(call)
        return outputs if op.compiled_results is None else op.compiled_results[0](*outputs)

    def fake(call: Call) -> Any:
        return empty_results(call) if op.compiled_results is None else op.compiled_results[1](call)

    def kernel(outputs_of: Callable[[Call], Outputs]) -> Callable[..., Outputs]:
        def run_op(*arguments: Any) -> Outputs:
            outputs = outputs_of(call_of(op, values_of(op, arguments)))[: result_count(op)]
            return tuple(arguments[0].new_empty(0) if output is None else output for output in outputs)

        return run_op

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
        call = call_of(op, values_of(op, inputs))
        table = table_of(call.options)
        if any(plane is not None and plane.requires_grad for plane in (table.cos, table.sin)):
            raise RuntimeError(f"torch.ops.rope_dispatch.{op.name} has no gradient for cos and sin")
        options = flat(call.options)
        gradients.save(ctx, call, options)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*gradients.constant_outputs(op, gradients.inputs(call, options), output))

    def backward(ctx: Any, *result_gradients: Tensor | None) -> Outputs:
        return _argument_gradients(ctx, (*result_gradients, None)[: len(op.results)])[: len(ctx.needs_input_grad)]

    registered = register(schema_of(op), kernel(real), kernel(fake))
    if op.gradient is not None:
        torch.library.register_autograd(registered, backward, setup_context=setup_context, lib=LIBRARY)
    return registered


_REGISTERED = {op.name: _register(op) for op in OPS if not op.has_cache}


class _WithViewResult(torch.autograd.Function):
    """Taking an op's `view_result` here lets that view's gradient join the others in the one backward launch."""

    @staticmethod
    def forward(ctx: Any, op_name: str, *arguments: Any) -> Outputs:
        op = gradients.OP_NAMED[op_name]
        call = call_of(op, values_of(op, arguments))
        gradients.save(ctx, call, flat(call.options))
        return _apply(call)

    @staticmethod
    def backward(ctx: Any, *result_gradients: Tensor) -> Outputs:
        return None, *_argument_gradients(ctx, result_gradients)
