"""Compiles an attention method again, so that its norms wait for the rotation.

    q = self.q_norm(x).transpose(1, 2)       q = helper.defer("q_norm", self.q_norm, x).transpose(1, 2)
    if tables is not None:                   if tables is not None:
        q = rotate(q, tables)                    q = rotate(q, tables)
    return attend(q)                         return attend(helper.computed(q))

Every expression that could hand a deferred result to other code computes it first, so none leaves the method.
"""

import ast
import copy
from collections.abc import Sequence
from types import CodeType, FunctionType
from typing import Any

from . import _syntax as syntax
from ._flow import Flow
from ._source import compiled_as, syntax_of
from ._syntax import Vocabulary

HELPER = "_rope_dispatch"  # the keyword-only parameter that the new code gets its `Fusion` by


def rewritten(
    function: FunctionType, vocabulary: Vocabulary, flow: Flow | None, sites: Sequence[ast.Call] = ()
) -> CodeType:
    """The call `sites[i]` becomes `helper.sites[i](owner, function, ...)`."""
    copies: dict[int, Any] = {}
    method = copy.deepcopy(syntax_of(function), copies)
    norm_calls, names = flow or ([], frozenset())
    rewriter = _Rewriter(vocabulary, [copies[id(it)] for it in norm_calls], names, [copies[id(it)] for it in sites])
    method.body = rewriter.block(method.body)
    method.args.kwonlyargs.append(ast.arg(HELPER))
    method.args.kw_defaults.append(None)
    return compiled_as(function, method)


def _helper(name: str) -> ast.Attribute:
    return ast.Attribute(ast.Name(HELPER, ast.Load()), name, ast.Load())


def _computed(node: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Call(_helper("computed"), [node], []), node)


class _Rewriter(ast.NodeTransformer):
    """`visit` gives an expression whose value is never deferred. `_lazy` gives one whose value may be."""

    def __init__(
        self, vocabulary: Vocabulary, norm_calls: list[ast.Call], names: frozenset[str], sites: list[ast.Call]
    ) -> None:
        self._vocabulary, self._norm_calls, self._names, self._sites = vocabulary, norm_calls, names, sites

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        return [self._statement(statement) for statement in statements]

    def _statement(self, statement: ast.stmt) -> ast.stmt:
        if isinstance(statement, ast.If):
            statement.test = self.visit(statement.test)
            statement.body, statement.orelse = self.block(statement.body), self.block(statement.orelse)
        elif isinstance(statement, ast.Assign) and (pairs := syntax.assignments(statement)) is not None:
            values = [self._lazy(value) if name in self._names else self.visit(value) for name, value in pairs]
            is_single = isinstance(statement.targets[0], ast.Name)
            statement.value = values[0] if is_single else ast.Tuple(values, ast.Load())
        else:
            return ast.copy_location(self.visit(statement), statement)  # type: ignore[no-any-return]
        return statement

    def visit(self, node: ast.AST) -> Any:
        if syntax.is_scope(node):
            return node
        if isinstance(node, ast.expr) and self._may_be_deferred(node):
            return _computed(self._lazy(node))
        return super().visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        if node.attr in syntax.METADATA and isinstance(node.ctx, ast.Load):
            node.value = self._lazy(node.value)
            return node
        return self.generic_visit(node)

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        self.generic_visit(node)
        if not isinstance(node.target, ast.Name) or node.target.id not in self._names:
            return node
        compute = ast.Assign([ast.Name(node.target.id, ast.Store())], _computed(ast.Name(node.target.id, ast.Load())))
        return ast.If(ast.Constant(True), [ast.copy_location(compute, node), node], [])

    def visit_Call(self, node: ast.Call) -> Any:
        if self._vocabulary.is_rotation(node):
            node.args = [self._lazy_or_slice(argument) for argument in node.args]
            node.keywords = [self.visit(keyword) for keyword in node.keywords]
        else:
            self.generic_visit(node)
        if node in self._sites:
            node.args[:0] = ast.Name(self._vocabulary.owner, ast.Load()), node.func
            node.func = ast.Subscript(_helper("sites"), ast.Constant(self._sites.index(node)), ast.Load())
        return node

    def _may_be_deferred(self, node: ast.expr) -> bool:
        if isinstance(node, ast.Name):
            return node.id in self._names and isinstance(node.ctx, ast.Load)
        if isinstance(node, ast.IfExp):
            return self._may_be_deferred(node.body) or self._may_be_deferred(node.orelse)
        if (parts := self._vocabulary.joined(node)) is not None:
            return any(self._may_be_deferred(syntax.sliced(part) or part) for part in parts)
        whole = syntax.transposed(node)
        return node in self._norm_calls or (whole is not None and self._may_be_deferred(whole))

    def _lazy(self, node: ast.expr) -> ast.expr:
        if not self._may_be_deferred(node):
            return self.visit(node)  # type: ignore[no-any-return]
        if isinstance(node, ast.IfExp):
            node.test, node.body, node.orelse = self.visit(node.test), self._lazy(node.body), self._lazy(node.orelse)
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            if node in self._norm_calls:
                node.args = [ast.Constant(node.func.attr), node.func, self.visit(node.args[0])]
                node.func = _helper("defer")
            elif (parts := self._vocabulary.joined(node)) is not None:
                node.args[0] = ast.List([self._lazy_or_slice(part) for part in parts], ast.Load())
                node.func = _helper("cat")
            else:
                node.func.value = self._lazy(node.func.value)
        return node

    def _lazy_or_slice(self, node: ast.expr) -> ast.expr:
        if not isinstance(node, ast.Subscript) or syntax.sliced(node) is None:
            return self._lazy(node)
        node.value, node.slice = self._lazy(node.value), self.visit(node.slice)
        return node
