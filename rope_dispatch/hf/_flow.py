"""Follows the result of each norm through a method's source, along every path, to see what else could read it."""

import ast
from typing import NamedTuple

from . import _syntax as syntax
from ._syntax import Vocabulary


class Flow(NamedTuple):
    """Where the results of norms may be left uncomputed."""

    norm_calls: list[ast.Call]
    names: frozenset[str]  # the local variables that may hold such a result


class _Path(NamedTuple):
    """What has happened to one call's result so far."""

    holders: frozenset[str] = frozenset()
    events: frozenset[str] = frozenset()

    def after(self, event: str) -> "_Path":
        is_repeat = event == "rotated" and event in self.events
        return self._replace(events=self.events | {"read" if is_repeat else event})

    @property
    def is_private(self) -> bool:
        """One run of tokens may be rotated and another only joined to it, as HunyuanVideo does with its text."""
        clashes = {"rotated", "read"}, {"rotated", "part joined"}, {"part rotated", "read"}, {"overwritten"}
        return not any(clash <= self.events for clash in clashes)


def norms_that_feed_rotations(method: ast.FunctionDef, vocabulary: Vocabulary, captured: set[str]) -> Flow | None:
    """None unless each tensor that is rotated may come straight from a norm, whose result nothing else reads.

    Args:
        captured: The variables that functions inside the method can see.
    """
    nodes = list(syntax.own_nodes(method))
    stored = {it.id for it in nodes if isinstance(it, ast.Name) and not isinstance(it.ctx, ast.Load)}
    loaded = {it.id for it in nodes if isinstance(it, ast.Name)}
    if vocabulary.owner in stored or loaded & {"locals", "vars", "eval", "exec"}:
        return None
    shared = captured | {name for it in nodes if isinstance(it, ast.Global | ast.Nonlocal) for name in it.names}
    calls, names = [], set()
    unreached = {
        id(argument)
        for node in nodes
        if vocabulary.is_rotation(node) and isinstance(node.func, ast.Name)
        for argument in node.args[: vocabulary.rotations[node.func.id]]
    }
    for call in (it for it in nodes if isinstance(it, ast.Call) and vocabulary.norm_attribute(it)):
        follower = _Follower(call, vocabulary)
        paths = follower.block(method.body, {_Path()}) | follower.ended
        if any(path.events & {"rotated", "part rotated"} for path in paths):
            if follower.names & shared or not all(path.is_private for path in paths):
                return None
            calls.append(call)
            names |= follower.names
            unreached -= follower.reached
    return Flow(calls, frozenset(names)) if calls and not unreached else None


class _Follower:
    """Only assignments and `if` are understood. In any other statement, to name the result is to read it."""

    def __init__(self, call: ast.Call, vocabulary: Vocabulary) -> None:
        self._call, self._vocabulary = call, vocabulary
        self.names: set[str] = set()
        self.reached: set[int] = set()  # the arguments of rotations that it becomes, by id
        self.ended: set[_Path] = set()
        self._path = _Path()

    def block(self, statements: list[ast.stmt], paths: set[_Path]) -> set[_Path]:
        for statement in statements:
            if isinstance(statement, ast.If):
                tested = {self._step(ast.Expr(statement.test), path) for path in paths}
                paths = self.block(statement.body, tested) | self.block(statement.orelse, tested)
            else:
                paths = {self._step(statement, path) for path in paths}
            if isinstance(statement, ast.Return | ast.Raise):
                self.ended |= paths
                return set()
        return paths

    def _step(self, statement: ast.stmt, path: _Path) -> _Path:
        self._path = path
        if path.holders and not path.events and syntax.may_write_in_place(statement):
            self._note("overwritten")  # the norm would see its input too late
        if (pairs := syntax.assignments(statement)) is not None:
            holders = {name for name, value in pairs if self._carries(value)}
            self.names |= holders
            return self._path._replace(holders=(path.holders - {name for name, _ in pairs}) | holders)
        if isinstance(statement, ast.Assign | ast.Return | ast.Expr):
            self._read_children(statement)
            stored = (it for it in ast.walk(statement) if isinstance(it, ast.Name) and isinstance(it.ctx, ast.Store))
            targets = {it.id for it in stored} if isinstance(statement, ast.Assign) else set()
            return self._path._replace(holders=path.holders - targets)
        nodes = () if syntax.is_scope(statement) else syntax.own_nodes(statement)
        if any(isinstance(it, ast.Name) and it.id in path.holders for it in nodes):
            self._note("read")
        return self._path

    def _carries(self, node: ast.AST) -> bool:
        """Whether the expression's value is the norm's result, rearranged at most. Notes what it does with that."""
        if node is self._call or isinstance(node, ast.Name):
            return node is self._call or (isinstance(node, ast.Name) and node.id in self._path.holders)
        if (whole := syntax.transposed(node)) is not None:
            return self._carries(whole)
        if isinstance(node, ast.IfExp):
            self._read(node.test)
            return self._carries(node.body) | self._carries(node.orelse)
        if (parts := self._vocabulary.joined(node)) is not None:
            events = [self._event_of(part, "joined", "part joined") for part in parts]
            if "part joined" in events:
                self._note("part joined")
            return "joined" in events
        if self._vocabulary.is_rotation(node):
            for argument in node.args:
                if (event := self._event_of(argument, "rotated", "part rotated")) is not None:
                    self.reached.add(id(argument))
                    self._note(event)
            for keyword in node.keywords:
                self._read(keyword.value)
        elif isinstance(node, ast.Attribute) and node.attr in syntax.METADATA:
            self._carries(node.value)
        elif not syntax.is_scope(node):
            self._read_children(node)
        return False

    def _event_of(self, node: ast.expr, of_the_whole: str, of_a_slice: str) -> str | None:
        if isinstance(node, ast.Subscript) and (whole := syntax.sliced(node)) is not None:
            self._read(node.slice)
            return of_a_slice if self._carries(whole) else None
        return of_the_whole if self._carries(node) else None

    def _read(self, node: ast.AST) -> None:
        is_target = isinstance(node, ast.Name | ast.Tuple) and isinstance(node.ctx, ast.Store)
        if not is_target and self._carries(node):
            self._note("read")

    def _read_children(self, node: ast.AST) -> None:
        for child in ast.iter_child_nodes(node):
            self._read(child)

    def _note(self, event: str) -> None:
        self._path = self._path.after(event)
