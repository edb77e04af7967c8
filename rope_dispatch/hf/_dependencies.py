"""What a probed function relies on. Its probe holds only while all of that stays as it was."""

import builtins
import functools
import itertools
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType, SimpleNamespace

from torch import Tensor, nn

from ..backends._support.torch_internals import HOOK_ATTRIBUTES, VERSION_ATTRIBUTE
from ._variant import UnprovenError

ABSENT = object()
# A function of these packages may be replaced, but its inner workings are taken to mean what they always do.
_TRUSTED_PACKAGES = sys.stdlib_module_names | {"torch", "numpy", "einops"}
_FOLLOWED_MODULES = "torch.nn.functional", "torch.nn.modules.normalization"
# What a call of an object may run without naming it.
_IMPLICIT_NAMES = frozenset(("__call__", "__wrapped__", "forward", "backward", "setup_context", *HOOK_ATTRIBUTES))
_MOST_DEPENDENCIES = 4096

Names = frozenset[str]


class Dependencies:
    """Attributes of functions, files, classes and other objects, with the values that they had.

    It errs on the side of too many: each name in a function is looked for on each object that the function reaches.

    Attributes:
        names: All the names in the code that was followed.
    """

    def __init__(self) -> None:
        self.names: set[str] = set()
        self._owners: list[object] = []
        self._attributes: list[str] = []
        self._values: list[object] = []
        self._watched: set[tuple[int, str]] = set()
        self._followed: dict[tuple[int, Names], object] = {}  # it holds the objects, so that their ids stay theirs
        self._files: dict[int, object] = {}

    def hold(self) -> bool:
        """It runs in every layer of every step, so the loop is left to C."""
        try:
            return list(map(getattr, self._owners, self._attributes, itertools.repeat(ABSENT))) == self._values
        except Exception:  # a new value, such as a tensor, may refuse to be compared
            return False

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

    def watch_definition(self, function: FunctionType) -> None:
        """The parts of a function that can be replaced while it stays the same object."""
        for attribute in ("__code__", "__defaults__", "__kwdefaults__"):
            self.watch(function, attribute)

    def watch_global(self, function: FunctionType, name: str) -> object:
        if id(scope := function.__globals__) not in self._files:
            self._files[id(scope)] = file = _File()
            file.__dict__ = scope
        return self.watch(self._files[id(scope)], name)

    def follow_method(self, cls: type, name: str) -> None:
        """The method, and what it may reach through its instance's class."""
        names: Names = frozenset((name,))
        while True:
            self.follow(cls, names)
            if self.names <= names:
                return
            names |= self.names

    def follow(self, value: object, names: Names = frozenset()) -> None:
        """All that a use of `value` may rely on, in code that has these names."""
        key = id(value), frozenset() if isinstance(value, FunctionType) else names
        if key in self._followed:
            return
        self._followed[key] = value
        for part in self._parts_of(value, names):
            self.follow(part, names)

    def _parts_of(self, value: object, names: Names) -> Iterable[object]:
        match value:
            case FunctionType():
                self._follow_function(value)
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
            case type():
                return list(self._members_of_class(value, names | _IMPLICIT_NAMES))
            case _ if isinstance(state := getattr(value, "__dict__", None), dict):
                wanted = state.keys() & (names | _IMPLICIT_NAMES)
                if isinstance(value, nn.Module):  # it may yet get a forward of its own
                    wanted.add("forward")
                own = [self.watch(value, name) for name in wanted]
                return own if _is_trusted(type(value).__module__) else [*own, type(value)]
        return ()

    def _members_of_class(self, cls: type, names: Names) -> Iterator[object]:
        """`super()` reaches overridden members too."""
        for owner, name in itertools.product(cls.__mro__, names):
            if name in vars(owner) and not (owner is object or name == "__dict__"):
                self.watch(cls, name)
                yield self.watch(owner, name)

    def _follow_function(self, function: FunctionType) -> None:
        scope = function.__globals__
        if _is_trusted(scope.get("__name__", "")):
            return
        self.watch_definition(function)
        codes = list(code_objects(function.__code__))
        # A string may be the name in a `getattr`.
        strings = (text for code in codes for text in code.co_consts if isinstance(text, str) and text.isidentifier())
        names = frozenset(itertools.chain(strings, *(code.co_names for code in codes)))
        self.names |= names
        reached = [self.watch_global(function, name) for name in names if name in scope or hasattr(builtins, name)]
        reached += [self.watch(cell, "cell_contents") for cell in function.__closure__ or ()]
        imported = (sys.modules.get(path) for name in names for path in (name, f"{scope.get('__package__')}.{name}"))
        for value in (*reached, *imported, function.__defaults__, function.__kwdefaults__):
            self.follow(value, names)
        for name in names & _TENSOR_METHODS:
            self.follow(self.watch(Tensor, name))

    def _expect(self, owner: object, attribute: str, value: object) -> None:
        if len(self._values) == _MOST_DEPENDENCIES:
            raise UnprovenError(f"depends on more than {_MOST_DEPENDENCIES} values that others could change")
        self._owners.append(owner)
        self._attributes.append(attribute)
        self._values.append(value)


class _File:
    """Shows a function's live globals as attributes."""


_TENSOR_METHODS = {name for name in dir(Tensor) if not name.startswith("__") and callable(getattr(Tensor, name, None))}


def _is_trusted(module: str) -> bool:
    return module.partition(".")[0] in _TRUSTED_PACKAGES and module not in _FOLLOWED_MODULES


def dependencies_of(function: object) -> Dependencies:
    dependencies = Dependencies()
    dependencies.follow(function)
    return dependencies


def code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)
