"""Proves a call of a rotation function."""

import ast
import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from .._common.dependencies import Dependencies
from .._common.findings import UnprovenError
from .._run.call_site import ProvenCall
from .conventions import Literals, conventions_of
from .named import recognise


class Written(NamedTuple):
    literals: Literals
    rebinds: bool


def written_call(node: ast.Call | None, rebinds: bool) -> Written:
    literals = []
    for keyword in node.keywords if node else ():
        try:
            literals.append((str(keyword.arg), ast.literal_eval(keyword.value)))
            hash(literals[-1])
        except (ValueError, TypeError):
            return Written((("", None),), rebinds)
    return Written(tuple(literals), rebinds)


def proven_call(name: str, function: Callable[..., Any], written: Written) -> ProvenCall:
    variants: Any = None
    code = getattr(function, "__code__", None)
    is_local = code is not None and function.__name__ == name and not getattr(function, "__closure__", None)
    try:
        if not getattr(function, "__module__", "").startswith("diffusers"):
            with contextlib.suppress(UnprovenError):
                variants = {None: recognise(function)}
        variants = variants or conventions_of(function, written.literals)
        return ProvenCall(name, code if code and is_local else function, Dependencies(function), variants)
    except UnprovenError as reason:
        raise UnprovenError(f"{name} {reason}") from None
