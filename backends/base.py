"""What a backend must answer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .features import features_of
from .index_jobs import IndexLauncher
from .job import Job

Outputs = tuple[Tensor | None, ...]
# A public call's op, order of backends, activations, positions, slots and options, before validation.
CallKey = tuple[Any, ...]


class Prepared(NamedTuple):
    """A call that has passed validation."""

    jobs: tuple[Job, ...]  # one, but for a move
    outputs: Outputs
    allocate: Callable[..., Outputs]  # makes `outputs` from a call's activations; holds none of the caller's tensors


class Replayer(Protocol):
    """Holds a backend's plans: what it does for a call whose signature it has seen."""

    def replay(self, *call: Any) -> Outputs | None:
        """Runs a `CallKey` that needs no new validation. Otherwise it does nothing, and returns None."""

    def remember_route(self, *call_and_route: Any) -> None:
        """Calls like this `CallKey` will return `route(activations, positions, options)`."""


class Backend(ABC):
    serves: frozenset[str]  # names from `features.py`
    half_precision_ulps = 1  # the error bound for fp16 and bf16, at the length of the rotated pair

    @abstractmethod
    def unavailable(self, device: torch.device) -> str | None:
        """Why this backend cannot run on the device, or None.

        The first call may build. It also tries a launch that touches no caller's memory, because once
        `run` has begun it is too late to fall back.
        """

    def details(self, device: torch.device) -> str | None:
        """What `info` says of a backend that is available on the device."""
        return None

    def declines(self, job: Job) -> str | None:
        """Why this backend cannot take the job, or None."""
        if unserved := features_of(job) - self.serves:
            return f"it does not support {' or '.join(sorted(unserved))}"
        return self.exceeded_limit(job)

    def exceeded_limit(self, job: Job) -> str | None:
        """For a job whose features are all served: the limit of size or layout that it passes, or None."""
        return None

    @abstractmethod
    def run(self, job: Job) -> None:
        """Do the job, and move the version counter of each tensor written."""

    def remember(self, call: CallKey, prepared: Prepared) -> Replayer | None:
        """Keep a plan for later calls like this one, which has just been validated and run."""
        return None

    def index_launcher(self, device: torch.device) -> IndexLauncher | None:
        """What runs index jobs on a device where the backend is available. Without one, tensor ops do them."""
        return None
