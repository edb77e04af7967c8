"""Positions and slots made safe on the device, for backends that are written in tensor ops."""

from torch import Tensor

from . import faults
from .job import Job, Operand, Rotation


def table_rows(positions: Tensor, row_count: int) -> tuple[Tensor, Tensor | None]:
    """A row in range for each position, and which positions are bad (None where the host has refused those)."""
    rows = positions.clamp(0, row_count - 1)
    if faults.checked_on_host(positions.device):
        return rows, None
    bad = (positions != rows) & (positions != -1)
    faults.record(faults.Fault.POSITION, bad)
    return rows, bad


def token_angles(job: Job, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each token's cos and sin, [batch or 1, sequence, pairs], and which tokens have a bad position."""
    if isinstance(rotation.positions, Operand):
        rows, bad = table_rows(rotation.positions.index_view(), rotation.rows)
        return rotation.cos[rows], rotation.sin[rows], bad
    cos, sin = (plane.narrow(-2, rotation.positions, job.sequence) for plane in (rotation.cos, rotation.sin))
    return (cos, sin, None) if cos.ndim == 3 else (cos[None], sin[None], None)


def live_slots(job: Job, slot_operand: Operand, skip: Tensor | None) -> tuple[Tensor, Tensor]:
    """The int64 [batch, sequence] slots, and which of them are to be written."""
    slots = slot_operand.index_view().long()
    past_the_end = slots >= job.slot_count
    if not faults.checked_on_host(job.device):
        faults.record(faults.Fault.SLOT, past_the_end)
    live = (slots >= 0) & ~past_the_end
    return slots, live if skip is None else live & ~skip
