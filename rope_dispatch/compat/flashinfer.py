"""Calls of `flashinfer.rope` and `flashinfer.page`."""

from torch import Tensor
from torch.compiler import is_compiling

from .._base.checks import INDEX_DTYPES, check_choice, check_device, check_tensor, wrong_type
from ..backends.features import FP8
from . import _arguments, _bridge, _compiled, _csr_slots

__all__ = ["append_paged_kv_cache", "apply_rope_with_cos_sin_cache", "apply_rope_with_cos_sin_cache_inplace"]

_ROTARY_NAMES = {"q": "query", "k": "key"} | _arguments.JOINED_TABLE_NAMES
_APPEND_NAMES = {
    "k": "append_key",
    "v": "append_value",
    "cache.k": "paged_kv_cache's K",
    "cache.v": "paged_kv_cache's V",
    "slots": "positions",
    "append_kv": "append_paged_kv_cache",
}
# For each layout: its name here, and the dimension of a page's rows.
_LAYOUTS = {"NHD": ("nhd", 1), "HND": ("hnd", 2)}


def apply_rope_with_cos_sin_cache(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool = True
) -> tuple[Tensor, Tensor]:
    """Return query and key rotated, as new tensors of the same shapes.

    Args:
        positions: `[T]`.
        query, key: `[T, heads * head_size]` or `[T, heads, head_size]`.
        cos_sin_cache: `[max_positions, rotary_dim]`: cos, then sin. The first rotary_dim channels of a head rotate.
        is_neox: Pair channel j with j + rotary_dim / 2, rather than 2j with 2j + 1.
    """
    q, k = _rotate(positions, query, key, head_size, cos_sin_cache, is_neox, False)
    return q.flatten(1) if query.ndim == 2 else q, k.flatten(1) if key.ndim == 2 else k


def apply_rope_with_cos_sin_cache_inplace(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool = True
) -> None:
    """Like `apply_rope_with_cos_sin_cache`, but overwrite query and key."""
    _rotate(positions, query, key, head_size, cos_sin_cache, is_neox, True)


def append_paged_kv_cache(
    append_key: Tensor,
    append_value: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    paged_kv_cache: Tensor | tuple[Tensor, Tensor],
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
    kv_layout: str = "NHD",
) -> None:
    """Store position p of request b in page `kv_indices[kv_indptr[b] + p // page_size]`, row `p % page_size`.

    Each call works out the slots, in about twenty small launches. `KVCache.slots` does so once for all layers.

    Args:
        append_key, append_value: `[T, heads, head_dim]`. For an fp8 cache they may be fp8 too.
        batch_indices, positions: `[T]`. Position -1 is padding. One beyond its request's pages is a bad index.
        paged_kv_cache: A `(k, v)` pair, or one tensor with K and V on axis 1. Pages of one token may lack their axis.
        kv_indices, kv_indptr: Request b owns the pages `kv_indices[kv_indptr[b] : kv_indptr[b + 1]]`.
        kv_last_page_len: `[requests]`. Its values do not affect where a token goes.
        kv_layout: "NHD" for `[pages, page_size, heads, head_dim]`, "HND" for `[pages, heads, page_size, head_dim]`.
    """
    check_choice("kv_layout", kv_layout, _LAYOUTS)
    second: Tensor | None
    if isinstance(paged_kv_cache, Tensor):
        first, second = paged_kv_cache, None
    elif isinstance(paged_kv_cache, (tuple, list)) and [isinstance(it, Tensor) for it in paged_kv_cache] == [True] * 2:
        first, second = paged_kv_cache
    else:
        raise wrong_type("paged_kv_cache", paged_kv_cache, "a tensor or a pair of tensors")
    store = _compiled_store if is_compiling() else _store
    page_table = kv_indices, kv_indptr, kv_last_page_len
    store(append_key, append_value, batch_indices, positions, first, second, *page_table, kv_layout)


def _rotate(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool, inplace: bool
) -> tuple[Tensor, Tensor]:
    _arguments.shape_of("positions", positions)  # an int would pass for a first position
    q, k = _arguments.split_heads("query", query, head_size), _arguments.split_heads("key", key, head_size)
    table = _arguments.joined_table(cos_sin_cache, is_neox)
    outputs: tuple[Tensor, Tensor] = _bridge.rotate(_ROTARY_NAMES, q, k, table, positions, "thd", inplace)
    return outputs


def _store(
    append_key: Tensor,
    append_value: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    first_cache: Tensor,
    second_cache: Tensor | None,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
    kv_layout: str,
    backend: str | None = None,
) -> None:
    layout, row_dim = _LAYOUTS[kv_layout]
    cache_k, cache_v = _paged_views(first_cache, second_cache, row_dim)
    k, v = _widened("append_key", append_key), _widened("append_value", append_value)
    _check_indices("batch_indices", batch_indices, k, k.shape[0], "one for each token of append_key")
    _check_indices("positions", positions, k, k.shape[0], "one for each token of append_key")
    _check_indices("kv_indices", kv_indices, k)
    _check_indices("kv_last_page_len", kv_last_page_len, k)
    _check_indices("kv_indptr", kv_indptr, k, kv_last_page_len.shape[0] + 1, "one more than kv_last_page_len")
    pages = cache_k.shape
    slots = _csr_slots.csr_slots(batch_indices, positions, kv_indices, kv_indptr, pages[0], pages[row_dim])
    _bridge.append_kv(_APPEND_NAMES, backend, k, v, cache_k, cache_v, slots, layout)


def _paged_views(first: Tensor, second: Tensor | None, row_dim: int) -> tuple[Tensor, Tensor]:
    if second is None:
        if first.ndim not in (4, 5) or first.shape[1] != 2:
            raise ValueError(f"paged_kv_cache must have 5 dimensions, with K and V on axis 1, got {list(first.shape)}")
        first, second = first.unbind(1)
    if first.ndim not in (3, 4) or second.ndim != first.ndim or first.numel() == 0:
        raise ValueError(
            f"paged_kv_cache's K and V must have 4 dimensions and not be empty, "
            f"got {list(first.shape)} and {list(second.shape)}"
        )
    return (first, second) if first.ndim == 4 else (first.unsqueeze(row_dim), second.unsqueeze(row_dim))


def _widened(name: str, tensor: Tensor) -> Tensor:
    """Our ops read no fp8. fp16 holds every fp8 number, so the cache gets the same codes back."""
    if len(_arguments.shape_of(name, tensor)) != 3:
        raise ValueError(f"{name} must be [tokens, heads, head_dim], got {list(tensor.shape)}")
    return tensor.half() if tensor.dtype in FP8 else tensor


def _check_indices(name: str, tensor: Tensor, key: Tensor, length: int | None = None, reason: str = "") -> None:
    check_device(name, check_tensor(name, tensor, INDEX_DTYPES), "append_key", key.device)
    if tensor.ndim != 1:
        raise ValueError(f"{name} must have one dimension, got {list(tensor.shape)}")
    if length is not None and tensor.shape[0] != length:
        raise ValueError(f"{name} must have {length} entries, {reason}, got {tensor.shape[0]}")


_compiled_store = _compiled.register_store(
    "append_paged_kv_cache",
    "Tensor append_key, Tensor append_value, Tensor batch_indices, Tensor positions, Tensor(a!) paged_kv_cache, "
    "Tensor(b!)? paged_v_cache, Tensor kv_indices, Tensor kv_indptr, Tensor kv_last_page_len, str kv_layout",
    _store,
)
