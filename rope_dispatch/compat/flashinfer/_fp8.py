"""FlashInfer's rotations with fp8 results, whose heads come as a rotating part and a part that does not rotate."""

from typing import Any

import torch
from torch import Tensor

from ..._base.checks import check_alike, check_choice, name_of, one_of
from ..._base.options import CacheGroup, PagedSlots
from ..._base.tracing import has_address, is_traced
from ...backends._torch.devices import has_values
from ...backends._torch.memory import joined_view
from ...backends.features import FP8
from .._shared import bridge, compiled, constants, private_ops
from .._shared.arguments import check_number, flag, joined_table, require_tensor, shape_of
from .._shared.private_ops import SegmentSpec
from .._shared.replay import replayed
from ._page import LAYOUTS, check_mla_pages, one_or_two

_Q_ROPE, _Q_NOPE = SegmentSpec("q_rope", rotates=True), SegmentSpec("q_nope")
_QUANTIZE = private_ops.op_of(
    "rope_quantize_fp8", _Q_ROPE, SegmentSpec("k_rope", rotates=True), _Q_NOPE, SegmentSpec("k_nope")
)
_APPEND = "rope_quantize_fp8_append_paged_kv_cache"
_APPEND_KV = private_ops.op_of(
    _APPEND, _Q_ROPE, _Q_NOPE, SegmentSpec("k", rotates=True, cache=0), SegmentSpec("v", cache=1)
)
_APPEND_MLA = private_ops.op_of(
    _APPEND, _Q_ROPE, _Q_NOPE, SegmentSpec("k_rope", rotates=True, cache=1), SegmentSpec("k_nope", cache=0)
)
_INPUTS = "pos_ids", "q_rope", "k_rope", "q_nope", "k_nope"
_OUTPUTS = "q_rope_out", "k_rope_out", "q_nope_out", "k_nope_out"
_APPEND_NAMES = bridge.JOINED_TABLE_NAMES | {
    "k": "k_rope with k_nope",
    "slots": "positions",
    **dict.fromkeys(("cache.k", "cache.latent"), "paged_kv_cache[0]"),
    **dict.fromkeys(("cache.v", "cache.rope"), "paged_kv_cache[1]"),
}
_HEADS = "Tensor q_rope, Tensor k_rope, Tensor? q_nope, Tensor? k_nope"
_OPTIONS = "bool is_neox, str quantize_dtype, float quant_scale_q, float quant_scale_kv"


