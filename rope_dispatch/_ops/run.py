"""Runs a call on real tensors, unseen by autograd and the compiler."""

from typing import Any, NamedTuple

import torch

from .._base.access import check_access
from .._base.options import flat, from_flat
from .._base.tracing import is_traced
from .._dispatch import choose, resolve
from .._dispatch.bad_indices import (
    check_after_call,
    check_int_positions,
    check_on_host,
    checks_every_call,
    raise_earlier_faults,
)
from .._dispatch.registry import load_backend
from ..backends import faults
from ..backends._torch.internals import is_zero_tensor
from ..backends.base import Prepared, Replay
from ..backends.job import Job
from .call import Call, Checked
from .rotary import judge_columns

# Each runs a call that needs no new validation, or returns None. Calls made under a tracer are never cached.
# The one that served last comes first.
replays: tuple[Replay, ...] = ()


class DryRun(NamedTuple):
    """Passed as an op's `backend`, it makes the op return its resolution instead of running."""

    order: object


def replayed(call: Call) -> Any:
    """The call's results, or None if it must be validated."""
    for replay in replays:
        if (outputs := replay(*call)) is not None:
            _put_first(replay)
            return outputs
    return None


def _put_first(replay: Replay) -> None:
    global replays
    if not replays or replays[0] is not replay:
        replays = replay, *(other for other in replays if other is not replay)


def run(call: Call) -> Any:
    outputs = replayed(call)
    return run_checked(call, call.op.validate(call)) if outputs is None else outputs


def run_checked(call: Call, checked: Checked) -> Any:
    check_access(tensors := checked.tensors(), checked.written)
    if any(is_zero_tensor(tensor) for tensor in tensors.values()):
        return run(_with_zeros_in_memory(call))
    prepared = _prepare(call, checked)
    job = prepared.job
    if isinstance(call.order, DryRun):
        return resolve(call.order.order, job.device, job)
    backend = load_backend(choose(call.order, job.device, job))
    if not job.segments:
        return prepared.outputs
    is_settled = judge_columns(call, checked)
    if faults.checked_on_host(job.device):
        check_on_host(job)
        backend.run(job)
    else:
        raise_earlier_faults(job.device)
        backend.run(job)
        check_after_call(job.device)
    # Without slots, a signature cannot tell whether the tokens of an append are packed.
    is_replayable = not (checks_every_call() or is_traced() or (call.op.has_cache and call.slots is None))
    if is_settled and is_replayable and (replay := backend.remember(call, prepared)):
        _put_first(replay)
    return prepared.outputs


def _with_zeros_in_memory(call: Call) -> Call:
    def filled(value: Any) -> Any:
        is_zero = isinstance(value, torch.Tensor) and is_zero_tensor(value)
        return torch.zeros(value.shape, dtype=value.dtype, device=value.device) if is_zero else value

    options = from_flat({name: filled(value) for name, value in flat(call.options).items()})
    activations = tuple(map(filled, call.activations))
    return Call(call.op, call.order, activations, filled(call.positions), filled(call.slots), options)


def _prepare(call: Call, checked: Checked) -> Prepared:
    grid, rotation = checked.grid, checked.rotation
    if rotation is not None:
        check_int_positions(rotation, grid.batch, grid.sequence)
    outputs = checked.allocate(*call.activations)
    has_tokens = grid.batch * grid.sequence > 0
    work = tuple(it for it in checked.segments(*outputs) if has_tokens and it.sinks and it.heads * it.width > 0)
    device, dtype = grid.leader.device, checked.dtype or grid.leader.dtype
    job = Job(device, dtype, grid.batch, grid.sequence, work, rotation, checked.slots, checked.source_slots)
    return Prepared(job, outputs, checked.allocate)


def run_without_grad(call: Call) -> Any:
    with torch.no_grad():
        return run(call)
