"""Finds the rotation functions that a class's methods call, and copies a method with other code."""

import inspect
import re
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from torch import nn

from ._dependencies import code_objects, loaded_globals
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


def decorator_chain(method: Any) -> list[tuple[FunctionType, CellType | None]]:
    """The method and each function under it, with the cell in which it holds the next."""
    wrapped = getattr(method, "__wrapped__", None)
    cells = [cell for cell in getattr(method, "__closure__", None) or () if _holds(cell, wrapped)]
    if not isinstance(method, FunctionType) or (wrapped is not None and len(cells) != 1):
        raise UnprovenError(f"{getattr(method, '__qualname__', 'a method')} has a decorator that cannot be copied")
    return [(method, None)] if wrapped is None else [(method, cells[0]), *decorator_chain(wrapped)]


def copied(
    method: Any,
    code: CodeType | None = None,
    defaults: dict[str, object] | None = None,
    scope: dict[str, Any] | None = None,
) -> FunctionType:
    """A copy of a method, decorators included, with other code or other globals under those.

    `defaults` are for the keyword-only parameters that the code adds.
    """
    *decorators, (function, _) = decorator_chain(method)
    # torch.compile keeps its graphs on the code object, so new code needs its own.
    duplicate = _copy(function, function.__code__ if code is None else code.replace(), scope, function.__closure__)
    duplicate.__kwdefaults__ = (function.__kwdefaults__ or {}) | (defaults or {})
    for decorator, holder in reversed(decorators):
        closure = tuple(CellType(duplicate) if cell is holder else cell for cell in decorator.__closure__ or ())
        inner, duplicate = duplicate, _copy(decorator, decorator.__code__, None, closure)
        vars(duplicate)["__wrapped__"] = inner
    return duplicate


def _copy(function: FunctionType, code: CodeType, scope: dict[str, Any] | None, closure: Any) -> FunctionType:
    duplicate = FunctionType(code, scope or function.__globals__, function.__name__, function.__defaults__, closure)
    duplicate.__kwdefaults__, duplicate.__qualname__ = function.__kwdefaults__, function.__qualname__
    duplicate.__module__ = function.__module__
    vars(duplicate).update(vars(function))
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
    loaded = loaded_globals(function) if rotations else set()  # co_names lists attributes too
    return {name: value for name, value in rotations.items() if name in loaded}


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # an empty cell
        return False
