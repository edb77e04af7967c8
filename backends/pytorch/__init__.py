"""The `torch` backend: plain PyTorch, for any device, with no host sync on accelerators."""

import torch

from .. import faults
from .._reference import steps
from .._reference.angles import TokenAngles
from .._reference.indexing import checked_slots, either, token_angles
from .._reference.quantization import encoded
from .._reference.reading import read_cache
from .._reference.scatter import Scatter
from .._reference.writing import write_dense
from ..base import Backend
from ..job import Job
from .blocks import token_blocks


class TorchBackend(Backend):
    serves = steps.SERVES

    def unavailable(self, device: torch.device) -> str | None:
        return None

    def run(self, job: Job) -> None:
        run_block = read_cache if job.reads_cache else _run_block
        for block in token_blocks(job):
            run_block(block)
        if not faults.checked_on_host(job.device):
            faults.send_to_host(job.device)


def _run_block(job: Job) -> None:
    rotate: steps.Rotate = steps.no_rotation
    bad = None
    slots = None if job.slots is None else checked_slots(job, job.slots)
    if job.rotation is not None:
        cos, sin, bad = token_angles(job, job.rotation)
        angles = TokenAngles(job.rotation, cos, sin, either(bad, slots and slots.bad), job.dtype)
        rotate = angles.rotate_each
    scatter = None if slots is None else Scatter(job, slots, skip=bad)
    for segment in job.segments:  # one at a time, which bounds the intermediate results
        (result,) = steps.compute([segment], job.rotation, rotate)
        if segment.cache is not None and scatter is not None:
            scatter.store(segment.cache, encoded(result.runs, segment.cache))
        write_dense(job, segment, result)


backend = TorchBackend()
