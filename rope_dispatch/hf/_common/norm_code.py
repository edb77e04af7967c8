"""The code that a call of a norm runs, and whose it is."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ...backends._torch.internals import CALL_ATTRIBUTES
from .dependencies import Dependencies
from .norm_kind import bound_methods, settings_of, weights_of
from .origins import origin_of

_OF_TORCH = nn.Module.register_buffer.__globals__  # a wrapper copies a function's names, but not its globals


def dependencies_of(norm: Any, methods: Mapping[str, Callable[..., Any]]) -> Dependencies:
    """For a function, or for a module with these methods in place of its class's."""
    if not isinstance(norm, nn.Module):
        return Dependencies(norm)
    dependencies = Dependencies(tuple(methods.values()))
    dependencies.follow_class(type(norm))
    dependencies.watch_class(type(norm), ("__getattribute__", *weights_of(norm), *dict(settings_of(norm))))
    return dependencies


def methods_in_use(module: nn.Module) -> dict[str, Callable[..., Any]]:
    """Those of the instance's own methods that a call may reach."""
    bound, reached = bound_methods(module), dict[str, Callable[..., Any]]()
    while True:
        names = {"forward", *dependencies_of(module, reached).names} if bound else set()
        if bound.keys() & names == reached.keys():
            return reached
        reached = {name: function for name, function in bound.items() if name in names}


def why_call_differs(module: nn.Module) -> str | None:
    """Why a call of the module may do more than run its hooks and its `forward`."""
    for name in ("__call__", *CALL_ATTRIBUTES[1:]):
        function = getattr(type(module) if name == "__call__" else module, name)
        if function is not None and getattr(function, "__globals__", None) is not _OF_TORCH:
            return f"is called through {origin_of(function)}; remove that wrapper"
    return None


def name_of(norm: object, methods: Mapping[str, Callable[..., Any]]) -> str:
    """Such as "transformers's Qwen3RMSNorm with liger_kernel's forward"."""
    forward = methods.get("forward", getattr(type(norm), "forward", None))
    is_own = "forward" not in methods and ".forward" in getattr(forward, "__qualname__", ".forward")
    return origin_of(norm) if is_own else f"{origin_of(norm)} with {origin_of(forward)}"
