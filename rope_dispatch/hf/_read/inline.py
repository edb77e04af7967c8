"""Writes a callee's body in the place of its call, so that q and k can be followed through it.

    x = attend(q, k, pe=pe)        if helper.sites[-1].is_as_read(attend):
                                       _1_q = q; _1_k = k; _1_pe = pe
                                       _1_q, _1_k = helper.sites[-1].file.rotate(_1_q, _1_k, _1_pe)
                                       x = helper.sites[-1].file.scores(_1_q, _1_k)
                                       _1_q = None; _1_k = None; _1_pe = None
                                   else:
                                       x = attend(q, k, pe=pe)

A traceback shows the line of the call for all of that.
"""

import ast
import copy
import inspect
from collections.abc import Collection
from types import FunctionType
from typing import Any

from .._common.findings import UnprovenError
from .._common.functions import loaded_globals
from . import syntax
from .syntax import loaded_names, of_type

_NOT_MOVABLE = ast.Global, ast.Nonlocal, ast.Yield, ast.YieldFrom, ast.Await, ast.Match
_NOT_MOVABLE_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
_READS_ITS_FRAME = frozenset(("locals", "vars", "globals", "eval", "exec", "dir", "_getframe", "currentframe"))


class ImmovableError(UnprovenError):
    """Holds the rest of a sentence that starts with the callee's name."""


def check_movable(function: FunctionType, definition: ast.FunctionDef) -> None:
    """Raises `ImmovableError` if the body might mean something else inside another function."""
    code, nodes = function.__code__, [node for statement in definition.body for node in ast.walk(statement)]
    names = {node.id for node in of_type(ast.Name, nodes)} | {node.attr for node in of_type(ast.Attribute, nodes)}
    outlasting = [node for node in nodes if isinstance(node, ast.Lambda | ast.GeneratorExp)]
    inner_arguments = {node.arg for node in of_type(ast.arg, nodes)}
    variables = variables_of(definition)
    if (
        any(isinstance(node, _NOT_MOVABLE + _NOT_MOVABLE_SCOPES) for node in nodes)
        or any("." in alias.name and not alias.asname for alias in of_type(ast.alias, nodes))
        or set(code.co_freevars) - {"__class__"}
        or any(loaded_names(node).intersection(code.co_cellvars) for node in outlasting)
        or (variables | inner_arguments) & loaded_globals(function)
        or variables & inner_arguments
        or names & _READS_ITS_FRAME
        or any(name.startswith("__") and not name.endswith("__") for name in names)  # a class mangles these
    ):
        raise ImmovableError("has closures, inner functions or other code that cannot be moved into its caller")


def variables_of(definition: ast.FunctionDef) -> set[str]:
    stored = {name for statement in definition.body for name in syntax.stored_names(statement)}
    stored |= {alias.asname or alias.name for alias in of_type(ast.alias, ast.walk(definition))}
    stored |= {handler.name for handler in of_type(ast.ExceptHandler, ast.walk(definition)) if handler.name}
    return stored | {argument.arg for argument in of_type(ast.arg, ast.walk(definition.args))}


def bound_arguments(function: FunctionType, arguments: list[ast.expr], keywords: list[ast.keyword]) -> Any:
    """Each parameter's expression in the order of evaluation. None where only a run can tell."""
    signature = inspect.signature(function, follow_wrapped=False)
    if of_type(ast.Starred, arguments) or any(keyword.arg is None for keyword in keywords):
        return None
    try:
        bound = signature.bind(*arguments, **{str(keyword.arg): keyword.value for keyword in keywords}).arguments
    except TypeError:
        return None
    order = [*arguments, *(keyword.value for keyword in keywords)]
    if not all(isinstance(value, ast.expr) for value in bound.values()):
        return None
    return dict(sorted(bound.items(), key=lambda item: order.index(item[1])))


def guarded(statement: Any, call: ast.Call, test: ast.expr, body: list[ast.stmt], prefix: str) -> list[ast.stmt]:
    """Statements that run `body` in the place of the call while `test` is true. Raises `ImmovableError`."""
    if not isinstance(statement, ast.Assign | ast.Return | ast.Expr | ast.AugAssign | ast.AnnAssign):
        raise ImmovableError("is called in the head of a loop or the like")
    variables = {name for step in body for name in syntax.stored_names(step)}
    statement, call = copy.deepcopy((statement, call))
    statements, own = _isolating(statement, call, prefix)
    body = _with_results_assigned(body, own) + ([] if isinstance(own, ast.Return) else _cleared(variables))
    statements[statements.index(own)] = syntax.guard(test, body, own)
    for step in statements:
        placed_at(step, statement)
    return statements


