"""Compiles an attention method again, so that its norms and rotations wait until their results are needed.

    q = self.q_norm(x).transpose(1, 2)       q = helper.norms["q_norm"].defer(self.q_norm, x, 1, 2)
    if tables is not None:                   if tables is not None:
        q = rotate(q, tables)                    q = helper.sites[0].call(pending, None, self, rotate, q, tables)
    return attend(q)                         pending.settle()
                                             return attend(helper.computed(q))

Every expression that could hand a deferred result to other code computes it first, so none leaves the method.
"""

import ast
import copy
import functools
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

from . import syntax
from .files import compiled_as
from .flow import Flow, Method
from .holders import result_test
from .site_norms import NormsOfSite, move_norms_to_sites

HELPER = "_rope_dispatch"  # the keyword-only parameter that the new code gets its `Fusion` by
_PENDING = "_rope_dispatch_pending"  # the local variable that holds the call's `Pending`
_SIMPLE_STATEMENTS = ast.If, ast.Assign, ast.Delete, ast.FunctionDef, ast.Import, ast.ImportFrom


class Rewritten(NamedTuple):
    code: CodeType
    defers_norms: bool
    unless: Callable[[Any], object] | None  # a test of the attention module, which must be false for the code to hold
    site_norms: dict[int, NormsOfSite]  # by the site's place


@functools.lru_cache(maxsize=64)
def rewritten(method: Method, norms: frozenset[str]) -> Rewritten:
    """The i-th call of a rotation function becomes `helper.sites[i].call(pending, norms, owner, function, ...)`."""
    definition = copy.deepcopy(method.definition)
    flow = method.flow(norms, definition)
    unless = eval(f"lambda {flow.vocabulary.owner}: {ast.unparse(flow.unless.test)}", {}) if flow.unless else None
    rewriter = _Rewriter(definition, flow)
    definition.body = rewriter.body()
    definition.args.kwonlyargs.append(ast.arg(HELPER))
    definition.args.kw_defaults.append(None)
    defers_norms = bool(flow.norms_before | flow.norms_after)
    return Rewritten(compiled_as(method.function, definition), defers_norms, unless, rewriter.site_norms)


def extra_site(place: int) -> ast.expr:
    """One of the sites behind those of the rotations, counted from the end."""
    return _entry("sites", -1 - place)


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _member(owner: str, name: str) -> ast.Attribute:
    return ast.Attribute(_load(owner), name, ast.Load())


def _entry(table: str, key: str | int) -> ast.Subscript:
    return ast.Subscript(_member(HELPER, table), ast.Constant(key), ast.Load())


def _call(owner: str, name: str, *args: ast.expr) -> ast.Call:
    call = ast.Call(_member(owner, name), list(args), [])
    return ast.copy_location(call, args[0]) if args else call


def _assign(name: str, value: ast.expr) -> ast.Assign:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _respell_views(method: ast.FunctionDef) -> None:
    is_result = result_test(method)
    for call in syntax.of_type(ast.Call, syntax.own_nodes(method)):
        match call:
            case ast.Call(ast.Attribute(value, "view") as view, [first, *rest], []) if is_result(value):
                is_shape = isinstance(first, ast.Starred | ast.Tuple | ast.UnaryOp) or "shape" in ast.unparse(first)
                view.attr = "reshape" if rest or is_shape else "view"  # one argument may be a dtype


