"""Finds the rotation functions that a class's methods call, and copies a method so that it calls others."""

import dis
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

from torch import nn

from ._probe import parameter_names
from ._variant import UnprovenError

ROTATION_NAME = re.compile(r"apply\w*_(rotary|rope)", re.IGNORECASE)
# Names that show a rotation which we have no way to serve, such as timm's.
ROTATION_HINT = re.compile(r"apply\w*_rot|rotate_(half|every|queries|interleaved)|rope_(apply|rotate)", re.IGNORECASE)

# The rotation functions that each method calls, by their global names.
Calls = dict[str, dict[str, Callable[..., Any]]]


def rotation_calls(cls: type) -> Calls:
    """Empty for a class that does not rotate. Raises `UnprovenError` for one that does, but out of reach."""
    calls: Calls = {}
    out_of_reach = []
    for label, method, function in methods_of(cls):
        name, functions = label.rpartition(".")[2], _global_rotations(function)
        if functions and isinstance(method, FunctionType) and inspect.getattr_static(cls, name) is method:
            calls[name] = functions
        elif functions or any(names_a_rotation(it) for it in function.__code__.co_names):
            out_of_reach.append(label)
    if out_of_reach and not calls:
        raise UnprovenError(f"{out_of_reach[0]} rotates, but not by a function of its file that can be replaced")
    return calls


def names_a_rotation(name: str) -> bool:
    return bool(ROTATION_NAME.search(name) or ROTATION_HINT.search(name))


def copied(
    method: Any, replacements: Mapping[str, object], code: CodeType | None = None, **defaults: object
) -> FunctionType:
    """A copy of a method, decorators included, that sees `replacements` in place of those global names.

    It runs `code` if that is given, with `defaults` for the keyword-only parameters that the code adds.
    """
    wrapped = getattr(method, "__wrapped__", None)
    closure = getattr(method, "__closure__", None) or ()
    if not isinstance(method, FunctionType) or (wrapped and not any(_holds(cell, wrapped) for cell in closure)):
        raise UnprovenError(f"{getattr(method, '__qualname__', 'a method')} has a decorator that cannot be copied")

    if wrapped is None:
        scope = method.__globals__
        if replacements:  # given a __name__, torch.compile would look the globals up in that module instead
            scope = {name: value for name, value in scope.items() if name != "__name__"} | dict(replacements)
        # torch.compile keeps its graphs on the code object, so the copy needs its own.
        code, attributes = (code or method.__code__).replace(), {}
    else:
        inner = copied(wrapped, replacements, code, **defaults)
        closure = tuple(CellType(inner) if _holds(cell, wrapped) else cell for cell in closure)
        scope, code, attributes, defaults = method.__globals__, method.__code__, {"__wrapped__": inner}, {}
    duplicate = FunctionType(code, scope, method.__name__, method.__defaults__, closure)
    duplicate.__kwdefaults__, duplicate.__qualname__ = (method.__kwdefaults__ or {}) | defaults, method.__qualname__
    duplicate.__module__ = method.__module__
    vars(duplicate).update(vars(method) | attributes)
    return duplicate


def methods_of(cls: type) -> Iterator[tuple[str, object, FunctionType]]:
    """As "Class.name", the method, and the function under its decorators. Overridden ones are among them."""
    for owner in cls.__mro__:
        for name, method in vars(owner).items() if owner is not nn.Module else ():
            function = method.__func__ if isinstance(method, staticmethod | classmethod) else method
            if isinstance(function, FunctionType) and not name.startswith("__"):
                function = inspect.unwrap(function)
                if isinstance(function, FunctionType):
                    yield f"{owner.__name__}.{name}", method, function


def _global_rotations(function: FunctionType) -> dict[str, Callable[..., Any]]:
    """Names only nominate: what is done with a function depends on what it computes."""
    scope = function.__globals__
    candidates = {
        name: scope[name]
        for code in code_objects(function.__code__)
        for name in code.co_names
        if isinstance(scope.get(name), FunctionType | nn.Module)
        or (ROTATION_NAME.search(name) and callable(scope.get(name)))
    }
    rotations = {
        name: value
        for name, value in candidates.items()
        if ROTATION_NAME.search(name) or {"cos", "sin"} <= set(parameter_names(value))
    }
    loaded = _loaded_globals(function) if rotations else set()  # co_names lists attributes too
    return {name: value for name, value in rotations.items() if name in loaded}


def _loaded_globals(function: FunctionType) -> set[str]:
    instructions = (it for code in code_objects(function.__code__) for it in dis.get_instructions(code))
    return {it.argval for it in instructions if it.opname == "LOAD_GLOBAL"}


def code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # an empty cell
        return False
