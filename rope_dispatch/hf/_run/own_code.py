"""Leaves a model to its own code where "auto" has only the `torch` backend, whose checks make it the slower.

A method decides as it is entered, so that a checkpoint's recomputation runs the same ops as its forward pass.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..._dispatch import is_auto, override, why_only_torch
from ..._dispatch.registry import platform_of
from ...backends._build.compilers import host_compiler
from ...backends._torch.devices import outside_modes
from ...backends._torch.internals import in_backward, is_jit_tracing
from .launch import narrowed

_reasons: dict[torch.device, str | None] = {}
_answers: dict[tuple[object, torch.dtype, torch.device], str] = {}  # empty where the kernels run
_forward_order: str | None = None  # a backward pass may run on another thread, or after a `use_backend` block


def why_own_code_runs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """For a call of a patched method. It goes by the first tensor."""
    global _forward_order
    if is_jit_tracing():
        return "torch.jit.trace is given standard ops"
    if (order := override.order) is not _forward_order:
        order = _forward_order = _forward_order if in_backward() else order
    for value in (*args, *kwargs.values()) if args else kwargs.values():
        if type(value) is Tensor or isinstance(value, Tensor):  # the first is quicker
            if (answer := _answers.get(key := (order, value.dtype, value.device))) is None:
                answer = _answers[key] = (is_auto(order) and _explained(value)) or ""
            return answer or None
    return None


def why_own_code(module: nn.Module) -> str | None:
    """Why the module would run its own code now, as far as that is known without a long build."""
    weight = next(module.parameters(), None)
    if weight is None or not is_auto(override.order):
        return None
    is_known = weight.dtype is torch.float64 or weight.device in _reasons
    if not is_known and platform_of(weight.device) in ("cpu", "NVIDIA", "AMD") and host_compiler() is not None:
        return None
    return _explained(weight)


def _explained(tensor: Tensor) -> str | None:
    reason = _reason(tensor)
    return reason and f"only the torch backend is left, and the model's own code is faster ({reason})"


def _reason(tensor: Tensor) -> str | None:
    if tensor.dtype is torch.float64:
        return "the kernels do not take float64"
    if (device := tensor.device) not in _reasons:
        with outside_modes():
            _reasons[device] = None if device.type == "meta" else why_only_torch(device)
    return _reasons[device]


class NarrowingSite:
    """Stands for a `CallSite` under `keep_dtype`, where the model's own function is to run."""

    def __init__(self, name: str) -> None:
        self.name = name

    def call(
        self,
        pending: object,
        norms: None,
        attention: object,
        function: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        return narrowed(function(*args, **kwargs))
