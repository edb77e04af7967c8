"""Bad indices met on an accelerator, where they cannot be raised at once."""

import enum

import torch
from torch import Tensor

from ._support.devices import has_values, lasting_zero, synchronize
from ._support.notices import warn_caller


class Fault(enum.IntFlag):
    POSITION = 1
    SLOT = 2
    PAGE = 4

    def describe(self) -> str:
        causes = {
            Fault.POSITION: "a position below -1, past the table or not finite (that token's rotated channels "
            "are NaN, and nothing was stored for it), or a shift as long as the table (that token was not moved)",
            Fault.SLOT: "a slot past the cache (nothing was stored for that token, and gather read it as NaN)",
            Fault.PAGE: "a position with no page behind it in slots() (it got a slot past the cache)",
        }
        found = " and ".join(cause for fault, cause in causes.items() if fault in self)
        return f"rope_dispatch met {found}"


_flags: dict[torch.device, Tensor] = {}


def warn_of_earlier(fault: Fault) -> None:
    warn_caller(f"{fault.describe()} in an earlier call; check_indices() clears this")


def checked_on_host(device: torch.device) -> bool:
    """Whether index values can be read, and so refused, without stalling a device."""
    return device.type == "cpu"


def record(fault: Fault, bad: Tensor) -> None:
    """Note the fault if any element of `bad` is set, without reading it on the host."""
    if has_values(bad):
        flags_on(bad.device).bitwise_or_(bad.any() * fault.value)


def flags_on(device: torch.device) -> Tensor:
    if device not in _flags:
        _flags.setdefault(device, lasting_zero(device))
    return _flags[device]


def take_recorded() -> Fault:
    found = Fault(0)
    for device, flags in list(_flags.items()):
        synchronize(device)
        if raised := int(flags):
            found |= Fault(raised)
            flags.zero_()
            synchronize(device)
    return found
