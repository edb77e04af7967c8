"""Finds code that may rotate, by the names that it uses. Only a probe can show what it computes."""

import dis
import inspect
import re
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import nn

from ...backends._torch.internals import own_modules
from .._common.findings import UnprovenError
from .._common.functions import argument_names, code_objects, loaded_globals, methods_of, parameters_of

TABLE_NAME = re.compile(r"rotary|(?<![a-z])rope|freqs", re.IGNORECASE)
_ROTATION_NAME = re.compile(r"apply\w*_(rotary|rope)", re.IGNORECASE)
# Names that show a rotation which we have no way to serve, such as timm's.
_ROTATION_HINT = re.compile(r"apply\w*_rot|rotate_(half|every|queries|interleaved)|rope_(apply|rotate)", re.IGNORECASE)
_ROTARY_MODULE = re.compile(r"[Rr]otary|Rope|RoPE|(?<![A-Za-z])rope")


def rotation_calls(cls: type) -> dict[str, dict[str, Callable[..., Any]]]:
    """Each method's rotation functions, by their global names. Raises `UnprovenError` if all are out of reach."""
    calls = {}
    out_of_reach = []
    for label, method, function in methods_of(cls):
        name, functions = label.rpartition(".")[2], _global_rotations(function)
        if functions and isinstance(method, FunctionType) and inspect.getattr_static(cls, name) is method:
            calls[name] = functions
        elif functions or any(map(names_a_rotation, function.__code__.co_names)):
            out_of_reach.append(label)
    if out_of_reach and not calls:
        raise UnprovenError(f"{out_of_reach[0]} rotates, but not by a function of its file that can be replaced")
    return calls


def names_a_rotation(name: str) -> bool:
    return bool(_ROTATION_NAME.search(name) or _ROTATION_HINT.search(name))


def _global_rotations(function: FunctionType) -> dict[str, Callable[..., Any]]:
    scope = function.__globals__
    names = (name for code in code_objects(function.__code__) for name in code.co_names)
    rotations = {name: scope[name] for name in names if _may_rotate(name, scope.get(name))}
    loaded = loaded_globals(function) if rotations else set()  # co_names lists attributes too
    return {name: value for name, value in rotations.items() if name in loaded}


def _may_rotate(name: str, value: object) -> bool:
    if _ROTATION_NAME.search(name):
        return callable(value)
    return isinstance(value, FunctionType | nn.Module) and {"cos", "sin"} <= parameters_of(value).keys()


def rotary_modules(model: nn.Module) -> list[str]:
    """The names of the modules that are named for RoPE."""
    named = ((name, type(module)) for name, module in model.named_modules())
    own = ((name, cls) for name, cls in named if not issubclass(cls, nn.ModuleList | nn.ModuleDict))
    return [name for name, cls in own if _ROTARY_MODULE.search(f"{name.rpartition('.')[2]} {cls.__name__}")]


def processor_of(module: nn.Module) -> object | None:
    processor = vars(module).get("processor", own_modules(module).get("processor"))
    return processor if callable(processor) and isinstance(type(processor).__call__, FunctionType) else None


def processor_rotates(cls: type) -> bool:
    """Whether a processor's class names a rotation, or does anything with a table of angles."""
    code = inspect.unwrap(cls.__call__).__code__
    names = {name for part in code_objects(code) for name in (*part.co_names, *part.co_varnames)}
    loads = (step.argval for step in dis.get_instructions(code) if "LOAD_FAST" in step.opname or "DEREF" in step.opname)
    loaded = {name for load in loads for name in (load if isinstance(load, tuple) else (load,))}
    return any(map(names_a_rotation, names)) or any(map(TABLE_NAME.search, loaded.intersection(argument_names(code))))
