"""Calls of `sglang.kernels.ops.kvcache`. Each copies two rows for each token, which is `append_mla` without a table."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..._base.checks import INDEX_DTYPES, check_int, check_tensor
from ..._base.options import CacheGroup
from .._shared import bridge, byte_stores, compiled
from .._shared.arguments import check_needs_no_scale, shape_of
from .._shared.replay import replayed

_KV_NAMES = {
    "latent": "k",
    "k_pe": "v",
    "cache.latent": "k_cache",
    "cache.rope": "v_cache",
    "slots": "indices",
    "append_mla": "store_cache",
}
_MLA_NAMES = {
    "latent": "cache_k_nope",
    "k_pe": "cache_k_rope",
    "cache.latent": "kv_buffer",
    "cache.rope": "kv_buffer",
    "slots": "loc",
    "append_mla": "set_mla_kv_buffer",
}


@replayed("indices", "k", "v")
def store_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    indices: Tensor,
    *,
    row_bytes: int = 0,
    v_row_bytes: int = 0,
    num_split: int = 0,
    size_limit: int = 0,
    reserved_skip_index: int = 0,
) -> None:
    """Copy each token's row of k and of v to its slot.

    Args:
        k, v: `[T, width]`, each with its own width. They may be fp8 or bytes, if the caches are the same.
        k_cache, v_cache: `[slots, width]`.
        indices: `[T]`, each token's slot. A token with a negative one is not stored.
        row_bytes, v_row_bytes: The bytes in a row of k and of v, or 0 to read them from there.
        num_split: Tunes SGLang's kernel, and has no effect here.
        size_limit: If positive, a slot from here on is a bad index.
        reserved_skip_index: A slot that is never written, which takes a launch of its own. -1 names none.
    """
    _check_rows("k", k, "row_bytes", row_bytes)
    _check_rows("v", v, "v_row_bytes", v_row_bytes)
    slots = _without_reserved("indices", indices, reserved_skip_index)
    store = _compiled_store_kv if is_compiling() else _store_kv
    store(k, v, k_cache, v_cache, slots, check_int("size_limit", size_limit))


@replayed("loc", "cache_k_nope", "cache_k_rope")
def set_mla_kv_buffer(
    kv_buffer: Tensor,
    loc: Tensor,
    cache_k_nope: Tensor,
    cache_k_rope: Tensor,
    num_warps: int = 0,
    *,
    reserved_skip_index: int = 0,
) -> None:
    """Copy each token's cache_k_nope and cache_k_rope to its slot, side by side in one row.

    Args:
        kv_buffer: `[slots, width]`, `[slots, 1, width]` or `[pages, page_size, 1, width]`.
        cache_k_nope, cache_k_rope: `[T, channels]` or `[T, 1, channels]`.
        loc, num_warps, reserved_skip_index: As `store_cache`'s indices, num_split and reserved_skip_index.
    """
    slots = _without_reserved("loc", loc, reserved_skip_index)
    (_compiled_store_mla if is_compiling() else _store_mla)(kv_buffer, slots, cache_k_nope, cache_k_rope)


def _check_rows(name: str, rows: Tensor, size_name: str, size: int) -> None:
    if len(shape := shape_of(name, rows)) != 2:
        raise ValueError(f"{name} must be [tokens, heads * head_dim], got {list(shape)}")
    if size and size != (held := shape[1] * rows.element_size()):
        raise ValueError(f"{size_name} must be 0 or the {held} bytes in a row of {name}, got {size}")


def _without_reserved(name: str, slots: Tensor, reserved: int) -> Tensor:
    if check_int("reserved_skip_index", reserved) < 0:
        return slots
    check_tensor(name, slots, INDEX_DTYPES)
    # `threshold` is one launch, where a comparison and a fill are two.
    return torch.threshold(slots, 0, -1) if reserved == 0 else slots.masked_fill(slots == reserved, -1)


def _store_kv(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, size_limit: int, backend: str | None = None
) -> None:
    keys, values = shape_of("k_cache", k_cache), shape_of("v_cache", v_cache)
    if len(keys) != 2 or len(values) != 2:
        raise ValueError(f"k_cache and v_cache must be [slots, width], got {list(keys)} and {list(values)}")
    if 0 < size_limit < keys[0]:
        k_cache, v_cache = k_cache[:size_limit], v_cache[:size_limit]
    _copy_rows(_KV_NAMES, backend, slots, k, v, k_cache, v_cache)


def _store_mla(kv_buffer: Tensor, slots: Tensor, nope: Tensor, rope: Tensor, backend: str | None = None) -> None:
    shape = shape_of("kv_buffer", kv_buffer)
    widths = shape_of("cache_k_nope", nope)[-1:] + shape_of("cache_k_rope", rope)[-1:]
    if not 2 <= len(shape) <= 4 or (len(shape) > 2 and shape[-2] != 1) or len(widths) < 2 or shape[-1] < sum(widths):
        raise ValueError(
            f"kv_buffer must be [slots, width], [slots, 1, width] or [pages, page_size, 1, width], with room for "
            f"cache_k_nope {list(nope.shape)} and cache_k_rope {list(rope.shape)}, got {list(shape)}"
        )
    rows = kv_buffer.squeeze(2) if len(shape) == 4 else kv_buffer  # [slots, 1, width] is pages of one row
    if widths[1] == 0:  # a model without RoPE; each part of a cache needs a channel
        widths = torch.Size((widths[0] - widths[0] // 2, widths[0] // 2))
        nope, rope = nope.split_with_sizes(widths, -1)
    rows = rows if shape[-1] == sum(widths) else rows[..., : sum(widths)]
    _copy_rows(_MLA_NAMES, backend, slots, nope, rope, *rows.split_with_sizes(widths, -1))


def _copy_rows(names: bridge.Names, backend: str | None, slots: Tensor, *tensors: Tensor) -> None:
    """`tensors` are the four arguments of `store`."""

    def store(first: Tensor, second: Tensor, first_cache: Tensor, second_cache: Tensor) -> None:
        bridge.append_mla(names, backend, first, second, CacheGroup(first_cache, second_cache), slots)

    if byte_stores.are_bytes(*tensors):
        byte_stores.store_bytes(store, *tensors)
    else:
        check_needs_no_scale(names["cache.latent"], tensors[2], tensors[0])
        check_needs_no_scale(names["cache.rope"], tensors[3], tensors[1])
        store(*tensors)


_compiled_store_kv = compiled.register_call(
    "store_cache",
    "Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor indices, SymInt size_limit",
    _store_kv,
)
_compiled_store_mla = compiled.register_call(
    "set_mla_kv_buffer", "Tensor(a!) kv_buffer, Tensor loc, Tensor cache_k_nope, Tensor cache_k_rope", _store_mla
)
