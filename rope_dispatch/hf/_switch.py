"""Switches single objects to a subclass with other methods, and back.

A subclass binds to whichever instance it is called on, so copies and `DataParallel` replicas use
their own weights, and it needs no state while a model runs, so a checkpoint may be recomputed anywhere.
"""

from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

from ._fusion import Fusion
from ._variant import UnprovenError

_SWITCH = "_rope_dispatch_routing"


class Switch:
    """The subclass of `base` with some methods, and the options that it was made for."""

    fusion: Fusion
    options: tuple[bool, bool]  # `patch`'s fuse_norms and keep_dtype

    def __init__(
        self, base: type, methods: Mapping[str, Callable[..., Any]], metaclass: Callable[..., type] = type
    ) -> None:
        self.base = base
        self.method_names = tuple(name for name in methods if name != "__reduce_ex__")
        # Sharding and device-map policies go by a class's name.
        identity = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
        self.subclass = metaclass(base.__name__, (base,), {**methods, **identity, _SWITCH: self})

    def __deepcopy__(self, memo: object) -> "Switch":
        return self

    def check_reaches(self, instance: object) -> None:
        for name in self.method_names:
            if name in vars(instance) and not _saved_methods(instance, getattr(self.base, name)):
                raise UnprovenError(f"its {name} has been replaced; patch the model before wrapping it")

    def install(self, instance: object) -> None:
        _set_class(instance, self.subclass)
        self._rebind(instance, self.base, self.subclass)

    def remove(self, instance: object) -> None:
        _set_class(instance, self._without_subclass(type(instance)))
        self._rebind(instance, self.subclass, self.base)

    def _rebind(self, instance: object, old: type, new: type) -> None:
        for name in self.method_names:
            for attribute in _saved_methods(instance, getattr(old, name)):
                vars(instance)[attribute] = MethodType(getattr(new, name), instance)

    def _without_subclass(self, cls: type) -> Any:
        """FSDP and parametrisations derive classes of their own from a module's, and those must stay."""
        if cls is self.subclass:
            return self.base
        if not issubclass(cls, self.subclass):
            return cls
        return type(cls.__name__, tuple(map(self._without_subclass, cls.__bases__)), dict(vars(cls)))


def switch_of(instance: object) -> Switch | None:
    return getattr(type(instance), _SWITCH, None)


def _set_class(instance: object, cls: type) -> None:
    instance.__class__ = cls
    # torch 2.11's compiler checks a module's class again only after its __dict__ has been written.
    vars(instance)[_SWITCH] = None
    del vars(instance)[_SWITCH]


def _saved_methods(instance: object, function: object) -> list[str]:
    """The attributes in which wrappers keep a bound method, as accelerate does in `_old_forward`."""
    methods = ((name, it) for name, it in vars(instance).items() if isinstance(it, MethodType))
    return [name for name, method in methods if method.__func__ is function and method.__self__ is instance]
