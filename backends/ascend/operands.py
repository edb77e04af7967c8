"""A job's angles and rotating channels, in the forms that the vendor's rotations take."""

import torch
from torch import Tensor

from .._reference.angles import for_both_channels
from .._reference.steps import norm_comes_first
from ..job import Job, Rotation, Segment
from .vendor import FROM_A2, Chip, concatenated


def pairs_adjacent(rotation: Rotation) -> bool:
    """Most of the ops do not reorder, so a style that does goes through them in the half style."""
    return rotation.reads_interleaved and rotation.writes_interleaved


class Operands:
    """For one run of a job, whose `dtype` is the one to rotate in.

    A bad token's angles are set to NaN. Before A2 arithmetic may saturate and lose NaN, so there its results are.
    """

    def __init__(self, job: Job, rotation: Rotation, cos: Tensor, sin: Tensor, bad: Tensor | None, chip: Chip) -> None:
        self.job, self.rotation, self.dtype, self._bad = job, rotation, job.dtype, bad
        self._keeps_nan = chip in FROM_A2
        self._cos, self._sin = cos, -sin if rotation.negates_sin else sin
        self._full_width: Tensor | None = None
        rotating = [segment for segment in job.segments if segment.rotary_offset is not None]
        # For each rotating segment: its channels in the output, if an op may work there, and whether the run that it
        # brings is a norm's result, which nothing else reads.
        self.places = [self._place(segment) for segment in rotating]
        self.are_scratch = [norm_comes_first(segment) for segment in rotating]

    def _place(self, segment: Segment) -> Tensor | None:
        output, source = segment.output, segment.source.operand
        if output is None or output.operand.tensor.dtype != self.dtype or self.rotation.reorders:
            return None
        if source.size(2) != segment.heads:  # one head is rotated, and then copied to all
            return None
        return output.operand.view(segment.width).narrow(3, segment.rotary_offset or 0, self.rotation.width)

    def full_width(self, dtype: torch.dtype) -> Tensor:
        """[2, batch, sequence, 1, rotary_dim]: cos and sin, with a column for each channel of the result."""
        if self._full_width is None:
            rotation, is_adjacent = self.rotation, pairs_adjacent(self.rotation)
            dim, pair_shape = (-1, (rotation.width // 2, 2)) if is_adjacent else (-2, (2, rotation.width // 2))
            if not rotation.is_by_channel:
                planes = [plane.unsqueeze(dim) for plane in (self._cos, self._sin)]
            elif rotation.negates_sin or rotation.writes_interleaved != is_adjacent:
                planes = [torch.stack(both, dim) for both in for_both_channels(rotation, self._cos, self._sin)]
            else:
                planes = [plane.unflatten(3, pair_shape) for plane in (self._cos, self._sin)]
            planes = [plane.expand(1, self.job.batch, self.job.sequence, 1, *pair_shape) for plane in planes]
            self._full_width = self._as_angles(concatenated(planes, 0, dtype).flatten(4))
        return self._full_width

    def cos_then_sin(self) -> Tensor:
        """[tokens, rotary_dim]."""
        planes = [plane.expand(self.job.batch, self.job.sequence, 1, -1) for plane in (self._cos, self._sin)]
        return self._as_angles(concatenated(planes, 3, self.dtype)).flatten(0, 2)

    def as_complex(self) -> Tensor:
        """A view, for angles whose every sin follows its cos in memory. It has no NaN for a bad token."""
        return torch.view_as_complex(self._cos.as_strided((*self._cos.shape, 2), (*self._cos.stride(), 1)))

    def _as_angles(self, planes: Tensor) -> Tensor:
        return self.spoiled(planes) if self._keeps_nan else planes

    def with_nan(self, result: Tensor) -> Tensor:
        """For a result of these angles."""
        return result if self._keeps_nan else self.spoiled(result)

    def spoiled(self, values: Tensor) -> Tensor:
        """Sets the bad tokens of [..., batch, sequence, head, channel] to NaN."""
        return values if self._bad is None else values.masked_fill_(self._bad[..., None, None], torch.nan)

    def as_read(self, run: Tensor) -> Tensor:
        """A view whose elements are in the order that the ops read. It may have one more dimension."""
        is_reordered = self.rotation.reorders and self.rotation.reads_interleaved
        return run.unflatten(3, (-1, 2)).transpose(3, 4) if is_reordered else run

    def as_written(self, result: Tensor) -> Tensor:
        is_reordered = self.rotation.reorders and self.rotation.writes_interleaved
        return result.unflatten(3, (2, -1)).transpose(3, 4).flatten(3) if is_reordered else result

    def dense(self, run: Tensor) -> Tensor:
        """Contiguous, and in the dtype to rotate in. It is a copy only if need be."""
        return run if run.dtype == self.dtype and run.is_contiguous() else self._copied(run)

    def writable(self, index: int, run: Tensor) -> Tensor:
        """The run of that rotating segment, dense and as the ops read it, where an op may overwrite it."""
        place, channels = self.places[index], self.as_read(run)
        if place is not None and place.is_contiguous():
            return place if place.data_ptr() == run.data_ptr() else place.copy_(run)
        return (self.dense(channels) if self.are_scratch[index] else self._copied(channels)).view(run.shape)

    def _copied(self, run: Tensor) -> Tensor:
        return run.new_empty(run.shape, dtype=self.dtype).copy_(run)
