"""The `torch` backend: plain PyTorch, for any device, with no host sync on accelerators."""

import torch
from torch import Tensor

from .. import faults
from .._abi.places import Places
from .._reference import steps
from .._reference.angles import TokenAngles
from .._reference.indexing import checked_tokens
from .._reference.quantization import encoded
from .._reference.reading import read_cache
from .._reference.scatter import Scatter
from .._reference.writing import write_dense
from .._replay.jobs import _job_again
from .._replay.plans import remember
from .._replay.python import Launch, replayer_of
from ..base import Backend, CallKey, Prepared, Replayer
from ..job import Job
from .blocks import token_blocks
from .tape import Recorder, Tape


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
        if faults.checked_on_host(prepared.jobs[0].device):
            return None
        return remember(replayer_of(self), call, prepared, self._taped, reads_layer_table=False)

    def _taped(self, job: Job, places: Places) -> Launch | None:
        run_again = _job_again(self, lambda job, is_first: True, job, places)
        return run_again and _TapedLaunch(run_again, job)


class _TapedLaunch:
    """A plan's first replay runs the job under a `Recorder`. Later ones with the same int position run its tape."""

    def __init__(self, run_again: Launch, job: Job) -> None:
        self._run_again, self._device = run_again, job.device
        has_positions = job.rotation is not None and not isinstance(job.rotation.positions, int)
        self._records_faults = has_positions or job.cache is not None
        self._recorded: tuple[int, Tape | None] | None = None

    def __call__(self, tensors: list[Tensor], addresses: list[int], first_position: int, is_first: bool) -> bool:
        if is_first and faults.has_reached_host():  # a validated call raises the error
            return False
        inputs = [*tensors, faults.marks_on(self._device)] if self._records_faults else tensors
        if self._recorded is None:
            with Recorder(inputs) as recorder:
                self._run_again(tensors, addresses, first_position, is_first)
            self._recorded = first_position, recorder.tape()
            return True
        position, tape = self._recorded
        if tape is None or position != first_position:
            return self._run_again(tensors, addresses, first_position, is_first)
        with torch.no_grad():
            tape.run(inputs)
        faults.send_to_host(self._device)
        return True


def _run_block(job: Job) -> None:
    slots, angles, bad = checked_tokens(job)
    rotate: steps.Rotate = steps.no_rotation
    if job.rotation is not None and angles is not None:
        rotate = TokenAngles(job.rotation, *angles, bad, job.dtype).rotate_each
    scatter = None if slots is None else Scatter(job, slots, bad)
    for segment in job.segments:  # one at a time, which bounds the intermediate results
        (result,) = steps.compute([segment], job.rotation, rotate)
        runs = write_dense(job, segment, result)
        if scatter is not None and (cache := segment.cache) is not None:
            scatter.store(cache, encoded(runs, cache))


backend = TorchBackend()
