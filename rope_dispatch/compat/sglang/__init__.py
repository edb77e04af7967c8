"""Calls of `sglang.kernels.ops`: those of `attention` and `diffusion` here, and those of `kvcache` in `_stores.py`."""

from dataclasses import dataclass

from torch import Tensor

from ..._base.checks import FLOAT_DTYPES, check_device, check_int, check_tensor, wrong_type
from ..._base.options import CacheGroup
from ..._ops import APPEND_KV, ROTARY_EMBEDDING
from .. import vllm
from .._shared import bridge, compiled
from .._shared.arguments import (
    check_needs_no_scale,
    joined_table,
    not_implemented,
    require_tensor,
    rms_norms,
    shape_of,
    split_heads,
)
from .._shared.originals import other_names_from
from .._shared.replay import replayed
from ._stores import set_mla_kv_buffer, store_cache

__all__ = [
    "FusedSetKVBufferArg",
    "apply_rope_inplace",
    "apply_rope_inplace_with_kvcache",
    "apply_rope_with_cos_sin_cache_inplace",
    "fused_inplace_qknorm_rope",
    "qk_norm_rope",
    "rotary_embedding",
    "set_mla_kv_buffer",
    "store_cache",
]
_MODULES = "attention.rope", "attention.qk_norm_rope", "diffusion", "kvcache.kvcache", "kvcache.set_mla_kv_buffer"
__getattr__ = other_names_from(__name__, *(f"sglang.kernels.ops.{name}" for name in _MODULES))

_NAMES = {
    "cache.k": "k_cache",
    "cache.v": "v_cache",
    "slots": "out_loc",
    "append_kv": "apply_rope_inplace_with_kvcache",
} | bridge.JOINED_TABLE_NAMES
_NAMES_FOR_K_ALONE = _NAMES | {"q": "k"}
_FUSED_NAMES = {"v": "value", "k_cache": "k_buffer", "v_cache": "v_buffer", "out_loc": "cache_loc"}
_NORM_NAMES = bridge.JOINED_TABLE_NAMES | bridge.NORM_NAMES


@dataclass
class FusedSetKVBufferArg:
    """v, k_cache, v_cache and out_loc of `apply_rope_inplace_with_kvcache`."""

    value: Tensor
    k_buffer: Tensor
    v_buffer: Tensor
    cache_loc: Tensor


@replayed("query", "key", grid="positions")
def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, cos_sin_cache: Tensor, is_neox: bool = True
) -> tuple[Tensor, Tensor | None]:
    """Rotate query and key in place, as `vllm.rotary_embedding` does, and return them."""
    vllm.rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox)
    return query, key


@replayed("positions", "q", "k")
def apply_rope_inplace(
    q: Tensor, k: Tensor, cos_sin_cache: Tensor, positions: Tensor, *, is_neox: bool, rope_dim: int = 0
) -> None:
    """Rotate q and k in place.

    Args:
        q, k: `[T, heads, rope_dim]`. They may differ in dtype, which takes a second launch.
        cos_sin_cache: `[max_positions, rope_dim]`: cos, then sin.
        positions: `[T]`.
        is_neox: Pair channel j with j + rope_dim / 2, rather than 2j with 2j + 1.
        rope_dim: The width of `cos_sin_cache`, or 0 to read it from there.
    """
    table = _table(cos_sin_cache, is_neox, rope_dim)
    require_tensor("positions", positions)
    if _can_share_a_launch(q, k, cos_sin_cache):
        bridge.rotate(_NAMES, q, k, table, positions, inplace=True)
    else:
        bridge.rotate(_NAMES_FOR_K_ALONE, k, None, table, positions, inplace=True)
        bridge.rotate(_NAMES, q, None, table, positions, inplace=True)


@replayed("positions", "q", "k", "v", "out_loc")
def apply_rope_inplace_with_kvcache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    out_loc: Tensor,
    *,
    is_neox: bool,
    rope_dim: int = 0,
) -> None:
    """Rotate q and k in place, and store k and v.

    Args:
        v: `[T, kv_heads, head_dim]` or `[T, kv_heads * head_dim]`.
        k_cache, v_cache: `[slots, kv_heads * head_dim]`.
        out_loc: `[T]`, each token's slot. A token with a negative one is rotated but not stored.
        q, k, cos_sin_cache, positions, is_neox, rope_dim: As in `apply_rope_inplace`.
    """
    cos, sin, style = table = _table(cos_sin_cache, is_neox, rope_dim)
    fused_q = q if _can_share_a_launch(q, k, cos_sin_cache) else None
    _store(fused_q, k, v, k_cache, v_cache, cos, sin, style, positions, out_loc, q_out=fused_q, k_out=k)
    if fused_q is None:
        bridge.rotate(_NAMES, q, None, table, positions, inplace=True)


def apply_rope_with_cos_sin_cache_inplace(
    q: Tensor,
    k: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    *,
    is_neox: bool,
    rope_dim: int = 0,
    fused_args: FusedSetKVBufferArg | None = None,
) -> None:
    """`apply_rope_inplace`, or with `fused_args`, `apply_rope_inplace_with_kvcache`."""
    if fused_args is None:
        return apply_rope_inplace(q, k, cos_sin_cache, positions, is_neox=is_neox, rope_dim=rope_dim)
    if not hasattr(fused_args, "cache_loc"):  # SGLang's own class serves too
        raise wrong_type("fused_args", fused_args, "a FusedSetKVBufferArg or None")
    tensors = fused_args.value, fused_args.k_buffer, fused_args.v_buffer, cos_sin_cache, positions, fused_args.cache_loc
    bridge.in_callers_names(
        _FUSED_NAMES, lambda: apply_rope_inplace_with_kvcache(q, k, *tensors, is_neox=is_neox, rope_dim=rope_dim)
    )


