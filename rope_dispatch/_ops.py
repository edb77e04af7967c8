"""The differentiable ops as PyTorch's compilers see them: out of place, and choosing their backend inside.

A schema cannot return an optional tensor, so an empty one stands for an absent result.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _adjoint, _plain, _run, _validate
from ._library import AXES, LIBRARY, NORMS, Options, register
from ._observers import needs_grad
from ._validate import PER_TOKEN, Checked, Settings
from .backends.base import Call, Outputs

Op = Callable[[Call], Checked]
_ROTATION = (
    "Tensor cos, Tensor sin, Tensor? positions, SymInt first_position, str style, str layout, "
    "int rotary_offset, bool inverse, str? backend"
)
_ROTATION_ARGUMENTS = 9
_OWN_ANGLES = -1  # as `norm_backward`'s first position: cos and sin are each token's own
# Each op's activations, and the options that follow its rotation.
_SCHEMAS: dict[str, tuple[tuple[str, ...], Options]] = {
    "rotary_embedding": (("Tensor q", "Tensor? k"), AXES | NORMS),
    "apply_cos_sin": (("Tensor q", "Tensor? k"), NORMS),
    "mla_rope": (("Tensor q", "Tensor kv", "Tensor k_pe"), AXES),
    "mla_rope_backward": (("Tensor q", "Tensor k", "Tensor v"), AXES),
    "norm_backward": (("Tensor q", "Tensor? k", "Tensor q_gradient", "Tensor? k_gradient"), AXES | NORMS),
}


def run(call: Call, checked: Checked) -> Outputs:
    rotation = checked.rotation
    assert rotation is not None
    positions = (
        call.positions if isinstance(call.positions, Tensor) or call.positions is PER_TOKEN else rotation.positions
    )
    call = Call(call.op, call.order, call.activations, positions, None, checked.settled(Settings(*call.settings)))
    if call.op is _validate.mla_rope and needs_grad([call.activations[1]]) and not checked.written:
        outputs: Outputs = _MlaRopeWithV.apply(*_arguments(call))
        return outputs
    return _apply(call)


def _apply(call: Call) -> Outputs:
    """For a call with no defaults left in it. Dynamo could not trace validation in a backward pass."""
    arguments = _arguments(call)
    if call.op is _validate.mla_rope:
        q, kv, k_pe = call.activations
        return *_mla_rope(*arguments), kv[..., q.shape[-1] - k_pe.shape[-1] :]
    if call.op is _validate.mla_rope_backward:
        return tuple(_mla_rope_backward(*arguments))
    if call.op is _validate.norm_backward:
        if needs_grad([argument for argument in arguments if isinstance(argument, Tensor)]):
            return _plain.run(call, call.op(call))
        return tuple(_norm_backward(*arguments))
    q, k = (_apply_cos_sin if call.op is _validate.apply_cos_sin else _rotary_embedding)(*arguments)
    return q, None if call.activations[1] is None else k


def _arguments(call: Call) -> tuple[Any, ...]:
    settings = Settings(*call.settings)
    cos, sin, style, layout, offset, inverse = call.settings[:6]
    tensor = call.positions if isinstance(call.positions, Tensor) else None
    first = 0 if tensor is not None or call.op is _validate.apply_cos_sin else call.positions
    first = _OWN_ANGLES if first is PER_TOKEN else first
    options = [getattr(settings, name) for name in _SCHEMAS[call.op.__name__][1]]
    return *call.activations, cos, sin, tensor, first, style, layout, offset, inverse, call.order, *options


def _call(op: Op, arguments: tuple[Any, ...]) -> Call:
    """The dispatcher drops trailing arguments that have their default values."""
    activations, names = _SCHEMAS[op.__name__]
    cos, sin, positions, first, style, layout, offset, inverse, order, *options = arguments[len(activations) :]
    has_own_angles = op is _validate.apply_cos_sin or (op is _validate.norm_backward and first == _OWN_ANGLES)
    where = PER_TOKEN if has_own_angles else first if positions is None else positions
    settings = Settings(
        cos, sin, style, layout, offset, inverse, **dict(zip(list(names)[: len(options)], options, strict=True))
    )
    return Call(op, order, arguments[: len(activations)], where, None, settings)


def allocate(call: Call) -> Any:
    return call.op(call).allocate(*call.activations)


def _input_gradients(ctx: Any, gradients: Outputs) -> Outputs:
    results, count = _adjoint.input_gradients(ctx, gradients, _apply), len(ctx.shapes)
    weights = {"q_weight": results[count], "k_weight": results[count + 1]} if results[count:] else {}
    options = [weights.get(name) for name in _SCHEMAS[ctx.op.__name__][1]]
    return *results[:count], *[None] * _ROTATION_ARGUMENTS, *options


def _register(op: Op, results: int, real: Callable[[Call], Outputs], fake: Callable[[Call], Outputs]) -> Any:
    def kernel(outputs_of: Callable[[Call], Outputs]) -> Callable[..., Outputs]:
        def run_op(*arguments: Any) -> Outputs:
            outputs = outputs_of(_call(op, arguments))[:results]
            return tuple(arguments[0].new_empty(0) if output is None else output for output in outputs)

        return run_op

    activations, options = _SCHEMAS[op.__name__]
    parameters = ", ".join([*activations, _ROTATION, *options.values()])
    return register(f"{op.__name__}({parameters}) -> ({', '.join(['Tensor'] * results)})", kernel(real), kernel(fake))


def _register_differentiable(op: Op, results: int) -> Any:
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
        call = _call(op, inputs)
        if call.settings[0].requires_grad or call.settings[1].requires_grad:
            raise RuntimeError(f"torch.ops.rope_dispatch.{op.__name__} has no gradient for cos and sin")
        _adjoint.save(ctx, call)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*_adjoint.constant_outputs(call, output))

    def backward(ctx: Any, *gradients: Tensor | None) -> Outputs:
        return _input_gradients(ctx, (*gradients, None)[: len(ctx.shapes)])[: len(ctx.needs_input_grad)]

    registered = _register(op, results, _run.run_without_grad, allocate)
    torch.library.register_autograd(registered, backward, setup_context=setup_context, lib=LIBRARY)
    return registered


# The compilers see one row of sums. A count that grew with the tokens would make them compile again.
def _summed_norm_backward(call: Call) -> Outputs:
    q, k, *sums = _run.run_without_grad(call)
    return q, k, *(None if rows is None else rows.sum(0, keepdim=True) for rows in sums)


def _fake_norm_backward(call: Call) -> Outputs:
    tensors = call.activations[:2]
    dtype = torch.promote_types(tensors[0].dtype, torch.float32)
    sums = (None if it is None else it.new_empty(1, it.shape[-1], dtype=dtype) for it in tensors)
    return *(None if it is None else torch.empty_like(it) for it in tensors), *sums


_rotary_embedding = _register_differentiable(_validate.rotary_embedding, 2)
_apply_cos_sin = _register_differentiable(_validate.apply_cos_sin, 2)
_mla_rope = _register_differentiable(_validate.mla_rope, 2)
_mla_rope_backward = _register_differentiable(_validate.mla_rope_backward, 3)
_norm_backward = _register(_validate.norm_backward, 4, _summed_norm_backward, _fake_norm_backward)


class _MlaRopeWithV(torch.autograd.Function):
    """An op may not return a view. Taking v here lets its gradient join k's in the one backward launch."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Outputs:
        call = _call(_validate.mla_rope, arguments)
        _adjoint.save(ctx, call)
        return _apply(call)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Outputs:
        return _input_gradients(ctx, gradients)
