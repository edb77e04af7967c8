"""Replays for a backend that is written in tensor ops, on an accelerator, where the ops never depend on values."""

from collections.abc import Callable

import torch
from torch import Tensor

from .. import faults
from .._abi.places import Places
from .._torch.internals import without_autograd
from ..base import Backend, CallKey, Prepared, Replayer
from ..job import Job
from .jobs import job_again
from .plans import remember
from .python import Launch, replayer_of
from .tape import Recorder, Tape


def remember_taped(
    backend: Backend, call: CallKey, prepared: Prepared, may_write: Callable[[Tensor], bool] | None = None
) -> Replayer | None:
    """A tape never asks `exceeded_limit`, so `may_write` must check whatever a signature does not hold."""

    def taped(job: Job, places: Places) -> Launch | None:
        run_again = job_again(backend, lambda job, is_first: True, job, places)
        return run_again and _TapedLaunch(run_again, job, places.written_by(job), may_write)

    return remember(replayer_of(backend), call, prepared, taped, reads_layer_table=False)


class _TapedLaunch:
    """A plan's first replay runs the job under a `Recorder`. Later ones with the same int position run its tape."""

    def __init__(
        self, run_again: Launch, job: Job, written: tuple[int, ...], may_write: Callable[[Tensor], bool] | None
    ) -> None:
        self._run_again, self._device, self._written, self._may_write = run_again, job.device, written, may_write
        has_positions = job.rotation is not None and not isinstance(job.rotation.positions, int)
        self._records_faults = has_positions or job.cache is not None
        self._has_autocast = torch.amp.is_autocast_available(job.device.type)
        self._recorded: dict[bool, tuple[int, Tape | None]] = {}  # with autocast, a result may have another dtype

    def __call__(self, tensors: list[Tensor], addresses: list[int], first_position: int, is_first: bool) -> bool:
        if is_first and faults.has_reached_host():  # a validated call raises the error
            return False
        inputs = [*tensors, faults.marks_on(self._device)] if self._records_faults else tensors
        in_autocast = self._has_autocast and torch.is_autocast_enabled(self._device.type)
        if in_autocast not in self._recorded:
            with Recorder(inputs) as recorder:
                has_run = self._run_again(tensors, addresses, first_position, is_first)
            if has_run:
                self._recorded[in_autocast] = first_position, recorder.tape()
            return has_run
        (position, tape), written = self._recorded[in_autocast], [tensors[place] for place in self._written]
        is_usable = position == first_position and (self._may_write is None or all(map(self._may_write, written)))
        if tape is None or not is_usable or not tape.fits(inputs):
            return self._run_again(tensors, addresses, first_position, is_first)
        with without_autograd():
            tape.run(inputs)
        torch.autograd.graph.increment_version(written)
        faults.send_to_host(self._device)
        return True
