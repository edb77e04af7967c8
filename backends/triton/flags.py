"""The words in which the kernel records bad indices."""

import ctypes

import torch

from ..faults import Fault, warn_of_earlier

_FAULTS = (Fault.POSITION, Fault.SLOT)


class Flags:
    """They are in host memory, so that the host can read them without waiting for the device."""

    def __init__(self, pinned: bool) -> None:
        with torch.inference_mode(False):
            self.tensor = torch.zeros(len(_FAULTS), dtype=torch.int32, device="cpu", pin_memory=pinned)
        self._words = (ctypes.c_int32 * len(_FAULTS)).from_address(self.tensor.data_ptr())
        self._either = ctypes.c_int64.from_address(self.tensor.data_ptr())
        self._reported = False

    def _raised(self) -> Fault:
        return Fault(sum(fault for fault, word in zip(_FAULTS, self._words, strict=True) if word))

    def warn_once(self) -> None:
        """Of the faults seen so far. It does not wait for the device."""
        if self._either.value and not self._reported:
            self._reported = True
            warn_of_earlier(self._raised())

    def take(self) -> Fault:
        raised = self._raised()
        for place, fault in enumerate(_FAULTS):
            if fault in raised:
                self._words[place] = 0
        self._reported = False
        return raised
