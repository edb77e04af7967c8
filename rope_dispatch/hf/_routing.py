"""Switches single modules to a subclass whose methods call stand-ins, and back.

A subclass binds to whichever instance it is called on, so copies and `DataParallel` replicas use
their own weights, and it needs no state while a model runs, so a checkpoint may be recomputed anywhere.
"""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from ._methods import rotation_calls, with_globals
from ._stand_in import StandIn
from ._variant import UnprovenError, Variant

_ROUTING = "_rope_dispatch_routing"


class Routing:
    """The subclass of `base` for some rotation functions, given by name."""

    def __init__(self, base: type[nn.Module], variants: dict[str, Variant]) -> None:
        self.base = base
        self.variants = variants
        methods = {}
        for name, functions in rotation_calls(base).items():
            stand_ins = {it: StandIn(function, variants[it]) for it, function in functions.items()}
            methods[name] = self._switch(getattr(base, name), with_globals(getattr(base, name), stand_ins))
        self.method_names = tuple(methods)
        # Sharding and device-map policies go by a class's name.
        identity = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
        members = {**methods, **identity, _ROUTING: self, "__reduce_ex__": _reduce}
        self.subclass: type[nn.Module] = type(base.__name__, (base,), members)

    def __reduce__(self) -> tuple[Any, ...]:
        return Routing, (self.base, self.variants)

    def __deepcopy__(self, memo: object) -> "Routing":
        return self

    def check_reaches(self, module: nn.Module) -> None:
        for name in self.method_names:
            if name in vars(module) and not _saved_methods(module, getattr(self.base, name)):
                raise UnprovenError(f"its {name} has been replaced; patch the model before wrapping it")

    def install(self, module: nn.Module) -> None:
        _set_class(module, self.subclass)
        self._rebind(module, self.base, self.subclass)

    def remove(self, module: nn.Module) -> None:
        _set_class(module, self._without_subclass(type(module)))
        self._rebind(module, self.subclass, self.base)

    def _switch(self, plain: Callable[..., Any], routed: Callable[..., Any]) -> Callable[..., Any]:
        # Someone may have wrapped the bound method, and still call it after an undo.
        @functools.wraps(plain)
        def method(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return (routed if isinstance(module, self.subclass) else plain)(module, *args, **kwargs)

        return method

    def _rebind(self, module: nn.Module, old: type, new: type) -> None:
        for name in self.method_names:
            for attribute in _saved_methods(module, getattr(old, name)):
                vars(module)[attribute] = MethodType(getattr(new, name), module)

    def _without_subclass(self, cls: type) -> Any:
        """FSDP and parametrisations derive classes of their own from a module's, and those must stay."""
        if cls is self.subclass:
            return self.base
        if not issubclass(cls, self.subclass):
            return cls
        return type(cls.__name__, tuple(map(self._without_subclass, cls.__bases__)), dict(vars(cls)))


def routing_of(module: nn.Module) -> Routing | None:
    return getattr(type(module), _ROUTING, None)


def _set_class(module: nn.Module, cls: type[nn.Module]) -> None:
    module.__class__ = cls
    # torch 2.11's compiler checks a module's class again only after its __dict__ has been written.
    vars(module)[_ROUTING] = None
    del vars(module)[_ROUTING]


def _saved_methods(module: nn.Module, function: object) -> list[str]:
    """The attributes in which wrappers keep a bound method, as accelerate does in `_old_forward`."""
    methods = ((name, it) for name, it in vars(module).items() if isinstance(it, MethodType))
    return [name for name, method in methods if method.__func__ is function and method.__self__ is module]


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    """pickle finds a class by its name, which leads to the base."""
    return new_routed_module, (routing_of(module),), module.__getstate__()


def new_routed_module(routing: Routing) -> nn.Module:
    """Pickles name this function, so it must stay here."""
    return object.__new__(routing.subclass)
