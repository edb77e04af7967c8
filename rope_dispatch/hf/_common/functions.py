"""Looks into functions and a class's methods, and copies a method with other code."""

import dis
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

from .findings import UnprovenError

_LIBRARIES = sys.stdlib_module_names - {"__main__"} | {"torch", "numpy", "einops", "triton", "rope_dispatch"}


def is_library_code(code: FunctionType | ModuleType) -> bool:
    """Whether it belongs to a package that holds no models."""
    scope = code.__globals__ if isinstance(code, FunctionType) else vars(code)
    return str(scope.get("__name__")).partition(".")[0] in _LIBRARIES


def loaded_globals(function: FunctionType) -> set[str]:
    return {step.argval for step in instructions_of(function) if step.opname == "LOAD_GLOBAL"}


def instructions_of(function: FunctionType) -> Iterator[dis.Instruction]:
    return (step for code in code_objects(function.__code__) for step in dis.get_instructions(code))


def argument_names(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)


def parameters_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    # The `kernels` package turns a function into a module.
    try:
        return dict(inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters)
    except (TypeError, ValueError):
        return {}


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


def has_own_methods(cls: type) -> bool:
    """False for torch's layers and containers."""
    return not all(is_library_code(function) for _, _, function in methods_of(cls))


class File:
    """Shows a function's live globals as attributes."""

    def __init__(self, scope: dict[str, Any]) -> None:
        self.__dict__ = scope


def file_of(scope: dict[str, Any]) -> Any:
    """The module that has these globals, or else a stand-in for one."""
    module = sys.modules.get(scope.get("__name__", ""))
    return module if getattr(module, "__dict__", None) is scope else File(scope)


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # an empty cell
        return False
