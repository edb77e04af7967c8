"""The `torch` backend: plain PyTorch, for any device, with no host sync on accelerators."""

import torch

from .. import faults
from .._reference import steps
from .._reference.angles import TokenAngles
from .._reference.indexing import checked_tokens
from .._reference.quantization import encoded
from .._reference.reading import read_cache
from .._reference.scatter import Scatter
from .._reference.writing import write_dense
from .._replay.taped import remember_taped
from ..base import Backend, CallKey, Prepared, Replayer
from ..job import Job
from .blocks import token_blocks
from .direct import begin_rotations, places_of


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

    def remember(self, call: CallKey, prepared: Prepared) -> Replayer | None:
        """On the CPU the ops depend on the indices' values, so there the job itself runs again."""
        return None if faults.checked_on_host(prepared.jobs[0].device) else remember_taped(self, call, prepared)


def _run_block(job: Job) -> None:
    slots, angles, bad = checked_tokens(job)
    rotate: steps.Rotate = steps.no_rotation
    places, direct = places_of(job), {}
    if job.rotation is not None and angles is not None:
        if places:
            direct = begin_rotations(job, places, *angles, bad)
        if any(segment.rotary_offset is not None and segment not in places for segment in job.segments):
            rotate = TokenAngles(job.rotation, *angles, bad, job.dtype).rotate_each
    scatter = None if slots is None else Scatter(job, slots, bad)
    for segment in job.segments:  # one at a time, which bounds the intermediate results
        (result,) = steps.compute([segment], job.rotation, direct.get(segment, rotate))
        runs = write_dense(job, segment, result, [places.get(segment)])
        if scatter is not None and (cache := segment.cache) is not None:
            scatter.store(cache, encoded(runs, cache))


backend = TorchBackend()
