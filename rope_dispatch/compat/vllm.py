"""Calls of `vllm._custom_ops`."""

from torch import Tensor
from torch.compiler import is_compiling

from . import _arguments, _bridge, _compiled, _vllm_formats

__all__ = ["concat_and_cache_mla", "reshape_and_cache_flash", "rotary_embedding"]

_ROTARY_NAMES = {"q": "query", "k": "key", "rotary_offset": "rope_dim_offset"} | _arguments.JOINED_TABLE_NAMES
_FLASH_NAMES = {
    "k": "key",
    "v": "value",
    "cache.k": "key_cache",
    "cache.v": "value_cache",
    "cache.k_scale": "k_scale",
    "cache.v_scale": "v_scale",
    "slots": "slot_mapping",
    "append_kv": "reshape_and_cache_flash",
}
_MLA_NAMES = {
    "latent": "kv_c",
    "cache.latent": "kv_cache",
    "cache.rope": "kv_cache",
    "cache.scale": "scale",
    "slots": "slot_mapping",
    "append_mla": "concat_and_cache_mla",
}


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
) -> None:
    """Rotate query and key in place. The first six arguments are also `torch_npu._npu_rotary_embedding`'s.

    Args:
        positions: `[T]` or `[B, S]`.
        query, key: The dimensions of `positions`, then `heads * head_size` or `heads, head_size`. key may be None.
        cos_sin_cache: `[max_positions, rotary_dim]`: cos, then sin.
        is_neox: Pair channel j with j + rotary_dim / 2, rather than 2j with 2j + 1.
        rope_dim_offset: The first channel of each head that rotates.
        inverse: Rotate the other way.
    """
    token_dims = len(_arguments.shape_of("positions", positions))
    if token_dims != 1 and token_dims != 2:
        raise ValueError(f"positions must be [tokens] or [batch, sequence], got {list(positions.shape)}")
    q = _arguments.split_heads("query", query, head_size, token_dims)
    k = None if key is None else _arguments.split_heads("key", key, head_size, token_dims)
    table, layout = _arguments.joined_table(cos_sin_cache, is_neox), "thd" if token_dims == 1 else "bshd"
    inverse = _arguments.flag("inverse", inverse)
    _bridge.rotate(_ROTARY_NAMES, q, k, table, positions, layout, True, rope_dim_offset, inverse)


def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor,
    v_scale: Tensor,
) -> None:
    """Store the first `len(slot_mapping)` tokens of key and value.

    Args:
        key, value: `[T, heads, head_size]`.
        key_cache, value_cache: `[blocks, block_size, heads, head_size]`, with any strides.
        slot_mapping: Each token's `block * block_size + row`. A token with a negative slot is not stored.
        kv_cache_dtype: "auto", "float16" or "bfloat16" store values as they are. "fp8", "fp8_e4m3" and "fp8_e5m2"
            store them divided by their scale, in uint8 or fp8 caches. On AMD gfx94x, bytes of e4m3 are e4m3fnuz.
        k_scale, v_scale: fp32, with one entry or one for each head. Only an fp8 cache reads them.
    """
    scales = (k_scale, v_scale) if _vllm_formats.is_fp8(kv_cache_dtype) else (None, None)
    store = _compiled_store_flash if is_compiling() else _store_flash
    store(key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, *scales)


def concat_and_cache_mla(
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    scale: Tensor,
    skip_scale: bool = False,
) -> None:
    """Store the first `len(slot_mapping)` tokens of kv_c and k_pe, side by side in one row. Nothing rotates.

    Args:
        kv_c, k_pe: `[T, rank]` and `[T, pe_dim]`.
        kv_cache: `[blocks, block_size, rank + pe_dim]`.
        slot_mapping, kv_cache_dtype: As in `reshape_and_cache_flash`. Packed formats, such as "fp8_ds_mla", raise.
        scale: fp32, with one entry. Only an fp8 cache reads it.
        skip_scale: Take the scale to be 1.
    """
    divides = _vllm_formats.is_fp8(kv_cache_dtype) and not _arguments.flag("skip_scale", skip_scale)
    store = _compiled_store_mla if is_compiling() else _store_mla
    store(kv_c, k_pe, kv_cache, slot_mapping, kv_cache_dtype, scale if divides else None)


def _store_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    backend: str | None = None,
) -> None:
    key_cache = _vllm_formats.typed_cache("key_cache", key_cache, kv_cache_dtype)
    value_cache = _vllm_formats.typed_cache("value_cache", value_cache, kv_cache_dtype)
    tokens = _token_count(slot_mapping)
    key, value = _first_tokens("key", key, tokens), _first_tokens("value", value, tokens)
    _bridge.append_kv(_FLASH_NAMES, backend, key, value, key_cache, value_cache, slot_mapping, "nhd", k_scale, v_scale)


def _store_mla(
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    scale: Tensor | None,
    backend: str | None = None,
) -> None:
    kv_cache = _vllm_formats.typed_cache("kv_cache", kv_cache, kv_cache_dtype)
    tokens = _token_count(slot_mapping)
    kv_c, k_pe = _first_tokens("kv_c", kv_c, tokens), _first_tokens("k_pe", k_pe, tokens)
    rank, pe_dim, shape = kv_c.shape[-1], k_pe.shape[-1], kv_cache.shape
    if len(shape) != 3 or shape[2] != rank + pe_dim:
        raise ValueError(
            f"kv_cache must be [blocks, block_size, {rank} + {pe_dim}] to fit kv_c and k_pe, got {list(shape)}"
        )
    if pe_dim == 0:  # a model without RoPE; our caches have two parts, and neither is empty
        rank, pe_dim = rank - rank // 2, rank // 2
        kv_c, k_pe = kv_c.split_with_sizes((rank, pe_dim), -1)
    cache_latent, cache_rope = kv_cache.split_with_sizes((rank, pe_dim), 2)
    _bridge.append_mla(_MLA_NAMES, backend, kv_c, k_pe, cache_latent, cache_rope, slot_mapping, scale)


def _token_count(slot_mapping: Tensor) -> int:
    shape = _arguments.shape_of("slot_mapping", slot_mapping)
    if len(shape) != 1:
        raise ValueError(f"slot_mapping must be [tokens], got {list(shape)}")
    return shape[0]


def _first_tokens(name: str, tensor: Tensor, count: int) -> Tensor:
    """vLLM pads activations for its CUDA graphs, and not the slots."""
    shape = _arguments.shape_of(name, tensor)
    if len(shape) < 2 or shape[0] < count:
        raise ValueError(f"{name} must have a row for each of the {count} entries of slot_mapping, got {list(shape)}")
    return tensor if shape[0] == count else tensor[:count]


_compiled_store_flash = _compiled.register_store(
    "reshape_and_cache_flash",
    "Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slot_mapping, "
    "str kv_cache_dtype, Tensor? k_scale, Tensor? v_scale",
    _store_flash,
)
_compiled_store_mla = _compiled.register_store(
    "concat_and_cache_mla",
    "Tensor kv_c, Tensor k_pe, Tensor(a!) kv_cache, Tensor slot_mapping, str kv_cache_dtype, Tensor? scale",
    _store_mla,
)
