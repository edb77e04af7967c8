"""The executor: runs a call on real tensors, unseen by autograd and the compiler, and keeps a plan for its like."""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .._base.access import check_access
from .._base.options import flat, from_flat, named
from .._base.tracing import is_traced
from .._dispatch import check_order, choose, resolve
from .._dispatch.bad_indices import (
    check_after_call,
    check_int_positions,
    check_on_host,
    checks_every_call,
    may_replay,
    raise_earlier_faults,
)
from .._dispatch.registry import load_backend
from ..backends import faults
from ..backends._replay.jobs import remember_jobs
from ..backends._replay.python import PythonReplayer
from ..backends._torch.internals import is_zero_tensor
from ..backends.base import Backend, CallKey, Prepared, Replayer
from ..backends.job import Job
from .call import Call, Checked, Op

# The compiled ones come first, as they miss quickly. Within each kind, the one that served last leads.
replays: tuple[Replayer, ...] = ()


def replayed(*call: Any) -> Any:
    """The results of a `CallKey`, or None if it must be validated."""
    if is_dynamo_compiling():  # it compiles this frame by itself, once it has given up on the caller's
        return None
    for replayer in replays:
        if (outputs := replayer.replay(*call)) is not None:
            if replayer is not replays[0]:
                _put_first(replayer)
            return outputs
    return None


def _put_first(replayer: Replayer) -> None:
    global replays
    latest_first = replayer, *(other for other in replays if other is not replayer)
    replays = tuple(sorted(latest_first, key=lambda own: isinstance(own, PythonReplayer)))


def run(op: Op, order: Any, activations: tuple[Any, ...], positions: Any, slots: Any, options: tuple[Any, ...]) -> Any:
    """Call it with grad mode off, or with no tensor that requires grad."""
    outputs = replayed(op, order, activations, positions, slots, options)
    if outputs is not None:
        return outputs
    call = Call(op, order, activations, positions, slots, named(options))
    return run_checked(call, op.validate(call))


def run_without_grad(call: Call) -> Any:
    with torch.no_grad():
        return run(*key_of(call))


def key_of(call: Call) -> CallKey:
    return call.op, call.order, call.activations, call.positions, call.slots, call.options


def run_checked(call: Call, checked: Checked) -> Any:
    check_access(tensors := checked.tensors(), checked.written)
    if any(is_zero_tensor(tensor) for tensor in tensors.values()):
        call = _with_zeros_in_memory(call)
        return run_checked(call, call.op.validate(call))
    outputs, device = checked.allocate(*call.activations), checked.grid.leader.device
    jobs = [_job_of(checked, outputs)] if checked.jobs is None else checked.jobs(*outputs)
    if call.explains:
        return resolve(call.order, device, jobs[-1] if jobs else None)
    if not jobs:
        check_order(call.order)  # `choose` does that for a job
    # All are chosen first, so that a refusal leaves every layer of a move as it was.
    backends = [load_backend(choose(call.order, device, job)) for job in jobs]
    is_settled = call.op.check_values is None or call.op.check_values(call, checked)
    if not jobs or not jobs[0].segments:
        return outputs
    _launch(backends, jobs)
    if is_settled and len(set(backends)) == 1 and not (checks_every_call() or is_traced()):
        remember(backends[0], key_of(call), Prepared(tuple(jobs), outputs, checked.allocate))
        if call.launches is not None:
            call.launches[-1] = backends[0], tuple(jobs)
    return outputs


def _job_of(checked: Checked, outputs: tuple[Any, ...]) -> Job:
    grid, rotation = checked.grid, checked.rotation
    if rotation is not None:
        check_int_positions(rotation, grid.batch, grid.sequence)
    segments = checked.segments(*outputs) if grid.batch * grid.sequence > 0 else []
    work = tuple(segment for segment in segments if segment.sinks and segment.heads * segment.width > 0)
    device, dtype = grid.leader.device, checked.dtype or grid.leader.dtype
    return Job(device, dtype, grid.batch, grid.sequence, work, rotation, checked.slots, checked.source_slots)


def _launch(backends: list[Backend], jobs: list[Job]) -> None:
    device = jobs[0].device
    is_on_host = faults.checked_on_host(device)
    if not is_on_host:
        raise_earlier_faults(device)
    elif not jobs[0].is_move:  # a move's `check_values` has done this, with the caller's names
        check_on_host(jobs[0])
    for backend, job in zip(backends, jobs, strict=True):
        backend.run(job)
    if not is_on_host:
        check_after_call(device)


def remember(backend: Backend, call: CallKey, prepared: Prepared) -> None:
    if replayer := backend.remember(call, prepared) or remember_jobs(backend, call, prepared, may_replay):
        _put_first(replayer)


def remember_route(call: CallKey, route: Callable[..., Any]) -> None:
    """Calls like this one will return `route(activations, positions, options)`. Any backend can hold such a plan."""
    if replays and not is_traced():
        replays[0].remember_route(*call, route)


def _with_zeros_in_memory(call: Call) -> Call:
    def filled(value: Any) -> Any:
        is_zero = isinstance(value, torch.Tensor) and is_zero_tensor(value)
        return torch.zeros(value.shape, dtype=value.dtype, device=value.device) if is_zero else value

    options = from_flat({name: filled(value) for name, value in flat(call.options).items()})
    activations = tuple(map(filled, call.activations))
    return Call(call.op, call.order, activations, filled(call.positions), filled(call.slots), options, call.explains)