@replayed("positions", "q", "k")
def qk_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    head_dim: int,
    eps: float,
) -> Tensor:
    """Apply an RMSNorm to each head, and rotate it in the NeoX style. k is overwritten, and q is returned anew.

    Args:
        q, k: `[T, heads * head_dim]`.
        q_weight, k_weight: `[head_dim]`.
        cos_sin_cache, positions: As in `apply_rope_inplace`.
    """
    head_dim = check_int("head_dim", head_dim, minimum=1)
    queries, keys = split_heads("q", q, head_dim), split_heads("k", k, head_dim)
    require_tensor("positions", positions)
    norms, table = rms_norms((q, k), q_weight, k_weight, eps), joined_table(cos_sin_cache, True)
    output = q.new_empty(q.shape)
    tensors = queries, keys, output.view_as(queries), None
    bridge.run(_NORM_NAMES, ROTARY_EMBEDDING, tensors, table, positions, inplace=True, **norms)
    return output


@replayed("positions", "q", "k")
def fused_inplace_qknorm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    *,
    is_neox: bool,
    eps: float = 1e-6,
    head_dim: int = 0,
    rope_dim: int = 0,
    round_norm_before_rope: bool = False,
    cache_has_full_width: bool = False,
) -> None:
    """Apply an RMSNorm to each head of q and k, and rotate its first rope_dim channels, in place.

    Args:
        q, k: `[T, heads, head_dim]`.
        q_weight, k_weight: `[head_dim]`.
        head_dim: The width of q's heads, or 0 to read it from there.
        round_norm_before_rope, cache_has_full_width: Must be False.
        cos_sin_cache, positions, is_neox, rope_dim: As in `apply_rope_inplace`.
    """
    if round_norm_before_rope:
        raise not_implemented("round_norm_before_rope", True, "the result is rounded once, after the rotation")
    if cache_has_full_width:
        raise not_implemented("cache_has_full_width", True, "pass one column of cos and of sin for each pair")
    if head_dim and shape_of("q", q)[-1:] != (head_dim,):
        raise ValueError(f"head_dim must be 0 or the width of q {list(q.shape)}, got {head_dim}")
    require_tensor("k", k)
    require_tensor("positions", positions)
    norms = rms_norms((q, k), q_weight, k_weight, eps)
    bridge.rotate(_NORM_NAMES, q, k, _table(cos_sin_cache, is_neox, rope_dim), positions, inplace=True, **norms)


def _table(cos_sin_cache: Tensor, is_neox: bool, rope_dim: int) -> bridge.Group:
    table = joined_table(cos_sin_cache, is_neox)
    if rope_dim and check_int("rope_dim", rope_dim) != cos_sin_cache.shape[1]:
        raise ValueError(f"rope_dim must be 0 or the width of cos_sin_cache, {cos_sin_cache.shape[1]}, got {rope_dim}")
    return table


def _can_share_a_launch(q: Tensor, k: Tensor, cos_sin_cache: Tensor) -> bool:
    """Whether q and k have one dtype. If not, q is rotated second, so it is checked here, before k is written."""
    if isinstance(q, Tensor) and isinstance(k, Tensor) and q.dtype is k.dtype:
        return True
    check_device("q", check_tensor("q", q, FLOAT_DTYPES), "k", check_tensor("k", k, FLOAT_DTYPES).device)
    if q.ndim != 3 or q.shape[:1] != k.shape[:1] or q.shape[2] < cos_sin_cache.shape[1]:
        raise ValueError(
            f"q must be [tokens, heads, {cos_sin_cache.shape[1]}] to match k {list(k.shape)}, got {list(q.shape)}"
        )
    return False


@compiled.as_op(
    "apply_rope_with_kvcache",
    "Tensor? q, Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor cos, Tensor sin, str style, "
    "Tensor positions, Tensor out_loc",
    "(Tensor, Tensor)",
)
def _store(
    q: Tensor | None,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cos: Tensor,
    sin: Tensor,
    style: str,
    positions: Tensor,
    out_loc: Tensor,
    **outputs: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Any `outputs` are q and k themselves."""
    shape = k.shape
    if len(shape) != 3 or shape[2] == 0:
        raise ValueError(f"k must be [tokens, heads, head_dim], got {list(shape)}")
    v = split_heads("v", v, shape[2])
    k_cache = split_heads("k_cache", k_cache, shape[2])
    v_cache = split_heads("v_cache", v_cache, shape[2])
    check_needs_no_scale("k_cache", k_cache, k)
    check_needs_no_scale("v_cache", v_cache, v)
    cache, table = CacheGroup(k_cache, v_cache, "nhd"), (cos, sin, style)
    q, k = bridge.run(_NAMES, APPEND_KV, (k, v, q), table, positions, out_loc, inplace=bool(outputs), cache=cache)
    return k.new_empty(0) if q is None else q, k
