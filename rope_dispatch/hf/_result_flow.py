"""Follows one result of a rotation, to see whether a norm or a join may take it over before it is computed."""

import ast

from . import _syntax as syntax
from ._follower import Follower, Path
from ._syntax import Vocabulary


def is_safe(path: Path) -> bool:
    return "read when spent" not in path.events


class ResultFollower(Follower):
    """The forms are "fresh"; "view", which nothing can take over; and "spent", once something has taken it over.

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
        targets = self._vocabulary.rotation_targets(statement)
        if targets is not None and isinstance(statement, ast.Assign) and statement.value is self._origin:
            self.is_held = True
            self._bind({name: "fresh" if place == self._place else None for place, name in enumerate(targets)})
        else:
            super()._step(statement)

    def _form_of_operation(self, node: ast.AST) -> str | None:
        if node is self._origin and self._vocabulary.rotated_count(self._origin) == 1:
            self.is_held = True
            return "fresh"
        if (base := syntax.transposed(node)) is not None:
            if (form := self._form(base)) == "fresh":
                return "view"
            self._use(form)
        elif (streams := self._vocabulary.joined(node)) is not None:
            taken = [self._take(stream, "joined") for stream in streams]
            return "fresh" if any(taken) else None
        elif isinstance(node, ast.Call) and self._vocabulary.norm_attribute(node):
            is_untouched = not self._path.events
            if self._take(node.args[0], "normed"):
                self.norm_calls |= {node} if is_untouched else set()
                return "fresh"
        else:
            self._read_children(node)
        return None

    def _take(self, node: ast.expr, event: str) -> bool:
        if (form := self._form(node)) != "fresh":
            self._use(form)
            return False
        spent = frozenset((name, "spent") for name, _ in self._path.holders)
        self._path = Path(spent, self._path.events | {event})
        return True

    def _bind(self, forms: dict[str, str | None]) -> None:
        # In `a, b = x, norm(x)`, a gets the result that the norm has just taken over.
        if "spent" in forms.values() or (self._path.events - {"read"} and sum(map(bool, forms.values())) > 1):
            self._note("read when spent")
        super()._bind(forms)

    def _use(self, form: str | None) -> None:
        if form is not None:
            self._note("read when spent" if form == "spent" else "read")
