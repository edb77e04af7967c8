"""Runs our ops on bare tensors. Wrapping them in a RopeTable or a cache would cost more than the call itself."""

import re
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._ops import APPEND_KV, APPEND_MLA, ROTARY_EMBEDDING
from .._routes import execute

# From the names in our own error messages to the caller's.
Names = dict[str, str]
# The first fields of a `TableGroup`, a `CacheGroup` or a `NormGroup`.
Group = tuple[Any, ...]

_REFUSALS = TypeError, ValueError, IndexError, RuntimeError
# Not an axis of a shape, nor a quoted value.
_WORD = re.compile(r"(?<![\w.\['])(?:cache\.|table\.(?=cos|sin))?\w+(?:\.(?:weight|eps|scales)\b)?")


def in_callers_names(names: Names, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except _REFUSALS as error:
        if not is_dynamo_compiling() and type(error) in _REFUSALS:
            error.args = (_WORD.sub(lambda word: names.get(word[0], word[0]), str(error)),)
        raise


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
    norms: tuple[Group, Group],
    table: Group,
    positions: Tensor,
    q_out: Tensor | None = None,
) -> None:
    """Overwrites packed q and k, or `q_out` in q's stead."""
    tensors = (q, k) if q_out is None else (q, k, q_out, None)
    options = table, "thd", 0, False, True, None, *norms
    in_callers_names(names, execute, ROTARY_EMBEDDING, None, tensors, positions, None, options)


def normalize(names: Names, q: Tensor, k: Tensor, norms: tuple[Group, Group]) -> None:
    """Overwrites packed q and k. Only an append may go without a table, and it may go without a cache too."""
    options = None, "thd", 0, False, True, None, *norms
    in_callers_names(names, execute, APPEND_KV, None, (k, None, q), None, None, options)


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
