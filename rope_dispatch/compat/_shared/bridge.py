"""Runs our ops on bare tensors. Wrapping them in a RopeTable or a cache would cost more than the call itself.

The options here are plain tuples in the order of `_base/options.py`, which saves 0.4 µs each.
Elsewhere in the adapters, options are built by keyword.
"""

import re
from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._ops import APPEND_KV, APPEND_MLA, ROTARY_EMBEDDING
from ..._routes import execute

# From the names in our own error messages to the caller's.
Names = dict[str, str]
# A `TableGroup`, a `CacheGroup` or a `NormGroup`, or a plain tuple of its first fields.
Group: TypeAlias = Any

JOINED_TABLE_NAMES: Names = dict.fromkeys(("table", "table.cos", "table.sin"), "cos_sin_cache")
NORM_NAMES: Names = {"q_norm.weight": "q_weight", "k_norm.weight": "k_weight", "q_norm.eps": "eps", "k_norm.eps": "eps"}
_REFUSALS = TypeError, ValueError, IndexError, RuntimeError
# An argument's name in a message. It does not match the first axis of a shape, or a quoted value.
_WORD = re.compile(r"(?<![\w.\['])(?:cache\.|table\.(?=cos|sin))?\w+(?:\.(?:weight|eps|scales)\b)?")


def in_callers_names(names: Names, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except _REFUSALS as error:
        if not is_dynamo_compiling() and type(error) in _REFUSALS:
            error.args = (_WORD.sub(lambda word: names.get(word[0], word[0]), str(error)),)
        raise


def stored_table(cos: Tensor, sin: Tensor, style: str) -> Group:
    return cos, sin, style


def norms_across_heads(q_weight: Tensor, k_weight: Tensor, eps: float) -> tuple[Group, Group]:
    return (q_weight, eps, 0.0, None, False, True), (k_weight, eps, 0.0, None, False, True)


def rotate(
    names: Names,
    q: Tensor,
    k: Tensor | None,
    table: Group,
    positions: Tensor | int,
    layout: str,
    inplace: bool,
    offset: int = 0,
    inverse: bool = False,
) -> Any:
    options = table, layout, offset, inverse, inplace
    return in_callers_names(names, execute, ROTARY_EMBEDDING, None, (q, k), positions, None, options)


def normalize_and_rotate(
    names: Names,
    q: Tensor,
    k: Tensor,
    weights: tuple[Tensor, Tensor],
    eps: float,
    table: Group | None = None,
    positions: Tensor | None = None,
    q_out: Tensor | None = None,
) -> None:
    """Applies an RMSNorm, and the table if there is one, to packed q and k in place. With `q_out`, q goes there."""
    options = table, "thd", 0, False, True, None, (weights[0], eps, 0.0), (weights[1], eps, 0.0)
    if table is None:  # only an append may have no table, and it may have no cache either
        in_callers_names(names, execute, APPEND_KV, None, (k, None, q), None, None, options)
    else:
        tensors = (q, k) if q_out is None else (q, k, q_out, None)
        in_callers_names(names, execute, ROTARY_EMBEDDING, None, tensors, positions, None, options)


def append_kv(
    names: Names,
    backend: str | None,
    k: Tensor,
    v: Tensor,
    cache: Group,
    slots: object,
    q: Tensor | None = None,
    table: Group | None = None,
    positions: Tensor | None = None,
    inplace: bool = False,
) -> Any:
    options = table, "thd", 0, False, inplace, cache
    return in_callers_names(names, execute, APPEND_KV, backend, (k, v, q), positions, slots, options)


def append_mla(
    names: Names,
    backend: str | None,
    latent: Tensor,
    k_pe: Tensor | None,
    cache: Group,
    slots: object,
    q: Tensor | None = None,
    table: Group | None = None,
    positions: Tensor | None = None,
    inplace: bool = False,
) -> Any:
    options = table, "thd", 0, False, inplace, cache
    return in_callers_names(names, execute, APPEND_MLA, backend, (latent, k_pe, q, None), positions, slots, options)
