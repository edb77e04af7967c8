"""Switches single objects to a subclass with other methods, and back.

A subclass binds to whichever instance it is called on, so copies and `DataParallel` replicas use
their own weights, and it needs no state while a model runs, so a checkpoint may be recomputed anywhere.
If someone replaces a method, on the base or through the subclass, their method is the one that runs.
"""

import functools
from collections.abc import Callable, Mapping
from types import FunctionType, MethodType
from typing import Any, Protocol

from torch.compiler import is_compiling

from ...backends._torch.internals import INLINED_MODULE
from .._common.dependencies import ABSENT
from .._common.findings import UnprovenError
from .._common.origins import may_call, origin_of

_SWITCH = "_rope_dispatch_switch"


class Replacement(Protocol):
    """What runs in a method's place."""

    def run(self, instance: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def trace(self, instance: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


class Switch:
    """Makes a subclass of `base` in which some methods have replacements, and moves instances into it."""

    def __init__(self, base: type, replacements: Mapping[str, Replacement]) -> None:
        self.base = base
        self.methods = {name: _SwitchedMethod(self, name, replacement) for name, replacement in replacements.items()}
        # Sharding and device-map policies go by a class's name.
        members: dict[str, Any] = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
        members |= {**self.methods, "__reduce_ex__": _reduce, _SWITCH: self, **INLINED_MODULE}
        members |= {method.alias: method.function for method in self.methods.values()}
        if "__call__" in members:
            members["__call__"] = _call_through_switch(self.methods["__call__"])
        self.subclass: type = _metaclass_for(self)(base.__name__, (base,), members)

    def __call__(self) -> Any:
        """A blank instance of the subclass, for `copy` and `pickle` to fill."""
        return object.__new__(self.subclass)

    def check_reaches(self, instance: object) -> None:
        for name, method in self.methods.items():
            if name != "__call__" and name in vars(instance) and not _saved_methods(instance, method.plain):
                raise UnprovenError(f"its {name} has been replaced; patch the model before wrapping it")

    def why_bypassed(self, instance: object, known_wrapper: int) -> str | None:
        """Why a call of an installed instance would not reach a replacement. The wrapper with that id would."""
        for name, method in self.methods.items():
            replacement = getattr(self.base, name)
            if name != "__call__" and name in vars(instance):
                replacement = vars(instance)[name]
                is_known = id(replacement) == known_wrapper or _saved_methods(instance, method.function)
                if is_known or may_call(replacement, method.function.__code__):
                    continue
            if replacement is not method.plain:
                return f"its {name} has been replaced by {origin_of(replacement)}; patch again to have that probed"
        return None

    def install(self, instance: object) -> None:
        _move(instance, self.subclass, {method.plain: method.function for method in self.methods.values()})

    def without_subclass(self, cls: type) -> Any:
        """FSDP and parametrisations derive classes of their own from a module's, and those must stay."""
        if cls is self.subclass:
            return self.base
        if not issubclass(cls, self.subclass):
            return cls
        return type(cls.__name__, tuple(map(self.without_subclass, cls.__bases__)), dict(vars(cls)))


def switch_of(instance: object) -> Any:
    return getattr(type(instance), _SWITCH, None)


def unswitch(instance: object) -> bool:
    """Gives the instance its own class back. False if it had no switch."""
    if (switch := switch_of(instance)) is not None:
        functions = {method.function: method.plain for method in switch.methods.values()}
        _move(instance, switch.without_subclass(type(instance)), functions)
    return switch is not None


class _SwitchedMethod:
    """The subclass's descriptor for one method. Each look-up gives `function`, or whatever has replaced `plain`.

    Choosing at the look-up means that a saved bound method keeps its meaning, as it would without the patch.

    Attributes:
        plain: The base's method, as it was probed.
        function: Computes what `plain` does, by the replacement if possible.
        alias: The subclass's name for `function`. Some releases of Dynamo can bind a function only by looking it up.
    """

    def __init__(self, switch: Switch, name: str, replacement: Replacement) -> None:
        self._switch, self._name, self.replacement = switch, name, replacement
        self.alias = f"{_SWITCH}_{name}"
        self.plain = plain = getattr(switch.base, name)

        @functools.wraps(plain)
        def function(instance: object, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                if isinstance(instance, switch.subclass):
                    return replacement.trace(instance, args, kwargs)
                return plain(instance, *args, **kwargs)
            if type(instance) is switch.subclass:
                return replacement.run(instance, args, kwargs)
            # Someone may have saved this, and still call it after an undo or another patch.
            current = getattr(type(instance), _SWITCH, None)
            method = None if current is None else current.methods.get(name)
            if method is None or method.plain is not plain:
                return plain(instance, *args, **kwargs)
            return method.replacement.run(instance, args, kwargs)

        self.function: Any = function

    def __get__(self, instance: object, owner: Any = None) -> Any:
        if instance is None:
            return getattr(super(self._switch.subclass, owner), self._name)
        if getattr(self._switch.base, self._name) is self.plain:
            return getattr(instance, self.alias)
        return getattr(super(self._switch.subclass, instance), self._name)

    @property
    def __wrapped__(self) -> object:
        """diffusers passes a processor only the arguments that its signature names, so that must follow the base's."""
        return getattr(self._switch.base, self._name)


def _call_through_switch(method: _SwitchedMethod) -> Callable[..., Any]:
    """Dynamo calls an object only if its `__call__` is a function."""

    def __call__(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        return instance._rope_dispatch_switch.methods["__call__"].__get__(instance)(*args, **kwargs)

    vars(__call__)["__wrapped__"] = method
    return __call__


def _metaclass_for(switch: Switch) -> type:
    """Makes the subclass pass for its base, to those who take it for the model's own class."""
    base, meta = switch.base, type(switch.base)
    displaced: dict[str, list[object]] = {}  # the base's own members, before each change through the subclass
    stood_for: dict[object, object] = {}  # the method behind each `stand_in`

    def is_subclass(cls: type) -> bool:
        return cls is vars(switch).get("subclass")

    def set_member(cls: type, name: str, value: object) -> None:
        if not is_subclass(cls):
            meta.__setattr__(cls, name, value)
        elif value is vars(cls).get(name, ABSENT) and displaced.get(name):  # a mock puts back what it found
            delete_member(cls, name)
        else:
            displaced.setdefault(name, []).append(vars(base).get(name, ABSENT))
            setattr(base, name, stood_for.get(value, value) if isinstance(value, FunctionType) else value)

    def delete_member(cls: type, name: str) -> None:
        if not is_subclass(cls):
            meta.__delattr__(cls, name)
        elif displaced.get(name) and (earlier := displaced[name].pop()) is not ABSENT:
            setattr(base, name, earlier)
        else:
            delattr(base, name)

    def class_call(cls: type) -> Callable[..., Any]:
        """Python asks for this both to read the class's `__call__`, which must be the base's, and to make an instance.

        A `__getattribute__` could tell the two apart, but torch 2.16 does not compile past one.
        """
        owners = (owner for owner in cls.__mro__ if not is_subclass(owner) and "__call__" in vars(owner))
        return stand_in(cls, vars(next(owners))["__call__"])

    @functools.cache  # Dynamo guards on its identity
    def stand_in(cls: type, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            is_method = args and isinstance(args[0], base)
            return method(*args, **kwargs) if is_method else meta.__call__(cls, *args, **kwargs)

        stood_for[call] = method
        return call

    def equals(cls: type, other: object) -> bool:
        return other is cls or (other is base and is_subclass(cls))

    members: dict[str, Any] = {"__setattr__": set_member, "__delattr__": delete_member, "__eq__": equals}
    if "__call__" in switch.methods:  # diffusers looks a processor's class up in registries, as for skipping layers
        members |= {"__call__": property(class_call), "__hash__": lambda cls: hash(base)}
    else:  # FSDP keeps a derived class for each hash, and would swap patched and unpatched modules' classes
        members["__hash__"] = meta.__hash__
    return type(meta.__name__, (meta,), members)


def _reduce(instance: Any, protocol: int) -> tuple[Any, ...]:
    """pickle would find the subclass by its name, which leads to the base. So the switch makes the new instance."""
    state = instance.__getstate__() if hasattr(instance, "__getstate__") else None
    return getattr(type(instance), _SWITCH), (), vars(instance) if state is None else state


def _move(instance: object, cls: type, functions: Mapping[object, Callable[..., Any]]) -> None:
    """Gives the instance another class, and each of its saved methods the function that takes its place."""
    instance.__class__ = cls
    # torch 2.11's compiler checks a module's class again only after its __dict__ has been written.
    vars(instance)[_SWITCH] = None
    del vars(instance)[_SWITCH]
    for old, new in functions.items():
        vars(instance).update(dict.fromkeys(_saved_methods(instance, old), MethodType(new, instance)))


def _saved_methods(instance: object, function: object) -> list[str]:
    """The attributes in which wrappers keep a bound method, as accelerate does in `_old_forward`."""
    methods = ((name, value) for name, value in vars(instance).items() if isinstance(value, MethodType))
    return [name for name, method in methods if method.__func__ is function and method.__self__ is instance]
