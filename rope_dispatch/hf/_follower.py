"""Follows one value through a method's source, along every path."""

import ast
from typing import NamedTuple

from . import _syntax as syntax
from ._syntax import Vocabulary


class Path(NamedTuple):
    """What has happened to the value so far."""

    holders: frozenset[tuple[str, str]] = frozenset()  # each variable that holds it, and in what form
    events: frozenset[str] = frozenset()


class Follower:
    """Only assignments and `if` are understood. In any other statement, to name the value is to read it.

    Args:
        skipped: An `if` whose test is known to be false.
    """

    def __init__(self, origin: ast.Call, vocabulary: Vocabulary, skipped: ast.If | None) -> None:
        self._origin, self._vocabulary, self._skipped = origin, vocabulary, skipped
        self.names: set[str] = set()  # the variables that hold the value on any path
        self._ended: set[Path] = set()
        self._path = Path()

    def paths_through(self, method: ast.FunctionDef) -> set[Path]:
        return self._block(method.body, {Path()}) | self._ended

    def _form_of_operation(self, node: ast.AST) -> str | None:
        """As `_form`, for the expressions that are a subclass's to understand."""
        raise NotImplementedError

    def _block(self, statements: list[ast.stmt], paths: set[Path]) -> set[Path]:
        for statement in statements:
            if isinstance(statement, ast.If):
                tested = {self._after(ast.Expr(statement.test), path) for path in paths}
                taken = set() if statement is self._skipped else self._block(statement.body, tested)
                paths = taken | self._block(statement.orelse, tested)
            else:
                paths = {self._after(statement, path) for path in paths}
            if isinstance(statement, ast.Return | ast.Raise):
                self._ended |= paths
                return set()
        return paths

    def _after(self, statement: ast.stmt, path: Path) -> Path:
        self._path = path
        self._step(statement)
        return self._path

    def _step(self, statement: ast.stmt) -> None:
        if (pairs := syntax.assignments(statement)) is not None:
            self._bind({name: self._form(value) for name, value in pairs})
        elif isinstance(statement, ast.Assign | ast.Return | ast.Expr):
            self._read_children(statement)
            stored = (it for it in ast.walk(statement) if isinstance(it, ast.Name) and isinstance(it.ctx, ast.Store))
            self._bind(dict.fromkeys(it.id for it in stored) if isinstance(statement, ast.Assign) else {})
        elif not syntax.is_scope(statement):
            for name in (it for it in syntax.own_nodes(statement) if isinstance(it, ast.Name)):
                self._use(self._form(name))

    def _bind(self, forms: dict[str, str | None]) -> None:
        bound = {(name, form) for name, form in forms.items() if form is not None}
        self.names |= {name for name, _ in bound}
        kept = {holder for holder in self._path.holders if holder[0] not in forms}
        self._path = self._path._replace(holders=frozenset(kept | bound))

    def _form(self, node: ast.AST) -> str | None:
        """The form in which the expression gives the value, or None if it does not. Notes what it does with it."""
        if isinstance(node, ast.Name):
            return dict(self._path.holders).get(node.id)
        if isinstance(node, ast.IfExp):
            self._read(node.test)
            otherwise = self._form(node.orelse)
            return self._form(node.body) or otherwise
        if isinstance(node, ast.Attribute) and node.attr in syntax.METADATA:
            self._form(node.value)
            return None
        return None if syntax.is_scope(node) else self._form_of_operation(node)

    def _read(self, node: ast.AST) -> None:
        if not (isinstance(node, ast.Name | ast.Tuple) and isinstance(node.ctx, ast.Store)):
            self._use(self._form(node))

    def _use(self, form: str | None) -> None:
        if form is not None:
            self._note("read")

    def _read_children(self, node: ast.AST) -> None:
        for child in ast.iter_child_nodes(node):
            self._read(child)

    def _note(self, event: str) -> None:
        self._path = self._path._replace(events=self._path.events | {event})
