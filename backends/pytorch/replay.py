"""Repeats a small rotation on the CPU without validating it again, in as few PyTorch ops as it can.

At a few tokens, each op and each check costs more than all the arithmetic.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..base import Call, Outputs, Prepared, Replay
from ..job import Job, Operand, Rotation, arithmetic_dtype

_MAX_SIGNATURES = 256
_MAX_ELEMENTS = 2**19  # more would not stay in the CPU's caches
_TENSORS = frozenset((Tensor, torch.nn.Parameter))
_SCALARS = frozenset((type(None), type(...), bool, int, str))

# Takes q, k, the positions, cos and sin. Returns None, having written nothing, if a position needs a closer look.
_Shortcut = Callable[..., Outputs | None]
_shortcuts: dict[tuple[object, ...], _Shortcut] = {}


def remember(call: Call, prepared: Prepared) -> Replay | None:
    job = prepared.job
    if job.rotation is None or not _is_small_rotation(job, job.rotation) or len(call.activations) != 2:
        return None
    if len(job.segments) != sum(tensor is not None for tensor in call.activations):
        return None
    if (signature := _signature(*call)) is None:
        return None
    if len(_shortcuts) >= _MAX_SIGNATURES:
        _shortcuts.clear()
    _shortcuts[signature] = _shortcut(job, job.rotation, prepared.allocate)
    return replay


def replay(op: object, order: object, activations: Any, positions: Any, slots: object, settings: Any) -> Outputs | None:
    shortcut = _shortcuts.get(_signature(op, order, activations, positions, slots, settings) or ())
    return None if shortcut is None else shortcut(*activations, positions, settings[0], settings[1])


def _is_small_rotation(job: Job, rotation: Rotation) -> bool:
    batch_dim, sequence_dim, _ = job.segments[0].source.axes
    return (
        job.slots is None
        and rotation.axis_masks is None
        and not rotation.reorders
        and rotation.cos.dtype != torch.float64
        and batch_dim < sequence_dim
        and all(segment.norm is None for segment in job.segments)
        and job.batch * job.sequence * sum(it.heads * it.width for it in job.segments) <= _MAX_ELEMENTS
    )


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


def _shortcut(job: Job, rotation: Rotation, allocate: Callable[..., Outputs]) -> _Shortcut:
    """It holds no tensor of the call."""
    first, dtype = job.segments[0], arithmetic_dtype(job.dtype)
    (_, sequence_dim, head_dim), dims = first.source.axes, first.source.tensor.ndim
    heads, sequence, rows = [segment.heads for segment in job.segments], job.sequence, rotation.rows
    offset, width, in_place = first.rotary_offset or 0, rotation.width, first.in_place
    is_partial = any(segment.width != width for segment in job.segments)

    # A pair's two channels get an axis of their own, and the angles broadcast along it and the heads.
    pair_dim = -1 if rotation.reads_interleaved else -2
    pair_shape, angle_shape = (
        ((width // 2, 2), (width // 2, 1)) if pair_dim == -1 else ((2, width // 2), (1, width // 2))
    )
    split_shape = [sum(heads) if dim == head_dim else size for dim, size in enumerate(first.source.tensor.shape[:-1])]
    split_shape += pair_shape
    angles_shape = [sequence if dim == sequence_dim else -1 if dim == 0 else 1 for dim in range(dims - 1)]
    angles_shape += angle_shape
    signs = torch.tensor([1, -1] if rotation.negates_sin else [-1, 1], dtype=dtype, device="cpu")
    signs = signs if pair_dim == -1 else signs.view(2, 1)
    is_indexed = isinstance(rotation.positions, Operand)
    is_one_row = rotation.cos.ndim == 2 and (rotation.positions.token_count if is_indexed else sequence) == 1  # type: ignore[union-attr]

    def angles(positions: Any, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor] | None:
        if is_indexed and not is_one_row:
            try:
                cos, sin = torch.embedding(cos, positions), torch.embedding(sin, positions)
            except IndexError:
                return None
        else:
            start = positions.item() if is_indexed else positions if type(positions) is int else 0
            if not 0 <= start <= rows - (1 if is_one_row else sequence):
                return None
            if is_one_row:
                return (cos[start], sin[start]) if pair_dim == -2 else (cos[start, :, None], sin[start, :, None])
            if rows != sequence:
                cos, sin = cos.narrow(-2, start, sequence), sin.narrow(-2, start, sequence)
        return cos.view(angles_shape), sin.view(angles_shape)

    def run(q: Tensor, k: Tensor | None, positions: Any, cos: Tensor, sin: Tensor) -> Outputs | None:
        if (found := angles(positions, cos, sin)) is None:
            return None
        outputs: Any = allocate(q, k)
        sources = [q] if k is None else [q, k]
        targets = outputs[: len(sources)]
        if is_partial:
            targets = targets if in_place else [it.copy_(source) for it, source in zip(targets, sources, strict=True)]
            sources = targets = [it.narrow(-1, offset, width) for it in targets]
        channels = torch.cat(sources, head_dim).to(dtype).contiguous()
        pairs = channels.view(split_shape)
        crossed = pairs.flip(pair_dim).mul_(found[1] * signs)
        pairs.mul_(found[0]).add_(crossed)
        for target, rotated in zip(targets, channels.split_with_sizes(heads, head_dim), strict=True):
            target.copy_(rotated)
        return outputs  # type: ignore[no-any-return]

    return run
