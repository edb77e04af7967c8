"""The path of a call: replay it if it was validated before; otherwise validate it, and pick its route.

| the call | goes through |
|---|---|
| has DTensors | `dtensor`, and back here with local tensors |
| has `q_out` or `k_out`, and one of the needs below | back here without them, and then a copy |
| needs more than the kernels' own gradient | `composite`, ordinary PyTorch ops |
| is being compiled or traced | `registered`, `registered_caches` or `registered_move`, the ops in `torch.ops` |
| needs a gradient | `autograd` |
| is none of these | `_ops.run` |
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .._base.access import check_access, check_distinct, check_overwritable
from .._base.checks import is_dtensor, name_of
from .._base.options import changed, flat, named
from .._base.tracing import active_transform, has_address, has_subclass, is_traced, may_be_transformed, needs_grad
from .._compile import registered, registered_caches, registered_move
from .._compile.saved_copy import saved_copy
from .._dispatch import check_order, override, require_torch, resolve_to_torch
from .._ops import composite, move, run
from .._ops.call import Call, Checked, Op
from ..backends._torch.internals import in_forward_ad
from ..backends.base import Outputs
from ..backends.features import FP8
from . import autograd


def execute(
    op: Op, backend: object, activations: tuple[Any, ...], positions: object, slots: object, options: tuple[Any, ...]
) -> Any:
    order = override.order if backend is None else backend
    # `_apply` would do this too, but its `Call` and its frames would slow every decoding step.
    if not is_dynamo_compiling() and run.replays and not in_forward_ad():
        outputs = run.replays[0](op, order, activations, positions, slots, options)
        if outputs is not None:
            return outputs
    return _apply(Call(op, order, activations, positions, slots, named(options)))


def _apply(call: Call) -> Any:
    """Uses `call.order` and not `use_backend`'s, so that a backward pass keeps its forward's backend."""
    outputs = None if is_dynamo_compiling() or in_forward_ad() else run.replayed(call)
    return _route(call) if outputs is None else outputs


def _is_ordinary_training(call: Call, options: dict[str, Any]) -> bool:
    """Whether the route is sure to be `autograd`. There the call can be replayed, so it is not validated here."""
    if call.op.gradient is None or call.options.inplace is not False or _has_given_outputs(call):
        return False
    if is_traced() or may_be_transformed() or isinstance(call.order, run.DryRun):
        return False
    cos, sin = options.get("cos"), options.get("sin")
    tensors = [it for it in (*call.activations, call.positions, *options.values()) if isinstance(it, torch.Tensor)]
    return needs_grad(tensors) and all(
        has_address(it) and not (it.requires_grad and (it is cos or it is sin)) for it in tensors
    )


def _has_given_outputs(call: Call) -> bool:
    return len(call.activations) > len(call.op.activations)


def _route(call: Call) -> Any:
    options = flat(call.options)
    if _is_ordinary_training(call, options):
        return autograd.run(call, options, 0, _apply)
    op, cache = call.op, call.options.cache
    checked = op.validate(call)
    tensors = checked.tensors()
    needs_autograd = needs_grad(tensors.values())
    reason = active_transform(tensors)
    if op.has_cache:
        _refuse_all_but_inference(op.name, tensors, reason)
    elif any(is_dtensor(tensor) for tensor in tensors.values()):
        from . import dtensor  # torch.distributed is slow to import

        return dtensor.run(call, checked, _apply)
    elif needs_autograd:
        check_overwritable(tensors, checked.written)
        if checked.learns_angles():
            reason = "cos or sin requires grad"
        elif op.gradient is None:
            reason = f"{op.name} is to be differentiated"

    if isinstance(call.order, run.DryRun):
        if reason is not None:
            return resolve_to_torch(call.order.order, checked.grid.leader.device, reason)
        return run.run_checked(call, checked)
    is_registered = is_traced() or has_subclass(tensors.values()) or (cache is not None and cache.geometry is not None)
    if _has_given_outputs(call) and (reason is not None or is_registered or needs_autograd):
        return _out_of_place(_run_on_copies, call, checked)
    if reason is not None:
        require_torch(call.order, checked.grid.leader.device, reason)
        return _out_of_place(composite.run, call, checked)
    if needs_autograd and checked.written and checked.norms:
        return _out_of_place(_run_on_copies, call, checked)
    if is_registered:
        check_order(call.order)
        return _out_of_place(registered_caches.run if op.has_cache else registered.run, call, checked)
    if needs_autograd:
        return autograd.run(call, options, len(checked.written), _apply)
    return run.run_checked(call, checked)


def _run_on_copies(call: Call, checked: Checked) -> Any:
    """Makes new results. A gradient may need the activations as they were, so it gets copies of those overwritten."""
    op, needs_autograd = call.op, needs_grad(checked.tensors().values())
    inputs = tuple(
        saved_copy(call.activations[place]) if needs_autograd and name in checked.written else call.activations[place]
        for place, name in enumerate(op.activations)
    )
    changes: dict[str, Any] = {"inplace": False}
    if "q_out" in checked.operands and (dtype := checked.operands["q_out"].tensor.dtype) in FP8:
        changes["result_dtype"] = name_of(dtype)
    return _apply(Call(op, call.order, inputs, call.positions, call.slots, changed(call.options, changes)))


def execute_move(call: move.Move) -> Any:
    checked = move.validate(call)
    _refuse_all_but_inference("move_tokens", checked.tensors, active_transform(checked.tensors))
    if not isinstance(call.order, run.DryRun) and (is_traced() or has_subclass(checked.tensors.values())):
        check_order(call.order)
        return registered_move.run(call, checked)
    return move.run(call, checked)


def _refuse_all_but_inference(op: str, tensors: dict[str, torch.Tensor], transform: str | None) -> None:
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


def _out_of_place(route: Callable[[Call, Checked], Outputs], call: Call, checked: Checked) -> Outputs:
    """Makes new results, and copies them to the given outputs, or over the inputs of a call in place.

    Inductor (2.9 to 2.16) loses the offsets of views that a custom op mutates, so no op mutates q or k.
    """
    tensors, targets = checked.tensors(), [checked.target(inputs[0]) for inputs in call.op.results]
    if torch.compiler.is_compiling():
        check_distinct({name: operand.tensor for name, operand in checked.operands.items()}, checked.written)
    else:
        check_access({name: tensor for name, tensor in tensors.items() if has_address(tensor)}, checked.written)
    outputs = list(route(call, checked))
    for place, name in enumerate(targets):
        if name is not None and (output := outputs[place]) is not None:
            outputs[place] = tensors[name].copy_(output)
    return tuple(outputs)
