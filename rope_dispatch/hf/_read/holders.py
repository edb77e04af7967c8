"""Reads which of a method's values may be a rotation's result or a view of one, and what other code gets those.

Our results have their inputs' strides, where the model's own may be contiguous, so a `view` of one could fail.
"""

import ast
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

from . import syntax

NAMES_THAT_NEED_STRIDES = {"view", "view_as", "as_strided", "data_ptr", "is_contiguous"}

Places = frozenset[int | str]  # among a call's arguments, by position or keyword


def result_test(method: ast.FunctionDef, given: Collection[str] = ()) -> Callable[[ast.AST], bool]:
    """`given` are the parameters that hold results."""
    holders = set(given)

    def is_result(node: ast.AST) -> bool:
        match node:
            case _ if syntax.is_rotation(node):
                return True
            case ast.Call(ast.Name("repeat_kv") | ast.Attribute(_, "update"), arguments):  # they may return it as it is
                return any(map(is_result, arguments))
            case ast.Call(ast.Attribute(value, name)):
                return name not in ("size", "dim") and is_result(value)
            case ast.Subscript(value) | ast.Starred(value):
                return is_result(value)
            case ast.Tuple() | ast.List() | ast.IfExp():
                return any(map(is_result, ast.iter_child_nodes(node)))
        return isinstance(node, ast.Name) and node.id in holders

    for statement in syntax.of_type(ast.Assign, syntax.own_nodes(method)):
        pairs = syntax.assignments(statement) or [(name, statement.value) for name in syntax.stored_names(statement)]
        match statement:
            case ast.Assign([ast.Tuple(targets)], ast.Call(ast.Attribute(_, "update"), arguments)):
                pairs = list(zip(map(ast.unparse, targets), arguments, strict=False))
        holders.update([name for name, value in pairs if is_result(value)])
    return is_result


def takers_of_results(method: ast.FunctionDef, given: Collection[str] = ()) -> list[tuple[ast.expr, Places]] | None:
    """What is called with results, or each value of a variable that is. None if the method returns one."""
    is_result, nodes = result_test(method, given), list(syntax.own_nodes(method))
    if any(node.value is not None and is_result(node.value) for node in syntax.of_type(ast.Return, nodes)):
        return None
    assigned: dict[str, list[ast.expr]] = {}
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                assigned.setdefault(name, []).append(value)
    takers = []
    for call in syntax.of_type(ast.Call, nodes):
        is_of_tensor = isinstance(call.func, ast.Attribute) and hasattr(Tensor, call.func.attr)
        arguments: list[Any] = [*enumerate(call.args), *((it.arg or "**", it.value) for it in call.keywords)]
        places: Places = frozenset(place for place, argument in arguments if is_result(argument))
        if places and not (is_of_tensor or is_result(call)):
            places |= {"*"} if syntax.of_type(ast.Starred, call.args) else set()
            takers += [(taker, places) for taker in assigned.get(ast.unparse(call.func), [call.func])]
    return takers


def ignores_strides(callee: ast.FunctionDef, places: Places, is_bound: bool) -> bool:
    """Whether the callee needs no strides of the arguments at these places, and passes none of them on."""
    names = [parameter.arg for parameter in (*callee.args.posonlyargs, *callee.args.args)][is_bound:]
    given = {name for place, name in enumerate(names) if place in places or name in places}
    is_result, attributes = result_test(callee, given), syntax.of_type(ast.Attribute, ast.walk(callee))
    needs = any(node.attr in NAMES_THAT_NEED_STRIDES and is_result(node.value) for node in attributes)
    return len(given) == len(places) and not needs and takers_of_results(callee, given) == []
