"""Calls of `vllm._custom_ops`."""

from typing import Any

from torch import Tensor

from ..._base.checks import wrong_type
from ..._ops import APPEND_KV, APPEND_MLA, ROTARY_EMBEDDING
from .._shared import bridge, compiled
from .._shared.arguments import (
    check_dims,
    first_tokens,
    flag,
    joined_table,
    not_implemented,
    rms_norms,
    shape_of,
    split_heads,
    split_qkv,
)
from .._shared.originals import other_names_from
from .._shared.replay import replayed
from . import _formats
from ._fused import fused_qknorm_rope_cache

__all__ = [
    "concat_and_cache_mla",
    "concat_and_cache_mla_rope_fused",
    "fused_qk_norm_rope",
    "fused_qknorm_rope_cache",
    "reshape_and_cache",
    "reshape_and_cache_flash",
    "rotary_embedding",
    "rotary_embedding_out",
]
__getattr__ = other_names_from(__name__, "vllm._custom_ops")

_ROTARY_NAMES = {"q": "query", "k": "key", "rotary_offset": "rope_dim_offset"} | bridge.JOINED_TABLE_NAMES
_OUT_NAMES = _ROTARY_NAMES | {"q_out": "query_out", "k_out": "key_out"}
_NORM_NAMES = (
    {"q": "qkv", "k": "qkv", "positions": "position_ids", "append_kv": "fused_qk_norm_rope"}
    | bridge.JOINED_TABLE_NAMES
    | bridge.NORM_NAMES
)
_FLASH_NAMES = _formats.CACHE_NAMES | {"k": "key", "v": "value", "append_kv": "reshape_and_cache_flash"}
_PAGED_NAMES = _FLASH_NAMES | {"append_kv": "reshape_and_cache", "cache.v": "the transposed value_cache"}
_MLA_NAMES = {
    "latent": "kv_c",
    "cache.latent": "kv_cache",
    "cache.rope": "kv_cache",
    "cache.scale": "scale",
    "slots": "slot_mapping",
    "append_mla": "concat_and_cache_mla",
}
_FUSED_MLA_NAMES = (
    _MLA_NAMES
    | bridge.JOINED_TABLE_NAMES
    | {"q": "q_pe", "append_mla": "concat_and_cache_mla_rope_fused"}
    | dict.fromkeys(("scale", "cache.scale"), "kv_cache_scale")
)


@replayed("query", "key", grid="positions")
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
    token_dims = len(shape_of("positions", positions))
    if token_dims != 1 and token_dims != 2:
        raise ValueError(f"positions must be [tokens] or [batch, sequence], got {list(positions.shape)}")
    q = split_heads("query", query, head_size, token_dims)
    k = None if key is None else split_heads("key", key, head_size, token_dims)
    table, layout = joined_table(cos_sin_cache, is_neox), "thd" if token_dims == 1 else "bshd"
    inverse = flag("inverse", inverse)
    bridge.rotate(
        _ROTARY_NAMES, q, k, table, positions, layout, rotary_offset=rope_dim_offset, inverse=inverse, inplace=True
    )