def _with_results_assigned(body: list[ast.stmt], statement: ast.stmt) -> list[ast.stmt]:
    """The body, with each `return` doing what the calling statement does with the result."""
    if isinstance(statement, ast.Return):
        return [*body, ast.Return(None)]

    def delivery(value: ast.expr | None) -> ast.stmt:
        value = value or ast.Constant(None)
        return (
            ast.Assign(copy.deepcopy(statement.targets), value)
            if isinstance(statement, ast.Assign)
            else ast.Expr(value)
        )

    def converted(block: list[Any]) -> list[ast.stmt]:
        for place, step in enumerate(block):
            before, after = block[:place], block[place + 1 :]
            if isinstance(step, ast.Return):
                return [*before, delivery(step.value)]
            if isinstance(step, ast.Raise):
                return [*before, step]
            if not of_type(ast.Return, syntax.own_nodes(step)):
                continue
            if isinstance(step, ast.If):
                step.body, step.orelse = converted(step.body + copy.deepcopy(after)), converted(step.orelse + after)
            elif isinstance(step, ast.With) and not after:
                step.body = converted(step.body)
            else:
                raise ImmovableError("returns from inside a loop or the like")
            return [*before, step]
        return [*block, delivery(None)]

    return converted(body)


def _isolating(statement: Any, call: ast.Call, prefix: str) -> tuple[list[ast.stmt], ast.stmt]:
    """Statements that do the same, and the one among them whose whole value is the call."""
    if statement.value is call and isinstance(statement, ast.Assign | ast.Return | ast.Expr):
        return [statement], statement
    before: list[ast.stmt] = []
    moved: dict[ast.AST, ast.AST] = {}

    def move(node: Any) -> None:
        before.append(ast.Assign([ast.Name(name := f"{prefix}{len(before)}", ast.Store())], node))
        moved[node] = ast.Name(name, ast.Load())

    node = statement.value
    while node is not call:
        if not isinstance(
            node, ast.Call | ast.Attribute | ast.Tuple | ast.List | ast.BinOp | ast.Subscript | ast.keyword
        ):
            raise ImmovableError("is called inside a comprehension or the like")
        children = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr | ast.keyword)]
        node = next((child for child in children if call in ast.walk(child)), None)
        for earlier in children[: children.index(node)] if node else ():
            earlier = earlier.value if isinstance(earlier, ast.keyword | ast.Starred) else earlier
            if any(isinstance(part, ast.Call | ast.BinOp | ast.NamedExpr) for part in ast.walk(earlier)):
                move(earlier)
    move(call)
    rest = syntax.replaced(statement, moved.get)
    freed = [] if isinstance(rest, ast.Return) else _cleared([name.id for name in of_type(ast.Name, moved.values())])
    return [*before, rest, *freed], before[-1]


def as_branches(statement: ast.stmt) -> ast.If | None:
    """`x = a if test else b` as an `if` statement."""
    match statement:
        case ast.Assign(value=ast.IfExp(test, body, orelse)) | ast.Return(ast.IfExp(test, body, orelse)):
            branches: list[Any] = [copy.deepcopy(statement) for _ in range(2)]
            branches[0].value, branches[1].value = body, orelse
            return ast.copy_location(ast.If(test, branches[:1], branches[1:]), statement)
    return None


def chooses_a_pair(choice: ast.IfExp) -> bool:
    """As `rotate(q, k) if test else (q, k)` does."""
    return {type(choice.body), type(choice.orelse)} == {ast.Call, ast.Tuple}


def _cleared(names: Collection[str]) -> list[ast.stmt]:
    """Frees a callee's tensors as its return would."""
    return [ast.Assign([ast.Name(name, ast.Store())], ast.Constant(None)) for name in sorted(names)]


def placed_at(node: ast.AST, place: ast.AST) -> None:
    for part in ast.walk(node):
        if "lineno" in part._attributes:
            ast.copy_location(part, place)
