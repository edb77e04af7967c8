"""Reads whether attention is all that takes a method's rotated q and k.

Under autocast, attention narrows them. A model that widens them to fp32 before that then gains nothing by it.
"""

import ast
import re
from typing import NamedTuple

from . import syntax
from .flow import Method
from .rewrite import HELPER

# These move values, and compute none.
_MOVES = {"transpose", "permute", "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous"}
_MOVES |= {"expand", "repeat", "repeat_interleave", "repeat_kv", "cat", "split", "chunk"}
_SIZES = {"shape", "size", "ndim", "device"}
_NARROWED_BY_AUTOCAST = {"scaled_dot_product_attention", "matmul", "bmm"}
_MAY_WIDEN = re.compile("norm|float", re.IGNORECASE)


class Readers(NamedTuple):
    """What a call must still check."""

    functions: tuple[str, ...]  # the source of each attention function, in terms of globals and the attention module
    caches: tuple[str, ...]  # the parameters whose `update` gets the keys


class _OtherReaderError(Exception):
    pass


def readers_of_results(method: Method, norms: frozenset[str]) -> Readers | None:
    """None if anything else could read a rotation's result. The `norms` run in its launch, so they read none."""
    follower = _Follower(method, norms)
    try:
        follower.follow(method.definition.body)
    except _OtherReaderError:
        return None
    return Readers(tuple(follower.functions), tuple(follower.caches)) if follower.attends else None


class _Follower:
    def __init__(self, method: Method, norms: frozenset[str]) -> None:
        self._method, self._vocabulary = method, method.vocabulary._replace(norms=norms)
        self._holders: set[str] = set()  # the variables that may hold a result
        self._assigned: dict[str, list[ast.expr]] = {}
        self.functions: list[str] = []
        self.caches: list[str] = []
        self.attends = False

    def follow(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.If(_, body, _) if syntax.is_guard(statement) and syntax.rotations_in(statement):
                    self.follow(body)  # the other branch rotates by the model's own code
                case ast.If(test, body, orelse):
                    self._refuse_results_in(test)
                    self.follow(body + orelse)
                case ast.Assign([target], ast.expr() as value) | ast.AnnAssign(target, _, ast.expr() as value):
                    self._assign(target, value)
                case ast.Return(ast.expr() as value):
                    self._refuse_results_in(value)
                case _ if any(map(self._is_result, ast.walk(statement))):
                    raise _OtherReaderError
                case _:
                    for name in syntax.of_type(ast.Name, ast.walk(statement)):
                        if isinstance(name.ctx, ast.Store):  # as in `v += residual`
                            self._assigned.setdefault(name.id, []).append(ast.BinOp(name, ast.Add(), name))

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        targets = target.elts if isinstance(target, ast.Tuple) else [target]
        names = [name.id for name in syntax.of_type(ast.Name, targets)]
        if self._gives_result(value):
            if len(names) != len(targets):
                raise _OtherReaderError
            self._holders.update(names)
        for name in names:
            self._assigned.setdefault(name, []).append(value)

    def _is_result(self, node: ast.AST) -> bool:
        return syntax.is_rotation(node) or (isinstance(node, ast.Name) and node.id in self._holders)

    def _refuse_results_in(self, node: ast.AST) -> None:
        if self._gives_result(node):
            raise _OtherReaderError

    def _gives_result(self, node: ast.AST) -> bool:
        if self._is_result(node):
            return True
        match node:
            case ast.Attribute(value, name) if name in _SIZES:
                self._gives_result(value)
                return False
            case ast.Subscript() | ast.Tuple() | ast.List() | ast.IfExp():
                return any([self._gives_result(child) for child in ast.iter_child_nodes(node)])  # noqa: C419
            case ast.BinOp(left, ast.MatMult(), right):
                if self._gives_result(left) | self._gives_result(right):
                    self.attends = True
                return False
            case ast.Call():
                return self._call_gives_result(node)
        for child in ast.iter_child_nodes(node):
            self._refuse_results_in(child)
        return False

    def _call_gives_result(self, call: ast.Call) -> bool:
        function, arguments = call.func, [*call.args, *(keyword.value for keyword in call.keywords)]
        name = function.attr if isinstance(function, ast.Attribute) else ast.unparse(function)
        owner = function.value if isinstance(function, ast.Attribute) else None
        is_of_result = owner is not None and self._gives_result(owner)
        places = [place for place, argument in enumerate(arguments) if self._gives_result(argument)]
        if name in _SIZES or not (is_of_result or places):
            return False
        if name in _MOVES or self._vocabulary.norm_attribute(call):
            return True
        if name == "update" and isinstance(owner, ast.Name) and owner.id not in self._assigned:
            self.caches.append(owner.id)
            return True
        if name not in _NARROWED_BY_AUTOCAST:
            if is_of_result or len(places) < 2 or any(map(self._may_be_wide, arguments[places[1] + 1 :][:1])):
                raise _OtherReaderError
            self.functions.append(self._source_of(function))
        self.attends = True
        return False

    def _may_be_wide(self, argument: ast.expr) -> bool:
        """An attention function may look at q alone to see whether v needs a cast, so v must be narrow too."""
        values = self._assigned.get(argument.id, []) if isinstance(argument, ast.Name) else [argument]
        calls = syntax.of_type(ast.Call, (node for value in values for node in ast.walk(value)))
        return bool(syntax.of_type(ast.BinOp, values)) or any(_MAY_WIDEN.search(ast.unparse(it.func)) for it in calls)

    def _source_of(self, function: ast.expr) -> str:
        if isinstance(function, ast.Name) and len(self._assigned.get(function.id, ())) == 1:
            (function,) = self._assigned[function.id]
        code, owner = self._method.code, self._method.vocabulary.owner
        variables = {*code.co_varnames, *code.co_cellvars, *code.co_freevars, *self._assigned, HELPER} - {owner}
        if variables & {name.id for name in syntax.of_type(ast.Name, ast.walk(function))}:
            raise _OtherReaderError
        return ast.unparse(function)
