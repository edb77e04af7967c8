"""The path of a call: replay it if it was validated before; otherwise validate it, and pick its route.

| the call | goes through |
|---|---|
| has DTensors | `_sharded`, and back here with local tensors |
| needs more than the kernels' own gradient | `_plain`, ordinary PyTorch ops |
| is being compiled or traced | `_ops` or `_append_ops`, the registered ops |
| needs a gradient | `_autograd` |
| is none of these | `_run` |
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from . import _append_ops, _autograd, _ops, _plain, _run, _validate
from ._access import check_access, check_overwritable
from ._checks import is_dtensor
from ._dispatch import check_order, override, require_torch, resolve_to_torch
from ._observers import active_transform, has_address, has_subclass, is_observed, may_be_transformed, needs_grad
from ._saved_copy import saved_copy
from ._validate import Checked, Settings
from .backends.base import Call, Outputs

_DIFFERENTIABLE = _validate.rotary_embedding, _validate.apply_cos_sin, _validate.mla_rope, _validate.mla_rope_backward


def execute(
    op: Callable[[Call], Checked],
    backend: object,
    activations: tuple[Any, ...],
    positions: object,
    slots: object,
    settings: tuple[Any, ...],
) -> Any:
    order = override.order if backend is None else backend
    # `_apply` would do this too, but its `Call` and its frames would slow every decoding step.
    if not is_dynamo_compiling() and _run.replays and forward_ad._current_level < 0:
        outputs = _run.replays[0](op, order, activations, positions, slots, settings)
        if outputs is not None:
            return outputs
    return _apply(Call(op, order, activations, positions, slots, settings))


def _apply(call: Call) -> Any:
    """The call's order is settled, whatever `use_backend` says by now."""
    outputs = None if is_dynamo_compiling() or forward_ad._current_level >= 0 else _run.replayed(call)
    return _route(call) if outputs is None else outputs


def _is_ordinary_training(call: Call) -> bool:
    """Whether the route is sure to be `_autograd`. There the call can be replayed, so it is not validated here."""
    settings = Settings(*call.settings)
    if is_observed() or may_be_transformed() or settings.inplace is not False or isinstance(call.order, _run.DryRun):
        return False
    cos, sin = settings.cos, settings.sin
    arguments = *call.activations, call.positions, cos, sin, settings.q_weight, settings.k_weight
    tensors = [it for it in arguments if isinstance(it, torch.Tensor)]
    return (
        call.op in _DIFFERENTIABLE
        and needs_grad(tensors)
        and all(has_address(it) and not (it.requires_grad and (it is cos or it is sin)) for it in tensors)
    )


def _route(call: Call) -> Any:
    if _is_ordinary_training(call):
        return _autograd.run(call, 0, _apply)
    checked: Checked = call.op(call)
    tensors, settings = checked.tensors(), Settings(*call.settings)
    records = needs_grad(tensors.values())
    reason = active_transform(tensors)
    appends = checked.slots is not None
    if appends:
        _refuse_all_but_inference(call.op.__name__, tensors, reason)
    elif any(is_dtensor(tensor) for tensor in tensors.values()):
        from . import _sharded  # torch.distributed is slow to import

        return _sharded.run(call, checked, _apply)
    elif records:
        check_overwritable(tensors, checked.written)
        if needs_grad([settings.cos, settings.sin]):
            reason = "cos or sin requires grad"
        elif call.op is _validate.norm_backward:
            reason = "a norm's gradient is to be differentiated"

    if isinstance(call.order, _run.DryRun):
        if reason is not None:
            return resolve_to_torch(call.order.order, checked.grid.leader.device, reason)
        return _run.run_checked(call, checked)
    if reason is not None:
        require_torch(call.order, checked.grid.leader.device, reason)
        return _out_of_place(_plain.run, call, checked)
    if records and checked.written and checked.norms:
        return _out_of_place(_run_on_copies, call, checked)
    if is_observed() or has_subclass(tensors.values()) or settings.cache_geometry is not None:
        check_order(call.order)
        return _out_of_place(_append_ops.run if appends else _ops.run, call, checked)
    if records:
        return _autograd.run(call, len(checked.written), _apply)
    return _run.run_checked(call, checked)


def _run_on_copies(call: Call, checked: Checked) -> Any:
    """A norm's gradient needs q and k as they were."""
    copies = tuple(None if tensor is None else saved_copy(tensor) for tensor in call.activations)
    settings = Settings(*call.settings).changed({"inplace": False})
    return _apply(Call(call.op, call.order, copies, call.positions, None, settings))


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


def _out_of_place(run: Callable[[Call, Checked], Outputs], call: Call, checked: Checked) -> Outputs:
    """Makes new results, and copies them over the inputs that were to be written in place.

    Inductor loses the offsets of views that a custom op mutates, so q and k never are.
    """
    tensors = checked.tensors()
    names = "q", "k_pe" if call.op is _validate.append_mla else "k"
    if not torch.compiler.is_compiling():
        addressable = {name: tensor for name, tensor in tensors.items() if has_address(tensor)}
        check_access(addressable, checked.written)
    elif names[1] in checked.written and tensors[names[1]] is tensors.get("q"):
        raise ValueError(f"q is written, but overlaps {names[1]} in memory; they must share no element")
    outputs = list(run(call, checked))
    for place, name in enumerate(names):
        if name in checked.written and (output := outputs[place]) is not None:
            outputs[place] = tensors[name].copy_(output)
    return tuple(outputs)
