"""Follows the result of a norm to the rotation, to see what else could read it."""

import ast

from . import _syntax as syntax
from ._follower import Follower, Path
from ._syntax import Vocabulary

# One part may be rotated and another only joined to it, as Phi does with channels and HunyuanVideo with its text.
_CLASHES: tuple[set[str], ...] = {"rotated", "read"}, {"rotated", "part joined"}, {"part rotated", "read"}
_CLASHES += {"rotated", "overwritten"}, {"part rotated", "overwritten"}


def is_private(path: Path) -> bool:
    return not any(clash <= path.events for clash in _CLASHES)


class NormFollower(Follower):
    """The forms are "whole", in any shape or dtype; "part", a slice; and one for each join with other streams.

    Attributes:
        reached: The arguments of rotations, and the streams of rotated joins, that the result becomes.
        joined_to: All the streams of those joins.
    """

    def __init__(self, origin: ast.Call, vocabulary: Vocabulary, skipped: ast.If | None) -> None:
        super().__init__(origin, vocabulary, skipped)
        self.reached: set[ast.AST] = set()
        self.joined_to: set[ast.AST] = set()
        self._joins: dict[str, dict[ast.expr, str | None]] = {}  # the form of each stream, by the join's form

    def _step(self, statement: ast.stmt) -> None:
        if (write := self._vocabulary.rotation_in_place(statement)) is not None:
            name, _, rotation = write
            self._rotate(rotation, of_a_part="rotated")
            self._bind({name: None})
            return
        if self._path.holders and not self._path.events and syntax.may_write_in_place(statement):
            self._note("overwritten")  # the norm must run first, or it would see its input too late
        super()._step(statement)

    def _form_of_operation(self, node: ast.AST) -> str | None:
        if node is self._origin:
            return "whole"
        if isinstance(node, ast.Call) and (base := syntax.rearranged(node)) is not None:
            return self._derived(base, [*node.args, *(it.value for it in node.keywords)], "whole")
        if isinstance(node, ast.Subscript) and (base := syntax.sliced(node)) is not None:
            return self._derived(base, [node.slice], "part")
        if (streams := self._vocabulary.joined(node)) is not None:
            return self._join(streams)
        if self._vocabulary.is_rotation(node):
            self._rotate(node, of_a_part="part rotated")
        else:
            self._read_children(node)
        return None

    def _derived(self, base: ast.expr, arguments: list[ast.expr], form: str) -> str | None:
        for argument in arguments:
            self._read(argument)
        if (found := self._form(base)) == "whole":
            return form
        self._use(found)
        return None

    def _join(self, streams: list[ast.expr]) -> str | None:
        forms = {stream: self._form(stream) for stream in streams}
        if "part" in forms.values():
            self._note("part joined")
        if any(form in self._joins for form in forms.values()):
            self._note("read")
        if "whole" not in forms.values():
            return None
        form = f"join {id(streams[0])}"
        self._joins[form] = forms
        return form

    def _rotate(self, rotation: ast.Call, of_a_part: str) -> None:
        for argument in rotation.args:
            if (form := self._form(argument)) is not None:
                streams = self._joins.get(form, {})
                self.reached |= {argument, *(stream for stream, it in streams.items() if it == "whole")}
                self.joined_to |= set(streams)
                event = of_a_part if form == "part" else "rotated"
                self._note("read" if event == "rotated" and event in self._path.events else event)
        for keyword in rotation.keywords:
            self._read(keyword.value)
