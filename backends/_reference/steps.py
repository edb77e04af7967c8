"""What a segment computes, in tensor ops that autograd and the compilers can follow."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import features
from ..job import Rotation, Segment, arithmetic_dtype
from .hadamard import transformed
from .norm import Norms

SERVES = features.COMMON | {"float64 tensors", "float64 caches", "float64 outputs"}
SERVES |= {"tensor subclasses", "lazily negated views"}

# Rotates the rotating channels of each segment, by the transposed rotation if the flag is set. It gets them all at
# once, as a vendor's op takes q and k together.
Rotate = Callable[[list[Tensor], bool], list[Tensor]]


class Result(NamedTuple):
    """A segment's heads, not yet rounded, as runs of adjacent channels. Each is [batch, sequence, head, channel]."""

    runs: list[Tensor]
    parameter_gradients: Sequence[Tensor] = ()


def no_rotation(runs: list[Tensor], transposed: bool) -> list[Tensor]:
    return runs


def compute(
    segments: Sequence[Segment], rotation: Rotation | None, rotate: Rotate, norms: Norms | None = None
) -> list[Result]:
    """Each segment's norm, or its backward pass, comes on one side of the rotation."""
    norms = norms or Norms()
    results = [Result([begun(segment, rotation, _read(segment))]) for segment in segments]
    for place, segment in enumerate(segments):
        if norm_comes_first(segment):
            results[place] = _apply_norm(segment, results[place], rotation, rotate, norms)
    runs = [split(segment, results[place].runs[0], rotation) for place, segment in enumerate(segments)]
    if rotating := [parts for parts in runs if len(parts) == 3]:
        for parts, rotated in zip(rotating, rotate([parts[1] for parts in rotating], False), strict=True):
            parts[1] = rotated
    for place, segment in enumerate(segments):
        result = Result(runs[place], results[place].parameter_gradients)
        if not norm_comes_first(segment):
            result = _apply_norm(segment, result, rotation, rotate, norms)
        results[place] = Result(finished(segment, rotation, result.runs), result.parameter_gradients)
    return results


def begun(segment: Segment, rotation: Rotation | None, heads: Tensor) -> Tensor:
    """The steps before the norm and the rotation."""
    if rotation is not None and rotation.hadamard_first and segment.rotary_offset is not None:
        heads = transformed(heads, rotation.hadamard)
    return heads if segment.norm_gradient is None else _times_factor(segment, heads)


def finished(segment: Segment, rotation: Rotation | None, runs: list[Tensor]) -> list[Tensor]:
    """The steps after them."""
    if segment.norm_gradient is None:
        runs = [_times_factor(segment, run) for run in runs]
    if rotation is not None and rotation.hadamard_last and segment.rotary_offset is not None:
        return [transformed(joined(runs), rotation.hadamard)]
    return runs


def _times_factor(segment: Segment, heads: Tensor) -> Tensor:
    return heads if segment.factor is None else heads * segment.factor.index_view()[..., None, None]


def _read(segment: Segment) -> Tensor:
    source = segment.source
    heads = source.operand.view(segment.width - source.front_width)
    if source.front is not None:
        return joined([source.front.view(source.front_width), heads])
    return heads.sum(2, keepdim=True, dtype=arithmetic_dtype(heads.dtype)) if source.sums_heads else heads


def norm_comes_first(segment: Segment) -> bool:
    """A backward pass takes the forward pass's steps in reverse."""
    return segment.norm is not None and segment.norm.after_rotation == (segment.norm_gradient is not None)


def _apply_norm(segment: Segment, result: Result, rotation: Rotation | None, rotate: Rotate, norms: Norms) -> Result:
    if (norm := segment.norm) is None:
        return result
    if segment.norm_gradient is None:
        return Result([norms.normalized(joined(result.runs), norm)])
    inputs = [segment.norm_gradient.input.view(segment.width)]
    if rotation is not None and rotation.hadamard_last:
        inputs = [transformed(inputs[0], rotation.hadamard)]
    if norm.after_rotation:
        inputs = split(segment, inputs[0], rotation)
        inputs[1] = rotate([inputs[1]], True)[0]
    gradient, sums = norms.gradients(joined(result.runs), joined(inputs), norm)
    return Result([gradient], sums)


def split(segment: Segment, heads: Tensor, rotation: Rotation | None) -> list[Tensor]:
    """The channels before, within and after the rotation; or all of them, if none rotates."""
    if (offset := segment.rotary_offset) is None or rotation is None:
        return [heads]
    return list(heads.split([offset, rotation.width, segment.width - offset - rotation.width], dim=3))


def joined(runs: list[Tensor]) -> Tensor:
    """The runs side by side, in the widest of their dtypes."""
    if len(runs) == 1:
        return runs[0]
    if runs[0].is_cpu and torch.is_autocast_enabled("cpu"):  # there, cat refuses the other 16-bit dtype
        with torch.autocast("cpu", enabled=False):
            return torch.cat(runs, dim=3)
    return torch.cat(runs, dim=3)
