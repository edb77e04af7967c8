"""Jobs of one token, on memory of their own, that between them reach each public op of the vendor."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..job import (
    ABSENT,
    ROWS,
    GroupScales,
    Job,
    Norm,
    NormGradient,
    Operand,
    Rotation,
    Segment,
    Sink,
    Source,
    StoredAngles,
)
from .mla import LATENT_WIDTH, ROPE_WIDTH

_DTYPE = torch.float16  # every chip has it


def trial_jobs(device: torch.device, rotates: bool) -> Iterator[Job]:
    def zeros(*shape: int, dtype: torch.dtype = _DTYPE) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=device)

    def token(width: int) -> Operand:
        return Operand(zeros(1, 1, width), (ABSENT, 0, 1))

    def paged(width: int, dtype: torch.dtype = _DTYPE) -> Operand:
        return Operand(zeros(1, 16, 1, width, dtype=dtype), (0, 1, 2))

    def stored(width: int, rotary_offset: int | None = None, norm: Norm | None = None) -> Segment:
        return Segment(1, width, Source(token(width)), (Sink(paged(width), by_slot=True),), rotary_offset, norm)

    def rotation(width: int, reads_interleaved: bool, writes_interleaved: bool) -> Rotation:
        angles = StoredAngles(zeros(1, width // 2), zeros(1, width // 2))
        return Rotation(angles, 0, reads_interleaved, writes_interleaved, negates_sin=False)

    def job(*segments: Segment, rotation: Rotation | None = None) -> Job:
        slots = Operand(zeros(1, dtype=torch.int64), ROWS) if segments[0].cache else None
        return Job(device, _DTYPE, 1, 1, segments, rotation, slots)

    yield job(stored(128), stored(128))
    yield job(stored(128))
    scales = GroupScales(paged(1, torch.float32), min_scale=1e-12, power_of_two=False)
    yield job(Segment(1, 128, Source(token(128)), (Sink(paged(128, torch.int8), by_slot=True, group_scales=scales),)))
    backward = NormGradient(token(128), groups=1, of_weight=None, of_bias=None, partial_sums=None)
    yield job(Segment(1, 128, Source(token(128)), (Sink(token(128)),), None, Norm(None, 1e-6, 0), backward))
    if not rotates:
        return
    for width, *style in (128, False, False), (128, True, True), (24, False, False), (ROPE_WIDTH, True, False):
        segment = Segment(1, width, Source(token(width)), (Sink(token(width)),), rotary_offset=0)
        yield job(segment, rotation=rotation(width, *style))
    latent = stored(LATENT_WIDTH, norm=Norm(zeros(LATENT_WIDTH), 1e-6, 0))
    yield job(latent, stored(ROPE_WIDTH, rotary_offset=0), rotation=rotation(ROPE_WIDTH, True, False))
