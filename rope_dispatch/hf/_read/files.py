"""A function's syntax tree, and the code that a changed tree compiles to."""

import ast
import copy
import functools
import linecache
from types import CodeType, FunctionType

from .._common.findings import UnprovenError
from .._common.functions import code_objects
from .syntax import of_type


def syntax_of(function: FunctionType) -> ast.FunctionDef:
    """Raises `UnprovenError` unless the file on disk compiles to the very code that runs. Do not change the result."""
    code = function.__code__
    tree, compiled = _file_of(function)
    if code not in code_objects(compiled):
        raise UnprovenError(f"the source of {function.__qualname__} is missing, or has changed since it was imported")
    for node in of_type(ast.FunctionDef, ast.walk(tree)):
        first_line = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
        if (node.name, first_line) == (code.co_name, code.co_firstlineno):
            return node
    raise UnprovenError(f"{function.__qualname__} is not defined by a def statement")


def compiled_as(function: FunctionType, definition: ast.FunctionDef) -> CodeType:
    """The function's code, had its file held `definition` in its place. Tracebacks still lead to that file."""
    code = function.__code__
    tree, _ = _file_of(function)
    # The whole file is compiled, since the code of a function depends on its class, its closure and the imports.
    (owner,) = (node for node in tree.body if node.lineno <= definition.lineno <= (node.end_lineno or node.lineno))
    replaced = copy.deepcopy(owner, {id(syntax_of(function)): definition})
    module = ast.Module([ast.fix_missing_locations(replaced) if node is owner else node for node in tree.body], [])
    candidates = code_objects(compile(module, code.co_filename, "exec", dont_inherit=True))
    return next(new for new in candidates if (new.co_name, new.co_firstlineno) == (code.co_name, code.co_firstlineno))


def _file_of(function: FunctionType) -> tuple[ast.Module, CodeType]:
    filename = function.__code__.co_filename
    return _parsed("".join(linecache.getlines(filename, function.__globals__)), filename)


@functools.lru_cache(maxsize=8)
def _parsed(source: str, filename: str) -> tuple[ast.Module, CodeType]:
    try:
        tree = ast.parse(source)
    except SyntaxError:  # the file has been edited
        tree = ast.parse("")
    return tree, compile(tree, filename, "exec", dont_inherit=True)
