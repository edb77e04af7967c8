"""Reads whether a layer is ever called, and given cos and sin. This only keeps the handle truthful."""

import ast
import inspect

from torch import nn

from .._common.findings import UnprovenError
from .._common.functions import methods_of
from .files import syntax_of
from .names import TABLE_NAME, names_in
from .syntax import last_name, of_type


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


def is_never_called(parent: type[nn.Module], attribute: str, rotating: frozenset[str]) -> bool:
    """Whether the parent uses the child, but none of its `rotating` methods.

    The original Flux's double blocks take only the parts of their attention modules.
    """
    mentions, holders, looks = [], [], []
    for _, _, function in methods_of(parent):
        if attribute in names_in(function):
            try:
                nodes = list(ast.walk(syntax_of(function)))
            except UnprovenError:
                return False
            mentions += [node for node in of_type(ast.Attribute, nodes) if node.attr == attribute]
            holders += [node.value for node in of_type(ast.Attribute, nodes) if node.attr not in rotating]
            looks += [comparison.left for comparison in of_type(ast.Compare, nodes)]
            looks += [call.args[0] for call in of_type(ast.Call, nodes) if last_name(call.func) == "hasattr"]
    return any(node in holders for node in mentions) and all(node in holders + looks for node in mentions)


def _may_pass_tables(call: ast.Call, parameters: list[str]) -> bool:
    if of_type(ast.Starred, call.args):
        return True
    given = dict(zip(parameters, call.args, strict=False))
    given |= {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    tables = [value for name, value in given.items() if TABLE_NAME.search(f"{name} {ast.unparse(value)}")]
    if not tables:
        return any(keyword.arg is None for keyword in call.keywords)
    return not all(isinstance(table, ast.Constant) and table.value is None for table in tables)
