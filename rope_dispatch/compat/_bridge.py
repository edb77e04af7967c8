"""Runs our ops on bare tensors. Wrapping them in a RopeTable or a cache would cost more than the call itself."""

import re
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _validate
from .._route import execute
from ..backends.base import Call

# From the names in our own error messages to the caller's.
Names = dict[str, str]
# cos, sin and the style.
Table = tuple[Any, Any, str | None]

_NO_TABLE: Table = None, None, None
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
    settings = (*table, layout, offset, inverse, inplace, None)
    return _execute(names, _validate.rotary_embedding, None, (q, k), positions, None, settings)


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
    table: Table = _NO_TABLE,
    positions: Tensor | None = None,
    inplace: bool = False,
) -> Any:
    settings = (*table, "thd", 0, False, inplace, None, cache_k, cache_v, cache_layout, None, k_scale, v_scale)
    return _execute(names, _validate.append_kv, backend, (k, v, q), positions, slots, settings)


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
    settings = (*_NO_TABLE, "thd", 0, False, False, None, cache_latent, cache_rope, None, None, scale, None)
    _execute(names, _validate.append_mla, backend, (latent, k_pe, None), None, slots, settings)


def _execute(
    names: Names,
    op: Callable[[Call], _validate.Checked],
    backend: str | None,
    activations: tuple[Any, ...],
    positions: object,
    slots: object,
    settings: tuple[Any, ...],
) -> Any:
    try:
        return execute(op, backend, activations, positions, slots, settings)
    except _REFUSALS as error:
        if not is_dynamo_compiling() and type(error) in _REFUSALS:
            error.args = (_WORD.sub(lambda word: names.get(word[0], word[0]), str(error)),)
        raise
