"""What a segment computes, in tensor ops that autograd and the compilers can follow."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import features
from ..job import Norm, Segment, arithmetic_dtype

SERVES = features.COMMON | {"float64 tensors", "float64 caches", "tensor subclasses", "lazily negated views"}

# Rotates the rotating channels of each segment. It gets them all at once, as a vendor's op takes q and k together.
Rotate = Callable[[list[Tensor]], list[Tensor]]


class Result(NamedTuple):
    """A segment's heads, not yet rounded, as runs of adjacent channels. Each is [batch, sequence, head, channel]."""

    runs: list[Tensor]
    weight_gradient: Tensor | None = None


def compute(segments: Sequence[Segment], rotary_width: int, rotate: Rotate) -> list[Result]:
    runs = [_split(segment, _before_rotation(segment), rotary_width) for segment in segments]
    if rotating := [parts for parts in runs if len(parts) == 3]:
        for parts, rotated in zip(rotating, rotate([parts[1] for parts in rotating]), strict=True):
            parts[1] = rotated
    return [_after_rotation(segment, parts) for segment, parts in zip(segments, runs, strict=True)]


def _before_rotation(segment: Segment) -> Tensor:
    heads = segment.source.operand.view(segment.width)
    if segment.source.sums_heads:
        heads = heads.sum(2, keepdim=True, dtype=arithmetic_dtype(heads.dtype))
    if segment.norm is not None and segment.norm_gradient is None:
        unit, _, weight = _norm_factors(heads, segment.norm)
        heads = unit * weight
    return heads


def _split(segment: Segment, heads: Tensor, rotary_width: int) -> list[Tensor]:
    """The channels before, within and after the rotation; or all of them, if none rotates."""
    if (offset := segment.rotary_offset) is None:
        return [heads]
    return list(heads.split([offset, rotary_width, segment.width - offset - rotary_width], dim=3))


def _after_rotation(segment: Segment, runs: list[Tensor]) -> Result:
    if segment.norm is None or segment.norm_gradient is None:
        return Result(runs)
    unit, inverse_rms, weight = _norm_factors(segment.norm_gradient.input.view(segment.width), segment.norm)
    gradient = torch.cat([run.to(unit.dtype) for run in runs], dim=3)
    weighted = gradient * weight
    along_unit = (weighted * unit).mean(3, keepdim=True)
    return Result([inverse_rms * (weighted - unit * along_unit)], (gradient * unit).sum((0, 1, 2)))


def _norm_factors(heads: Tensor, norm: Norm) -> tuple[Tensor, Tensor, Tensor]:
    """The heads at unit mean square, the factor that made them so, and the weight."""
    heads = heads.to(arithmetic_dtype(heads.dtype))
    inverse_rms = (heads.square().mean(3, keepdim=True) + norm.eps).rsqrt()
    return heads * inverse_rms, inverse_rms, norm.weight.to(heads.dtype) + norm.weight_offset
