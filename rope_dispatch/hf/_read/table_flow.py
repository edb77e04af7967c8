"""Reads how cos and sin travel to a layer: whether they change on the way, or never reach it.

This only keeps the handle truthful. What it misses is still safe, as a layer checks any table that it cannot trust.
"""

import ast
import inspect
from types import FunctionType

from torch import nn

from .._common.findings import UnprovenError
from .._common.functions import argument_names, code_objects, methods_of
from .files import syntax_of
from .names import TABLE_NAME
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


def is_never_given_tables(parent: type[nn.Module], attribute: str, child: type[nn.Module]) -> bool:
    """Tells cross-attention from self-attention of the same class. False if the parent's source leaves any doubt."""
    parameters = list(inspect.signature(child.forward).parameters)[1:]
    mentions, calls = [], []
    for _, _, function in methods_of(parent):
        if attribute in function.__code__.co_names:
            try:
                nodes = list(ast.walk(syntax_of(function)))
            except UnprovenError:
                return False
            mentions += [node for node in of_type(ast.Attribute, nodes) if node.attr == attribute]
            calls += [call for call in of_type(ast.Call, nodes) if call.func in mentions]
            # These only look at the child, as in `if self.attn2 is not None`.
            looks = [comparison.left for comparison in of_type(ast.Compare, nodes)]
            mentions = [node for node in mentions if node not in looks]
    return len(calls) == len(mentions) > 0 and not any(_may_pass_tables(call, parameters) for call in calls)


def _may_pass_tables(call: ast.Call, parameters: list[str]) -> bool:
    if of_type(ast.Starred, call.args):
        return True
    given = dict(zip(parameters, call.args, strict=False))
    given |= {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    tables = [value for name, value in given.items() if TABLE_NAME.search(f"{name} {ast.unparse(value)}")]
    if not tables:
        return any(keyword.arg is None for keyword in call.keywords)
    return not all(isinstance(table, ast.Constant) and table.value is None for table in tables)
