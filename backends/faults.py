"""Bad indices met on an accelerator, where they cannot be raised at once."""

import ctypes
import enum
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._torch.devices import beside_captures, has_values, is_capturing, lasting, outside_modes, synchronize
from ._torch.internals import without_function_modes


class Fault(enum.IntFlag):
    POSITION = 1
    SLOT = 2
    PAGE = 4
    BOUNDS = 8

    def describe(self) -> str:
        causes = {
            Fault.POSITION: "a position below -1, past the table or not finite (that token's rotated channels "
            "are NaN, and nothing was stored for it), or a shift as long as the table (that token was not moved)",
            Fault.SLOT: "a slot past the cache (nothing was stored for that token, its rotated channels are NaN, and "
            "gather read it as NaN)",
            Fault.PAGE: "a position with no page behind it in slots() (it got a slot past the cache)",
            Fault.BOUNDS: "cu_seqlens that are not cumulative lengths within total_tokens (every token got a bad "
            "position)",
        }
        found = " and ".join(cause for fault, cause in causes.items() if fault in self)
        return f"rope_dispatch met {found}"


class KernelFlags:
    """Zeroed int32 words in pinned host memory, which kernels on `devices` set. The host reads them without waiting."""

    FAULTS = Fault.POSITION, Fault.SLOT  # one for each word
    BYTES = 4 * len(FAULTS)

    def __init__(self, address: int, devices: Collection[torch.device], memory: Any = None) -> None:
        self.address, self._devices, self.memory = address, devices, memory  # `memory` owns the words, if anything does
        self._words = (ctypes.c_int32 * len(self.FAULTS)).from_address(address)
        self._either = ctypes.c_int64.from_address(address)
        _kernel_flags.append(self)

    def any_is_set(self) -> bool:
        return bool(self._either.value)

    def take(self) -> Fault:
        for device in list(self._devices):
            synchronize(device)
        found = Fault(0)
        for place, fault in enumerate(self.FAULTS):
            if self._words[place]:
                self._words[place] = 0
                found |= fault
        return found


class _Record(NamedTuple):
    """A device's faults, in its own memory.

    `marks` has a row for each fault, with a bool for each token of a call, so that one elementwise op records a mask.
    Its row 0 starts with `word`, an int64 into which the kernels that find indices OR a `Fault`.
    """

    marks: Tensor
    word: Tensor


_MARKS_SHAPE = 1 + len(Fault), 4096
_NO_MARKS = bytes(math.prod(_MARKS_SHAPE))
_kernel_flags: list[KernelFlags] = []
_flags: dict[torch.device, _Record] = {}
_host_copies: dict[torch.device, Tensor] = {}  # of the marks, as they were at the last `send_to_host`
_pools: list[Any] = []  # those that hold marks which were made during a capture


def checked_on_host(device: torch.device) -> bool:
    """Whether index values can be read, and so refused, without stalling a device."""
    return device.type == "cpu"


def record(fault: Fault, bad: Tensor) -> None:
    """Note the fault if any element of `bad` is set, without reading it on the host."""
    if not has_values(bad):
        return
    if bad.numel() > _MARKS_SHAPE[1] or not bad.is_contiguous():
        bad = bad.any()
    row_start = fault.bit_length() * _MARKS_SHAPE[1]
    marks_on(bad.device).as_strided(bad.shape, bad.stride(), row_start).logical_or_(bad)


def send_to_host(device: torch.device) -> None:
    """Lets `has_reached_host` see what the device's stream has recorded so far. It does not wait."""
    if device.type not in ("cuda", "cpu") or device not in _flags or is_capturing(device):
        return
    if device not in _host_copies:
        with outside_modes(), beside_captures(device):
            zeros = torch.zeros(_MARKS_SHAPE, dtype=torch.bool, device="cpu", pin_memory=device.type == "cuda")
        _host_copies.setdefault(device, zeros)
    with without_function_modes():
        _host_copies[device].copy_(_flags[device].marks, non_blocking=True)


def has_reached_host() -> bool:
    is_copied = any(ctypes.string_at(copy.data_ptr(), copy.numel()) != _NO_MARKS for copy in [*_host_copies.values()])
    return is_copied or any(flags.any_is_set() for flags in _kernel_flags)


def flags_on(device: torch.device) -> Tensor:
    return _record_on(device).word


def marks_on(device: torch.device) -> Tensor:
    return _record_on(device).marks


def _record_on(device: torch.device) -> _Record:
    if device not in _flags:
        marks = _lasting_marks(device)
        with outside_modes():
            _flags.setdefault(device, _Record(marks, marks.view(torch.int64)[0, 0]))
    return _flags[device]


def _lasting_marks(device: torch.device) -> Tensor:
    """Any later call may write them, whatever the mode or the graph in which this one runs."""
    if not is_capturing(device):
        return lasting(device, lambda: torch.zeros(_MARKS_SHAPE, dtype=torch.bool, device=device))
    # Every replay would overwrite memory from the graph's pool, and would repeat a captured zeroing.
    module = torch.get_device_module(device)
    with module.device(device), outside_modes():
        if (stream := module.Stream()) == module.current_stream():  # torch deals out the same few in turn
            stream = module.Stream()
        _pools.append(module.MemPool())
        with module.use_mem_pool(_pools[-1]):
            marks = torch.empty(_MARKS_SHAPE, dtype=torch.bool, device=device)
        with module.stream(stream):
            return marks.zero_()


def take_recorded() -> Fault:
    """Waits for the devices, and clears their records."""
    found = Fault(0)
    for words in _kernel_flags:
        found |= words.take()
    for device, (marks, _) in list(_flags.items()):
        synchronize(device)
        of_kernels, *rows = marks.view(torch.uint8).cpu().amax(1).tolist()
        if raised := of_kernels | sum(fault for fault, is_marked in zip(Fault, rows, strict=True) if is_marked):
            found |= Fault(raised)
            marks.zero_()
            synchronize(device)
        if device in _host_copies:
            _host_copies[device].zero_()
    return found
