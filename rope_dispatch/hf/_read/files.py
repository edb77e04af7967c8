"""A function's syntax tree, and the code that a changed tree compiles to."""

import ast
import copy
import functools
import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import NamedTuple

from .._common.findings import UnprovenError
from .._common.functions import code_objects
from .syntax import of_type


class _File(NamedTuple):
    """Its functions are found by their names and first lines."""

    tree: ast.Module
    codes: dict[tuple[str, int], list[CodeType]]
    definitions: dict[tuple[str, int], ast.FunctionDef]


def syntax_of(function: FunctionType) -> ast.FunctionDef:
    """Raises `UnprovenError` unless the file on disk compiles to the very code that runs. Do not change the result."""
    code = function.__code__
    file = _file_of(function)
    if code not in file.codes.get(place := (code.co_name, code.co_firstlineno), ()):
        raise UnprovenError(f"the source of {function.__qualname__} is missing, or has changed since it was imported")
    if place not in file.definitions:
        raise UnprovenError(f"{function.__qualname__} is not defined by a def statement")
    return file.definitions[place]


def compiled_as(function: FunctionType, definition: ast.FunctionDef) -> CodeType:
    """The function's code, had its file held `definition` in its place. Tracebacks still lead to that file."""
    code = function.__code__
    tree = _file_of(function).tree
    # The whole file is compiled, since the code of a function depends on its class, its closure and the imports.
    (owner,) = (node for node in tree.body if node.lineno <= definition.lineno <= (node.end_lineno or node.lineno))
    replaced = copy.deepcopy(owner, {id(syntax_of(function)): definition})
    module = ast.Module([ast.fix_missing_locations(replaced) if node is owner else node for node in tree.body], [])
    candidates = code_objects(compile(module, code.co_filename, "exec", dont_inherit=True))
    return next(new for new in candidates if (new.co_name, new.co_firstlineno) == (code.co_name, code.co_firstlineno))


def _file_of(function: FunctionType) -> _File:
    filename = function.__code__.co_filename
    return _parsed("".join(linecache.getlines(filename, function.__globals__)), filename)


@functools.lru_cache(maxsize=8)
def _parsed(source: str, filename: str) -> _File:
    try:
        tree = ast.parse(source)
    except SyntaxError:  # the file has been edited
        tree = ast.parse("")
    file = _File(tree, {}, {})
    for code in code_objects(compile(tree, filename, "exec", dont_inherit=True)):
        file.codes.setdefault((code.co_name, code.co_firstlineno), []).append(code)
    for node in _definitions(tree):
        first_line = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
        file.definitions[node.name, first_line] = node
    return file


def _definitions(node: ast.AST) -> Iterator[ast.FunctionDef]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from of_type(ast.FunctionDef, [child])
            yield from _definitions(child)
