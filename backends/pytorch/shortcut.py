"""A small rotation on the CPU in as few PyTorch ops as it can take, with the usual path's bits.

At a few tokens, making a view or a tensor costs as much as an op's arithmetic. So the work is done
in a workspace, whose views are made once for each kind of call.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._reference.angles import split_pairs
from ..base import Outputs
from ..features import FP32_OR_NARROWER, INDICES, features_of, in_dtypes
from ..job import ABSENT, ROWS, Job, Operand, Rotation, StoredAngles

_SERVES = in_dtypes("tensors", (*FP32_OR_NARROWER, *INDICES))
_SERVES |= {"Job.rotation", "Segment.rotary_offset", "StoredAngles.axes", "lazily negated views"}
_MAX_ELEMENTS = 2**19  # more would not stay in the CPU's caches

# Takes q, k, the positions, cos and sin. Returns None, having written nothing, if a position needs a closer look.
Shortcut = Callable[..., Outputs | None]


def fits(job: Job, rotation: Rotation) -> bool:
    batch_dim, sequence_dim, _ = job.segments[0].source.operand.axes
    return (
        features_of(job) <= _SERVES
        and not rotation.reorders
        and _has_axes(rotation, ROWS, (0, 1, ABSENT))
        and batch_dim < sequence_dim
        and job.batch * job.sequence * sum(it.heads * it.width for it in job.segments) <= _MAX_ELEMENTS
    )


def _has_axes(rotation: Rotation, *choices: tuple[int, int, int]) -> bool:
    return isinstance(rotation.angles, StoredAngles) and rotation.angles.axes in choices


def new_workspace() -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(2 * _MAX_ELEMENTS, dtype=torch.float32, device="cpu")


def make(job: Job, rotation: Rotation, allocate: Callable[..., Outputs], workspace: Tensor) -> Shortcut:
    """The result holds no tensor of the call. Shortcuts that share a workspace must not run at once."""
    first, angles = job.segments[0], _angle_reader(job, rotation)
    offset, width, in_place = first.rotary_offset or 0, rotation.width, first.in_place
    is_partial = any(segment.width != width for segment in job.segments)
    parts, x, y, x_sin, y_sin = _workspace_views(job, rotation, workspace)
    finish_x, finish_y = (x.add_, y.sub_) if rotation.negates_sin else (x.sub_, y.add_)

    def run(q: Tensor, k: Tensor | None, positions: Any, cos: Tensor, sin: Tensor) -> Outputs | None:
        if (found := angles(positions, cos, sin)) is None:
            return None
        cos, sin = found
        outputs: Any = allocate(q, k)
        sources, targets = ([q], outputs[:1]) if k is None else ([q, k], outputs)
        if is_partial:
            targets = targets if in_place else [it.copy_(source) for it, source in zip(targets, sources, strict=True)]
            sources = targets = [it.narrow(-1, offset, width) for it in targets]
        for part, source in zip(parts, sources, strict=True):
            part.copy_(source)
        torch.mul(x, sin, out=x_sin)
        torch.mul(y, sin, out=y_sin)
        x.mul_(cos)
        y.mul_(cos)
        finish_x(y_sin)
        finish_y(x_sin)
        for part, target in zip(parts, targets, strict=True):
            target.copy_(part)
        return outputs  # type: ignore[no-any-return]

    return run


def _workspace_views(job: Job, rotation: Rotation, workspace: Tensor) -> tuple[Any, ...]:
    """q's and k's parts of the rotating channels, each pair's two channels, and room for their products with sin."""
    source, heads = job.segments[0].source.operand, [segment.heads for segment in job.segments]
    head_dim = source.axes[2]
    shape = [sum(heads) if dim == head_dim else size for dim, size in enumerate(source.tensor.shape[:-1])]
    channels, products = workspace[: 2 * math.prod(shape) * rotation.width].view(2, -1)
    channels, products = channels.view(*shape, -1), products.view(2, *shape, -1)
    return channels.split_with_sizes(heads, head_dim), *split_pairs(channels, rotation.reads_interleaved), *products


def _angle_reader(job: Job, rotation: Rotation) -> Callable[[Any, Tensor, Tensor], tuple[Tensor, Tensor] | None]:
    """Gives the tokens' cos and sin, which broadcast along the heads; or None if a position needs a closer look."""
    source, sequence, rows = job.segments[0].source.operand, job.sequence, rotation.rows
    shape = [sequence if dim == source.axes[1] else -1 if dim == 0 else 1 for dim in range(source.tensor.ndim - 1)]
    shape.append(rotation.width // 2)
    is_indexed = isinstance(rotation.positions, Operand)
    position_count = rotation.positions.token_count if isinstance(rotation.positions, Operand) else sequence
    is_one_row = _has_axes(rotation, ROWS) and position_count == 1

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
                return cos[start], sin[start]
            if rows != sequence:
                cos, sin = cos.narrow(-2, start, sequence), sin.narrow(-2, start, sequence)
        return cos.view(shape), sin.view(shape)

    return angles
