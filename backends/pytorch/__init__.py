"""The `torch` backend: plain PyTorch, for any device, with no host sync on accelerators."""

import torch
from torch import Tensor

from .. import faults
from ..base import Backend
from ..job import Job, Operand, Rotation, Segment
from .scatter import Scatter


class TorchBackend(Backend):
    def unavailable(self, device: torch.device) -> str | None:
        return None

    def run(self, job: Job) -> None:
        angles = None if job.rotation is None else Angles(job, job.rotation)
        scatter = None
        if job.slots is not None:
            scatter = Scatter(job, job.slots, skip=None if angles is None else angles.bad)
        for segment in job.segments:
            _run_segment(segment, angles, scatter)


class Angles:
    """Each token's cos and sin, [batch, sequence, 1, pairs], in the arithmetic dtype."""

    def __init__(self, job: Job, rotation: Rotation) -> None:
        self.rotation = rotation
        self.bad: Tensor | None = None
        rows: Tensor | tuple[None, slice]
        if isinstance(rotation.positions, Operand):
            positions = rotation.positions.index_view()
            rows = positions.clamp(0, len(rotation.cos) - 1)
            if not faults.checked_on_host(job.device):
                self.bad = (positions != rows) & (positions != -1)
                faults.record(faults.Fault.POSITION, self.bad)
        else:
            rows = (None, slice(rotation.positions, rotation.positions + job.sequence))

        dtype = torch.promote_types(job.dtype, torch.float32)
        cos, sin = rotation.cos[rows].to(dtype), rotation.sin[rows].to(dtype)
        if self.bad is not None:
            sin = sin.masked_fill(self.bad.unsqueeze(-1), torch.nan)
        self.cos = cos.unsqueeze(2)
        self.sin = (-sin if rotation.negates_sin else sin).unsqueeze(2)

    def rotate(self, channels: Tensor) -> Tensor:
        """The rotated channels, not yet rounded."""
        x, y = _pairs(channels.to(self.cos.dtype), self.rotation.reads_interleaved)
        rotated = x * self.cos - y * self.sin, x * self.sin + y * self.cos
        return torch.stack(rotated, dim=-1 if self.rotation.writes_interleaved else -2).flatten(-2)


def _pairs(channels: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    return (channels[..., 0::2], channels[..., 1::2]) if interleaved else channels.chunk(2, dim=-1)


def _run_segment(segment: Segment, angles: Angles | None, scatter: Scatter | None) -> None:
    source = segment.source.view(segment.width)
    start = stop = segment.width
    rotated: list[tuple[slice, Tensor]] = []
    if segment.rotary_offset is not None and angles is not None:
        start, stop = segment.rotary_offset, segment.rotary_offset + angles.rotation.width
        rotated = [(slice(start, stop), angles.rotate(source[..., start:stop]))]
    rest = (slice(0, start), slice(stop, segment.width))
    passing = [(run, source[..., run]) for run in rest if run.start < run.stop]

    if segment.output is not None:
        output = segment.output.view(segment.width)
        for run, values in rotated if segment.in_place else rotated + passing:
            output[..., run].copy_(values)
    if segment.cache is not None and scatter is not None:
        cache = segment.cache.view(segment.width)
        for run, values in rotated + passing:
            scatter.store(cache[..., run], values)


backend = TorchBackend()
