"""Bad index values: refused at once on the CPU, reported later from an accelerator."""

import functools
import os

import torch
from torch import Tensor

from ..backends import faults
from ..backends._reference.indexing import paged_slots, without_reserved
from ..backends._torch import devices
from ..backends.job import Job, Operand, PageTable, Rotation


def check_indices() -> None:
    """Wait for the accelerators, and report any bad index that a call on them has met.

    On the CPU, a call with a bad position, slot or shift raises at once. On an accelerator it goes ahead, stores
    nothing for that token, and leaves a record. This function raises for the record and clears it, unless a later call
    already has. Call it after replaying a CUDA graph. Set ROPE_DISPATCH_CHECK=1 to find the call at fault.

    Raises:
        IndexError: A call since the last check met a bad index.

    Example:
        >>> table = rd.RopeTable.build(64, max_positions=128)
        >>> q, _ = rd.rotary_embedding(torch.randn(3, 8, 64), None, table, torch.arange(3))
        >>> rd.check_indices()  # every position was in the table
    """
    _raise_recorded("")


def raise_earlier_faults(device: torch.device) -> None:
    """Stops a call if the host can already see a fault. Only then does it wait, so a capture leaves the record."""
    if faults.has_reached_host() and not devices.is_capturing(device):
        _raise_recorded(" in an earlier call, so this one did nothing")


def _raise_recorded(when: str) -> None:
    if found := faults.take_recorded():
        hint = "" if checks_every_call() else "; set ROPE_DISPATCH_CHECK=1 to stop at the call that does it"
        raise IndexError(found.describe() + when + hint)


@functools.cache
def checks_every_call() -> bool:
    return os.environ.get("ROPE_DISPATCH_CHECK", "").strip().lower() not in ("", "0", "false", "no", "off")


def check_after_call(device: torch.device) -> None:
    if checks_every_call() and not devices.is_capturing(device):
        check_indices()


def first_true(mask: Tensor) -> tuple[int, ...] | None:
    if not devices.has_values(mask) or not mask.any():
        return None
    return tuple(mask.nonzero()[0].tolist())


def check_int_positions(rotation: Rotation, batch: int, sequence: int) -> None:
    first, rows = rotation.positions, rotation.rows
    if not isinstance(first, Operand) and (first < 0 or (first + sequence > rows and batch * sequence > 0)):
        raise IndexError(
            f"positions run from {first} to {first + sequence - 1}, "
            f"but the table holds 0 to {rows - 1} (max_positions is {rows})"
        )


def check_positions_on_host(positions: Tensor, rows: int) -> None:
    if positions.is_floating_point():
        if (token := first_true(~positions.isfinite())) is not None:
            raise IndexError(f"positions{list(token)} is {float(positions[token])}, but must be finite")
        return
    positions = positions.long()
    if (token := first_true((positions < -1) | (positions >= rows))) is not None:
        raise IndexError(
            f"positions{list(token)} is {int(positions[token])}, but the table holds 0 to {rows - 1} "
            f"(max_positions is {rows}; -1 is padding)"
        )


def may_replay(job: Job, is_first: bool) -> bool:
    """False if there is an error to raise, which a validated call then does in the caller's names."""
    if not faults.checked_on_host(job.device):
        return not (is_first and faults.has_reached_host())
    try:
        check_on_host(job)
    except IndexError:
        return False
    return True


def check_on_host(job: Job) -> None:
    if (rotation := job.rotation) is not None and isinstance(rotation.positions, Operand):
        check = check_shifts_on_host if rotation.is_shift else check_positions_on_host
        check(rotation.positions.tensor, rotation.rows)
    for slots in (job.slots, job.source_slots):
        if slots is not None and slots.page_table is not None and job.cache is not None:
            _check_pages_on_host(slots, slots.page_table, job.cache)
        elif slots is not None:
            check_slots_on_host("slots", without_reserved(slots.tensor, slots.reserved_slot), job.slot_count)


def _check_pages_on_host(positions: Operand, table: PageTable, cache: Operand) -> None:
    if (token := first_true(paged_slots(positions, cache) >= cache.token_count)) is not None:
        raise IndexError(
            f"positions{list(token)} is {int(positions.tensor[token])} for request "
            f"{int(table.requests.tensor[token])}, with no page behind it in kv_indices: kv_indptr has "
            f"{max(0, len(table.starts) - 1)} requests, and the cache {cache.size(0)} pages of {cache.size(1)}"
        )


def check_shifts_on_host(shift: Tensor | int, rows: int) -> None:
    if isinstance(shift, Tensor):
        token = first_true((shift.long() >= rows) | (shift.long() <= -rows))
        label, value = ("", 0) if token is None else (f"shift{list(token)}", int(shift[token]))
    else:
        label, value = "shift", shift
    if abs(value) >= rows:
        raise IndexError(f"{label} is {value}, but the table turns by at most {rows - 1} (max_positions is {rows})")


def check_slots_on_host(name: str, slots: Tensor, slot_count: int) -> None:
    if (token := first_true(slots.long() >= slot_count)) is not None:
        raise IndexError(
            f"{name}{list(token)} is {int(slots[token])}, but the cache holds 0 to {slot_count - 1} "
            "(a negative slot is padding)"
        )
