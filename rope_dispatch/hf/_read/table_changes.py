"""Finds code that changes cos on its way from a rotary module to a layer, where no probe would see it.

This only keeps the handle truthful. What it misses is still safe, as a layer checks any table that it cannot trust.
"""

import ast
from types import FunctionType

from torch import nn

from .._common.functions import argument_names, code_objects, methods_of
from .._common.variant import UnprovenError
from .files import syntax_of
from .syntax import of_type


def method_that_changes_cos(owner: nn.Module) -> str | None:
    """Looks at a module that the tables pass through, and at those of its children that are given cos."""
    for cls in dict.fromkeys(map(type, (owner, *owner.children()))):
        for label, _, function in methods_of(cls):
            if (cls is type(owner) or "cos" in argument_names(function.__code__)) and _computes_cos(function):
                return label
    return None


def _computes_cos(function: FunctionType) -> bool:
    """Whether it takes a cosine, or assigns to `cos` in any way but `cos, sin = tables`."""
    codes = list(code_objects(function.__code__))
    if any("cos" in code.co_names for code in codes):
        return True
    if not any("cos" in code.co_varnames + code.co_cellvars for code in codes):
        return False
    try:
        nodes = list(ast.walk(syntax_of(function)))
    except UnprovenError:
        return False
    literals = [node.targets[0] for node in of_type(ast.Assign, nodes) if isinstance(node.value, ast.Tuple)]
    unpacked = [node.elts[:1] for node in of_type(ast.Tuple, nodes) if node not in literals]
    stored = (name for name in of_type(ast.Name, nodes) if isinstance(name.ctx, ast.Store))
    return any(name.id == "cos" and [name] not in unpacked for name in stored)
