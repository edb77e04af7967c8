"""vLLM's norm, rotation and store of a whole projection."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._base.checks import check_int, name_of, one_of
from ..._base.tracing import is_traced
from ...backends.features import FP8
from .._shared import bridge, compiled, constants, private_ops
from .._shared.arguments import check_dims, check_number, joined_table, norm_weights, require_tensor, split_qkv
from .._shared.private_ops import SegmentSpec
from .._shared.replay import replayed
from . import _formats

_NAME = "fused_qknorm_rope_cache"
_OP = private_ops.op_of(
    _NAME, SegmentSpec("q", rotates=True), SegmentSpec("k", rotates=True, cache=0), SegmentSpec("v", cache=1)
)
_NAMES = (
    bridge.JOINED_TABLE_NAMES
    | bridge.NORM_NAMES
    | _formats.CACHE_NAMES
    | {"q": "qkv's q", "k": "qkv's k", "v": "qkv's v", "pos_ids": "positions"}
    | dict.fromkeys(("q_norm.weight_offset", "k_norm.weight_offset"), "norm_weight_bias")
)
_SIZES = "num_q_heads", "num_kv_heads", "head_dim", "rotary_dim"
_NUMBERS = "eps", "norm_weight_bias", "q_scale"


@replayed("qkv", "positions", "slot_mapping")
def fused_qknorm_rope_cache(
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    slot_mapping: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_q_heads: int,
    num_kv_heads: int,
    head_dim: int,
    rotary_dim: int,
    eps: float,
    norm_weight_bias: float = 0.0,
    *,
    q_dtype: torch.dtype | None = None,
    kv_cache_dtype: str = "auto",
    q_scale: float = 1.0,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Apply an RMSNorm to each head of q and k, rotate it, and store k and v. Returns a new `(q, k, v)`, each flat.

    Args:
        qkv: `[T, (num_q_heads + 2 * num_kv_heads) * head_dim]`. It is not written.
        q_weight, k_weight: `[head_dim]`. `norm_weight_bias` is added to both.
        cos_sin_cache: `[max_positions, width]`: cos, then sin. The first rotary_dim / 2 columns of each are read.
        positions: `[T]`.
        slot_mapping: As in `reshape_and_cache_flash`. It may be short, and is then padded first.
        rotary_dim: The channels that rotate, j with j + rotary_dim / 2. It may be 0.
        q_dtype: qkv's dtype, or an fp8 dtype, in which q is divided by `q_scale`.
        key_cache, value_cache, kv_cache_dtype, k_scale, v_scale: As in `reshape_and_cache_flash`.
    """
    tokens = check_dims("qkv", qkv, "tokens", "heads * head_dim")[0]
    if (unstored := tokens - check_dims("slot_mapping", slot_mapping, "tokens")[0]) > 0:
        slot_mapping = torch.nn.functional.pad(slot_mapping, (0, unstored), value=-1)
    if q_dtype is not None and q_dtype is not qkv.dtype and q_dtype not in FP8:
        raise TypeError(f"q_dtype must be {one_of([None, qkv.dtype, *FP8])}, got {q_dtype!r}")
    if _formats.takes_scale(kv_cache_dtype):
        require_tensor("k_scale", k_scale)
        require_tensor("v_scale", v_scale)
    else:
        k_scale = v_scale = None
    sizes, numbers = (num_q_heads, num_kv_heads, head_dim, rotary_dim), (eps, norm_weight_bias, q_scale)
    floats = [check_number(name, number) for name, number in zip(_NUMBERS, numbers, strict=True)]
    require_tensor("positions", positions)
    q_weight, k_weight = norm_weights(q_weight, k_weight, detaches=True)  # the call is for inference
    store = slot_mapping, key_cache, value_cache, kv_cache_dtype, k_scale, v_scale
    return _run(qkv, q_weight, k_weight, cos_sin_cache, positions, *store, sizes, floats, name_of(q_dtype or qkv.dtype))


@compiled.as_op(
    _NAME,
    "Tensor qkv, Tensor q_weight, Tensor k_weight, Tensor cos_sin_cache, Tensor positions, Tensor slot_mapping, "
    "Tensor(a!) key_cache, Tensor(b!) value_cache, str kv_cache_dtype, Tensor? k_scale, Tensor? v_scale, "
    "int[] sizes, float[] numbers, str q_dtype",
    "(Tensor, Tensor, Tensor)",
    when=is_traced,
)
def _run(
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    slot_mapping: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    sizes: Sequence[int],
    numbers: Sequence[float],
    q_dtype: str,
) -> tuple[Any, ...]:
    for name, size in zip(_SIZES, sizes, strict=True):
        check_int(name, size, minimum=0 if name == "rotary_dim" else 1)
    (q_heads, kv_heads, head_dim, rotary_dim), (eps, weight_offset, q_scale) = sizes, numbers
    sources = split_qkv(qkv, (q_heads, kv_heads, kv_heads), head_dim)
    table = _table(cos_sin_cache, rotary_dim, head_dim) if rotary_dim else None
    cache = _formats.key_value_cache(key_cache, value_cache, "nhd", kv_cache_dtype, k_scale, v_scale)
    dtypes = getattr(torch, q_dtype), qkv.dtype, qkv.dtype
    outputs = [heads.new_empty(heads.shape, dtype=dtype) for heads, dtype in zip(sources, dtypes, strict=True)]
    divisor = constants.scale("q_scale", q_scale, qkv) if dtypes[0] in FP8 else None
    norms: dict[str, Any] = {"q_norm": (q_weight, eps, weight_offset), "k_norm": (k_weight, eps, weight_offset)}
    tensors = *sources, *outputs, divisor, None, None
    bridge.run(_NAMES, _OP, tensors, table, positions, slot_mapping, cache=cache, result_dtype=q_dtype, **norms)
    return tuple(output.flatten(1) for output in outputs)


def _table(cos_sin_cache: Tensor, rotary_dim: int, head_dim: int) -> bridge.Group:
    cos, sin, style = joined_table(cos_sin_cache, is_neox=True)
    if rotary_dim % 2 or rotary_dim > head_dim or rotary_dim > cos_sin_cache.shape[1]:
        raise ValueError(
            f"rotary_dim must be even, and at most head_dim = {head_dim} and cos_sin_cache's "
            f"{cos_sin_cache.shape[1]} columns, got {rotary_dim}"
        )
    return cos[:, : rotary_dim // 2], sin[:, : rotary_dim // 2], style
