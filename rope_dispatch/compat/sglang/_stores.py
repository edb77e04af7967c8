"""Calls of `sglang.kernels.ops.kvcache`. Each copies two rows for each token, which is `append_mla` without a table."""

import torch
from torch import Tensor

from ..._base.checks import check_int
from ..._base.tracing import is_traced
from .._shared import byte_stores, compiled
from .._shared.arguments import check_dims, shape_of
from .._shared.replay import replayed

_OPS = "append_mla", "store_rows"
_KV_NAMES = {
    "latent": "k",
    "k_pe": "v",
    "cache.latent": "k_cache",
    "cache.rope": "v_cache",
    "slots": "indices",
} | dict.fromkeys(_OPS, "store_cache")
_MLA_NAMES = {
    "latent": "cache_k_nope",
    "k_pe": "cache_k_rope",
    "cache.latent": "kv_buffer",
    "cache.rope": "kv_buffer",
    "slots": "loc",
} | dict.fromkeys(_OPS, "set_mla_kv_buffer")
_RESERVED = "SymInt reserved_skip_index=-1"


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
        reserved_skip_index: A slot that is never written. -1 names none.
    """
    _check_rows("k", k, "row_bytes", row_bytes)
    _check_rows("v", v, "v_row_bytes", v_row_bytes)
    reserved = check_int("reserved_skip_index", reserved_skip_index)
    _store_kv(k, v, k_cache, v_cache, indices, check_int("size_limit", size_limit), reserved)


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
    _store_mla(kv_buffer, loc, cache_k_nope, cache_k_rope, check_int("reserved_skip_index", reserved_skip_index))


def _check_rows(name: str, rows: Tensor, size_name: str, size: int) -> None:
    shape = check_dims(name, rows, "tokens", "heads * head_dim")
    if size and size != (held := shape[1] * rows.element_size()):
        raise ValueError(f"{size_name} must be 0 or the {held} bytes in a row of {name}, got {size}")


@compiled.as_op(
    "store_cache",
    "Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor indices, SymInt size_limit",
    when=is_traced,
    later=_RESERVED,
)
@replayed("slots", "k", "v")  # for compiled code, which calls it through the op
def _store_kv(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, size_limit: int, reserved: int = -1
) -> None:
    check_dims("k_cache", k_cache, "slots", "width")
    check_dims("v_cache", v_cache, "slots", "width")
    if 0 < size_limit < k_cache.shape[0]:
        k_cache, v_cache = k_cache[:size_limit], v_cache[:size_limit]
    tensors = k, v, k_cache, v_cache
    byte_stores.store(_KV_NAMES, slots, tensors, as_bytes=byte_stores.are_bytes(*tensors), reserved=reserved)


@compiled.as_op(
    "set_mla_kv_buffer",
    "Tensor(a!) kv_buffer, Tensor loc, Tensor cache_k_nope, Tensor cache_k_rope",
    when=is_traced,
    later=_RESERVED,
)
@replayed("slots", "nope", "rope")
def _store_mla(kv_buffer: Tensor, slots: Tensor, nope: Tensor, rope: Tensor, reserved: int = -1) -> None:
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
    tensors = nope, rope, *rows[..., : sum(widths)].split_with_sizes(widths, -1)
    byte_stores.store(_MLA_NAMES, slots, tensors, as_bytes=byte_stores.are_bytes(*tensors), reserved=reserved)
