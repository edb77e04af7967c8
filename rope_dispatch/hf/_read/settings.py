"""Reads which calls of a method an attention module's settings rule out, as in a layer without RoPE."""

import ast
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from .._common.findings import UnprovenError
from . import syntax
from .files import syntax_of
from .names import names_a_rotation


class Condition(NamedTuple):
    """What the settings must be for some code to run."""

    owner: str
    text: str

    def explanation(self) -> str:
        return f"it rotates only if {self.text}, which is false now; nothing needs doing"

    def may_hold(self, attention: nn.Module) -> bool:
        try:
            return bool(eval(self.text, {self.owner: attention}))
        except Exception:  # a setting may be missing, or be anything
            return True


def condition_of(calls: list[ast.Call], definition: ast.FunctionDef, owner: str) -> Condition | None:
    """For any of the calls to run. None if one of them runs whatever the settings are."""
    alternatives = []
    for call in calls:
        if not (tests := list(_tests_around(call, definition, syntax.Vocabulary(owner, None)))):
            return None
        alternatives.append(tests[0] if len(tests) == 1 else ast.BoolOp(ast.And(), tests))
    return Condition(owner, " or ".join(dict.fromkeys(map(ast.unparse, alternatives)))) if calls else None


def condition_of_named_rotations(cls: type[nn.Module]) -> Condition | None:
    """For the calls in `forward` that are named like rotations."""
    try:
        forward = inspect.unwrap(cls.forward)
        definition = syntax_of(forward)
    except (UnprovenError, AttributeError):
        return None
    calls = [
        call for call in syntax.of_type(ast.Call, ast.walk(definition)) if names_a_rotation(syntax.last_name(call.func))
    ]
    return condition_of(calls, definition, forward.__code__.co_varnames[0])


def _tests_around(call: ast.Call, node: Any, vocabulary: syntax.Vocabulary) -> Iterator[ast.expr]:
    for branch in syntax.of_type(ast.If, ast.walk(node)):
        if any(call in ast.walk(statement) for statement in branch.body):
            is_conjunction = isinstance(branch.test, ast.BoolOp) and isinstance(branch.test.op, ast.And)
            yield from filter(
                vocabulary.is_setting, getattr(branch.test, "values", []) if is_conjunction else [branch.test]
            )
        elif vocabulary.is_setting(branch.test) and any(call in ast.walk(statement) for statement in branch.orelse):
            yield ast.UnaryOp(ast.Not(), branch.test)
