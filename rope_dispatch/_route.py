"""The path of a call: replay it if it was validated before; otherwise validate it, and pick its route.

| the call | goes through |
|---|---|
| has DTensors | `_sharded`, and back here with local tensors |
| needs more than the kernels' own gradient | `_plain`, ordinary PyTorch ops |
| is being compiled or traced | `_ops`, the registered ops |
| needs a gradient | `_autograd` |
| is none of these | `_run` |
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from . import _autograd, _ops, _plain, _run, _validate
from ._access import check_access, check_overwritable
from ._checks import is_dtensor
from ._dispatch import check_order, override, require_torch, resolve_to_torch
from ._observers import active_transform, has_address, has_subclass, is_observed, may_be_transformed, needs_grad
from ._validate import Checked, Settings
from .backends.base import Call, Outputs


def execute(
    op: Callable[[Call], Checked],
    backend: object,
    activations: tuple[Any, ...],
    positions: object,
    slots: object,
    settings: tuple[Any, ...],
) -> Any:
    order = override.order if backend is None else backend
    if not is_dynamo_compiling() and _run.replay is not None and forward_ad._current_level < 0:
        outputs = _run.replay(op, order, activations, positions, slots, settings)
        if outputs is not None:
            return outputs
    return _route(Call(op, order, activations, positions, slots, settings))


def _apply(call: Call) -> Any:
    """`execute`, for the calls that this package makes itself."""
    outputs = None
    if not is_dynamo_compiling() and _run.replay is not None and forward_ad._current_level < 0:
        outputs = _run.replay(*call)
    return _route(call) if outputs is None else outputs


def _is_ordinary_training(call: Call) -> bool:
    """Whether the route is sure to be `_autograd`. There the call can be replayed, so it is not validated here."""
    cos, sin, _, _, _, _, inplace = call.settings[:7]
    if is_observed() or may_be_transformed() or inplace is not False or isinstance(call.order, _run.DryRun):
        return False
    tensors = [it for it in (*call.activations, call.positions, cos, sin) if isinstance(it, torch.Tensor)]
    return (
        call.op is not _validate.append_kv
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
    if call.op is _validate.append_kv:
        _refuse_all_but_inference(tensors, reason)
    elif any(is_dtensor(tensor) for tensor in tensors.values()):
        from . import _sharded  # torch.distributed is slow to import

        return _sharded.run(call, checked, _apply)
    elif records:
        check_overwritable(tensors, checked.written)
        if needs_grad([settings.cos, settings.sin]):
            reason = "cos or sin requires grad"

    if isinstance(call.order, _run.DryRun):
        if reason is not None:
            return resolve_to_torch(call.order.order, checked.grid.leader.device, reason)
        return _run.run_checked(call, checked)
    if reason is not None:
        require_torch(call.order, checked.grid.leader.device, reason)
        return _out_of_place(_plain.run, call, checked)
    if is_observed() or has_subclass(tensors.values()) or settings.cache_geometry is not None:
        check_order(call.order)
        return _out_of_place(_ops.run, call, checked)
    if records:
        return _autograd.run(call, len(checked.written), _apply)
    return _run.run_checked(call, checked)


def _refuse_all_but_inference(tensors: dict[str, torch.Tensor], transform: str | None) -> None:
    for name, tensor in tensors.items():
        if is_dtensor(tensor):
            raise TypeError(f"append_kv takes no DTensor, but {name} is one; pass {name}.to_local()")
        if needs_grad([tensor]):
            raise RuntimeError(
                f"append_kv is for inference and has no gradient, but {name} requires grad; "
                "call it under torch.no_grad() or torch.inference_mode()"
            )
    if transform is not None:
        raise RuntimeError(f"append_kv is for inference and has no gradient, but {transform}")


def _out_of_place(run: Callable[[Call, Checked], Outputs], call: Call, checked: Checked) -> Outputs:
    """Makes new results, and copies them over the inputs that were to be written in place.

    Inductor loses the offsets of views that a custom op mutates, so q and k never are.
    """
    tensors = checked.tensors()
    if not torch.compiler.is_compiling():
        addressable = {name: tensor for name, tensor in tensors.items() if has_address(tensor)}
        check_access(addressable, checked.written)
    elif "k" in checked.written and tensors["k"] is tensors.get("q"):
        raise ValueError("q is written, but overlaps k in memory; they must share no element")
    return tuple(
        tensors[name].copy_(output) if name in checked.written and output is not None else output
        for name, output in zip("qkv", run(call, checked), strict=False)
    )
