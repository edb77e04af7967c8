"""The path of a call: replay it if it was validated before; otherwise validate, choose and run."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from ._dispatch import Resolution, choose, override, resolve
from ._indices import check_after_call, check_on_host, checks_every_call
from ._registry import load_backend
from .backends import faults
from .backends.base import Call, Prepared, Replay

_OPS = ("rotary_embedding", "append_kv", "mla_rope")
_replay: Replay | None = None


class _DryRun(NamedTuple):
    """Passed as an op's `backend`, it makes the op return its resolution instead of running."""

    order: object


def explain(op: Callable[..., Any] | str, *args: Any, **kwargs: Any) -> Resolution:
    """Which backend `op(*args, **kwargs)` would use. Validates and may build, but launches nothing.

    The result's `.backend` is a name, or None if no requested backend can take the call. Its
    `.rejected` maps each backend that was passed over to the reason.
    """
    from . import _api

    ops = {name: getattr(_api, name) for name in _OPS}
    function = ops.get(op) if isinstance(op, str) else op
    if function is None or function not in ops.values():
        raise ValueError(f"op must be one of {', '.join(ops)}, or its name, got {op!r}")
    order = kwargs.pop("backend", None)
    resolution: Resolution = function(*args, **kwargs, backend=_DryRun(override.order if order is None else order))
    return resolution


def execute(
    prepare: Callable[[Call], Prepared],
    backend: object,
    activations: tuple[Any, ...],
    positions: object,
    slots: object,
    settings: tuple[Any, ...],
) -> Any:
    if is_dynamo_compiling():
        # The ops are not registered with the compiler, so they run between its graphs.
        return torch.compiler.disable(execute)(prepare, backend, activations, positions, slots, settings)
    order = override.order if backend is None else backend
    if _replay is not None and forward_ad._current_level < 0:
        outputs = _replay(prepare, order, activations, positions, slots, settings)
        if outputs is not None:
            return outputs
    return _validate_and_run(Call(prepare, order, activations, positions, slots, settings))


def _validate_and_run(call: Call) -> Any:
    global _replay
    prepared: Prepared = call.op(call)
    job = prepared.job
    if isinstance(call.order, _DryRun):
        return resolve(call.order.order, job.device, job)
    backend = load_backend(choose(call.order, job.device, job))
    if not job.segments:
        return prepared.outputs
    if faults.checked_on_host(job.device):
        check_on_host(job)
        backend.run(job)
    else:
        backend.run(job)
        check_after_call(job.device)
        if not checks_every_call():
            _replay = backend.remember(call, prepared) or _replay
    return prepared.outputs
