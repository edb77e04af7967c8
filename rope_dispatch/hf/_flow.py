"""Finds, in an attention method's source, the norms and rotations whose results may be left uncomputed."""

import ast
from types import CodeType
from typing import Any, NamedTuple

import torch

from . import _syntax as syntax
from ._norm_flow import NormFollower, is_private
from ._result_flow import ResultFollower, is_safe
from ._source import syntax_of
from ._syntax import Vocabulary


class Flow(NamedTuple):
    vocabulary: Vocabulary
    norms_before: frozenset[ast.Call] = frozenset()  # nothing but a rotation reads their results
    norms_after: frozenset[ast.Call] = frozenset()  # nothing but they read a rotation's results
    rotations: frozenset[ast.Call] = frozenset()  # those that may wait
    names: frozenset[str] = frozenset()  # the local variables that may hold a waiting result
    is_complete: bool = False  # whether each tensor that is rotated has such a norm
    rotates_parts: bool = False
    may_overwrite: bool = False  # whether some path writes in place while a norm waits for no rotation
    unless: ast.If | None = None  # all this holds only while the module's settings make this test false

    @property
    def norm_attributes(self) -> set[str]:
        return {str(self.vocabulary.norm_attribute(it)) for it in self.norms_before | self.norms_after}


class Method(NamedTuple):
    """A method that rotates, and whose source can be read."""

    function: Any  # under its decorators
    code: CodeType  # the function's, so that no cache outlives a change of it
    owner_place: int  # which of its parameters is the attention module
    rotations: tuple[tuple[str, int], ...]  # as in `Vocabulary`

    def called_attributes(self) -> set[str]:
        """The attention module's attributes that it calls on one argument, as it would a norm."""
        owner, nodes = self.function.__code__.co_varnames[self.owner_place], syntax.own_nodes(syntax_of(self.function))
        return {attribute for it in nodes if (attribute := syntax.called_attribute(it, owner))}

    def flow(self, norms: frozenset[str]) -> Flow:
        """A module's rotations wait only where that may save a launch or a copy, since it costs the host time."""
        code, is_processor = self.code, self.owner_place == 1
        has_torch = self.function.__globals__.get("torch") is torch and "torch" not in code.co_varnames
        owner = code.co_varnames[self.owner_place]
        vocabulary = Vocabulary(owner, dict(self.rotations), norms, "torch" if has_torch else None)
        flow = _flow_of(syntax_of(self.function), vocabulary, set(code.co_cellvars), is_processor)
        return flow if is_processor or flow.norm_attributes else Flow(vocabulary)


def _flow_of(method: ast.FunctionDef, vocabulary: Vocabulary, captured: set[str], waits: bool) -> Flow:
    nodes = list(syntax.own_nodes(method))
    stored = {it.id for it in nodes if isinstance(it, ast.Name) and not isinstance(it.ctx, ast.Load)}
    loaded = {it.id for it in nodes if isinstance(it, ast.Name)}
    if vocabulary.owner in stored or loaded & {"locals", "vars", "eval", "exec"}:
        return Flow(vocabulary)
    shared = captured | {name for it in nodes if isinstance(it, ast.Global | ast.Nonlocal) for name in it.names}
    rotations = [it for it in nodes if vocabulary.is_rotation(it)]

    # OLMoE clips q and k between the norm and the rotation, but only if its config says so.
    branches = [it for it in nodes if isinstance(it, ast.If) and vocabulary.is_setting(it.test)]
    attempts = (_norms_before(method, vocabulary, shared, rotations, skipped) for skipped in (None, *branches))
    flow = next((it for it in attempts if it is not None), Flow(vocabulary))
    results = _results(method, vocabulary, shared, rotations, flow.unless)
    if not flow.norms_before:
        flow = flow._replace(norms_after=results.norms_after, is_complete=results.is_complete)
    come_singly = sum(vocabulary.rotated_count(it) == 1 for it in rotations) > 1
    if waits or come_singly or flow.norms_after or flow.rotates_parts:
        flow = flow._replace(rotations=results.rotations, names=flow.names | results.names)
    return flow


def _norms_before(
    method: ast.FunctionDef, vocabulary: Vocabulary, shared: set[str], rotations: list[ast.Call], skipped: ast.If | None
) -> Flow | None:
    calls, names, events = set(), set(), set()
    needed: set[ast.AST] = {argument for it in rotations for argument in it.args[: vocabulary.rotated_count(it)]}
    reached: set[ast.AST] = set()
    for call in (it for it in syntax.own_nodes(method) if isinstance(it, ast.Call) and vocabulary.norm_attribute(it)):
        follower = NormFollower(call, vocabulary, skipped)
        paths = follower.paths_through(method)
        if (seen := {event for path in paths for event in path.events}) & {"rotated", "part rotated"}:
            if follower.names & shared or not all(map(is_private, paths)):
                return None
            calls.add(call)
            names |= follower.names
            events |= seen
            needed |= follower.joined_to
            reached |= follower.reached
    flow = Flow(vocabulary, frozenset(calls), names=frozenset(names), is_complete=needed <= reached, unless=skipped)
    return (
        flow._replace(rotates_parts="part rotated" in events, may_overwrite="overwritten" in events) if calls else None
    )


def _results(
    method: ast.FunctionDef, vocabulary: Vocabulary, shared: set[str], rotations: list[ast.Call], skipped: ast.If | None
) -> Flow:
    waiting, norms, names, is_complete = set(), set(), set(), bool(rotations)
    for rotation in rotations:
        followers = [
            ResultFollower(rotation, it, vocabulary, skipped) for it in range(vocabulary.rotated_count(rotation))
        ]
        are_safe = [all(map(is_safe, it.paths_through(method))) and it.is_held for it in followers]
        may_wait = all(are_safe) and not any(it.names & shared for it in followers)
        is_complete &= may_wait and all(it.norm_calls for it in followers)
        if may_wait:
            waiting.add(rotation)
            norms |= {call for it in followers for call in it.norm_calls}
            names |= {name for it in followers for name in it.names}
    return Flow(vocabulary, frozenset(), frozenset(norms), frozenset(waiting), frozenset(names), is_complete)
