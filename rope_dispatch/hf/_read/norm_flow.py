"""Follows the result of a norm to the rotation, to see what else could read it."""

import ast

from . import syntax
from .follower import Event, Follower, Held, Path, State
from .syntax import Vocabulary

# One slice may be rotated and another only joined to it, as Phi does with channels and HunyuanVideo with its text.
_CLASHES = {
    Event.ROTATED: {Event.READ, Event.INPUT_OVERWRITTEN, Event.SLICE_JOINED},
    Event.SLICE_ROTATED: {Event.READ, Event.INPUT_OVERWRITTEN},
}


def is_private(path: Path) -> bool:
    """Whether a rotation that gets the result is all that needs it."""
    return not any(rotated in path.events and others & path.events for rotated, others in _CLASHES.items())


class NormFollower(Follower):
    """Follows the result of the norm's call `origin`.

    Attributes:
        reached: The arguments of rotations, and the streams of rotated joins, that the result becomes.
        joined_to: All the streams of those joins.
    """

    def __init__(self, origin: ast.Call, vocabulary: Vocabulary, skipped: ast.If | None) -> None:
        super().__init__(origin, vocabulary, skipped)
        self.reached: set[ast.AST] = set()
        self.joined_to: set[ast.AST] = set()
        self._joins: dict[Held, dict[ast.expr, Held]] = {}  # for each join, what its streams hold

    def _step(self, statement: ast.stmt) -> None:
        if (write := self._vocabulary.rotation_in_place(statement)) is not None:
            name, _, rotation = write
            self._rotate(rotation, of_a_slice=Event.ROTATED)
            self._bind({name: None})
            return
        if self._path.holders and not self._path.events and syntax.may_write_in_place(statement):
            self._note(Event.INPUT_OVERWRITTEN)  # the norm must run first, or it would see its input too late
        super()._step(statement)

    def _held_by_operation(self, node: ast.AST) -> Held:
        if node is self._origin:
            return State.WHOLE
        if isinstance(node, ast.Call) and (base := syntax.rearranged(node)) is not None:
            return self._derived(base, syntax.arguments_read(node), State.WHOLE)
        if isinstance(node, ast.Subscript) and (base := syntax.sliced(node)) is not None:
            return self._derived(base, [node.slice], State.SLICE)
        if (streams := self._vocabulary.joined(node)) is not None:
            return self._join(node, streams)
        if syntax.is_rotation(node):
            self._rotate(node, of_a_slice=Event.SLICE_ROTATED)
        else:
            self._read_children(node)
        return None

    def _derived(self, base: ast.expr, arguments: list[ast.expr], state: State) -> Held:
        for argument in arguments:
            self._read(argument)
        if (found := self._held(base)) is State.WHOLE:
            return state
        self._use(found)
        return None

    def _join(self, join: ast.AST, streams: list[ast.expr]) -> Held:
        held = {stream: self._held(stream) for stream in streams}
        if State.SLICE in held.values():
            self._note(Event.SLICE_JOINED)
        if self._joins.keys() & held.values():
            self._note(Event.READ)
        if State.WHOLE not in held.values():
            return None
        self._joins[join] = held
        return join

    def _rotate(self, rotation: ast.Call, of_a_slice: Event) -> None:
        for argument in rotation.args:
            if (held := self._held(argument)) is not None:
                streams = self._joins.get(held, {})
                self.reached |= {argument, *(stream for stream, state in streams.items() if state is State.WHOLE)}
                self.joined_to |= set(streams)
                event = of_a_slice if held is State.SLICE else Event.ROTATED
                self._note(Event.READ if event is Event.ROTATED and event in self._path.events else event)
        for keyword in rotation.keywords:
            self._read(keyword.value)
