"""Repeats a small rotation on the CPU without validating it again, which costs more than all its arithmetic."""

import itertools
import threading
from typing import Any

import torch
from torch import Tensor

from ..base import Call, Outputs, Prepared, Replay
from . import shortcut

_MAX_SIGNATURES = 256
_TENSORS = frozenset((Tensor, torch.nn.Parameter))
_SCALARS = frozenset((type(None), type(...), bool, int, str))


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.shortcuts: dict[tuple[object, ...], shortcut.Shortcut] = {}
        self.workspace: Tensor | None = None


_state = _ThreadState()


def remember(call: Call, prepared: Prepared) -> Replay | None:
    job = prepared.job
    if job.rotation is None or not shortcut.fits(job, job.rotation) or len(call.activations) != 2:
        return None
    if len(job.segments) != sum(tensor is not None for tensor in call.activations):
        return None
    if (signature := _signature(*call)) is None:
        return None
    if len(_state.shortcuts) >= _MAX_SIGNATURES:
        _state.shortcuts.clear()
    if _state.workspace is None:
        _state.workspace = shortcut.new_workspace()
    _state.shortcuts[signature] = shortcut.make(job, job.rotation, prepared.allocate, _state.workspace)
    return replay


def replay(op: object, order: object, activations: Any, positions: Any, slots: object, settings: Any) -> Outputs | None:
    run = _state.shortcuts.get(_signature(op, order, activations, positions, slots, settings) or ())
    return None if run is None else run(*activations, positions, settings[0], settings[1])


def _signature(
    op: object, order: object, activations: Any, positions: Any, slots: object, settings: Any
) -> tuple[object, ...] | None:
    """All that validation looks at but an int position, as in `csrc/signature.h`. None if it cannot be told."""
    # Tracers and function transforms show in the thread's dispatch keys, and so does inference mode.
    modes = torch._C._dispatch_tls_local_include_set().raw_repr(), torch.is_grad_enabled()
    if slots is not None or torch.is_autocast_enabled("cpu"):
        return None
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
                return None
        words += _distances(tensors) if settings[6] else ()
    except RuntimeError:  # a tensor without strides or memory
        return None
    return tuple(words)


def _distances(tensors: list[Tensor]) -> list[int | None]:
    """Whether two tensors overlap depends on their addresses only where their buffers meet."""
    spans = [(it.data_ptr(), (storage := it.untyped_storage()).data_ptr() + storage.nbytes()) for it in tensors]
    return [b - a if a < b_end and b < a_end else None for (a, a_end), (b, b_end) in itertools.combinations(spans, 2)]
