"""Replays for a backend that has no plan of its own: it runs the validated job again, on the new call's tensors."""

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from .._abi.places import Places
from ..base import Backend, CallKey, Prepared, Replayer
from ..job import Job
from .plans import remember
from .python import Launch, replayer_of

MayRun = Callable[[Job, bool], bool]  # takes a job, and whether it is its call's first


def remember_jobs(backend: Backend, call: CallKey, prepared: Prepared, may_run: MayRun) -> Replayer | None:
    again = functools.partial(job_again, backend, may_run)
    return remember(replayer_of(backend), call, prepared, again, reads_layer_table=False)


def job_again(backend: Backend, may_run: MayRun, job: Job, places: Places) -> Launch | None:
    """None if the job reads one of the call's tensors as another dtype."""
    for tensor in (*job.tensors(), *job.written()):
        if not places.find(tensor) or places.arguments[places[tensor].argument].dtype != tensor.dtype:
            return None
    make_job = _maker(job, places)

    def launch(tensors: list[Tensor], addresses: list[int], first_position: int, is_first: bool) -> bool:
        job = make_job(tensors)
        if job.rotation is not None and isinstance(job.rotation.positions, int):
            job.rotation.positions = first_position
        # A vendor's op may decline for what no signature holds, such as the table that it has kept.
        if not may_run(job, is_first) or backend.exceeded_limit(job) is not None:
            return False
        with torch.no_grad():  # as an adapter had it, when it made the job
            backend.run(job)
        return True

    return launch


def _maker(part: Any, places: Places) -> Callable[[Sequence[Tensor]], Any]:
    """Makes the part of a job from a call's tensors, and holds none itself."""
    if isinstance(part, Tensor):
        place, offset = places[part]
        if places.arguments[place] is part:
            return itemgetter(place)
        shape, strides, first = part.shape, part.stride(), offset // part.element_size()
        return lambda tensors: (base := tensors[place]).as_strided(shape, strides, base.storage_offset() + first)
    if (cls := type(part)) is tuple:
        members = [_maker(member, places) for member in part]
        return lambda tensors: tuple([make(tensors) for make in members])
    if hasattr(cls, "__dataclass_fields__"):
        fields = [_maker(getattr(part, name), places) for name in part.__slots__]
        return lambda tensors: cls(*[make(tensors) for make in fields])
    return lambda _: part
