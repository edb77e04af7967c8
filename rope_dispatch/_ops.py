"""The public ops as PyTorch's compilers see them: out of place, and choosing their backend inside.

A schema cannot return an optional tensor, so an empty one stands for an absent result.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _adjoint, _run, _validate
from ._library import LIBRARY, register
from ._observers import needs_grad
from ._pool import cache_views
from ._validate import PER_TOKEN, Checked, Settings
from .backends.base import Call, Outputs

_ROTATION = (
    "Tensor cos, Tensor sin, Tensor? positions, SymInt first_position, str style, str layout, "
    "int rotary_offset, bool inverse, str? backend"
)
_ROTATION_ARGUMENTS = 9
_APPEND = (
    "append_kv(Tensor k, Tensor v, Tensor? q, Tensor(a!) cache_k, Tensor(b!)? cache_v, str cache_layout, "
    "str? cache_geometry, Tensor slots, Tensor? cos, Tensor? sin, Tensor? positions, str? style, str layout, "
    "int rotary_offset, str? backend) -> (Tensor, Tensor)"
)


def run(call: Call, checked: Checked) -> Outputs:
    if call.op is _validate.append_kv:
        return _append(call, checked)
    settings, rotation = Settings(*call.settings), checked.rotation
    assert rotation is not None
    positions = call.positions if isinstance(call.positions, Tensor) else rotation.positions
    how = rotation.cos, rotation.sin, settings.style, checked.grid.layout, checked.offset, settings.inverse
    call = Call(call.op, call.order, call.activations, positions, None, how)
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
    q, k = (_apply_cos_sin if call.op is _validate.apply_cos_sin else _rotary_embedding)(*arguments)
    return q, None if call.activations[1] is None else k


def _arguments(call: Call) -> tuple[Any, ...]:
    cos, sin, style, layout, offset, inverse = call.settings[:6]
    tensor = call.positions if isinstance(call.positions, Tensor) else None
    first = call.positions if tensor is None and call.op is not _validate.apply_cos_sin else 0
    return *call.activations, cos, sin, tensor, first, style, layout, offset, inverse, call.order


def _call(op: Callable[[Call], Checked], arguments: tuple[Any, ...]) -> Call:
    cos, sin, positions, first, style, layout, offset, inverse, order = arguments[-_ROTATION_ARGUMENTS:]
    where = PER_TOKEN if op is _validate.apply_cos_sin else first if positions is None else positions
    settings = (cos, sin, style, layout, offset, inverse, False)
    return Call(op, order, arguments[:-_ROTATION_ARGUMENTS], where, None, settings)


def _allocate(call: Call) -> Any:
    return call.op(call).allocate(*call.activations)


def _input_gradients(ctx: Any, gradients: Outputs) -> Outputs:
    return *_adjoint.input_gradients(ctx, gradients, _apply), *[None] * _ROTATION_ARGUMENTS


def _register_differentiable(op: Callable[[Call], Checked], activations: str, results: int) -> Any:
    def kernel(outputs_of: Callable[[Call], Outputs]) -> Callable[..., Outputs]:
        def run_op(*arguments: Any) -> Outputs:
            outputs = outputs_of(_call(op, arguments))[:results]
            return tuple(arguments[0].new_empty(0) if output is None else output for output in outputs)

        return run_op

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
        call = _call(op, inputs)
        if call.settings[0].requires_grad or call.settings[1].requires_grad:
            raise RuntimeError(f"torch.ops.rope_dispatch.{op.__name__} has no gradient for cos and sin")
        _adjoint.save(ctx, call)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*_adjoint.constant_outputs(call, output))

    def backward(ctx: Any, *gradients: Tensor | None) -> Outputs:
        return _input_gradients(ctx, (*gradients, None)[: len(ctx.shapes)])

    schema = f"{op.__name__}({activations}, {_ROTATION}) -> ({', '.join(['Tensor'] * results)})"
    registered = register(schema, kernel(_run.run_without_grad), kernel(_allocate))
    torch.library.register_autograd(registered, backward, setup_context=setup_context, lib=LIBRARY)
    return registered


_rotary_embedding = _register_differentiable(_validate.rotary_embedding, "Tensor q, Tensor? k", 2)
_apply_cos_sin = _register_differentiable(_validate.apply_cos_sin, "Tensor q, Tensor? k", 2)
_mla_rope = _register_differentiable(_validate.mla_rope, "Tensor q, Tensor kv, Tensor k_pe", 2)
_mla_rope_backward = _register_differentiable(_validate.mla_rope_backward, "Tensor q, Tensor k, Tensor v", 3)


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


def _append(call: Call, checked: Checked) -> Outputs:
    (k, _, q), settings, rotation = call.activations, Settings(*call.settings), checked.rotation
    cache = settings.cache_k, settings.cache_v, settings.cache_layout, settings.cache_geometry
    table = (None, None) if rotation is None else (rotation.cos, rotation.sin)
    options = settings.style, checked.grid.layout, checked.offset, call.order
    q_out, k_out = _append_kv(*call.activations, *cache, call.slots, *table, call.positions, *options)
    return (q, k) if rotation is None else (None if q is None else q_out, k_out)


def _append_kernel(outputs_of: Callable[[Call], Outputs]) -> Callable[..., Outputs]:
    def run_op(k: Tensor, v: Tensor, q: Tensor | None, cache_k: Tensor, cache_v: Tensor | None, *rest: Any) -> Outputs:
        cache_layout, geometry, slots, cos, sin, positions, style, layout, offset, order = rest
        settings = (cos, sin, style, layout, offset, False, False, *cache_views(cache_k, cache_v, geometry))
        outputs = outputs_of(
            Call(_validate.append_kv, order, (k, v, q), positions, slots, (*settings, cache_layout, None))
        )
        return tuple(k.new_empty(0) if output is None or cos is None else output for output in outputs)

    return run_op


_append_kv = register(_APPEND, _append_kernel(_run.run_without_grad), _append_kernel(_allocate))
