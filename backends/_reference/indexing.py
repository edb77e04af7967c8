"""Positions and slots made safe on the device, for backends that are written in tensor ops."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import faults
from ..job import ComputedAngles, Job, Operand, Rotation, arithmetic_dtype
from .angles import computed_cos_and_sin


def table_rows(positions: Tensor, row_count: int) -> tuple[Tensor, Tensor | None]:
    """Each position made valid, and which ones were bad (None where the host has refused those)."""
    rows = valid_rows(positions, row_count)
    if faults.checked_on_host(positions.device):
        return rows, None
    bad = bad_positions(positions, rows)
    faults.record(faults.Fault.POSITION, bad)
    return rows, bad


def valid_rows(positions: Tensor, row_count: int) -> Tensor:
    return positions.nan_to_num(0, 0, 0) if positions.is_floating_point() else positions.clamp(0, row_count - 1)


def bad_positions(positions: Tensor, rows: Tensor) -> Tensor:
    return positions != rows if positions.is_floating_point() else (positions != rows) & (positions != -1)


def angles_at(rotation: Rotation, rows: Tensor, bad: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """`token_angles`, from what `table_rows` gives. A token is bad if any of its axes is."""
    angles = rotation.angles
    if rotation.axis_masks is None:
        rows = rows.unsqueeze(2)
        if isinstance(angles, ComputedAngles):
            return *computed_cos_and_sin(angles, rows.unsqueeze(3)), bad
        return angles.cos[rows], angles.sin[rows], bad
    rows, bad = (rows.unsqueeze(3) * rotation.axis_masks).sum(2, keepdim=True), None if bad is None else bad.any(2)
    if isinstance(angles, ComputedAngles):
        return *computed_cos_and_sin(angles, rows), bad
    pairs = torch.arange(angles.pairs, device=rows.device)
    return angles.cos[rows, pairs], angles.sin[rows, pairs], bad


def angles_from(rotation: Rotation, first: int, count: int) -> tuple[Tensor, Tensor, None]:
    """`token_angles`, for positions that count up from an int."""
    angles = rotation.angles
    if isinstance(angles, ComputedAngles):
        positions = torch.arange(first, first + count, device=angles.turns.device)
        return *computed_cos_and_sin(angles, positions[None, :, None, None]), None
    cos, sin = [plane.view(plane.width)[:, first : first + count] for plane in angles.operands]
    return cos, sin, None


def token_angles(job: Job, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each token's cos and sin, [batch or 1, sequence, heads or 1, pairs], and which tokens have a bad position."""
    if isinstance(rotation.positions, Operand) and rotation.is_shift:
        return _shift_angles(rotation, rotation.positions.index_view().long())
    if isinstance(rotation.positions, int) and rotation.is_shift:
        return _shift_angles(rotation, torch.full((1, 1), rotation.positions, device=job.device))
    if isinstance(rotation.positions, Operand):
        return angles_at(rotation, *table_rows(rotation.positions.index_view(), rotation.rows))
    return angles_from(rotation, rotation.positions, job.sequence)


def _shift_angles(rotation: Rotation, shifts: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    distances = shifts.clamp(-rotation.rows, rotation.rows).abs()
    cos, sin, bad = angles_at(rotation, *table_rows(distances, rotation.rows))
    if not isinstance(rotation.angles, ComputedAngles):
        amplitude = rotation.angles.cos[0, 0].to(arithmetic_dtype(cos.dtype))
        cos, sin = cos.to(amplitude.dtype) / amplitude, sin.to(amplitude.dtype) / amplitude
    return cos, torch.where(shifts[..., None, None] < 0, -sin, sin), bad


def paged_slots(slots: Operand, cache: Operand) -> Tensor:
    """The int64 slots that a `PageTable` gives, in the tensor's shape. A token with no page gets one past the cache."""
    assert slots.page_table is not None
    positions, requests = slots.tensor.long(), slots.page_table.requests.tensor.long()
    pages, starts, page_size = slots.page_table.pages, slots.page_table.starts, cache.size(1)
    if len(starts) < 2 or len(pages) == 0:
        found = torch.full_like(positions, cache.token_count)
    else:
        request = requests.clamp(0, len(starts) - 2)
        wanted = starts[request] + positions // page_size
        entries = wanted.clamp(0, len(pages) - 1)
        page = pages[entries].long()
        missing = (request != requests) | (positions < 0) | (positions >= 2**31) | (entries != wanted)
        missing |= (entries >= starts[request + 1]) | (page < 0) | (page >= cache.size(0))
        found = (positions % page_size).add(page, alpha=page_size).masked_fill(missing, cache.token_count)
    return found.masked_fill((positions == -1) | (requests < 0), -1)


class Slots(NamedTuple):
    """Each is [batch, sequence]."""

    indices: Tensor  # int64
    is_live: Tensor  # within the cache
    bad: Tensor | None  # past it; None where the host has refused those


def checked_slots(job: Job, operand: Operand) -> Slots:
    if operand.page_table is not None and job.cache is not None:
        operand = Operand(paged_slots(operand, job.cache), operand.axes)
    indices = operand.index_view().long()
    if faults.checked_on_host(job.device):
        return Slots(indices, indices >= 0, None)
    bad = indices >= job.slot_count
    faults.record(faults.Fault.SLOT, bad)
    return Slots(indices, (indices >= 0) ^ bad, bad)


def either(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """The tokens that one of two masks has."""
    return second if first is None else first if second is None else first | second
