"""Finds the calls of rotation functions in an attention processor's source, and probes each as it is written."""

import ast
import contextlib
import functools
import importlib
import itertools
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor

from .._common.dependencies import Dependencies
from .._common.findings import UnprovenError, Variant
from .._read.names import names_a_rotation
from .._read.syntax import assignments, of_type, own_nodes
from .._run.call_site import ProvenCall
from .._run.packed_call import Convention, Packing
from .rotation import recognise

Literals = tuple[tuple[str, Any], ...]


def proven_calls(method: FunctionType, definition: ast.FunctionDef) -> list[ProvenCall]:
    """In the order of the source. Raises `UnprovenError` if a call that is named like a rotation is none of ours."""
    probe = functools.cache(_conventions_of)
    resolve = functools.cache(functools.partial(_resolve, method, definition))
    calls = []
    for node in of_type(ast.Call, own_nodes(definition)):
        name = node.func.id if isinstance(node.func, ast.Name) else getattr(node.func, "attr", "")
        if names_a_rotation(name):
            try:
                if not isinstance(node.func, ast.Name):
                    raise UnprovenError("is a method, and not a function that can be replaced")
                function = resolve(name)
                variants: Any = probe(function, _literals(node))
                code = getattr(function, "__code__", None)
                identity = code if code is not None and code in method.__code__.co_consts else function
                calls.append(ProvenCall(name, identity, Dependencies(function), variants))
            except UnprovenError as reason:
                raise UnprovenError(f"{name} {reason}") from None
    return calls


def _literals(call: ast.Call) -> Literals:
    try:
        literals = tuple((str(keyword.arg), ast.literal_eval(keyword.value)) for keyword in call.keywords)
        hash(literals)
    except (ValueError, TypeError):
        raise UnprovenError("is given options that are known only when it runs") from None
    return literals


def _resolve(method: FunctionType, definition: ast.FunctionDef, name: str) -> Callable[..., Any]:
    """A function of the file, or one that the method imports, defines, or picks from a table of them by device."""
    found = method.__globals__.get(name)
    for node in own_nodes(definition):
        for value in (value for target, value in assignments(node) or () if target == name):
            tables = (method.__globals__.get(part.id) for part in ast.walk(value) if isinstance(part, ast.Name))
            found = next((table["cuda"] for table in tables if isinstance(table, dict) and "cuda" in table), None)
        if isinstance(node, ast.ImportFrom):
            for alias in (alias for alias in node.names if (alias.asname or alias.name) == name):
                with contextlib.suppress(ImportError):
                    path = "." * node.level + (node.module or "")
                    module = importlib.import_module(path, method.__globals__.get("__package__"))
                    found = getattr(module, alias.name, None)
    for code in method.__code__.co_consts:
        if isinstance(code, CodeType) and code.co_name == name:
            found = None if code.co_freevars else FunctionType(code, method.__globals__)
    if not isinstance(found, FunctionType | functools.partial):
        raise UnprovenError("is not a plain function of its arguments")
    return found


def _conventions_of(function: Callable[..., Any], literals: Literals) -> dict[Convention, Variant]:
    packings: tuple[Packing, ...] = "(cos, sin)", "cos, sin", "complex"
    shapes = (None, False), (2, False), (1, False), (None, True), (1, True)
    variants, reasons = {}, []
    for activations, packing, (axis, is_headless) in itertools.product((1, 2), packings, shapes):
        convention = Convention(activations, packing, axis, is_headless)
        try:
            variant = recognise(_adapted(functools.partial(function, **dict(literals)), convention))
        except UnprovenError as reason:
            reasons.append(str(reason))
            continue
        layouts = {key: layout for key, layout in variant.layouts.items() if layout == "bshd" or not is_headless}
        variants[convention] = variant._replace(layouts=layouts)
    if not variants:
        raise UnprovenError(min(reasons, key=lambda reason: reason.startswith("fails")))
    return variants


def _adapted(function: Callable[..., Any], convention: Convention) -> Callable[..., Any]:
    """The function under the parameters that `recognise` knows."""

    def call(activations: list[Tensor], tables: list[Tensor]) -> Any:
        if convention.table_head_axis is not None and tables[0].ndim != 3:
            raise ValueError("only tables with a batch axis have one for the heads")
        if convention.is_headless and (len(activations) > 1 or activations[0].ndim != 4):
            raise ValueError("only one tensor at a time is taken without its heads")
        if convention.is_headless and convention.table_head_axis is not None:
            return call_with_angles_by_head(activations[0], tables)
        if convention.table_head_axis is not None:
            tables = [table.unsqueeze(convention.table_head_axis) for table in tables]
        if not convention.is_headless:
            return function(*activations, *packed(tables))
        return torch.stack([function(head, *packed(tables)) for head in activations[0].unbind(2)], dim=2)

    def call_with_angles_by_head(heads: Tensor, tables: list[Tensor]) -> Tensor:
        """Head h has its tokens and its angles moved by h places, so another head's angles would be wrong for it."""
        places = range(heads.shape[2])
        moved = torch.cat([heads[:, :, head].roll(head, 1) for head in places], dim=2)
        by_head = [torch.stack([table.roll(head, 1) for head in places], dim=1) for table in tables]
        rotated = function(moved, *packed(by_head)).unflatten(2, (len(places), -1))
        return torch.stack([rotated[:, :, head].roll(-head, 1) for head in places], dim=2)

    def packed(tables: list[Tensor]) -> list[Any]:
        return [tuple(tables)] if convention.packing == "(cos, sin)" else tables

    adapters: dict[tuple[int, bool], Callable[..., Any]] = {
        (1, False): lambda q, cos, sin: call([q], [cos, sin]),
        (2, False): lambda q, k, cos, sin: call([q, k], [cos, sin]),
        (1, True): lambda q, freqs: call([q], [freqs]),
        (2, True): lambda q, k, freqs: call([q, k], [freqs]),
    }
    return adapters[convention.activations, convention.packing == "complex"]
