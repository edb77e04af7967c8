"""A function's syntax tree, and the code that a changed tree compiles to."""

import ast
import copy
import functools
import linecache
from types import CodeType, FunctionType

from ._dependencies import code_objects
from ._variant import UnprovenError


def syntax_of(function: FunctionType) -> ast.FunctionDef:
    """Raises `UnprovenError` unless the file on disk compiles to the very code that runs. Do not change the result."""
    code = function.__code__
    tree, compiled = _parsed("".join(linecache.getlines(code.co_filename, function.__globals__)), code.co_filename)
    if code not in code_objects(compiled):
        raise UnprovenError(f"the source of {function.__qualname__} is missing, or has changed since it was imported")
    definitions = (it for it in ast.walk(tree) if isinstance(it, ast.FunctionDef))
    definition = next((it for it in definitions if _defines(it, code)), None)
    if definition is None:
        raise UnprovenError(f"{function.__qualname__} is not defined by a def statement")
    return definition


def compiled_as(function: FunctionType, definition: ast.FunctionDef) -> CodeType:
    """The function's code, had its file held `definition` in its place. Tracebacks still lead to that file."""
    code = function.__code__
    tree, _ = _parsed("".join(linecache.getlines(code.co_filename, function.__globals__)), code.co_filename)
    # The whole file is compiled, since the code of a function depends on its class, its closure and the imports.
    (owner,) = (it for it in tree.body if it.lineno <= definition.lineno <= (it.end_lineno or it.lineno))
    replaced = copy.deepcopy(owner, {id(syntax_of(function)): definition})
    module = ast.Module([ast.fix_missing_locations(replaced) if it is owner else it for it in tree.body], [])
    candidates = code_objects(compile(module, code.co_filename, "exec", dont_inherit=True))
    return next(it for it in candidates if (it.co_name, it.co_firstlineno) == (code.co_name, code.co_firstlineno))


@functools.lru_cache(maxsize=8)
def _parsed(source: str, filename: str) -> tuple[ast.Module, CodeType]:
    try:
        tree = ast.parse(source)
    except SyntaxError:  # the file has been edited
        tree = ast.parse("")
    return tree, compile(tree, filename, "exec", dont_inherit=True)


def _defines(definition: ast.FunctionDef, code: CodeType) -> bool:
    first_line = min([definition.lineno, *(it.lineno for it in definition.decorator_list)])
    return (definition.name, first_line) == (code.co_name, code.co_firstlineno)
