"""Finds the methods of a class that rotate, and probes the functions that they call to do it."""

import ast
import contextlib
from types import FunctionType
from typing import NamedTuple

import torch

from .._common.dependencies import Dependencies
from .._common.findings import UnprovenError
from .._common.functions import decorator_chain, instructions_of
from .._read.files import syntax_of
from .._read.flow import Method
from .._read.names import rotation_calls
from .._read.syntax import Vocabulary, own_nodes
from .._run.call_site import ProvenCall
from .named import recognise
from .processors import proven_calls


class RotatingMethod(NamedTuple):
    calls: list[ProvenCall]  # in the order of the source, if there is one
    source: Method | None  # None if it cannot be read, or does not show the calls


def rotating_methods(cls: type, is_processor: bool) -> dict[str, RotatingMethod]:
    """By their names. Empty for a class that does not rotate. Raises `UnprovenError` for one that does otherwise."""
    if is_processor:
        return {"__call__": _call_of_processor(cls)}
    called, proven = rotation_calls(cls), {}
    for name, function in {name: function for names in called.values() for name, function in names.items()}.items():
        try:
            variant = recognise(function)
            proven[name] = ProvenCall(name, function, Dependencies(function), {None: variant})
        except UnprovenError as reason:
            raise UnprovenError(f"{name} {reason}") from None
    return {method: _method_of_module(cls, method, [proven[name] for name in called[method]]) for method in called}


def _method_of_module(cls: type, method: str, calls: list[ProvenCall]) -> RotatingMethod:
    function = decorator_chain(getattr(cls, method))[-1][0]
    by_name = {call.name: call for call in calls if call.name not in function.__code__.co_varnames}
    with contextlib.suppress(UnprovenError):
        called = [node.func for node in own_nodes(syntax_of(function)) if isinstance(node, ast.Call)]
        direct = [by_name[name.id] for name in called if isinstance(name, ast.Name) and name.id in by_name]
        if direct and function.__code__.co_argcount:
            return _with_source(function, direct, is_processor=False)
    steps = instructions_of(function)
    if any(step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") or step.argval == "globals" for step in steps):
        raise UnprovenError(f"{function.__qualname__} changes its globals, and its source does not show its rotation")
    return RotatingMethod(calls, None)


def _call_of_processor(cls: type) -> RotatingMethod:
    function = decorator_chain(cls.__call__)[-1][0]
    calls = proven_calls(function, syntax_of(function))
    if not calls or function.__code__.co_argcount < 2:
        raise UnprovenError(f"{function.__qualname__} rotates, but not by a call of a function that can be replaced")
    return _with_source(function, calls, is_processor=True)


def _with_source(function: FunctionType, calls: list[ProvenCall], is_processor: bool) -> RotatingMethod:
    variables = function.__code__.co_varnames
    owner = variables[1 if is_processor else 0]
    variants = {call.name: list(call.variants.values())[-1] for call in calls}
    pairs = frozenset(name for name, variant in variants.items() if variant.parameters.k is not None)
    has_torch = function.__globals__.get("torch") is torch and "torch" not in variables
    vocabulary = Vocabulary(owner, frozenset(variants), pairs, "torch" if has_torch else None)
    return RotatingMethod(calls, Method(function, function.__code__, vocabulary, is_processor))
