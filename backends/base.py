"""What a backend must answer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .faults import Fault
from .job import Job

Outputs = tuple[Tensor | None, ...]
Replay = Callable[..., Outputs | None]


class Call(NamedTuple):
    """A public call's arguments before validation. To a backend they are only a lookup key."""

    op: Callable[..., Any]
    order: Any
    activations: tuple[Any, ...]
    positions: Any
    slots: Any
    settings: tuple[Any, ...]


class Prepared(NamedTuple):
    job: Job
    outputs: Outputs
    allocate: Callable[..., Outputs]  # makes `outputs` from a call's activations; holds no tensor


def beyond_kernels(job: Job) -> str | None:
    """Why no kernel that works on raw memory in fp32 can take the job, or None."""
    for tensor in job.tensors():
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return f"it cannot address a {type(tensor).__name__}"
        if tensor.is_neg():
            return "it cannot read a lazily negated view"
        if tensor.dtype == torch.float64:
            return "it has no float64 kernel"
    return None


class Backend(ABC):
    half_precision_ulps = 1  # the error bound for fp16 and bf16, at the length of the rotated pair

    @abstractmethod
    def unavailable(self, device: torch.device) -> str | None:
        """Why this backend cannot run on the device, or None.

        The first call may build. It also tries a launch that touches no caller's memory, because once
        `run` has begun it is too late to fall back.
        """

    def declines(self, job: Job) -> str | None:
        """Why this backend cannot take the job, or None."""
        return None

    @abstractmethod
    def run(self, job: Job) -> None:
        """Do the job, and move the version counter of each tensor written."""

    def remember(self, call: Call, prepared: Prepared) -> Replay | None:
        """Offer a shortcut for calls like one that has just been validated and run.

        The result takes the fields of a `Call`. It runs the call and returns its outputs if that
        needs no new validation, and otherwise returns None having done nothing.
        """
        return None

    def take_faults(self) -> Fault:
        """Wait for the device, then return and clear the faults held by this backend itself."""
        return Fault(0)
