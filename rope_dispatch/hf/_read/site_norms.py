"""Finds the usual way to normalise q and k, which needs no deferred result, since the call site can apply the norms.

q = self.q_norm(x).transpose(1, 2)       q = x
k = self.k_norm(y).transpose(1, 2)       k = y
q, k = rotate(q, k, cos, sin)            q, k = helper.sites[0].call(None, helper.site_norms[0], ...)
"""

import ast
from typing import Any, NamedTuple

from . import syntax
from .flow import Flow

NormsOfSite = tuple[str, str, tuple[int, ...]]  # q's attribute and k's, and two axes to transpose or none


class _AssignedNorm(NamedTuple):
    statement: ast.Assign
    attribute: str
    heads: ast.expr
    axes: tuple[int, ...]


def move_norms_to_sites(method: ast.FunctionDef, flow: Flow) -> dict[ast.Call, NormsOfSite]:
    """Takes such norms out of the method's statements, and returns them by their rotation."""
    moved: dict[ast.Call, NormsOfSite] = {}
    for block in [node.body for node in syntax.own_nodes(method) if isinstance(node, ast.FunctionDef | ast.If)]:
        for place, statement in enumerate(block):
            match statement, flow.vocabulary.unpacked_results(statement):
                case ast.Assign(value=ast.Call() as rotation), list(names):
                    q, k = (_assignment_of_norm(block[:place], name, flow) for name in names)
                    takes_both = list(map(ast.unparse, rotation.args[:2])) == names and _mentions(rotation, names) == 2
                    if takes_both and q and k and q.axes == k.axes:
                        q.statement.value, k.statement.value = q.heads, k.heads
                        moved[rotation] = q.attribute, k.attribute, q.axes
    return moved


def _assignment_of_norm(statements: list[ast.stmt], name: str, flow: Flow) -> _AssignedNorm | None:
    """The last statement with the name, if it assigns a norm's result and only assignments to variables follow it."""
    for statement in reversed(statements):
        if not isinstance(statement, ast.Assign) or syntax.of_type(ast.Attribute, statement.targets):
            return None
        if _mentions(statement, [name]):
            value: Any = statement.value
            norm: Any = syntax.transposed(value) or value
            if syntax.assignments(statement) != [(name, value)] or norm not in flow.norms_before:
                return None
            if not (attribute := str(flow.vocabulary.norm_attribute(norm))).isidentifier():
                return None  # a site finds its norms among the module's own children
            axes = () if norm is value else tuple(axis.value for axis in value.args)
            return _AssignedNorm(statement, attribute, norm.args[0], axes)
    return None


def _mentions(node: ast.AST, names: list[str]) -> int:
    return sum(found.id in names for found in syntax.of_type(ast.Name, ast.walk(node)))
