"""Runs our ops on bare tensors, with the caller's names in their errors."""

import re
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._base.options import Options
from ..._ops import ROTARY_EMBEDDING
from ..._ops.call import Op
from ..._routes import execute

# From the names in our own error messages to the caller's.
Names = dict[str, str]
# A `TableGroup`, a `CacheGroup` or a `NormGroup`, or a plain tuple of its first fields.
Group: TypeAlias = Any
Result = TypeVar("Result")

JOINED_TABLE_NAMES: Names = dict.fromkeys(("table", "table.cos", "table.sin"), "cos_sin_cache")
NORM_NAMES: Names = {"q_norm.weight": "q_weight", "k_norm.weight": "k_weight", "q_norm.eps": "eps", "k_norm.eps": "eps"}
_REFUSALS = TypeError, ValueError, IndexError, RuntimeError
# An argument's name in a message. It does not match the first axis of a shape, or a quoted value.
_WORD = re.compile(r"(?<![\w.\['])(?:cache\.|table\.(?=cos|sin))?\w+(?:\.(?:weight|weight_offset|eps|scales)\b)?")


def in_callers_names(names: Names, function: Callable[..., Result], *arguments: Any) -> Result:
    try:
        return function(*arguments)
    except _REFUSALS as error:
        if not is_dynamo_compiling() and type(error) in _REFUSALS:
            error.args = (_WORD.sub(lambda word: names.get(word[0], word[0]), str(error)),)
        raise


def run(
    names: Names,
    op: Op,
    activations: tuple[Any, ...],
    table: Group | None = None,
    positions: object = None,
    slots: object = None,
    layout: str = "thd",
    **options: Any,
) -> Any:
    """`options` are the other fields of `Options`."""
    return in_callers_names(names, execute, op, None, activations, positions, slots, Options(table, layout, **options))


def rotate(
    names: Names,
    q: Tensor,
    k: Tensor | None,
    table: Group,
    positions: Tensor | int,
    layout: str = "thd",
    **options: Any,
) -> tuple[Tensor, Tensor]:
    outputs: tuple[Tensor, Tensor] = run(names, ROTARY_EMBEDDING, (q, k), table, positions, None, layout, **options)
    return outputs
