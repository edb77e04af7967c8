"""Finds, in an attention method's source, the norms and rotations whose results may be left uncomputed."""

import ast
import dataclasses
import functools
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from . import syntax
from .follower import Event
from .norm_flow import NormFollower, is_private
from .result_flow import ResultFollower
from .settings import Condition, condition_of
from .syntax import Vocabulary


class Flow(NamedTuple):
    """Which calls of a method may give a deferred result."""

    vocabulary: Vocabulary
    norms_before: frozenset[ast.Call] = frozenset()  # nothing but a rotation reads their results
    norms_after: frozenset[ast.Call] = frozenset()  # only they read a rotation's results
    rotations: frozenset[ast.Call] = frozenset()  # those that may wait
    names: frozenset[str] = frozenset()  # the local variables that may hold a waiting result
    is_complete: bool = False  # whether each tensor that is rotated has such a norm
    rotates_slices: bool = False
    rotates_joins: bool = False
    may_overwrite: bool = False  # whether a path that does not rotate a norm's result writes in place
    unless: ast.If | None = None  # all this holds only while the module's settings make this test false

    @property
    def norm_attributes(self) -> set[str]:
        return {str(self.vocabulary.norm_attribute(call)) for call in self.norms_before | self.norms_after}


@dataclasses.dataclass(frozen=True)
class Method:
    """A method that rotates, and whose source can be read."""

    function: Any  # under its decorators
    code: CodeType  # the function's, so that no cache outlives a change of it
    vocabulary: Vocabulary  # without the norms, which differ from instance to instance
    is_processor: bool
    definition: ast.FunctionDef = dataclasses.field(compare=False)  # with its callees written in, and its sites marked
    _text: tuple[object, ...] = dataclasses.field(init=False)  # stands for the definition in a cache's key

    def __post_init__(self) -> None:
        sites = (
            (call.lineno, call.col_offset, syntax.rotated_count(call)) for call in syntax.rotations_in(self.definition)
        )
        object.__setattr__(self, "_text", (ast.dump(self.definition), *sites))

    @functools.cached_property
    def condition(self) -> Condition | None:
        """What the attention module's settings must be for it to rotate."""
        return condition_of(syntax.rotations_in(self.definition), self.definition, self.vocabulary.owner)

    def called_attributes(self) -> list[str]:
        """The paths to the attention module's members that it calls on one argument, as it would a norm."""
        owner, nodes = self.vocabulary.owner, syntax.own_nodes(self.definition)
        return sorted({attribute for node in nodes if (attribute := syntax.called_attribute(node, owner))})

    def called_functions(self) -> dict[str, FunctionType]:
        """The functions of its file that it calls on one argument, by "name()"."""
        scope, variables = (
            self.function.__globals__,
            {*self.code.co_varnames, *self.code.co_cellvars, *self.code.co_freevars},
        )
        keys = sorted(set(filter(None, map(syntax.called_function, syntax.own_nodes(self.definition)))))
        functions = {key: scope.get(key[:-2]) for key in keys if key[:-2] not in variables}
        return {key: function for key, function in functions.items() if isinstance(function, FunctionType)}

    def flow(self, norms: frozenset[str], definition: ast.FunctionDef | None = None) -> Flow:
        """A module's rotations wait only where that may save a launch or a copy, since it costs the host time."""
        method, vocabulary = definition or self.definition, self.vocabulary._replace(norms=norms)
        nodes = list(syntax.own_nodes(method))
        names = syntax.of_type(ast.Name, nodes)
        stored = {name.id for name in names if not isinstance(name.ctx, ast.Load)}
        if vocabulary.owner in stored or {name.id for name in names} & {"locals", "vars", "eval", "exec"}:
            return Flow(vocabulary)
        declared = (node.names for node in nodes if isinstance(node, ast.Global | ast.Nonlocal))
        shared, rotations = set(self.code.co_cellvars).union(*declared), syntax.rotations_in(method)

        # OLMoE clips q and k between the norm and the rotation, but only if its config says so.
        branches = [branch for branch in syntax.of_type(ast.If, nodes) if vocabulary.is_setting(branch.test)]
        attempts = (_norms_before(method, vocabulary, shared, rotations, skipped) for skipped in (None, *branches))
        flow = next(filter(None, attempts), Flow(vocabulary))
        results = _results(method, vocabulary, shared, rotations, flow.unless)
        if not flow.norms_before:
            flow = flow._replace(norms_after=results.norms_after, is_complete=results.is_complete)
        come_singly = sum(syntax.rotated_count(call) == 1 for call in rotations) > 1
        if self.is_processor or come_singly or flow.norms_after or flow.rotates_slices or flow.rotates_joins:
            flow = flow._replace(rotations=results.rotations, names=flow.names | results.names)
        return flow if self.is_processor or flow.norm_attributes else Flow(vocabulary)


def _norms_before(
    method: ast.FunctionDef, vocabulary: Vocabulary, shared: set[str], rotations: list[ast.Call], skipped: ast.If | None
) -> Flow | None:
    calls, names, events = set(), set(), set()
    needed: set[ast.AST] = {heads for call in rotations for heads in call.args[: syntax.rotated_count(call)]}
    reached: set[ast.AST] = set()
    streams: set[ast.AST] = set()
    for call in filter(vocabulary.norm_attribute, syntax.of_type(ast.Call, syntax.own_nodes(method))):
        follower = NormFollower(call, vocabulary, skipped)
        paths = follower.paths_through(method)
        if (seen := {event for path in paths for event in path.events}) & {Event.ROTATED, Event.SLICE_ROTATED}:
            if follower.names & shared or not all(map(is_private, paths)):
                return None
            calls.add(call)
            names |= follower.names
            events |= seen
            streams |= follower.joined_to
            reached |= follower.reached
    flow = Flow(vocabulary, frozenset(calls), names=frozenset(names), unless=skipped)
    flow = flow._replace(is_complete=needed | streams <= reached, rotates_joins=bool(streams))
    rotates_slices, may_overwrite = Event.SLICE_ROTATED in events, Event.INPUT_OVERWRITTEN in events
    return flow._replace(rotates_slices=rotates_slices, may_overwrite=may_overwrite) if calls else None


def _results(
    method: ast.FunctionDef, vocabulary: Vocabulary, shared: set[str], rotations: list[ast.Call], skipped: ast.If | None
) -> Flow:
    waiting, norms, names, is_complete = set(), set(), set(), bool(rotations)
    for rotation in rotations:
        places = range(syntax.rotated_count(rotation))
        results = [ResultFollower(rotation, place, vocabulary, skipped) for place in places]
        events = {event for result in results for path in result.paths_through(method) for event in path.events}
        are_private = all(result.is_held and not result.names & shared for result in results)
        may_wait = are_private and Event.READ_WHEN_SPENT not in events
        is_complete &= may_wait and all(result.norm_calls for result in results)
        if may_wait:
            waiting.add(rotation)
            norms |= {call for result in results for call in result.norm_calls}
            names |= {name for result in results for name in result.names}
    return Flow(vocabulary, frozenset(), frozenset(norms), frozenset(waiting), frozenset(names), is_complete)
