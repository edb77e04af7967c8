"""Hands a validated call to a replayer, compiled or in Python."""

import functools
from collections.abc import Callable
from typing import Any, cast

from .._abi import layers
from .._abi.places import Places, places_in_call
from ..base import CallKey, Prepared, Replayer
from ..job import Job


def remember(
    replayer: Any,
    call: CallKey,
    prepared: Prepared,
    launch_parts: Callable[[Job, Places], object],
    *,
    reads_layer_table: bool = True,
) -> Replayer | None:
    """`launch_parts` gives what the replayer makes a launch from, or None if the job cannot be replayed."""
    if (places := places_in_call(call, prepared)) is None:
        return None
    steps = []
    for job in prepared.jobs:
        if (parts := launch_parts(job, places)) is None:
            return None
        in_layers = layers.tensors_of(job) if reads_layer_table else ()
        layer_places = tuple(None if tensor is None else places[tensor].argument for tensor in in_layers)
        steps.append((parts, layer_places, functools.partial(layers.table_at, job.device, len(job.segments))))
    replayer.remember(*call, prepared.allocate, prepared.outputs, _bounds(prepared.jobs[-1]), tuple(steps))
    return cast(Replayer, replayer)


def _bounds(job: Job) -> tuple[int, int, int]:
    """The job's packed tokens, and the least and the greatest int that a call like it may have for its positions."""
    tokens, rotation = job.sequence if job.is_packed else 0, job.rotation
    if rotation is None:
        return tokens, 0, 0
    if rotation.is_shift:
        return tokens, 1 - rotation.rows, rotation.rows - 1
    return tokens, 0, max(0, rotation.rows - job.sequence)