class _Rewriter(ast.NodeTransformer):
    """`visit` gives an expression whose value is never deferred. `_lazy` gives one whose value may be."""

    def __init__(self, method: ast.FunctionDef, flow: Flow) -> None:
        self._method, self._vocabulary, self._flow = method, flow.vocabulary, flow
        self._sites = syntax.rotations_in(method)
        self._has_pending = bool(flow.rotations or flow.rotates_slices or flow.rotates_joins or flow.may_overwrite)
        rotates_in_place = any(map(flow.vocabulary.rotation_in_place, syntax.own_nodes(method)))
        self._watches_norms = self._has_pending and (flow.may_overwrite or rotates_in_place)
        self._has_rotated = False
        moved = {} if self._has_pending else move_norms_to_sites(method, flow)
        self.site_norms = {self._sites.index(site): norms for site, norms in moved.items()}
        if moved and 2 * len(moved) == len(flow.norms_before):  # no result is left to defer
            self._flow = flow._replace(names=frozenset())

    def body(self) -> list[ast.stmt]:
        for call in syntax.of_type(ast.Call, syntax.own_nodes(self._method)):
            self._respell_type_as(call)
        _respell_views(self._method)
        start = ast.copy_location(_assign(_PENDING, _call(HELPER, "pending")), self._method.body[0])
        return [*([start] if self._has_pending else []), *self._block(self._method.body)]

    def _respell_type_as(self, call: ast.Call) -> None:
        """A tensor's `type_as` would refuse a deferred result."""
        match call:
            case ast.Call(ast.Attribute(value, "type_as") as method, [ast.Name(name) as other], []):
                if self._may_be_deferred(value) or self._may_be_deferred(other):
                    method.attr, call.args = "to", [_member(name, "device"), _member(name, "dtype")]

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        block: list[ast.stmt] = []
        for statement in statements:
            if self._has_rotated and not self._lets_rotations_wait(statement):
                block.append(ast.copy_location(ast.Expr(_call(_PENDING, "settle")), statement))
            if self._flow.may_overwrite and self._writes_in_place(statement):
                block.append(ast.copy_location(ast.Expr(_call(_PENDING, "settle_norms")), statement))
            block.append(ast.copy_location(self._statement(statement), statement))
        return block

    def _lets_rotations_wait(self, statement: ast.stmt) -> bool:
        is_simple = isinstance(statement, _SIMPLE_STATEMENTS)
        return is_simple and not self._writes_in_place(statement)

    def _writes_in_place(self, statement: ast.stmt) -> bool:
        """A rotation in place does not count, since `Pending.assign` handles that write."""
        own_part = statement.test if isinstance(statement, ast.If) else statement
        return self._in_place(statement) is None and syntax.may_write_in_place(own_part)

    def _in_place(self, statement: ast.stmt) -> tuple[str, ast.expr, ast.Call] | None:
        write = self._vocabulary.rotation_in_place(statement)
        return write if write is not None and self._has_pending and write[0] in self._flow.names else None

    def _statement(self, statement: Any) -> Any:
        if isinstance(statement, ast.If):
            statement.test = self.visit(statement.test)
            statement.body, statement.orelse = self._block(statement.body), self._block(statement.orelse)
        elif (write := self._in_place(statement)) is not None:
            name, index, rotation = write
            indices = ast.Subscript(_load(HELPER), self.visit(index), ast.Load())
            waits = rotation in self._flow.rotations
            assigned = _call(_PENDING, "assign", _load(name), indices, self._rotation(rotation))
            return _assign(name, assigned if waits else _call(HELPER, "computed", assigned))
        elif isinstance(statement, ast.Assign) and (pairs := syntax.assignments(statement)) is not None:
            values = [self._lazy(value) if name in self._flow.names else self.visit(value) for name, value in pairs]
            is_single = isinstance(statement.targets[0], ast.Name)
            statement.value = values[0] if is_single else ast.Tuple(values, ast.Load())
        elif self._vocabulary.unpacked_results(statement) and statement.value in self._flow.rotations:
            statement.value = self._rotation(statement.value)
        else:
            return self.visit(statement)
        return statement

    def visit(self, node: ast.AST) -> Any:
        if syntax.is_scope(node):
            return node
        if isinstance(node, ast.expr) and self._may_be_deferred(node):
            return ast.copy_location(_call(HELPER, "computed", self._lazy(node)), node)
        return super().visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        if node.attr in syntax.METADATA and isinstance(node.ctx, ast.Load):
            node.value = self._lazy(node.value)
            return node
        return self.generic_visit(node)

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        self.generic_visit(node)
        if not isinstance(node.target, ast.Name) or node.target.id not in self._flow.names:
            return node
        compute = _assign(node.target.id, _call(HELPER, "computed", _load(node.target.id)))
        return ast.If(ast.Constant(True), [ast.copy_location(compute, node), node], [])

    def visit_Call(self, node: ast.Call) -> Any:
        if isinstance(node.func, ast.Attribute) and syntax.metadata_of(node) is not None:
            is_rank = node.func.attr == "dim" and self._may_be_deferred(node.func.value)
            node.func.value = self._lazy(node.func.value)
            return ast.Attribute(node.func.value, "ndim", ast.Load()) if is_rank else node
        if not syntax.is_rotation(node):
            return self.generic_visit(node)
        return _call(_PENDING, "now", self._rotation(node)) if self._has_pending else self._rotation(node)

    def _rotation(self, node: ast.Call) -> ast.Call:
        self._has_rotated |= node in self._flow.rotations
        node.args = [self._lazy(argument) for argument in node.args]
        node.keywords = [self.visit(keyword) for keyword in node.keywords]
        pending = _load(_PENDING) if self._has_pending else ast.Constant(None)
        norms = (
            _entry("site_norms", place) if (place := self._sites.index(node)) in self.site_norms else ast.Constant(None)
        )
        node.args[:0] = pending, norms, _load(self._vocabulary.owner), node.func
        node.func = ast.Attribute(_entry("sites", place), "call", ast.Load())
        return node

    def _may_be_deferred(self, node: ast.expr) -> bool:
        flow = self._flow
        if isinstance(node, ast.Name):
            return node.id in flow.names and isinstance(node.ctx, ast.Load)
        if isinstance(node, ast.IfExp):
            return self._may_be_deferred(node.body) or self._may_be_deferred(node.orelse)
        if (parts := self._vocabulary.joined(node)) is not None:
            return any(map(self._may_be_deferred, parts))
        if syntax.is_rotation(node):
            return node in flow.rotations and syntax.rotated_count(node) == 1
        base = syntax.rearranged(node) or syntax.sliced(node)
        return node in flow.norms_before | flow.norms_after or (base is not None and self._may_be_deferred(base))

    def _lazy(self, node: ast.expr) -> ast.expr:
        if not self._may_be_deferred(node):
            return self.visit(node)  # type: ignore[no-any-return]
        if isinstance(node, ast.IfExp):
            node.test, node.body, node.orelse = self.visit(node.test), self._lazy(node.body), self._lazy(node.orelse)
        elif isinstance(node, ast.Subscript):
            node.value, node.slice = self._lazy(node.value), self.visit(node.slice)
        elif isinstance(node, ast.Call):
            return self._lazy_call(node)
        return node

    def _lazy_call(self, node: ast.Call) -> ast.expr:
        if syntax.is_rotation(node):
            return self._rotation(node)
        # The usual transposition goes to `defer` too, which saves a deferred result for each of q and k.
        norm, axes = (base, node.args) if (base := syntax.transposed(node)) in self._flow.norms_before else (node, [])
        if norm in self._flow.norms_before:
            assert isinstance(norm, ast.Call)
            node.func, node.args = self._of_norm(norm, "defer"), [norm.func, self.visit(norm.args[0]), *axes]
            return _call(_PENDING, "watch", node) if self._watches_norms else node
        if node in self._flow.norms_after:
            node.func, node.args = self._of_norm(node, "after_rotation"), [node.func, self._lazy(node.args[0])]
        elif (parts := self._vocabulary.joined(node)) is not None:
            node.args[0] = ast.List([self._lazy(part) for part in parts], ast.Load())
            node.func = _member(HELPER, "cat")
        else:
            assert isinstance(node.func, ast.Attribute)
            node.func.value, node.args = self._lazy(node.func.value), list(map(self.visit, node.args))
            node.keywords = list(map(self.visit, node.keywords))
        return node

    def _of_norm(self, call: ast.Call, method: str) -> ast.Attribute:
        return ast.Attribute(_entry("norms", str(self._vocabulary.norm_attribute(call))), method, ast.Load())
