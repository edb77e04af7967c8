"""Starts a backend once on each device, and keeps what came of it."""

import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

import torch

from .._torch.devices import beside_captures

Started = TypeVar("Started")


class Starts(Generic[Started]):
    """`start` raises one of `failures` if the backend cannot run on the device."""

    def __init__(self, start: Callable[[torch.device], Started], failures: tuple[type[Exception], ...]) -> None:
        self.started: dict[torch.device, Started] = {}
        self._start, self._failures, self._lock = start, failures, threading.Lock()
        self._reasons: dict[torch.device, str] = {}
        if hasattr(os, "register_at_fork"):  # the thread that holds the lock does not live on in a child
            os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.Lock()))

    def failure(self, device: torch.device) -> str | None:
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        with self._lock:
            if device not in self.started and device not in self._reasons:
                try:
                    with beside_captures(device):
                        self.started[device] = self._start(device)
                except self._failures as error:
                    self._reasons[device] = str(error) or repr(error)
        return self._reasons.get(device)