@replayed(*_INPUTS, *_OUTPUTS)
def rope_quantize_fp8(
    q_rope: Tensor,
    k_rope: Tensor,
    q_nope: Tensor | None,
    k_nope: Tensor | None,
    cos_sin_cache: Tensor,
    pos_ids: Tensor,
    is_neox: bool = True,
    quantize_dtype: torch.dtype | None = None,
    quant_scale_q: float = 1.0,
    quant_scale_kv: float = 1.0,
    q_rope_out: Tensor | None = None,
    k_rope_out: Tensor | None = None,
    q_nope_out: Tensor | None = None,
    k_nope_out: Tensor | None = None,
    enable_pdl: bool = False,
    backend: str = "cuda",
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Rotate q_rope and k_rope, and return `(q_rope, k_rope, q_nope, k_nope)` in fp8, each times its scale.

    Args:
        q_rope, q_nope: `[T, heads, rope_dim]` and `[T, heads, N]`. None stands for no channels.
        k_rope, k_nope: The same, or for latent attention without the head axis.
        cos_sin_cache: `[max_positions, rope_dim]`: cos, then sin.
        pos_ids: `[T]`.
        is_neox: Pair channel j with j + rope_dim / 2, rather than 2j with 2j + 1.
        quantize_dtype: It defaults to that of the outputs given, or else to `float8_e4m3fn`.
        q_rope_out, k_rope_out, q_nope_out, k_nope_out: Tensors to write to, with any strides.
        enable_pdl, backend: They choose how FlashInfer launches its kernel, and have no effect here.
    """
    check_choice("backend", backend, ("cuda", "cutile"))
    outputs = q_rope_out, k_rope_out, q_nope_out, k_nope_out
    options = _options(is_neox, quantize_dtype, outputs, quant_scale_q, quant_scale_kv)
    arguments = q_rope, k_rope, q_nope, k_nope, cos_sin_cache, pos_ids, *options
    given: dict[str, Any] = dict(zip(_OUTPUTS, outputs, strict=True))
    return _quantize(*arguments, **given)


@replayed(*_INPUTS, *_OUTPUTS)
def mla_rope_quantize_fp8(
    q_rope: Tensor,
    k_rope: Tensor,
    q_nope: Tensor,
    k_nope: Tensor,
    cos_sin_cache: Tensor,
    pos_ids: Tensor,
    is_neox: bool = True,
    quantize_dtype: torch.dtype | None = None,
    quant_scale_q: float = 1.0,
    quant_scale_kv: float = 1.0,
    q_rope_out: Tensor | None = None,
    k_rope_out: Tensor | None = None,
    q_nope_out: Tensor | None = None,
    k_nope_out: Tensor | None = None,
    enable_pdl: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The same as `rope_quantize_fp8`."""
    tensors, outputs = (q_rope, k_rope, q_nope, k_nope), (q_rope_out, k_rope_out, q_nope_out, k_nope_out)
    options = is_neox, quantize_dtype, quant_scale_q, quant_scale_kv
    return rope_quantize_fp8(*tensors, cos_sin_cache, pos_ids, *options, *outputs)


@replayed(*_INPUTS, "v", "q_rope_out", "q_nope_out", page_table=PagedSlots._fields)
def rope_quantize_fp8_append_paged_kv_cache(
    q_rope: Tensor,
    k_rope: Tensor,
    q_nope: Tensor | None,
    k_nope: Tensor | None,
    v: Tensor | None,
    cos_sin_cache: Tensor,
    pos_ids: Tensor,
    paged_kv_cache: tuple[Tensor, Tensor],
    kv_indices: Tensor,
    kv_indptr: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    is_neox: bool = True,
    quantize_dtype: torch.dtype | None = None,
    quant_scale_q: float = 1.0,
    quant_scale_kv: float = 1.0,
    page_size: int = 16,
    kv_layout: str = "NHD",
    q_rope_out: Tensor | None = None,
    q_nope_out: Tensor | None = None,
    enable_pdl: bool = False,
) -> tuple[Tensor, Tensor]:
    """Like `rope_quantize_fp8`, but store k and v in an fp8 cache, and return `(q_rope, q_nope)`.

    Args:
        v: `[T, kv_heads, head_dim]`, or None for latent attention, whose k has no head axis.
        paged_kv_cache: `(k, v)`, where a head of k is k_rope and then k_nope. Those two take one launch if they lie
            so in memory too. For latent attention it is `(k_nope, k_rope)`, each `[pages, page_size, width]`.
        kv_indices, kv_indptr, batch_indices, positions, kv_layout: As in `append_paged_kv_cache`.
        page_size: Must be the cache's.
    """
    check_choice("kv_layout", kv_layout, LAYOUTS)
    (first, second), outputs = one_or_two("paged_kv_cache", paged_kv_cache), (q_rope_out, q_nope_out)
    if second is None:
        raise TypeError("paged_kv_cache must be a pair of tensors, got one tensor")
    options = _options(is_neox, quantize_dtype, outputs, quant_scale_q, quant_scale_kv)
    paging = positions, batch_indices, kv_indices, kv_indptr, page_size, kv_layout
    arguments = q_rope, k_rope, q_nope, k_nope, v, cos_sin_cache, pos_ids, first, second, *paging, *options
    return _append(*arguments, q_rope_out=q_rope_out, q_nope_out=q_nope_out)


def _options(
    is_neox: bool, dtype: torch.dtype | None, outputs: tuple[Any, ...], q_scale: float, kv_scale: float
) -> tuple[bool, str, float, float]:
    for output in outputs:
        if dtype is None and isinstance(output, Tensor):
            dtype = output.dtype
    if dtype is not None and dtype not in FP8:
        raise TypeError(f"quantize_dtype, or else the outputs' dtype, must be {one_of(FP8)}, got {dtype}")
    scales = check_number("quant_scale_q", q_scale), check_number("quant_scale_kv", kv_scale)
    return flag("is_neox", is_neox), name_of(torch.float8_e4m3fn if dtype is None else dtype), *scales


@compiled.as_op(
    "rope_quantize_fp8",
    f"{_HEADS}, Tensor cos_sin_cache, Tensor pos_ids, {_OPTIONS}",
    "(Tensor, Tensor, Tensor, Tensor)",
    when=is_traced,
)
def _quantize(
    q_rope: Tensor,
    k_rope: Tensor,
    q_nope: Tensor | None,
    k_nope: Tensor | None,
    cos_sin_cache: Tensor,
    pos_ids: Tensor,
    is_neox: bool,
    dtype: str,
    q_factor: float,
    kv_factor: float,
    **given: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    table, outputs = _table(cos_sin_cache, is_neox, pos_ids), [given.get(name) for name in _OUTPUTS]
    q_nope, k_nope = _nope("q", q_rope, q_nope, cos_sin_cache), _nope("k", k_rope, k_nope, cos_sin_cache)
    scales = _scales(q_rope, q_factor, kv_factor)
    written = *outputs[:2], None if q_nope is None else outputs[2], None if k_nope is None else outputs[3]
    tensors = q_rope, k_rope, q_nope, k_nope, *written, *scales, *scales
    q, k, q_rest, k_rest = bridge.run(bridge.JOINED_TABLE_NAMES, _QUANTIZE, tensors, table, pos_ids, result_dtype=dtype)
    return q, k, _or_no_channels(q_rest, outputs[2], q), _or_no_channels(k_rest, outputs[3], k)


@compiled.as_op(
    _APPEND,
    f"{_HEADS}, Tensor? v, Tensor cos_sin_cache, Tensor pos_ids, Tensor(a!) first_cache, Tensor(b!) second_cache, "
    "Tensor positions, Tensor batch_indices, Tensor kv_indices, Tensor kv_indptr, SymInt page_size, str kv_layout, "
    f"{_OPTIONS}",
    "(Tensor, Tensor)",
    when=is_traced,
)
def _append(
    q_rope: Tensor,
    k_rope: Tensor,
    q_nope: Tensor | None,
    k_nope: Tensor | None,
    v: Tensor | None,
    cos_sin_cache: Tensor,
    pos_ids: Tensor,
    first_cache: Tensor,
    second_cache: Tensor,
    positions: Tensor,
    batch_indices: Tensor,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    page_size: int,
    kv_layout: str,
    is_neox: bool,
    dtype: str,
    q_factor: float,
    kv_factor: float,
    q_rope_out: Tensor | None = None,
    q_nope_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    table, shape = _table(cos_sin_cache, is_neox, pos_ids), first_cache.shape
    q_nope, k_nope = _nope("q", q_rope, q_nope, cos_sin_cache), _nope("k", k_rope, k_nope, cos_sin_cache)
    if name_of(first_cache.dtype) != dtype or second_cache.dtype is not first_cache.dtype:
        raise TypeError(f"paged_kv_cache must have dtype {dtype}, got {first_cache.dtype} and {second_cache.dtype}")
    q_scale, kv_scale = _scales(q_rope, q_factor, kv_factor)
    if k_rope.ndim == 2:
        if v is not None or k_nope is None:
            raise ValueError("a k_rope without a head axis is for latent attention, which needs k_nope, and no v")
        check_mla_pages(("paged_kv_cache[0]", "paged_kv_cache[1]"), first_cache, second_cache)
        op, stored, rows = _APPEND_MLA, (k_rope, k_nope), shape[1]
        cache = CacheGroup(first_cache, second_cache, k_scale=kv_scale)
    else:
        if v is None or len(shape) != 4:
            raise ValueError(f"a k_rope with heads needs v, and caches of 4 dimensions; the first is {list(shape)}")
        op, stored, rows = _APPEND_KV, (_joined(k_rope, k_nope), v), shape[1 if kv_layout == "NHD" else 2]
        cache = CacheGroup(first_cache, second_cache, LAYOUTS[kv_layout], k_scale=kv_scale, v_scale=kv_scale)
    if page_size != rows:
        raise ValueError(f"page_size must be the {rows} of paged_kv_cache {list(shape)}, got {page_size}")
    written = q_rope_out, None if q_nope is None else q_nope_out, None, None
    tensors = q_rope, q_nope, *stored, *written, q_scale, q_scale, None, None
    slots = PagedSlots(positions, batch_indices, kv_indices, kv_indptr)
    q, rest, _, _ = bridge.run(_APPEND_NAMES, op, tensors, table, pos_ids, slots, cache=cache, result_dtype=dtype)
    return q, _or_no_channels(rest, q_nope_out, q)


def _table(cos_sin_cache: Tensor, is_neox: bool, pos_ids: Tensor) -> bridge.Group:
    require_tensor("pos_ids", pos_ids)
    return joined_table(cos_sin_cache, is_neox)


def _scales(like: Tensor, q_factor: float, kv_factor: float) -> tuple[Tensor | None, Tensor | None]:
    q_scale = constants.scale("quant_scale_q", q_factor, like, multiplies=True)
    return q_scale, constants.scale("quant_scale_kv", kv_factor, like, multiplies=True)


def _nope(name: str, rope: Tensor, nope: Tensor | None, cos_sin_cache: Tensor) -> Tensor | None:
    """`nope`, once it fits `rope`. None if it has no channels, as a call with an empty tensor is never replayed."""
    shape = shape_of(f"{name}_rope", rope)
    if len(shape) < 2 or shape[-1] != cos_sin_cache.shape[1]:
        raise ValueError(
            f"{name}_rope must end in cos_sin_cache's {cos_sin_cache.shape[1]} channels, got {list(shape)}"
        )
    if nope is None:
        return None
    if (rest := shape_of(f"{name}_nope", nope))[:-1] != shape[:-1]:
        raise ValueError(f"{name}_nope must have {name}_rope's shape {list(shape)} but for its width, got {list(rest)}")
    return nope if rest[-1] else None


def _or_no_channels(result: Tensor | None, given: Tensor | None, rope: Tensor) -> Tensor:
    if result is not None:
        return result
    return rope.new_empty((*rope.shape[:-1], 0)) if given is None else given


def _joined(rope: Tensor, nope: Tensor | None) -> Tensor:
    """k's two parts as one tensor, since a job has only four segments. It is a view if they lie side by side."""
    if nope is None:
        return rope
    check_alike("k_nope", nope, "k_rope", rope)
    # The stride of a single token counts too, since a replay serves any number of them.
    may_join = nope.stride() == rope.stride() and all(has_values(it) and has_address(it) for it in (rope, nope))
    view = joined_view(rope, nope) if may_join else None
    return torch.cat([rope, nope], -1) if view is None else view
