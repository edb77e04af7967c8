"""Rotates straight into a segment's output, in three launches that need neither a matrix nor a copy."""

import functools

import torch
from torch import Tensor

from .. import faults
from .._reference.angles import split_pairs
from .._reference.codes import LARGEST_CODES
from .._reference.indexing import are_plain, interlocked_view
from .._reference.steps import Rotate, joined, norm_comes_first
from .._torch.memory import joined_view
from ..job import Job, Operand, Rotation, Segment, arithmetic_dtype

_DEVICES = "cpu", "cuda"  # those whose ops are known to round into a strided `out`


def places_of(job: Job) -> dict[Segment, Tensor]:
    """The rotating channels of the output, for each segment that can be rotated into them."""
    rotation = job.rotation
    if rotation is None or rotation.reorders or rotation.is_by_channel or rotation.hadamard:
        return {}
    # The host's own ops would round through a copy anyway, and there no tape hides the time of these checks.
    if faults.checked_on_host(job.device) or job.device.type not in _DEVICES or not are_plain(*job.tensors()):
        return {}
    return {
        segment: output.operand.view(segment.width).narrow(3, segment.rotary_offset, rotation.width)
        for segment in job.segments
        if segment.rotary_offset is not None and (output := segment.output) and _ends_with_the_rotation(segment)
    }


def _ends_with_the_rotation(segment: Segment) -> bool:
    """Whether nothing needs its results before they are rounded, and each is for one head."""
    if segment.factor or segment.norm_gradient or (segment.norm and not norm_comes_first(segment)):
        return False
    dtype, *others = {sink.operand.tensor.dtype for sink in segment.sinks}
    return not others and dtype not in LARGEST_CODES and segment.source.operand.size(2) == segment.heads


def begin_rotations(
    job: Job, places: dict[Segment, Tensor], cos: Tensor, sin: Tensor, bad: Tensor | None
) -> dict[Segment, Rotate]:
    """What is left to do for each segment of `places`. Nothing is, if q and k could be rotated as one."""
    assert job.rotation is not None
    angles = _paired_angles(job.rotation, cos, sin, bad, arithmetic_dtype(job.dtype))
    rotate_into = functools.partial(_rotate_into, job.rotation, angles)
    if (both := _joined_place(places)) is None:
        return {segment: functools.partial(rotate_into, place) for segment, place in places.items()}
    rotate_into(both, [both], False)
    torch.autograd.graph.increment_version(list(places.values()))  # k was written through a view of q
    return {segment: functools.partial(_already_in, place) for segment, place in places.items()}


def _paired_angles(rotation: Rotation, cos: Tensor, sin: Tensor, bad: Tensor | None, dtype: torch.dtype) -> Tensor:
    """[batch or 1, sequence, heads or 1, 2, pairs]: cos and then sin. A bad token's are NaN."""
    both = joined_view(cos, sin) if isinstance(rotation.positions, Operand) else None  # gathered rows are ours to fill
    if both is None or not both.is_contiguous():
        both = joined([cos, sin])
    angles = torch.unflatten(both.to(dtype), 3, (2, -1))
    return angles if bad is None else angles.masked_fill_(bad.view(*bad.shape, 1, 1, 1), torch.nan)


def _joined_place(places: dict[Segment, Tensor]) -> Tensor | None:
    """One view of q and k, if they only rotate, in place, and are neighbours in one projection."""
    if len(places) != 2 or not all(segment.in_place and segment.norm is None for segment in places):
        return None
    q, k = (place.transpose(2, 3) for place in places.values())
    both = interlocked_view(q, k)
    return None if both is None else both.transpose(2, 3)


def _rotate_into(
    rotation: Rotation, angles: Tensor, place: Tensor, runs: list[Tensor], transposed: bool
) -> list[Tensor]:
    """The one run may be `place` itself: once x is overwritten, only its products are read."""
    (channels,) = runs
    order = -1 if rotation.negates_sin != transposed else 1  # to exchange x and y is to turn the other way
    x, y = split_pairs(channels.unsqueeze(3), rotation.reads_interleaved)[::order]
    new_x, new_y = split_pairs(place.unsqueeze(3), rotation.reads_interleaved)[::order]
    (cos, sin), (x_cos, x_sin) = angles.chunk(2, dim=3), (x * angles).chunk(2, dim=3)
    torch.addcmul(x_cos, y, sin, value=-1, out=new_x)
    torch.addcmul(x_sin, y, cos, out=new_y)
    return [place]


def _already_in(place: Tensor, runs: list[Tensor], transposed: bool) -> list[Tensor]:
    return [place]
