"""Finds the calls of rotation functions in an attention processor's source, and probes each as it is written."""

import ast
import contextlib
import functools
import importlib
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from .._common.findings import UnprovenError
from .._read.names import names_a_rotation
from .._read.syntax import assignments, of_type, own_nodes
from .._run.call_site import ProvenCall
from .rotation import proven_call, written_call


def proven_calls(method: FunctionType, definition: ast.FunctionDef) -> list[ProvenCall]:
    """In the order of the source. Raises `UnprovenError` if a call that is named like a rotation is none of ours."""
    probe = functools.cache(proven_call)
    resolve = functools.cache(functools.partial(_resolve, method, definition))
    calls = []
    for node in of_type(ast.Call, own_nodes(definition)):
        name = node.func.id if isinstance(node.func, ast.Name) else getattr(node.func, "attr", "")
        if names_a_rotation(name):
            try:
                if not isinstance(node.func, ast.Name):
                    raise UnprovenError("is a method, and not a function that can be replaced")
                function = resolve(name)
            except UnprovenError as reason:
                raise UnprovenError(f"{name} {reason}") from None
            calls.append(probe(name, function, written_call(node, rebinds=False)))
    return calls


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
