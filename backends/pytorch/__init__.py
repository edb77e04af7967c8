"""The `torch` backend: plain PyTorch, for any device, with no host sync on accelerators."""

import itertools

import torch
from torch import Tensor

from .. import faults
from ..base import Backend, Call, Prepared, Replay
from ..indexing import token_angles
from ..job import Job, Segment, arithmetic_dtype
from ..norm import finish_backward, normalized, with_rotated
from . import replay
from .angles import ALL_TOKENS, Angles, Tokens
from .scatter import Scatter

_BLOCK_ELEMENTS = 2**19


class TorchBackend(Backend):
    def unavailable(self, device: torch.device) -> str | None:
        return None

    def run(self, job: Job) -> None:
        angles = scatter = None
        if job.rotation is not None:
            angles = Angles(job.rotation, *token_angles(job, job.rotation), job.dtype)
        if job.slots is not None:
            scatter = Scatter(job, job.slots, skip=None if angles is None else angles.bad)
        for segment in job.segments:
            for tokens in _blocks(job, segment):
                _run_segment(segment, tokens, angles, scatter)

    def remember(self, call: Call, prepared: Prepared) -> Replay | None:
        return replay.remember(call, prepared) if faults.checked_on_host(prepared.job.device) else None


def _blocks(job: Job, segment: Segment) -> list[Tokens]:
    """On the CPU, runs of tokens whose intermediate results stay in its caches."""
    count = max(1, _BLOCK_ELEMENTS // (segment.heads * segment.width))
    needs_all = segment.cache is not None or segment.norm_gradient is not None
    if job.device.type != "cpu" or needs_all or count >= job.batch * job.sequence:
        return [ALL_TOKENS]
    rows = max(1, count // job.sequence)
    starts = itertools.product(range(0, job.batch, rows), range(0, job.sequence, count))
    return [(slice(row, row + rows), slice(first, first + count)) for row, first in starts]


def _run_segment(segment: Segment, tokens: Tokens, angles: Angles | None, scatter: Scatter | None) -> None:
    source = segment.source.view(segment.width)[tokens]
    if segment.sums_heads:
        source = source.sum(2, keepdim=True, dtype=arithmetic_dtype(source.dtype))
    if segment.norm is not None and segment.norm_gradient is None:
        source = normalized(source, segment.norm)
    start = stop = segment.width
    rotated: list[tuple[slice, Tensor]] = []
    if segment.rotary_offset is not None and angles is not None:
        start, stop = segment.rotary_offset, segment.rotary_offset + angles.rotation.width
        rotated = [(slice(start, stop), angles.rotate(source[..., start:stop], tokens))]
    rest = (slice(0, start), slice(stop, segment.width))
    passing = [(run, source[..., run]) for run in rest if run.start < run.stop]

    if segment.norm_gradient is not None:
        ((_, channels),) = rotated
        finish_backward(segment, with_rotated(source, start, channels))
    elif segment.output is not None:
        output = segment.output.view(segment.width)[tokens]
        for run, values in rotated if segment.keeps_rest else rotated + passing:
            output[..., run].copy_(values)
    if segment.cache is not None and scatter is not None:
        cache = segment.cache.view(segment.width)
        for run, values in rotated + passing:
            scatter.store(cache[..., run], values, segment.scale)


backend = TorchBackend()
