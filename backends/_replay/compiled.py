"""The Python side of `csrc/replay.h`."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from .._build.build import Toolchain, load_extension
from ..base import CallKey, Prepared, Replay

HEADERS = sorted((Path(__file__).parent / "csrc").glob("*.h"))


def load_replaying_extension(toolchain: Toolchain, sources: list[Path]) -> ModuleType:
    """Builds a binding and its headers, which need only the host's C++ compiler."""
    extension = load_extension(toolchain, [*HEADERS, *sources])
    extension.initialize(torch.Tensor, torch.nn.Parameter)
    return extension


def places_in(tensors: Iterable[Tensor]) -> dict[int, int]:
    """Each tensor's index, by its id. A tensor that is both an input and an output is known as the input."""
    return {id(tensor): place for place, tensor in reversed(list(enumerate(tensors)))}


def replay_places(call: CallKey, prepared: Prepared) -> dict[int, int]:
    """Where a replay will find each tensor."""
    return places_in(_tensors_within((call, prepared.outputs)))


def _tensors_within(values: tuple[object, ...]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple):
            yield from _tensors_within(value)


def remember(extension: ModuleType, call: CallKey, prepared: Prepared, launch: object) -> Replay:
    job = prepared.job
    spare_rows = 0 if job.rotation is None else max(0, job.rotation.rows - job.sequence)
    extension.remember(*call, prepared.allocate, prepared.outputs, spare_rows, launch)
    replay: Replay = extension.replay
    return replay
