"""The words in which a kernel records bad indices."""

import ctypes

from ..faults import Fault, warn_of_earlier

_FAULTS = (Fault.POSITION, Fault.SLOT)


class Flags:
    """Zeroed int32 words in pinned host memory, so that the host can read them without waiting for the device.

    The kernel sets a word for each fault. The last word says that the host has warned of them.
    """

    WORDS = len(_FAULTS) + 1

    def __init__(self, address: int) -> None:
        self.address = address
        self._words = (ctypes.c_int32 * self.WORDS).from_address(address)
        self._either = ctypes.c_int64.from_address(address)

    def _raised(self) -> Fault:
        return Fault(sum(fault for fault, word in zip(_FAULTS, self._words, strict=False) if word))

    def warn_once(self) -> None:
        """Warns of the faults seen so far. It does not wait for the device."""
        if self._either.value and not self._words[-1]:
            self._words[-1] = 1
            warn_of_earlier(self._raised())

    def take(self) -> Fault:
        raised = self._raised()
        for place, fault in enumerate(_FAULTS):
            if fault in raised:
                self._words[place] = 0
        self._words[-1] = 0
        return raised