@replayed("query", "key", "query_out", "key_out", grid="positions")
def rotary_embedding_out(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    query_out: Tensor,
    key_out: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> None:
    """Like `rotary_embedding` with positions of `[T]`, but write whole heads to outputs that are like their inputs.

    An output may be its own input. key and key_out may both be None.
    """
    check_dims("positions", positions, "tokens")
    q, q_out = _heads_and_output("query", query, query_out, head_size)
    k, k_out = (None, None) if key is None and key_out is None else _heads_and_output("key", key, key_out, head_size)
    inplace = query_out is query or (key is not None and key_out is key)
    table = joined_table(cos_sin_cache, is_neox)
    bridge.run(_OUT_NAMES, ROTARY_EMBEDDING, (q, k, q_out, k_out), table, positions, inplace=inplace)


def _heads_and_output(name: str, source: Any, output: Any, head_size: int) -> tuple[Tensor, Tensor | None]:
    """The output is None if it is the source."""
    heads = split_heads(name, source, head_size)
    compiled.check_output(f"{name}_out", output, source, source.dtype)
    return heads, None if output is source else split_heads(f"{name}_out", output, head_size)


@replayed("qkv", "position_ids")
def fused_qk_norm_rope(
    qkv: Tensor,
    num_heads_q: int,
    num_heads_k: int,
    num_heads_v: int,
    head_dim: int,
    eps: float,
    q_weight: Tensor,
    k_weight: Tensor,
    cos_sin_cache: Tensor | None,
    is_neox: bool,
    position_ids: Tensor | None,
    forced_token_heads_per_warp: int = -1,
) -> None:
    """Apply an RMSNorm to each head of q and k, and rotate it, where it lies in qkv.

    Args:
        qkv: `[T, (num_heads_q + num_heads_k + num_heads_v) * head_dim]`.
        q_weight, k_weight: `[head_dim]`.
        cos_sin_cache, is_neox: As in `rotary_embedding`.
        position_ids: `[T]`. With None for both this and `cos_sin_cache`, nothing rotates.
        forced_token_heads_per_warp: Tunes vLLM's kernel, and has no effect here.
    """
    check_dims("qkv", qkv, "tokens", "heads * head_dim")
    q, k, _ = split_qkv(qkv, (num_heads_q, num_heads_k, num_heads_v), head_dim)
    norms = rms_norms((qkv,), q_weight, k_weight, eps)
    if cos_sin_cache is None and position_ids is None:  # only an append may have no table, and it needs no cache
        bridge.run(_NORM_NAMES, APPEND_KV, (k, None, q), inplace=True, **norms)
        return
    if cos_sin_cache is None or not isinstance(position_ids, Tensor):  # our op takes an int too
        name, value = ("cos_sin_cache", None) if cos_sin_cache is None else ("position_ids", position_ids)
        raise wrong_type(name, value, "a tensor, unless cos_sin_cache and position_ids are both None")
    bridge.rotate(_NORM_NAMES, q, k, joined_table(cos_sin_cache, is_neox), position_ids, inplace=True, **norms)


@replayed("slot_mapping", "key", "value")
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
    scales = (k_scale, v_scale) if _formats.takes_scale(kv_cache_dtype) else (None, None)
    _store_flash(key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, *scales)


@replayed("slot_mapping", "key", "value")
def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor,
    v_scale: Tensor,
    interleaved_v: bool = False,
) -> None:
    """Like `reshape_and_cache_flash`, for the caches of paged attention.

    Args:
        key_cache: `[blocks, heads, head_size / x, block_size, x]`.
        value_cache: `[blocks, heads, head_size, block_size]`.
        interleaved_v: Must be False.
    """
    if flag("interleaved_v", interleaved_v):
        raise not_implemented("interleaved_v", interleaved_v, "no strides describe AITER's shuffled V")
    scales = (k_scale, v_scale) if _formats.takes_scale(kv_cache_dtype) else (None, None)
    _store_paged(key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, *scales)


