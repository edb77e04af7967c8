"""Positions and slots made safe on the device, for backends that are written in tensor ops."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import faults
from .._torch.internals import PLAIN_TENSORS
from .._torch.memory import bytes_needed, joined_view
from ..job import ComputedAngles, Job, Operand, Rotation, arithmetic_dtype
from .angles import computed_cos_and_sin


def table_rows(positions: Tensor, row_count: int) -> tuple[Tensor, Tensor | None]:
    """Each position made valid, and which ones were bad (None where the host has refused those)."""
    if faults.checked_on_host(positions.device):
        return valid_rows(positions, row_count), None
    rows, bad = rows_and_bad_positions(positions, row_count)
    faults.record(faults.Fault.POSITION, bad)
    return rows, bad


def rows_and_bad_positions(positions: Tensor, row_count: int) -> tuple[Tensor, Tensor]:
    rows = valid_rows(positions, row_count)
    return rows, positions != (rows if positions.is_floating_point() else positions.clamp(-1, row_count - 1))


def valid_rows(positions: Tensor, row_count: int) -> Tensor:
    return positions.nan_to_num(0, 0, 0) if positions.is_floating_point() else positions.clamp(0, row_count - 1)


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
    if isinstance(rotation.positions, int):
        return angles_from(rotation, rotation.positions, job.sequence)
    rows, bad = table_rows(rotation.positions.index_view(), rotation.rows)
    if isinstance(angles := rotation.angles, ComputedAngles) or rotation.axis_masks is not None:
        return angles_at(rotation, rows, bad)
    if (both := interlocked_view(angles.cos, angles.sin)) is not None:
        cos, sin = _rows_of(both, rows).chunk(2, dim=3)
        return cos, sin, bad
    return _rows_of(angles.cos, rows), _rows_of(angles.sin, rows), bad


def _rows_of(table: Tensor, rows: Tensor) -> Tensor:
    """The host launches `index_select` sooner than indexing."""
    return table.index_select(0, rows.flatten()).view(*rows.shape, 1, table.shape[1])


def are_plain(*tensors: Tensor) -> bool:
    """Whether their memory holds their values, as that of a subclass or of a lazily negated view may not."""
    return all(type(tensor) in PLAIN_TENSORS and not tensor.is_neg() for tensor in tensors)


def interlocked_view(first: Tensor, second: Tensor) -> Tensor | None:
    """`joined_view`, if `second` starts between the rows of `first`. Only then does a signature hold their distance."""
    if first.device.type not in ("cpu", "cuda", "npu") or first.dtype != second.dtype or not are_plain(first, second):
        return None
    distance = (second.storage_offset() - first.storage_offset()) * first.element_size()
    return joined_view(first, second) if distance < bytes_needed(first) else None


def is_copied_whole(tensor: Tensor) -> bool:
    """Ascend's indexing ops copy a strided tensor whole. So they get the memory under it."""
    return not tensor.is_contiguous() and tensor.device.type == "npu"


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
        page_places = positions // page_size
        wanted = starts[request] + page_places
        entries = wanted.clamp(0, len(pages) - 1)
        page = pages[entries].long()
        missing = (request != requests) | (positions < 0) | (positions >= 2**31) | (entries != wanted)
        missing |= (entries >= starts[request + 1]) | (page < 0) | (page >= cache.size(0))
        found = positions.add(page - page_places, alpha=page_size).masked_fill(missing, cache.token_count)
    return found.masked_fill((positions == -1) | (requests < 0), -1)


def without_reserved(slots: Tensor, reserved: int | None) -> Tensor:
    return slots if reserved is None else slots.masked_fill(slots == reserved, -1)


def checked_slots(job: Job, operand: Operand) -> tuple[Tensor, Tensor | None]:
    """The [batch, sequence] slots, and which are past the cache (None where the host has refused those)."""
    if operand.page_table is not None and job.cache is not None:
        operand = Operand(paged_slots(operand, job.cache), operand.axes)
    slots = without_reserved(operand.index_view(), operand.reserved_slot)
    if faults.checked_on_host(job.device):
        return slots, None
    count = job.slot_count
    bad = (slots if count < 2**31 else slots.long()) >= count
    faults.record(faults.Fault.SLOT, bad)
    return slots, bad


def live_tokens(slots: Tensor, skipped: Tensor | None) -> Tensor:
    """Those that are neither padding nor skipped."""
    return slots >= 0 if skipped is None else (slots >= 0) > skipped


class Tokens(NamedTuple):
    """What the indices of an append or a rotation say of each token."""

    slots: Tensor | None
    angles: tuple[Tensor, Tensor] | None  # as `token_angles` gives them, but with every token that `bad` has
    bad: Tensor | None  # it has a bad position or a bad slot


def checked_tokens(job: Job) -> Tokens:
    slots, bad = (None, None) if job.slots is None else checked_slots(job, job.slots)
    if job.rotation is None:
        return Tokens(slots, None, bad)
    cos, sin, bad_positions = token_angles(job, job.rotation)
    bad = either(bad_positions, bad)
    if bad is not None and bad.shape != cos.shape[:2]:
        cos, sin = (plane.expand(*bad.shape, -1, -1) for plane in (cos, sin))
    return Tokens(slots, (cos, sin), bad)


def either(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """The tokens that one of two masks has."""
    return second if first is None else first if second is None else first | second
