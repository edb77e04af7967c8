"""The differentiable ops as PyTorch's compilers see them: out of place, and choosing their backend inside.

A schema cannot return an optional tensor, so an empty one stands for an absent result.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._base.options import named
from .._base.tracing import needs_grad
from .._ops import APPLY_COS_SIN, MLA_ROPE, MLA_ROPE_BACKWARD, NORM_GRADIENTS, ROTARY_EMBEDDING, composite
from .._ops.call import OWN_ANGLES, Call, Checked, Forward, Op
from .._ops.common import table_of
from .._ops.gradients import NORMED, PARAMETERS, backward_groups, constant_results, learned_names
from .._ops.run import replayed
from ..backends._torch.internals import register_autograd
from ..backends.base import CallKey, Outputs
from .arguments import PARAMETER_NAMES, Reader, arguments_of, call_of, empty_results, launched
from .library import LIBRARY, register
from .schemas import SCHEMAS

OPS = {op.name: op for op in (ROTARY_EMBEDDING, APPLY_COS_SIN, NORM_GRADIENTS, MLA_ROPE, MLA_ROPE_BACKWARD)}
_READERS = {name: Reader(op, for_dynamo=True) for name, op in OPS.items()}


def run(call: Call, checked: Checked) -> Outputs:
    op, call = call.op, explicit(call, checked)
    if op.view_result is not None and needs_grad([checked.operands[op.results[-1][0]].tensor]) and not checked.written:
        outputs: Outputs = _WithViewResult.apply(op.name, *arguments_of(call))
        return outputs
    return _apply(call)


def explicit(call: Call, checked: Checked) -> Call:
    """As `arguments_of` takes it."""
    positions = call.positions
    if checked.rotation is not None and not isinstance(positions, Tensor) and positions is not OWN_ANGLES:
        positions = checked.rotation.positions
    return Call(call.op, call.order, call.activations, positions, None, checked.explicit(call.options))


def _apply(call: Call) -> Outputs:
    """For a call with no defaults left in it. Dynamo could not trace validation in a backward pass."""
    op, arguments = call.op, arguments_of(call)
    if op.gradient is None and needs_grad([argument for argument in arguments if isinstance(argument, Tensor)]):
        return composite.run(call, op.validate(call))
    outputs = list(_REGISTERED[op.name](*arguments))
    if op.view_result is not None:
        outputs.append(op.view_result(*call.activations))
    is_absent = [call.activations[op.activations.index(inputs[0])] is None for inputs in op.results]
    return tuple(None if absent else output for output, absent in zip(outputs, is_absent, strict=True))


def _apply_key(op: Op, order: Any, activations: tuple[Any, ...], positions: Any, slots: Any, options: Any) -> Outputs:
    return _apply(Call(op, order, activations, positions, slots, named(options)))


def _save(ctx: Any, call: Call) -> None:
    """Keeps the call's arguments, but an activation only if it has a norm."""
    op, arguments = call.op, arguments_of(call)
    normed = [name for name, norm in (("q", call.options.q_norm), ("k", call.options.k_norm)) if norm is not None]
    for place, name in enumerate(PARAMETER_NAMES[op.name]):
        if name in op.activations and name not in normed:
            arguments[place] = None
    ctx.tensor_places = [place for place, argument in enumerate(arguments) if isinstance(argument, Tensor)]
    ctx.save_for_backward(*[_saveable(arguments[place]) for place in ctx.tensor_places])
    ctx.op_name, ctx.learned = op.name, [name for name in learned_names(call) if name in PARAMETERS]
    ctx.constants = [None if isinstance(argument, Tensor) else argument for argument in arguments]
    ctx.shapes = [None if tensor is None else tensor.shape for tensor in call.activations]


def _saveable(tensor: Tensor) -> Tensor:
    return tensor if torch.compiler.is_compiling() or not tensor.is_inference() else tensor.clone()


def _argument_gradients(ctx: Any, result_gradients: Outputs) -> Outputs:
    op, arguments = OPS[ctx.op_name], list(ctx.constants)
    for place, tensor in zip(ctx.tensor_places, ctx.saved_tensors, strict=True):
        arguments[place] = tensor
    call = call_of(_READERS[ctx.op_name].key(tuple(arguments)))
    options: Any = call.options
    table, *norms = backward_groups(options, ctx.learned)
    settings = options.layout, options.rotary_offset, options.inverse
    normed = call.activations[: len(NORMED)]
    rest: Any = norms, normed, ctx.shapes, ctx.learned, _apply_key, options.q_factor
    forward = Forward(call.order, table, call.positions, *settings, *rest)
    assert op.gradient is not None
    by_name = op.gradient(forward, result_gradients)
    return tuple(by_name.get(name) for name in PARAMETER_NAMES[ctx.op_name])


def _plain_results(key: CallKey) -> Outputs:
    """What `run_decompositions` puts in an op's place. The graph's later views rely on the fake kernel's strides."""
    call = call_of(key)
    pairs = zip(composite.run(call, call.op.validate(call)), empty_results(key), strict=True)
    return tuple(None if result is None else _in_order(result, like.dim_order()) for result, like in pairs)


def _in_order(result: Tensor, order: tuple[int, ...]) -> Tensor:
    return result.permute(order).contiguous().permute([order.index(dim) for dim in range(result.ndim)])


def _register(op: Op) -> Any:
    result_count, key_of = len(op.results) - (op.view_result is not None), Reader(op).key

    def kernel(outputs_of: Callable[[CallKey], Outputs | None]) -> Callable[..., Any]:
        def run_op(*arguments: Any) -> Outputs | None:
            outputs = outputs_of(key_of(arguments))
            return outputs and tuple([arguments[0].new_empty(0) if it is None else it for it in outputs[:result_count]])

        return run_op

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
        call = call_of(key_of(inputs))
        table = table_of(call.options)
        if any(plane is not None and plane.requires_grad for plane in (table.cos, table.sin)):
            raise RuntimeError(f"torch.ops.rope_dispatch.{op.name} has no gradient for cos and sin")
        _save(ctx, call)
        ctx.set_materialize_grads(False)
        constant = constant_results(call, learned_names(call))
        constant += [place for place in range(result_count) if call.activations[place] is None]
        ctx.mark_non_differentiable(*[output[place] for place in constant if place < result_count])

    def backward(ctx: Any, *result_gradients: Tensor | None) -> Outputs:
        return _argument_gradients(ctx, (*result_gradients, None)[: len(op.results)])[: len(ctx.needs_input_grad)]

    registered = register(SCHEMAS[op.name], kernel(launched), kernel(empty_results), plain=kernel(_plain_results))
    if op.gradient is not None:
        register_autograd(LIBRARY, registered, backward, setup_context, kernel(lambda key: replayed(*key)))
    return registered


_REGISTERED = {name: _register(op) for name, op in OPS.items()}


class _WithViewResult(torch.autograd.Function):
    """Taking an op's `view_result` here lets that view's gradient join the others in the one backward launch."""

    @staticmethod
    def forward(ctx: Any, op_name: str, *arguments: Any) -> Outputs:
        call = call_of(_READERS[op_name].key(arguments))
        _save(ctx, call)
        return _apply(call)

    @staticmethod
    def backward(ctx: Any, *result_gradients: Tensor) -> Outputs:
        return None, *_argument_gradients(ctx, result_gradients)
