"""Bad indices met on an accelerator, where they cannot be raised at once."""

import ctypes
import enum
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ._torch.devices import beside_captures, has_values, is_capturing, lasting_zero, outside_modes, synchronize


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


_kernel_flags: list[KernelFlags] = []
_flags: dict[torch.device, Tensor] = {}  # for the backends that are written in tensor ops
_host_copies: dict[torch.device, Tensor] = {}  # of the flags, as they were at the last `send_to_host`


def checked_on_host(device: torch.device) -> bool:
    """Whether index values can be read, and so refused, without stalling a device."""
    return device.type == "cpu"


def record(fault: Fault, bad: Tensor) -> None:
    """Note the fault if any element of `bad` is set, without reading it on the host."""
    if has_values(bad):
        flags_on(bad.device).bitwise_or_((bad.any() if bad.ndim else bad) * fault.value)


def send_to_host(device: torch.device) -> None:
    """Lets `has_reached_host` see what the device's stream has recorded so far. It does not wait."""
    if device.type not in ("cuda", "cpu") or device not in _flags or is_capturing(device):
        return
    with outside_modes():
        if device not in _host_copies:
            with beside_captures(device):
                zero = torch.zeros((), dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
            _host_copies.setdefault(device, zero)
        _host_copies[device].copy_(_flags[device], non_blocking=True)


def has_reached_host() -> bool:
    is_copied = any(copy.tolist() for copy in list(_host_copies.values()))
    return is_copied or any(flags.any_is_set() for flags in _kernel_flags)


def flags_on(device: torch.device) -> Tensor:
    if device not in _flags:
        _flags.setdefault(device, lasting_zero(device))
    return _flags[device]


def take_recorded() -> Fault:
    """Waits for the devices, and clears their records."""
    found = Fault(0)
    for words in _kernel_flags:
        found |= words.take()
    for device, flags in list(_flags.items()):
        synchronize(device)
        if raised := int(flags):
            found |= Fault(raised)
            flags.zero_()
            synchronize(device)
        if device in _host_copies:
            _host_copies[device].zero_()
    return found
