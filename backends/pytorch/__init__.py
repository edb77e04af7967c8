"""The `torch` backend: plain PyTorch, for any device, with no host sync on accelerators."""

import torch
from torch import Tensor

from .. import faults
from ..base import Backend, Call, Prepared, Replay
from ..indexing import token_angles
from ..job import Job, Segment, arithmetic_dtype
from ..norm import finish_backward, normalized, with_rotated
from . import replay
from .angles import Angles
from .blocks import token_blocks
from .scatter import Scatter


class TorchBackend(Backend):
    def unavailable(self, device: torch.device) -> str | None:
        return None

    def run(self, job: Job) -> None:
        for block in token_blocks(job):
            angles = scatter = None
            if block.rotation is not None:
                angles = Angles(block.rotation, *token_angles(block, block.rotation), block.dtype)
            if block.slots is not None:
                scatter = Scatter(block, block.slots, skip=None if angles is None else angles.bad)
            for segment in block.segments:
                _run_segment(segment, angles, scatter)

    def remember(self, call: Call, prepared: Prepared) -> Replay | None:
        return replay.remember(call, prepared) if faults.checked_on_host(prepared.job.device) else None


def _run_segment(segment: Segment, angles: Angles | None, scatter: Scatter | None) -> None:
    source = segment.source.view(segment.width)
    if segment.sums_heads:
        source = source.sum(2, keepdim=True, dtype=arithmetic_dtype(source.dtype))
    if segment.norm is not None and segment.norm_gradient is None:
        source = normalized(source, segment.norm)
    start = stop = segment.width
    rotated: list[tuple[slice, Tensor]] = []
    if segment.rotary_offset is not None and angles is not None:
        start, stop = segment.rotary_offset, segment.rotary_offset + angles.rotation.width
        rotated = [(slice(start, stop), angles.rotate(source[..., start:stop]))]
    rest = (slice(0, start), slice(stop, segment.width))
    passing = [(run, source[..., run]) for run in rest if run.start < run.stop]

    if segment.norm_gradient is not None:
        ((_, channels),) = rotated
        finish_backward(segment, with_rotated(source, start, channels))
    elif segment.output is not None:
        output = segment.output.view(segment.width)
        for run, values in rotated if segment.keeps_rest else rotated + passing:
            output[..., run].copy_(values)
    if segment.cache is not None and scatter is not None:
        cache = segment.cache.view(segment.width)
        for run, values in rotated + passing:
            scatter.store(cache[..., run], values, segment.scale)


backend = TorchBackend()