@replayed("slot_mapping", "kv_c", "k_pe")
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
        slot_mapping, kv_cache_dtype: As in `reshape_and_cache_flash`. "fp8_ds_mla" packs 512 + 64 channels into
            656 bytes, with scales of its own.
        scale: fp32, with one entry. Only a plain fp8 cache reads it.
        skip_scale: Take the scale to be 1.
    """
    divides = _formats.takes_scale(kv_cache_dtype, True) and not flag("skip_scale", skip_scale)
    _store_mla(kv_c, k_pe, kv_cache, slot_mapping, kv_cache_dtype, scale if divides else None)


@replayed("slot_mapping", "positions", "q_pe", "k_pe", "kv_c")
def concat_and_cache_mla_rope_fused(
    positions: Tensor,
    q_pe: Tensor,
    k_pe: Tensor,
    kv_c: Tensor,
    cos_sin_cache: Tensor,
    is_neox: bool,
    slot_mapping: Tensor,
    kv_cache: Tensor,
    kv_cache_dtype: str,
    kv_cache_scale: Tensor,
) -> None:
    """Rotate the first `len(slot_mapping)` tokens of q_pe and k_pe in place, and store kv_c and k_pe.

    Args:
        positions: `[T]`.
        q_pe, k_pe, kv_c: `[T, heads, rotary_dim]`, `[T, rotary_dim]` and `[T, rank]`.
        cos_sin_cache, is_neox: As in `rotary_embedding`.
        slot_mapping: A token with a negative slot is rotated, but not stored.
        kv_cache, kv_cache_dtype, kv_cache_scale: As in `concat_and_cache_mla`.
    """
    q_pe, k_pe, positions, kv_c = first_tokens(slot_mapping, q_pe=q_pe, k_pe=k_pe, positions=positions, kv_c=kv_c)
    scale = kv_cache_scale if _formats.takes_scale(kv_cache_dtype, True) else None
    is_neox = flag("is_neox", is_neox)
    arguments = positions, q_pe, k_pe, kv_c, cos_sin_cache, is_neox, slot_mapping, kv_cache, kv_cache_dtype, scale
    _rotate_and_store_mla(*arguments, q_out=q_pe, k_out=k_pe)


_STORE_PARAMETERS = (
    "Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slot_mapping, "
    "str kv_cache_dtype, Tensor? k_scale, Tensor? v_scale"
)


def _store(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    layout: str = "nhd",
) -> None:
    cache = _formats.key_value_cache(key_cache, value_cache, layout, kv_cache_dtype, k_scale, v_scale)
    key, value = first_tokens(slot_mapping, key=key, value=value)
    names = _FLASH_NAMES if layout == "nhd" else _PAGED_NAMES
    bridge.run(names, APPEND_KV, (key, value, None), slots=slot_mapping, cache=cache)


_store_flash = compiled.as_op("reshape_and_cache_flash", _STORE_PARAMETERS)(_store)


@compiled.as_op("reshape_and_cache", _STORE_PARAMETERS)
def _store_paged(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, *rest: Any) -> None:
    check_dims("key_cache", key_cache, "blocks", "heads", "head_size / x", "block_size", "x")
    check_dims("value_cache", value_cache, "blocks", "heads", "head_size", "block_size")
    # V's transposed strides make the launch move K one element at a time too.
    # That still beats a launch for each, up to 2048 tokens.
    _store(key, value, key_cache, value_cache.transpose(2, 3), *rest, layout="hnd")  # type: ignore[misc]


@compiled.as_op(
    "concat_and_cache_mla",
    "Tensor kv_c, Tensor k_pe, Tensor(a!) kv_cache, Tensor slot_mapping, str kv_cache_dtype, Tensor? scale",
)
def _store_mla(
    kv_c: Tensor, k_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor, kv_cache_dtype: str, scale: Tensor | None
) -> None:
    kv_c, k_pe = first_tokens(slot_mapping, kv_c=kv_c, k_pe=k_pe)
    cache, rope = _formats.mla_cache(kv_cache, kv_cache_dtype, scale, kv_c, k_pe)
    bridge.run(_MLA_NAMES, APPEND_MLA, (kv_c, rope, None, None), slots=slot_mapping, cache=cache)


@compiled.as_op(
    "concat_and_cache_mla_rope_fused",
    "Tensor positions, Tensor q_pe, Tensor k_pe, Tensor kv_c, Tensor cos_sin_cache, bool is_neox, "
    "Tensor slot_mapping, Tensor(a!) kv_cache, str kv_cache_dtype, Tensor? scale",
    "(Tensor, Tensor)",
)
def _rotate_and_store_mla(
    positions: Tensor,
    q_pe: Tensor,
    k_pe: Tensor,
    kv_c: Tensor,
    cos_sin_cache: Tensor,
    is_neox: bool,
    slots: Tensor,
    kv_cache: Tensor,
    kv_cache_dtype: str,
    scale: Tensor | None,
    **outputs: Tensor,
) -> Any:
    """Any `outputs` are q_pe and k_pe themselves."""
    table, tensors = joined_table(cos_sin_cache, is_neox), (kv_c, k_pe, q_pe, None)
    cache, _ = _formats.mla_cache(kv_cache, kv_cache_dtype, scale, kv_c, k_pe)
    return bridge.run(
        _FUSED_MLA_NAMES, APPEND_MLA, tensors, table, positions, slots, inplace=bool(outputs), cache=cache
    )
