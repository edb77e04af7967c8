"""Positions and slots made safe on the device, for backends that are written in tensor ops."""

import torch
from torch import Tensor

from .. import faults
from ..job import Job, Operand, Rotation


def table_rows(positions: Tensor, row_count: int) -> tuple[Tensor, Tensor | None]:
    """A row in range for each position, and which positions are bad (None where the host has refused those)."""
    rows = positions.clamp(0, row_count - 1)
    if faults.checked_on_host(positions.device):
        return rows, None
    bad = (positions != rows) & (positions != -1)
    faults.record(faults.Fault.POSITION, bad)
    return rows, bad


def angles_at(rotation: Rotation, rows: Tensor, bad: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """`token_angles`, from what `table_rows` gives. A token is bad if any of its axes is."""
    if rotation.axis_masks is None:
        return rotation.cos[rows], rotation.sin[rows], bad
    rows = (rows.unsqueeze(3) * rotation.axis_masks).sum(2)
    pairs = torch.arange(rows.shape[2], device=rows.device)
    return rotation.cos[rows, pairs], rotation.sin[rows, pairs], None if bad is None else bad.any(2)


def token_angles(job: Job, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each token's cos and sin, [batch or 1, sequence, pairs], and which tokens have a bad position."""
    if isinstance(rotation.positions, Operand):
        return angles_at(rotation, *table_rows(rotation.positions.index_view(), rotation.rows))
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
