"""Norms across heads that lie on several ranks. The ranks add up each token's moments, and each norms its own heads.

A kernel cannot wait for other ranks, so such a norm runs in PyTorch ops, and only the rotation in a kernel.
"""

from __future__ import annotations  # torch 2.9 cannot compile a `|` in the signature of an inner function

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate

from .._base.options import changed
from .._base.tracing import needs_grad
from .._ops.call import Call
from ..backends._reference.hadamard import transformed
from ..backends.base import Outputs
from ..backends.job import ABSENT, Norm, arithmetic_dtype
from . import copies


class SplitNorm(NamedTuple):
    norm: Norm
    weight: Tensor | None  # this rank's: for one head, or [its heads, width]. So is the bias
    bias: Tensor | None
    head_axis: int
    channels: int  # of a token, on all ranks
    is_split: tuple[bool, ...]  # for each dimension of the mesh, whether it splits the heads


def run(mesh: Any, norms: dict[int, SplitNorm], call: Call, apply: Callable[[Call], Any]) -> Outputs:
    """For a local call that lacks these norms, which are by their tensors' places. Each result is rounded once."""
    checked, given, options = call.op.validate(call), call.activations[:2], call.options
    assert checked.rotation is not None
    size = checked.rotation.hadamard
    bare = changed(copies.without_writes(call, checked).options, {"q_factor": None, "hadamard": None})

    def rotate(tensors: Sequence[Any]) -> list[Any]:
        return list(apply(Call(call.op, call.order, tuple(tensors), call.positions, None, bare)))

    def spread(tensors: Sequence[Any], is_now: bool) -> list[Any]:
        return [it if it is None or not is_now else transformed(it, size) for it in tensors]

    wide = [None if heads is None else heads.to(arithmetic_dtype(heads.dtype)) for heads in given]
    wide = spread(wide, checked.rotation.hadamard_first)
    late = [place for place, split in norms.items() if split.norm.after_rotation]
    results = rotate(wide) if late else wide
    normed = _normalized(mesh, norms, {place: (results if place in late else wide)[place] for place in norms})
    if len(late) < len(norms):
        results = rotate([normed.get(place, heads) for place, heads in enumerate(wide)])
    results = [normed[place] if place in late else result for place, result in enumerate(results)]
    if options.q_factor is not None:
        factor, axes = checked.grid.factor(options.q_factor).index_view()[..., None, None], checked.operands["q"].axes
        results[0] = results[0] * (factor[0] if axes[0] == ABSENT else factor.movedim((0, 1, 2), axes))
    return copies.written(call, checked, spread(results, checked.rotation.hadamard_last))


def _normalized(mesh: Any, norms: dict[int, SplitNorm], inputs: dict[int, Any]) -> dict[int, Tensor]:
    """Tensors whose heads are split alike share an all-reduce."""
    results = {}
    for place, split in norms.items():
        if place not in results:
            alike = [other for other in norms if norms[other].is_split == split.is_split]
            sums = [part for other in alike for part in _sums(inputs[other], norms[other])]
            totals = list(_summed_over_ranks(torch.stack(sums), mesh, split.is_split).unbind())
            for other in alike:
                own = [totals.pop(0) for _ in range(1 + norms[other].norm.centered)]
                results[other] = _with_moments(inputs[other], norms[other], *own)
    return results


def _sums(heads: Tensor, split: SplitNorm) -> list[Tensor]:
    """Of each token's squares, and for a LayerNorm of its values."""
    axes, count = (split.head_axis, -1), heads.shape[split.head_axis] * heads.shape[-1]
    if not split.norm.centered:
        return [heads.square().sum(axes, keepdim=True)]
    # A variance from two raw sums would cancel in fp32, so each rank centres its part, and the rest is in fp64.
    mean = heads.sum(axes, keepdim=True) / max(count, 1)
    spread = (heads - mean).square().sum(axes, keepdim=True)
    return [spread.double() + count * mean.double().square(), count * mean.double()]


def _summed_over_ranks(sums: Tensor, mesh: Any, is_split: tuple[bool, ...]) -> Tensor:
    """Each rank uses the total for its own heads, so the gradient is summed in the same way."""
    parts = [Partial() if splits else Replicate() for splits in is_split]
    total = DTensor.from_local(sums.detach(), mesh, parts, run_check=False).full_tensor()
    if not needs_grad([sums]):
        return total
    # torch 2.9 does not sum the gradient of a partial tensor, so the total passes for a replica of each rank's sums.
    replica = DTensor.from_local(total + (sums - sums.detach()), mesh, [Replicate()] * len(parts), run_check=False)
    return replica.to_local(grad_placements=parts)


def _with_moments(heads: Tensor, split: SplitNorm, squares: Tensor, values: Tensor | None = None) -> Tensor:
    variance = squares / split.channels
    if values is not None:
        mean = values / split.channels
        heads, variance = heads - mean.to(heads.dtype), (variance - mean.square()).clamp(min=0)
    result = heads * (variance + split.norm.eps).rsqrt().to(heads.dtype)
    if split.weight is not None:
        result = result * (_along_heads(split.weight, heads, split.head_axis) + split.norm.weight_offset)
    return result if split.bias is None else result + _along_heads(split.bias, heads, split.head_axis)


def _along_heads(parameter: Tensor, heads: Tensor, head_axis: int) -> Tensor:
    shape = [1] * (heads.ndim - 1) + [heads.shape[-1]]
    shape[head_axis] = parameter.shape[0] if parameter.ndim == 2 else 1
    return parameter.reshape(shape).to(heads.dtype)
