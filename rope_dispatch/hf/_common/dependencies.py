"""What a probed function relies on. Its probe holds only while all of that stays as it was."""

import functools
import itertools
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, KeysView
from contextvars import ContextVar
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, TypeGuard

from torch import Tensor

from ...backends._torch.internals import CALL_ATTRIBUTES, HOOK_ATTRIBUTES, VERSION_ATTRIBUTE
from .findings import UnprovenError
from .functions import File, code_objects, loaded_globals

ABSENT = object()
_DEFAULTS = itertools.repeat(ABSENT)
# A function of these packages may be replaced, but its inner workings are taken to mean what they always do.
_TRUSTED_PACKAGES = sys.stdlib_module_names | {"torch", "numpy", "einops", "packaging", "triton"}
_FOLLOWED_MODULES = "torch.nn.functional", "torch.nn.modules.normalization"
# What a call of an object may run without naming it.
_IMPLICIT_NAMES = frozenset(
    ("__call__", "__wrapped__", "backward", "setup_context", *CALL_ATTRIBUTES, *HOOK_ATTRIBUTES)
)
_HUB_KERNELS = "_ACTIVE_KERNEL_FUNCS"  # `kernels` sets it in each layer's call, and `CallSite` checks the layer
_MOST_DEPENDENCIES = 4096


class Dependencies:
    """Attributes of functions, files, classes and other objects, with the values that they had.

    It errs on the side of too many: each name in a function is looked for on each object that the function reaches.

    Args:
        has_run: The code that the probes have run, if that is known. A dictionary may be a dispatcher's registry of
            many ops, so its entries are all watched, but a function among them is followed only if it has run.

    Attributes:
        idle: The code of the functions that were left out so.
        names: All the names in the code that was followed.
        uses_triton: Whether that code reaches Triton, and so takes CPU tensors only in its interpreter.
    """

    def __init__(self, function: object = None, has_run: Collection[CodeType] | None = None) -> None:
        self.idle: list[CodeType] = []
        self.names: set[str] = set()
        self.uses_triton = False
        self._owners: list[object] = []
        self._attributes: list[str] = []
        self._values: list[object] = []
        # An object's own names, and those that it must not gain.
        self._lacked: list[tuple[KeysView[str], frozenset[str]]] = []
        self._watched: set[tuple[int, str]] = set()
        self._followed: dict[tuple[int, frozenset[str]], object] = {}  # holding an object keeps its id its own
        self._files: dict[int, object] = {}
        self._has_run, self._environment = has_run, _Environment(self.names)
        if function is not None:
            self.follow(function)

    def hold(self) -> bool:
        """Whether all is as it was. This runs in every layer of every step, so the long loop is left to C."""
        for present, lacked in self._lacked:
            if not present.isdisjoint(lacked):
                return False
        try:
            return list(map(getattr, self._owners, self._attributes, _DEFAULTS)) == self._values
        except Exception:  # a new value, such as a tensor, may refuse to be compared
            return False

    def integers(self) -> set[int]:
        """The constants of the code that was followed, and the settings that it reads."""
        codes = (code for value in self._values if isinstance(value, CodeType) for code in code_objects(value))
        constants = itertools.chain.from_iterable(code.co_consts for code in codes)
        return {value for value in (*self._values, *constants) if type(value) is int}

    def watch(self, owner: object, attribute: str) -> object:
        """Returns the attribute's value, without following it."""
        try:
            value = getattr(owner, attribute, ABSENT)
        except (ValueError, RuntimeError):  # an empty cell, or a tensor that does not count its changes
            raise UnprovenError("depends on a value whose changes cannot be seen") from None
        if (id(owner), attribute) not in self._watched:
            self._watched.add((id(owner), attribute))
            self._expect(owner, attribute, value)
        return value

    def watch_class(self, cls: type, names: Collection[str]) -> None:
        """Watches for a property that would hide one of an instance's attributes, without slow failed look-ups."""
        for owner in cls.__mro__[:-1]:
            self._lacked.append((vars(owner).keys(), frozenset(names) - vars(owner).keys()))
            for name in vars(owner).keys() & names:
                self.watch(owner, name)

    def watch_definition(self, function: FunctionType) -> None:
        """The parts of a function that can be replaced while it stays the same object."""
        for attribute in ("__code__", "__defaults__", "__kwdefaults__"):
            if getattr(function, attribute) is not None:  # new defaults change no call that worked without them
                self.watch(function, attribute)

    def watch_global(self, function: FunctionType, name: str) -> object:
        if id(scope := function.__globals__) not in self._files:
            self._files[id(scope)] = File(scope)
        return self.watch(self._files[id(scope)], name)

    def follow_class(self, cls: type, names: frozenset[str] = frozenset()) -> frozenset[str]:
        """All that a call of an instance, or of these methods, may reach through the class. Returns the names used."""
        while True:
            self.follow(cls, names)
            if self.names <= names:
                return names
            names |= self.names

    def follow(self, value: object, names: frozenset[str] = frozenset(), is_entry: bool = False) -> None:
        """All that a use of `value` may rely on, in code that has these names. An entry lies in a dictionary."""
        if is_entry and self._is_idle(value):
            self.idle.append(value.__code__)
            return
        key = id(value), frozenset() if isinstance(value, FunctionType) else names
        if key in self._followed:
            return
        self._followed[key] = value
        for part in self._parts_of(value, names):
            self.follow(part, names, is_entry or isinstance(value, dict))

    def _is_idle(self, value: object) -> TypeGuard[FunctionType]:
        if self._has_run is None or not isinstance(value, FunctionType):
            return False
        return value.__code__ not in self._has_run and all(name.startswith("__") for name in vars(value))

    def _parts_of(self, value: object, names: frozenset[str]) -> Iterable[object]:
        match value:
            # A kernel's source is fixed when it is defined, while its caches and the language's names change with use.
            case _ if _is_of_triton(value):
                self.uses_triton = True
            case _ if value is sys.modules:  # an import changes nothing that has been imported
                pass
            case FunctionType():
                self._follow_function(value)
            case str():
                self._environment.texts.add(value)
            case MethodType():
                return value.__func__, value.__self__
            case property():
                return [value.fget]
            case functools.partial():
                return value.func, value.args, value.keywords
            case tuple():
                return value
            case list() | set() | dict():
                copy = dict(value) if isinstance(value, dict) else value.copy()
                self._expect(SimpleNamespace(contents=value), "contents", copy)
                return list(copy.values() if isinstance(copy, dict) else copy)
            case Tensor():
                self.watch(value, VERSION_ATTRIBUTE)
            case ContextVar() if value.name != _HUB_KERNELS:
                return [self.watch(_CallResult(value.get, ABSENT), "result")]
            case type():
                return list(self._members_of_class(value, names | _IMPLICIT_NAMES))
            case ModuleType():
                return [self.watch(value, name) for name in vars(value).keys() & names]
            case _:
                return self._members_of_object(value, names)
        return ()

    def _members_of_object(self, value: object, names: frozenset[str]) -> list[object]:
        cls = type(value)
        names = _IMPLICIT_NAMES | (names if _is_trusted(cls.__module__) else self.follow_class(cls, names))
        own = {name for owner in cls.__mro__ for name in vars(owner).get("__slots__", ())} & names
        if isinstance(state := getattr(value, "__dict__", None), dict):
            own |= state.keys() & names
            self._lacked.append((state.keys(), names - own))
        return [self.watch(value, name) for name in own]

    def _members_of_class(self, cls: type, names: frozenset[str]) -> Iterator[object]:
        for name in names - {"__dict__"}:
            owners = [owner for owner in cls.__mro__[:-1] if name in vars(owner)]
            if owners:
                yield self.watch(cls, name)
            if "super" in names:  # it reaches overridden members
                yield from (self.watch(owner, name) for owner in owners)

    def _follow_function(self, function: FunctionType) -> None:
        scope = function.__globals__
        if _is_trusted(scope.get("__name__", "")):
            self.follow(getattr(function, "__wrapped__", None))  # a model's own, under `torch.no_grad` and the like
            return
        self.watch_definition(function)
        codes = list(code_objects(function.__code__))
        # A string may be the name in a `getattr`.
        strings = (text for code in codes for text in code.co_consts if isinstance(text, str) and text.isidentifier())
        names = frozenset(itertools.chain(strings, *(code.co_names for code in codes)))
        self.names |= names
        # pytest gives a function with an `assert` globals of its own, under names that no code could write.
        reached = [self.watch_global(function, name) for name in loaded_globals(function) if name.isidentifier()]
        reached += [self.watch(cell, "cell_contents") for cell in function.__closure__ or ()]
        reached += [self.watch(function, name) for name in vars(function) if not name.startswith("__")]
        imported = (sys.modules.get(path) for name in names for path in (name, f"{scope.get('__package__')}.{name}"))
        for value in (*reached, *imported, function.__defaults__, function.__kwdefaults__):
            self.follow(value, names)
        for name in names & _TENSOR_METHODS:
            self.follow(self.watch(Tensor, name))
        if names & {"environ", "getenv"}:
            self.watch(self._environment, "is_unchanged")

    def _expect(self, owner: object, attribute: str, value: object) -> None:
        if len(self._values) == _MOST_DEPENDENCIES:
            raise UnprovenError(f"depends on more than {_MOST_DEPENDENCIES} values that others could change")
        self._owners.append(owner)
        self._attributes.append(attribute)
        self._values.append(value)


