"""Repeats a small rotation on the CPU without validating it again, which costs more than all its arithmetic."""

import itertools
import operator
import threading
from typing import Any

import torch
from torch import Tensor

from ..base import Call, Outputs, Prepared, Replay
from ..memory import bytes_held, bytes_needed
from . import shortcut

_MAX_SIGNATURES = 256
_TENSORS = frozenset((Tensor, torch.nn.Parameter))
_SCALARS = frozenset((type(None), type(...), bool, int, str))


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.shortcuts: dict[tuple[object, ...], tuple[shortcut.Shortcut, list[int]]] = {}  # with `bytes_needed`
        self.workspace: Tensor | None = None


_state = _ThreadState()


def remember(call: Call, prepared: Prepared) -> Replay | None:
    job = prepared.job
    if job.rotation is None or not shortcut.fits(job, job.rotation) or len(call.activations) != 2:
        return None
    if len(job.segments) != sum(tensor is not None for tensor in call.activations):
        return None
    signature, tensors = _signature(*call)
    if not signature:
        return None
    if len(_state.shortcuts) >= _MAX_SIGNATURES:
        _state.shortcuts.clear()
    if _state.workspace is None:
        _state.workspace = shortcut.new_workspace()
    run = shortcut.make(job, job.rotation, prepared.allocate, _state.workspace)
    _state.shortcuts[signature] = run, [bytes_needed(tensor) for tensor in tensors]
    return replay


def replay(op: object, order: object, activations: Any, positions: Any, slots: object, settings: Any) -> Outputs | None:
    signature, tensors = _signature(op, order, activations, positions, slots, settings)
    run, needed = _state.shortcuts.get(signature, (None, ()))
    if run is None or any(map(operator.lt, map(bytes_held, tensors), needed)):
        return None
    return run(*activations, positions, settings[0], settings[1])


def _signature(
    op: object, order: object, activations: Any, positions: Any, slots: object, settings: Any
) -> tuple[tuple[object, ...], list[Tensor]]:
    """All that validation looks at but an int position, as in `csrc/signature.h`, and the call's tensors.

    Both are empty for a call of a kind that is never remembered.
    """
    # Tracers and function transforms show in the thread's dispatch keys, and so does inference mode.
    modes = torch._C._dispatch_tls_local_include_set().raw_repr(), torch.is_grad_enabled()
    if slots is not None or torch.is_autocast_enabled("cpu"):
        return (), []
    words: list[object] = [op, modes]
    values: tuple[Any, ...] = *activations, 0 if type(positions) is int else positions, order, *settings
    tensors = []
    try:
        for value in values:
            if (kind := type(value)) in _SCALARS:
                words += kind, value
            elif kind in _TENSORS and value.is_cpu:
                words += value.dtype, value.shape, value.stride(), value.requires_grad, value.is_inference()
                tensors.append(value)
            else:
                return (), []
        words += _distances(tensors) if settings[6] else ()
    except RuntimeError:  # a tensor without strides or memory
        return (), []
    return tuple(words), tensors


def _distances(tensors: list[Tensor]) -> list[int | None]:
    """Whether two tensors overlap depends on their addresses only where their buffers meet."""
    spans = [(it.data_ptr(), (storage := it.untyped_storage()).data_ptr() + storage.nbytes()) for it in tensors]
    return [b - a if a < b_end and b < a_end else None for (a, a_end), (b, b_end) in itertools.combinations(spans, 2)]
