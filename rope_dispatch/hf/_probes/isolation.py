"""Shields a probe from the caller's modes, and other threads from the probe."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..._dispatch import use_backend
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


def seeded() -> torch.Generator:
    return torch.Generator("cpu").manual_seed(0)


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
