"""Repeats a small rotation on the CPU without validating it again, which costs more than all its arithmetic."""

import itertools
import operator
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._support.memory import bytes_held, bytes_needed
from .._support.torch_internals import PLAIN_TENSORS, included_dispatch_keys
from ..base import CallKey, Outputs, Prepared, Replay
from ..job import StoredAngles
from . import shortcut

_MAX_SIGNATURES = 256
_SCALARS = frozenset((type(None), type(...), bool, int, str))


class _ReplayPlan(NamedTuple):
    run: shortcut.Shortcut
    bytes_needed: list[int]  # by each of the call's tensors
    cos_and_sin: Callable[[list[Tensor]], tuple[Tensor, Tensor]]  # picks them from the call's tensors
    distances: list[int | None] | None  # for a call in place, which is valid only if no tensors overlap


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.plans: dict[tuple[object, ...], _ReplayPlan] = {}
        self.workspace: Tensor | None = None


_state = _ThreadState()


def remember(call: CallKey, prepared: Prepared) -> Replay | None:
    job, activations = prepared.job, call[2]
    if job.rotation is None or not shortcut.fits(job, job.rotation) or len(activations) != 2:
        return None
    angles = job.rotation.angles
    if not isinstance(angles, StoredAngles) or len(job.segments) != sum(it is not None for it in activations):
        return None
    signature, tensors = _signature(*call)
    places = [id(tensor) for tensor in tensors]
    planes = id(angles.cos), id(angles.sin)
    if not signature or any(places.count(plane) != 1 for plane in planes):  # one object now may be two next time
        return None
    if len(_state.plans) >= _MAX_SIGNATURES:
        _state.plans.clear()
    if _state.workspace is None:
        _state.workspace = shortcut.new_workspace()
    _state.plans[signature] = _ReplayPlan(
        shortcut.make(job, job.rotation, prepared.allocate, _state.workspace),
        [bytes_needed(tensor) for tensor in tensors],
        operator.itemgetter(places.index(planes[0]), places.index(planes[1])),
        _distances(tensors) if job.segments[0].in_place else None,
    )
    return replay


def replay(op: object, order: object, activations: Any, positions: Any, slots: object, options: Any) -> Outputs | None:
    signature, tensors = _signature(op, order, activations, positions, slots, options)
    plan = _state.plans.get(signature)
    if plan is None or any(map(operator.lt, map(bytes_held, tensors), plan.bytes_needed)):
        return None
    if plan.distances is not None and plan.distances != _distances(tensors):
        return None
    return plan.run(*activations, positions, *plan.cos_and_sin(tensors))


def _signature(
    op: object, order: object, activations: Any, positions: Any, slots: object, options: Any
) -> tuple[tuple[object, ...], list[Tensor]]:
    """All that validation looks at but an int position, as in `signature.h`, and the call's tensors.

    Both are empty for a call of a kind that is never remembered.
    """
    if slots is not None or torch.is_autocast_enabled("cpu"):
        return (), []
    # Tracers and function transforms show in the thread's dispatch keys, and so does inference mode.
    words: list[object] = [op, included_dispatch_keys(), torch.is_grad_enabled()]
    values: list[Any] = [*activations, 0 if type(positions) is int else positions, order, options]
    tensors = []
    try:
        for value in values:
            if (kind := type(value)) in _SCALARS:
                words += kind, value
            elif kind in PLAIN_TENSORS and value.is_cpu:
                words += value.dtype, value.shape, value.stride(), value.requires_grad, value.is_inference()
                tensors.append(value)
            elif isinstance(value, tuple):
                length = len(value)
                while length and value[length - 1] is None:  # a group may leave out its trailing Nones
                    length -= 1
                words += tuple, length
                values += value[:length]
            else:
                return (), []
    except RuntimeError:  # a tensor without strides
        return (), []
    return tuple(words), tensors


def _distances(tensors: list[Tensor]) -> list[int | None]:
    """Whether two tensors overlap depends on their addresses only where their buffers meet."""
    spans = [(it.data_ptr(), (storage := it.untyped_storage()).data_ptr() + storage.nbytes()) for it in tensors]
    return [b - a if a < b_end and b < a_end else None for (a, a_end), (b, b_end) in itertools.combinations(spans, 2)]
