"""Jobs on memory of their own, to show at start-up that the vendor's ops launch."""

import torch

from ..job import ABSENT, ROWS, Job, Operand, Rotation, Segment, Sink, Source, StoredAngles

_WIDTH, _DTYPE = 128, torch.float16  # every chip rotates these


def trial_jobs(device: torch.device) -> tuple[Job, Job]:
    """A rotation and an append, of one token."""

    def zeros(*shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=_DTYPE, device=device)

    token = Operand(zeros(1, 1, _WIDTH), (ABSENT, 0, 1))
    rotation = Rotation(StoredAngles(zeros(1, _WIDTH // 2), zeros(1, _WIDTH // 2)), 0, False, False, False)
    rotating = Segment(1, _WIDTH, Source(token), (Sink(token),), rotary_offset=0)
    caches = [Sink(Operand(zeros(1, 16, 1, _WIDTH), (0, 1, 2)), by_slot=True) for _ in "kv"]
    stored = tuple(Segment(1, _WIDTH, Source(token), (cache,)) for cache in caches)
    slots = Operand(torch.zeros(1, dtype=torch.int64, device=device), ROWS)
    return Job(device, _DTYPE, 1, 1, (rotating,), rotation), Job(device, _DTYPE, 1, 1, stored, slots=slots)
