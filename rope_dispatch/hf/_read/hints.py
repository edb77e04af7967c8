"""Tells, mostly without reading any source, which code is worth a closer look."""

import ast
import functools
import inspect
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType

from torch import nn

from .._common.findings import UnprovenError
from .._common.functions import argument_names, code_objects, is_library_code, loaded_globals, methods_of
from .arithmetic import may_be_rope, sums_of_products
from .files import syntax_of
from .names import (
    COS_NAME,
    SWAP_NAME,
    TABLE_NAME,
    is_named_for_rope,
    names_a_rotation,
    names_in,
    reads_a_table,
    takes_cos_and_sin,
)
from .syntax import last_name, of_type

DEEPEST_CALLEE = 4


class Hints:
    """Remembers its answers, so it must not outlast a change of the model's code."""

    def __init__(self) -> None:
        self.rotates_by_itself = functools.cache(_rotates_by_itself)
        self.may_rotate = functools.cache(self._may_rotate)
        self.methods_that_may_rotate: Callable[[type], frozenset[str]] = functools.cache(self._methods_that_may_rotate)
        self.may_norm_a_pair: Callable[[object], bool] = functools.cache(_may_norm_a_pair)

    def processor_rotates(self, cls: type) -> bool:
        function = inspect.unwrap(cls.__call__)
        return self.may_rotate(function, cls) or reads_a_table(function)

    def member_may_rotate(self, member: object) -> bool:
        """For an object's class or a function."""
        if isinstance(member, type):
            call = inspect.unwrap(member.__call__)
            return bool(self.methods_that_may_rotate(member)) or (
                isinstance(call, FunctionType) and self.may_rotate(call, member)
            )
        function = member.func if isinstance(member, functools.partial) else member
        if not isinstance(function, FunctionType):
            return False
        return names_a_rotation(function.__name__) or takes_cos_and_sin(function) or self.may_rotate(function)

    def _methods_that_may_rotate(self, cls: type) -> frozenset[str]:
        labels = (label for label, _, function in methods_of(cls) if self.may_rotate(function, cls))
        return frozenset(label.rpartition(".")[2] for label in labels)

    def _may_rotate(self, function: FunctionType, cls: type | None = None, depth: int = DEEPEST_CALLEE) -> bool:
        """By itself, or by a function or a method of `cls` that it names."""
        if is_library_code(function):
            return False
        if self.rotates_by_itself(function):
            return True
        return depth > 0 and any(self.may_rotate(*callee, depth - 1) for callee in _named_by(function, cls))


def _rotates_by_itself(function: FunctionType) -> bool:
    scope, names = function.__globals__, names_in(function)
    named = {name for name in names if names_a_rotation(name) or SWAP_NAME.search(name)}
    loaded = named & loaded_globals(function) if named else ()  # `names` has attributes too
    if any(callable(scope.get(name)) for name in loaded) or any(takes_cos_and_sin(scope.get(name)) for name in names):
        return True
    variables = [name for code in code_objects(function.__code__) for name in code.co_varnames]
    words = " ".join((function.__qualname__, *names, *variables))
    if not (
        named
        or TABLE_NAME.search(words)
        or is_named_for_rope(words)
        or COS_NAME.search(words)
        or "view_as_complex" in names
    ):
        return False
    try:
        definition = syntax_of(function)
    except UnprovenError:
        return bool(named)
    # A setting may have such a name too.
    called = (last_name(call.func) for call in of_type(ast.Call, ast.walk(definition)))
    if any(names_a_rotation(name) or SWAP_NAME.search(name) for name in called):
        return True
    return bool(sums_of_products(definition)) and may_be_rope(function, definition)


def _named_by(function: FunctionType, cls: type | None) -> Iterator[tuple[FunctionType, type | None]]:
    names = names_in(function)
    reached = [function.__globals__.get(name) for name in names]
    files = [value for value in reached if isinstance(value, ModuleType) and not is_library_code(value)]
    members: list[tuple[object, type | None]] = [(value, None) for value in reached]
    members += [(vars(file).get(name), None) for file in files for name in names]
    members += [(vars(owner).get(name), cls) for owner in getattr(cls, "__mro__", ()) for name in names]
    for member, owner in members:
        member = member.__func__ if isinstance(member, staticmethod | classmethod) else member
        if isinstance(member, FunctionType) and isinstance(member := inspect.unwrap(member), FunctionType):
            yield member, owner


def _may_norm_a_pair(callee: object) -> bool:
    """For a function or a module's class, such as the original Flux's QKNorm."""
    is_module = isinstance(callee, type) and issubclass(callee, nn.Module)
    function = callee.forward if is_module else callee  # type: ignore[attr-defined]
    if not isinstance(function, FunctionType) or is_library_code(function):
        return False
    takes_two = len(argument_names(function.__code__)) >= 2 + is_module
    return takes_two and any("norm" in name for name in function.__code__.co_names)
