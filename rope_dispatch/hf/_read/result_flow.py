"""Follows one result of a rotation, to see whether a norm or a join may take it over before it is computed."""

import ast

from . import syntax
from .follower import Event, Follower, Held, Path, State
from .syntax import Vocabulary


class ResultFollower(Follower):
    """Follows a result of the rotation's call `origin`.

    Args:
        place: Which of the rotation's results to follow.

    Attributes:
        norm_calls: The calls of norms that get the result before anything has read it.
    """

    def __init__(self, origin: ast.Call, place: int, vocabulary: Vocabulary, skipped: ast.If | None) -> None:
        super().__init__(origin, vocabulary, skipped)
        self._place = place
        self.norm_calls: set[ast.Call] = set()
        self.is_held = False  # whether the method takes the result in a way that lets it wait

    def _step(self, statement: ast.stmt) -> None:
        write = self._vocabulary.rotation_in_place(statement)
        targets = self._vocabulary.unpacked_results(statement) if write is None else [write[0]]
        if targets is not None and isinstance(statement, ast.Assign) and statement.value is self._origin:
            self.is_held = True
            self._bind({name: State.FRESH if place == self._place else None for place, name in enumerate(targets)})
        else:
            super()._step(statement)

    def _held_by_operation(self, node: ast.AST) -> Held:
        if node is self._origin and syntax.rotated_count(self._origin) == 1:
            self.is_held = True
            return State.FRESH
        if isinstance(node, ast.Call) and (base := syntax.cast(node)) is not None:
            for argument in syntax.arguments_read(node):
                self._read(argument)
            return self._held(base)  # a cast that changes nothing gives the very same result
        if (base := syntax.transposed(node)) is not None:
            if (held := self._held(base)) is State.FRESH:
                return State.VIEW
            self._use(held)
        elif (streams := self._vocabulary.joined(node)) is not None:
            taken = [self._take(stream) for stream in streams]
            return State.FRESH if any(taken) else None
        elif isinstance(node, ast.Call) and self._vocabulary.norm_attribute(node):
            is_untouched = not self._path.events
            if self._take(node.args[0]):
                self.norm_calls |= {node} if is_untouched else set()
                return State.FRESH
        else:
            self._read_children(node)
        return None

    def _take(self, node: ast.expr) -> bool:
        if (held := self._held(node)) is not State.FRESH:
            self._use(held)
            return False
        spent = frozenset((name, State.SPENT) for name, _ in self._path.holders)
        self._path = Path(spent, self._path.events | {Event.TAKEN_OVER})
        return True

    def _bind(self, assigned: dict[str, Held]) -> None:
        # In `a, b = x, norm(x)`, a gets the result that the norm has just taken over.
        is_aliased = self._path.events - {Event.READ} and sum(map(bool, assigned.values())) > 1
        if is_aliased or State.SPENT in assigned.values():
            self._note(Event.READ_WHEN_SPENT)
        super()._bind(assigned)
