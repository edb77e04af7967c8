"""Runs our ops on bare tensors. Wrapping them in a RopeTable or a cache would cost more than the call itself."""

import re
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._ops import APPEND_KV, APPEND_MLA, ROTARY_EMBEDDING
from .._ops.call import Op
from .._routes import execute

# From the names in our own error messages to the caller's.
Names = dict[str, str]
# The first fields of a `TableGroup`: cos, sin and the style.
Table = tuple[Any, Any, str | None]

_REFUSALS = TypeError, ValueError, IndexError, RuntimeError
_WORD = re.compile(r"(?<![\w.\['])(?:cache\.|table\.(?=cos|sin))?\w+")  # not an axis of a shape, nor a quoted value


def rotate(
    names: Names,
    q: Tensor,
    k: Tensor | None,
    table: Table,
    positions: Tensor | int,
    layout: str,
    inplace: bool,
    offset: int = 0,
    inverse: bool = False,
) -> Any:
    options = table, layout, offset, inverse, inplace
    return _execute(names, ROTARY_EMBEDDING, None, (q, k), positions, None, options)


def append_kv(
    names: Names,
    backend: str | None,
    k: Tensor,
    v: Tensor,
    cache_k: Tensor,
    cache_v: Tensor,
    slots: Tensor,
    cache_layout: str = "nhd",
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q: Tensor | None = None,
    table: Table | None = None,
    positions: Tensor | None = None,
    inplace: bool = False,
) -> Any:
    options = table, "thd", 0, False, inplace, (cache_k, cache_v, cache_layout, None, k_scale, v_scale)
    return _execute(names, APPEND_KV, backend, (k, v, q), positions, slots, options)


def append_mla(
    names: Names,
    backend: str | None,
    latent: Tensor,
    k_pe: Tensor,
    cache_latent: Tensor,
    cache_rope: Tensor,
    slots: Tensor,
    scale: Tensor | None,
) -> None:
    options = None, "thd", 0, False, False, (cache_latent, cache_rope, None, None, scale)
    _execute(names, APPEND_MLA, backend, (latent, k_pe, None, None), None, slots, options)


def _execute(
    names: Names,
    op: Op,
    backend: str | None,
    activations: tuple[Any, ...],
    positions: object,
    slots: object,
    options: tuple[Any, ...],
) -> Any:
    try:
        return execute(op, backend, activations, positions, slots, options)
    except _REFUSALS as error:
        if not is_dynamo_compiling() and type(error) in _REFUSALS:
            error.args = (_WORD.sub(lambda word: names.get(word[0], word[0]), str(error)),)
        raise
