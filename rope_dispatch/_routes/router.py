"""Picks a call's route.

| the call | goes through |
|---|---|
| has the signature of an earlier one | that call's plan |
| is being traced by `torch.onnx.export(dynamo=False)` | `onnx_tracer` |
| has DTensors | `dtensor`, and back here with local tensors |
| writes q, k or an output in compiled code, with no gradient | `_compile.registered_writes` |
| has `q_out` or `k_out`, and one of the needs below | back here without them, and then a copy |
| needs more than the kernels' own gradient | `_ops.composite`, ordinary PyTorch ops |
| is being compiled or traced | `_compile`, the ops in `torch.ops` |
| needs a gradient | `training` |
| is none of these | `_ops.run` |
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._base.access import check_overwritable
from .._base.checks import is_dtensor
from .._base.options import named
from .._base.tracing import active_transform, has_subclass, is_traced, is_traced_for_onnx, needs_grad
from .._compile import old_programs as old_programs  # registers an op
from .._compile import registered, registered_caches, registered_move, registered_writes
from .._dispatch import check_order, override, require_torch, resolve_to_torch
from .._ops import MOVE, composite, run
from .._ops.call import Call, Checked, Op
from ..backends._torch.devices import has_values
from ..backends._torch.internals import in_export, in_forward_ad
from ..backends.base import Outputs
from . import onnx_tracer, training
from .copies import check_targets, converts, out_of_place, without_writes

# By op. An adapter's own op has none, since compilers see the whole adapter.
_REGISTERED: dict[str, Callable[[Call, Checked], Outputs]] = {
    **dict.fromkeys(registered.OPS, registered.run),
    **dict.fromkeys(registered_caches.OPS, registered_caches.run),
    MOVE.name: registered_move.run,
}


class Request(NamedTuple):
    """Stands for an order of backends, and sets `Call`'s last fields. No signature holds it, so nothing replays."""

    order: object
    explains: bool = False
    launches: list[Any] | None = None  # gains an entry at each call of an op


def execute(
    op: Op, backend: object, activations: tuple[Any, ...], positions: object, slots: object, options: tuple[Any, ...]
) -> Any:
    order = override.order if backend is None else backend
    # `_apply` would do this too, but its frames would slow every decoding step.
    if not is_dynamo_compiling() and run.replays and not in_forward_ad():
        outputs = run.replays[0].replay(op, order, activations, positions, slots, options)
        if outputs is not None:
            return outputs
    if isinstance(order, Request):
        if order.launches is not None:
            order.launches.append(None)
        return _route(
            Call(op, order.order, activations, positions, slots, named(options), order.explains, order.launches)
        )
    return _apply(op, order, activations, positions, slots, options)


def _apply(op: Op, order: Any, activations: tuple[Any, ...], positions: Any, slots: Any, options: Any) -> Any:
    """Takes `order` as it is, and not from `use_backend`, so that a backward pass keeps its forward's backend."""
    if not is_dynamo_compiling() and not in_forward_ad():
        outputs = run.replayed(op, order, activations, positions, slots, options)
        if outputs is not None:
            return outputs
    return _route(Call(op, order, activations, positions, slots, named(options)))


def _again(call: Call) -> Any:
    return _route(call) if call.explains else _apply(*run.key_of(call))


def _route(call: Call) -> Any:
    op, cache = call.op, call.options.cache
    if is_traced_for_onnx() and not call.explains:
        check_order(call.order)
        return onnx_tracer.run(call)
    checked = op.validate(call)
    tensors = checked.tensors()
    needs_autograd, reason = needs_grad(tensors.values()), active_transform(tensors)
    if op.is_inference:
        _refuse_all_but_inference(op.name, tensors, reason)
    elif any(is_dtensor(tensor) for tensor in tensors.values()):
        from . import dtensor  # torch.distributed is slow to import

        return dtensor.run(call, checked, _again)
    elif needs_autograd:
        check_overwritable(tensors, checked.written)
        if checked.learns_angles():
            reason = "cos or sin requires grad"
        elif op.gradient is None:
            reason = f"{op.name} is to be differentiated"

    device = checked.grid.leader.device
    if call.explains:
        return run.run_checked(call, checked) if reason is None else resolve_to_torch(call.order, device, reason)
    if op.name not in _REGISTERED and not has_values(checked.grid.leader):  # in an adapter's fake kernel
        return checked.allocate(*call.activations)
    is_pooled = cache is not None and cache.geometry is not None
    is_registered = op.name in _REGISTERED and (is_traced() or has_subclass(tensors.values()) or is_pooled)
    has_given_outputs = len(op.given_outputs) > 0 and len(call.activations) > len(op.activations)
    if is_registered and reason is None and not needs_autograd and _writes_by_op(op, checked):
        check_order(call.order)
        check_targets(checked)
        return registered_writes.run(call, checked)
    if has_given_outputs and (reason is not None or is_registered or needs_autograd):
        return out_of_place(_run_without_writes, call, checked)
    if reason is not None:
        require_torch(call.order, device, reason)
        return out_of_place(composite.run, call, checked)
    if needs_autograd and checked.written and checked.norms:
        return out_of_place(_run_without_writes, call, checked)
    if is_registered:
        check_order(call.order)
        return out_of_place(_REGISTERED[op.name], call, checked)
    if needs_autograd:
        return training.run(call, checked, _apply)
    return run.run_checked(call, checked)


def _writes_by_op(op: Op, checked: Checked) -> bool:
    """Outside torch.compile, only where a copy would round twice. Export keeps to the ops that it can decompose."""
    if in_export():
        return op.is_inference and converts(checked)
    writes = op.name in registered_writes.OPS and not set(checked.written).isdisjoint(checked.operands)
    return writes and (is_dynamo_compiling() or converts(checked))


def _run_without_writes(call: Call, checked: Checked) -> Any:
    return _again(without_writes(call, checked))


def _refuse_all_but_inference(op: str, tensors: dict[str, Tensor], transform: str | None) -> None:
    for name, tensor in tensors.items():
        if is_dtensor(tensor):
            raise TypeError(f"{op} takes no DTensor, but {name} is one; pass {name}.to_local()")
        if needs_grad([tensor]):
            raise RuntimeError(
                f"{op} is for inference and has no gradient, but {name} requires grad; "
                "call it under torch.no_grad() or torch.inference_mode()"
            )
    if transform is not None:
        raise RuntimeError(f"{op} is for inference and has no gradient, but {transform}")
