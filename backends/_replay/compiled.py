"""The Python side of `csrc/replay.h`."""

import functools
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch

from .._abi import layers
from .._abi.places import Places, places_in_call
from .._build.build import Toolchain, load_extension
from ..base import CallKey, Prepared, Replayer
from ..job import Job

HEADERS = sorted((Path(__file__).parent / "csrc").glob("*.h"))


def load_replaying_extension(toolchain: Toolchain, sources: list[Path]) -> ModuleType:
    """Builds a binding and its headers, which need only the host's C++ compiler."""
    extension = load_extension(toolchain, [*HEADERS, *sources])
    extension.initialize(torch.Tensor, torch.nn.Parameter, torch.dtype)
    return extension


def remember(
    extension: ModuleType, call: CallKey, prepared: Prepared, launch_parts: Callable[[Job, Places], object]
) -> Replayer | None:
    """`launch_parts` gives what the extension's `Launch` is made from, or None if the job cannot be replayed."""
    if (places := places_in_call(call, prepared)) is None:
        return None
    steps = []
    for job in prepared.jobs:
        if (parts := launch_parts(job, places)) is None:
            return None
        layer_places = tuple(None if tensor is None else places[tensor].argument for tensor in layers.tensors_of(job))
        steps.append((parts, layer_places, functools.partial(layers.table_at, job.device, len(job.segments))))
    extension.remember(*call, prepared.allocate, prepared.outputs, _bounds(prepared.jobs[-1]), tuple(steps))
    return extension


def _bounds(job: Job) -> tuple[int, int, int]:
    """The job's packed tokens, and the least and the greatest int that a call like it may have for its positions."""
    tokens, rotation = job.sequence if job.is_packed else 0, job.rotation
    if rotation is None:
        return tokens, 0, 0
    if rotation.is_shift:
        return tokens, 1 - rotation.rows, rotation.rows - 1
    return tokens, 0, max(0, rotation.rows - job.sequence)
