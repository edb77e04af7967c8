"""Follows one value through a method's source, along every path."""

import ast
import enum
from typing import NamedTuple

from . import syntax
from .syntax import Vocabulary


class State(enum.Enum):
    """What a variable or an expression holds of the value."""

    WHOLE = enum.auto()  # a norm's result, in any shape or dtype
    SLICE = enum.auto()  # a slice of a norm's result
    FRESH = enum.auto()  # a rotation's result, which a norm or a join may take over
    VIEW = enum.auto()  # a view of a rotation's result, which nothing can take over
    SPENT = enum.auto()  # a rotation's result that has been taken over


class Event(enum.Enum):
    READ = enum.auto()
    ROTATED = enum.auto()
    SLICE_ROTATED = enum.auto()
    SLICE_JOINED = enum.auto()
    INPUT_OVERWRITTEN = enum.auto()
    TAKEN_OVER = enum.auto()
    READ_WHEN_SPENT = enum.auto()


Held = State | ast.AST | None  # a node stands for the join that the value is a stream of; None for another value


class Path(NamedTuple):
    """What has happened to the value so far."""

    holders: frozenset[tuple[str, Held]] = frozenset()  # the variables that hold it
    events: frozenset[Event] = frozenset()


class Follower:
    """Only assignments, `del` and `if` are understood. In any other statement, to name the value is to read it.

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

    def _held_by_operation(self, node: ast.AST) -> Held:
        """As `_held`, for the expressions that are a subclass's to understand."""
        raise NotImplementedError

    def _block(self, statements: list[ast.stmt], paths: set[Path]) -> set[Path]:
        for statement in statements:
            if isinstance(statement, ast.If) and syntax.is_guard(statement):
                paths = self._block(statement.body, paths)
            elif isinstance(statement, ast.If):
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
            self._bind({name: self._held(value) for name, value in pairs})
        elif isinstance(statement, ast.Delete) and syntax.of_type(ast.Name, statement.targets) == statement.targets:
            self._bind(dict.fromkeys(syntax.stored_names(statement)))
        elif isinstance(statement, ast.Assign | ast.Return | ast.Expr | ast.Assert):
            self._read_children(statement)
            stored = (name.id for name in syntax.of_type(ast.Name, ast.walk(statement)) if type(name.ctx) is ast.Store)
            self._bind(dict.fromkeys(stored) if isinstance(statement, ast.Assign) else {})
        elif not syntax.is_scope(statement):
            for name in syntax.of_type(ast.Name, syntax.own_nodes(statement)):
                self._use(self._held(name))

    def _bind(self, assigned: dict[str, Held]) -> None:
        bound = {(name, held) for name, held in assigned.items() if held is not None}
        self.names |= {name for name, _ in bound}
        kept = {holder for holder in self._path.holders if holder[0] not in assigned}
        self._path = self._path._replace(holders=frozenset(kept | bound))

    def _held(self, node: ast.AST) -> Held:
        """What the expression gives of the value. Notes what the expression does with it."""
        if isinstance(node, ast.Name):
            return dict(self._path.holders).get(node.id)
        if isinstance(node, ast.IfExp):
            self._read(node.test)
            otherwise = self._held(node.orelse)
            return self._held(node.body) or otherwise
        if (base := syntax.metadata_of(node)) is not None:
            self._held(base)
            return None
        return None if syntax.is_scope(node) else self._held_by_operation(node)

    def _read(self, node: ast.AST) -> None:
        if not (isinstance(node, ast.Name | ast.Tuple) and isinstance(node.ctx, ast.Store)):
            self._use(self._held(node))

    def _use(self, held: Held) -> None:
        if held is not None:
            self._note(Event.READ_WHEN_SPENT if held is State.SPENT else Event.READ)

    def _read_children(self, node: ast.AST) -> None:
        for child in ast.iter_child_nodes(node):
            self._read(child)

    def _note(self, event: Event) -> None:
        self._path = self._path._replace(events=self._path.events | {event})
