"""Shields a probe from the caller's modes, and other threads from the probe."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from ..._dispatch import use_backend
from ...backends._torch.internals import without_dispatch_modes
from .._common.findings import UnprovenError


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    with contextlib.ExitStack() as modes:
        # These two touch state of the whole process, so they are entered only to undo the caller's own.
        if torch.get_default_device().type != "cpu":
            modes.enter_context(torch.device("cpu"))
        if torch.is_autocast_enabled("cpu"):
            modes.enter_context(torch.autocast("cpu", enabled=False))
        with torch.inference_mode(False), torch.enable_grad(), use_backend("torch"), _NoGlobalRandomness():
            yield


@contextlib.contextmanager
def apart_from_the_call() -> Iterator[None]:
    """For a probe in the middle of a forward pass. No checkpoint may count its ops or its saved tensors."""
    with without_dispatch_modes(), saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved), isolated():
        yield


class OwnKernelError(Exception):
    """The function hands its tensors' memory to a kernel of its own, which may check no shape and no device."""


class NoAddresses(TorchFunctionMode):
    """Stops such a function before it compiles or launches anything."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in ("data_ptr", "untyped_storage", "__dlpack__"):
            raise OwnKernelError
        return function(*args, **(kwargs or {}))


def seeded(seed: int = 0) -> torch.Generator:
    return torch.Generator("cpu").manual_seed(seed)


class _NoGlobalRandomness(TorchFunctionMode):
    """Code that draws random numbers is none of our formulas, and must not use up the process's sequence."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        draws = _is_random(getattr(function, "__name__", "")) and options.get("generator") is None
        if draws and options.get("training", True) and options.get("p") != 0:  # a dropout may be off
            raise UnprovenError("draws random numbers")
        return function(*args, **options)


@functools.cache
def _is_random(name: str) -> bool:
    overloads = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    tags = (getattr(overloads, overload).tags for overload in getattr(overloads, "overloads", list)())
    return name.startswith("dropout") or any(torch.Tag.nondeterministic_seeded in own for own in tags)