class _Environment:
    """The variables that the code could read: it holds each one's name, or a start of it that ends in "_"."""

    def __init__(self, names: set[str]) -> None:
        self._names = names
        self.texts: set[str] = set()  # the strings that the code reaches
        self._first: dict[str, str] | None = None
        self._checked: object = None

    @property
    def is_unchanged(self) -> bool:
        encoded = getattr(os.environ, "_data", os.environ)  # decoding it all would take a hundred times as long
        if encoded != self._checked:
            self._first = dict(os.environ) if self._first is None else self._first
            texts = self._names | self.texts
            starts = tuple(text for text in texts if text.isupper() and text.endswith("_"))
            if any(name in texts or name.startswith(starts) for name, _ in self._first.items() ^ os.environ.items()):
                return False
            self._checked = dict(encoded)
        return True


class _CallResult:
    """Shows a call's result as an attribute."""

    def __init__(self, function: Callable[[Any], object], argument: object) -> None:
        self._function, self._argument = function, argument

    @property
    def result(self) -> object:
        return self._function(self._argument)


_TENSOR_METHODS = {name for name in dir(Tensor) if not name.startswith("__") and callable(getattr(Tensor, name, None))}


def _is_trusted(module: str) -> bool:
    return module.partition(".")[0] in _TRUSTED_PACKAGES and module not in _FOLLOWED_MODULES


def _is_of_triton(value: object) -> bool:
    module = vars(value).get("__name__") if isinstance(value, ModuleType) else type(value).__module__
    return str(module).partition(".")[0] == "triton"
