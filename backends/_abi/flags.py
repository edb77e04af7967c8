"""The words in which a kernel records bad indices."""

import ctypes

from ..faults import Fault

_FAULTS = (Fault.POSITION, Fault.SLOT)


class Flags:
    """Zeroed int32 words in pinned host memory, so that the host can read them without waiting for the device.

    The kernel sets a word for each fault.
    """

    WORDS = len(_FAULTS)

    def __init__(self, address: int) -> None:
        self.address = address
        self._words = (ctypes.c_int32 * self.WORDS).from_address(address)
        self._either = ctypes.c_int64.from_address(address)

    def any_is_set(self) -> bool:
        return bool(self._either.value)

    def take(self) -> Fault:
        found = Fault(0)
        for place, fault in enumerate(_FAULTS):
            if self._words[place]:
                self._words[place] = 0
                found |= fault
        return found
