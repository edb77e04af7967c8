"""The Python side of `csrc/replay.h`."""

from collections.abc import Sequence
from types import ModuleType

from ..base import Call, Prepared, Replay


def places_in(arguments: Sequence[object]) -> dict[int, int]:
    """By id. A tensor that is both an input and an output is known as the input."""
    return {id(argument): place for place, argument in reversed(list(enumerate(arguments)))}


def replay_places(call: Call, prepared: Prepared) -> dict[int, int]:
    """Where a replay will find each tensor."""
    return places_in((*call.activations, call.positions, call.slots, *call.settings, *prepared.outputs))


def remember(extension: ModuleType, call: Call, prepared: Prepared, launch: object) -> Replay:
    job = prepared.job
    spare_rows = 0 if job.rotation is None else max(0, job.rotation.rows - job.sequence)
    extension.remember(*call, prepared.allocate, prepared.outputs, spare_rows, launch)
    replay: Replay = extension.replay
    return replay
