"""Tells cross-attention from self-attention of the same class, by what its parent passes to it."""

import ast
import inspect
import re

from torch import nn

from ._methods import methods_of
from ._source import syntax_of
from ._variant import UnprovenError

TABLE_NAME = re.compile(r"rotary|(?<![a-z])rope|freqs", re.IGNORECASE)


def is_never_given_tables(parent: type[nn.Module], attribute: str, child: type[nn.Module]) -> bool:
    """False wherever the parent's source leaves any doubt."""
    parameters = list(inspect.signature(child.forward).parameters)[1:]
    mentions, calls = [], []
    for _, _, function in methods_of(parent):
        if attribute in function.__code__.co_names:
            try:
                nodes = list(ast.walk(syntax_of(function)))
            except UnprovenError:
                return False
            mentions += [it for it in nodes if isinstance(it, ast.Attribute) and it.attr == attribute]
            calls += [it for it in nodes if isinstance(it, ast.Call) and it.func in mentions]
            # These only look at the child, as in `if self.attn2 is not None`.
            looks = [it.left for it in nodes if isinstance(it, ast.Compare)]
            mentions = [it for it in mentions if it not in looks]
    return len(calls) == len(mentions) > 0 and not any(_may_pass_tables(call, parameters) for call in calls)


def _may_pass_tables(call: ast.Call, parameters: list[str]) -> bool:
    if any(isinstance(it, ast.Starred) for it in call.args):
        return True
    given = dict(zip(parameters, call.args, strict=False)) | {it.arg: it.value for it in call.keywords if it.arg}
    tables = [value for name, value in given.items() if TABLE_NAME.search(f"{name} {ast.unparse(value)}")]
    if not tables:
        return any(it.arg is None for it in call.keywords)
    return not all(isinstance(it, ast.Constant) and it.value is None for it in tables)
