"""Encodes a job as the `Recipe` struct of `csrc/recipe.h`: the two must list the same fields."""

import struct
from collections.abc import Sequence

from ..job import ABSENT, Job, Operand


def encode(job: Job, arguments: Sequence[object]) -> bytes:
    """Describe the job with each tensor replaced by its place among `arguments`."""
    # Reversed, so that a tensor that is both an input and an output is known as the input.
    places = {id(argument): place for place, argument in reversed(list(enumerate(arguments)))}

    def fields(operand: Operand | int | None) -> list[int]:
        if not isinstance(operand, Operand):
            return [ABSENT] * 5
        return [places[id(operand.tensor)], *operand.axes, operand.first_channel]

    rotation = job.rotation
    if rotation is None:
        words = [ABSENT, ABSENT, 0, 0, 0, *fields(None)]
    else:
        words = [places[id(rotation.cos)], places[id(rotation.sin)]]
        words += [rotation.reads_interleaved, rotation.writes_interleaved, rotation.negates_sin]
        words += fields(rotation.positions)
    words += [*fields(job.slots), len(job.segments)]
    for segment in job.segments:
        words += [segment.heads, segment.width, ABSENT if segment.rotary_offset is None else segment.rotary_offset]
        words.append(segment.source.size(2) if segment.sums_heads else 0)
        words += fields(segment.source) + fields(segment.output) + fields(segment.cache)
    return struct.pack(f"{len(words)}q", *words)
