"""Finds the methods of a class that rotate, and probes the functions that they call to do it."""

import ast
import contextlib
import functools
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, NamedTuple

import torch

from .._common.findings import UnprovenError
from .._common.functions import decorator_chain, instructions_of
from .._read.files import syntax_of
from .._read.flow import Method
from .._read.names import rotation_calls
from .._read.syntax import Vocabulary, of_type, own_nodes
from .._run.call_site import ProvenCall
from .processors import proven_calls
from .rotation import proven_call, written_call


class RotatingMethod(NamedTuple):
    calls: list[ProvenCall]  # in the order of the source, if there is one
    source: Method | None  # None if it cannot be read, or does not show the calls


def rotating_methods(cls: type, is_processor: bool) -> dict[str, RotatingMethod]:
    """By their names. Empty for a class that does not rotate. Raises `UnprovenError` for one that does otherwise."""
    if is_processor:
        return {"__call__": _call_of_processor(cls)}
    return {method: _method_of_module(cls, method, functions) for method, functions in rotation_calls(cls).items()}


def _method_of_module(cls: type, method: str, functions: Mapping[str, Callable[..., Any]]) -> RotatingMethod:
    function = decorator_chain(getattr(cls, method))[-1][0]
    names, nodes = functions.keys() - function.__code__.co_varnames, []
    with contextlib.suppress(UnprovenError):
        nodes = list(own_nodes(syntax_of(function)))
    direct = [(ast.unparse(node.func), node) for node in of_type(ast.Call, nodes) if ast.unparse(node.func) in names]
    if direct and function.__code__.co_argcount:
        prove = functools.cache(proven_call)
        calls = [prove(name, functions[name], written_call(node, _rebinds(node, nodes))) for name, node in direct]
        return _with_source(function, calls, is_processor=False)
    calls = [proven_call(name, rotation, written_call(None, False)) for name, rotation in functions.items()]
    steps = instructions_of(function)
    if any(step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") or step.argval == "globals" for step in steps):
        raise UnprovenError(f"{function.__qualname__} changes its globals, and its source does not show its rotation")
    return RotatingMethod(calls, None)


def _rebinds(call: ast.Call, nodes: list[ast.AST]) -> bool:
    for target in (node.targets[0] for node in of_type(ast.Assign, nodes) if node.value is call):
        names = target.elts if isinstance(target, ast.Tuple) else [target]
        return list(map(ast.unparse, names)) == list(map(ast.unparse, call.args[: len(names)]))
    return False


def _call_of_processor(cls: type) -> RotatingMethod:
    function = decorator_chain(cls.__call__)[-1][0]
    calls = proven_calls(function, syntax_of(function))
    if not calls or function.__code__.co_argcount < 2:
        raise UnprovenError(f"{function.__qualname__} rotates, but not by a call of a function that can be replaced")
    return _with_source(function, calls, is_processor=True)


def _with_source(function: FunctionType, calls: list[ProvenCall], is_processor: bool) -> RotatingMethod:
    variables = function.__code__.co_varnames
    owner = variables[1 if is_processor else 0]
    pairs = frozenset(call.name for call in calls if call.count == 2)
    has_torch = function.__globals__.get("torch") is torch and "torch" not in variables
    vocabulary = Vocabulary(owner, frozenset(call.name for call in calls), pairs, "torch" if has_torch else None)
    return RotatingMethod(calls, Method(function, function.__code__, vocabulary, is_processor))
