"""Encodes a job as the `Recipe` struct of `csrc/recipe.h`: the two must list the same fields."""

import struct

from torch import Tensor

from ..job import ABSENT, Job, Operand


def encode(job: Job, places: dict[int, int]) -> bytes:
    """Describe the job with each tensor replaced by its place among the launch's arguments."""

    def place(tensor: Tensor | None) -> int:
        return ABSENT if tensor is None else places[id(tensor)]

    def fields(operand: Operand | int | None) -> list[int]:
        if not isinstance(operand, Operand):
            return [ABSENT] * 5
        return [place(operand.tensor), *operand.axes, operand.first_channel]

    rotation = job.rotation
    if rotation is None:
        words = [ABSENT, ABSENT, ABSENT, 0, 0, 0, *fields(None)]
    else:
        words = [place(rotation.cos), place(rotation.sin), place(rotation.axis_masks)]
        words += [rotation.reads_interleaved, rotation.writes_interleaved, rotation.negates_sin]
        words += fields(rotation.positions)
    words += [*fields(job.slots), len(job.segments)]
    encoded = struct.pack(f"{len(words)}q", *words)
    for segment in job.segments:
        weight, eps, weight_offset = segment.norm or (None, 0.0, 0.0)
        norm_input, weight_sums = segment.norm_gradient or (None, None)
        words = [segment.heads, segment.width, ABSENT if segment.rotary_offset is None else segment.rotary_offset]
        words.append(segment.source.size(2) if segment.sums_heads else 0)
        words += fields(segment.source) + fields(segment.output) + fields(segment.cache) + fields(norm_input)
        words += [place(segment.scale), place(weight), place(weight_sums)]
        encoded += struct.pack(f"{len(words)}q2d", *words, eps, weight_offset)
    return encoded
