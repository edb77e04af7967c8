"""FlashInfer's appends that find a scale for each head, or for each 16 channels."""

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from ..._base.checks import check_choice, check_tensor, name_of, wrong_type
from ..._base.options import CacheGroup
from ..._base.tracing import is_traced
from ..._ops import APPEND_KV
from ...backends._torch.devices import has_values
from ...backends._torch.internals import (
    constant_while_compiling,
    guard_aliasing,
    mark_static_while_compiling,
    tracked_inputs,
)
from .._shared import bridge, compiled, constants
from .._shared.arguments import check_number, first_tokens, not_implemented
from .._shared.replay import replayed
from ._page import KV_NAMES, LAYOUTS, one_or_two, paged_views

_NAMES = KV_NAMES | {
    "slots": "slot_mapping",
    "append_kv": "this append",
    "global_scale": "k_scale and v_scale",
    **dict.fromkeys(("k_scale.scales", "cache.k_scale.scales"), "kv_cache_sf's K"),
    **dict.fromkeys(("v_scale.scales", "cache.v_scale.scales"), "kv_cache_sf's V"),
}
_E4M3, _E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
_FP8_TYPES = {"e4m3": _E4M3, "float8_e4m3fn": _E4M3, "e5m2": _E5M2, "float8_e5m2": _E5M2}
_MIN_SCALE = 1e-12
_NVFP4_GROUP = 16
_ROW_TAIL = 16  # the bytes after an fp8 head's codes, of which its scale takes the first four
_TOKENS_AND_CACHES = (
    "Tensor append_key, Tensor append_value, Tensor slot_mapping, Tensor(a!) paged_kv_cache, "
    "Tensor(b!)? paged_v_cache, Tensor(c!)? kv_cache_sf, Tensor(d!)? v_cache_sf"
)


@replayed("slot_mapping", "append_key", "append_value")
def nvfp4_quantize_append_paged_kv_cache_with_slot_mapping(
    append_key: Tensor,
    append_value: Tensor,
    slot_mapping: Tensor,
    paged_kv_cache: Tensor | tuple[Tensor, Tensor],
    kv_cache_sf: Tensor | tuple[Tensor, Tensor],
    k_scale: float | Tensor,
    v_scale: float | Tensor,
    kv_layout: str = "NHD",
    nvfp4_4over6: object = None,
) -> None:
    """Store the first `len(slot_mapping)` tokens as fp4 codes, with an e4m3 scale for each 16 channels.

    Args:
        append_key, append_value: `[T, heads, head_dim]`.
        slot_mapping: Each token's `page * page_size + row`. A token with a negative slot is not stored.
        paged_kv_cache, kv_layout: As in `append_paged_kv_cache`, but uint8, with `head_dim / 2` bytes in a head.
        kv_cache_sf: The same, but `float8_e4m3fn`, with `head_dim / 16` scales in a head.
        k_scale, v_scale: A number, or an fp32 tensor of one entry. A value is its code, times its scale, times this.
        nvfp4_4over6: Must be None.
    """
    if nvfp4_4over6 is not None:
        raise not_implemented("nvfp4_4over6", nvfp4_4over6, "a scale always maps its group's largest value to 6")
    check_choice("kv_layout", kv_layout, LAYOUTS)
    caches = *one_or_two("paged_kv_cache", paged_kv_cache), *one_or_two("kv_cache_sf", kv_cache_sf)
    scales = *_tensor_or_number("k_scale", k_scale), *_tensor_or_number("v_scale", v_scale)
    _store_nvfp4(append_key, append_value, slot_mapping, *caches, *scales, kv_layout)


@replayed("slot_mapping", "append_key", "append_value")
def fp8_token_head_quantize_append_paged_kv_cache_with_slot_mapping(
    append_key: Tensor,
    append_value: Tensor,
    slot_mapping: Tensor,
    paged_kv_cache: Tensor | tuple[Tensor, Tensor],
    kv_cache_sf: tuple[Tensor, Tensor],
    kv_layout: str = "NHD",
    kv_data_type: str | torch.dtype = "e4m3",
) -> None:
    """Store the first `len(slot_mapping)` tokens as fp8 codes, with an fp32 scale for each token and head.

    Args:
        append_key, append_value, slot_mapping, kv_layout: As in the NVFP4 append.
        paged_kv_cache: uint8, with `head_dim + 16` bytes in a head: its codes, its scale and 12 unused bytes.
        kv_cache_sf: K's and V's scales, shaped as their caches less the last dimension. They are usually views of
            those four bytes.
        kv_data_type: "e4m3" or "e5m2", or that dtype.
    """
    check_choice("kv_layout", kv_layout, LAYOUTS)
    fp8 = name_of(kv_data_type) if isinstance(kv_data_type, torch.dtype) else kv_data_type
    check_choice("kv_data_type", fp8, _FP8_TYPES)
    caches, (k_scales, v_scales) = one_or_two("paged_kv_cache", paged_kv_cache), one_or_two("kv_cache_sf", kv_cache_sf)
    if v_scales is None:
        raise wrong_type("kv_cache_sf", kv_cache_sf, "a pair of tensors")
    scales = _unless_in_rows(k_scales, 0, *caches, kv_layout), _unless_in_rows(v_scales, 1, *caches, kv_layout)
    _store_fp8(append_key, append_value, slot_mapping, *caches, *scales, kv_layout, fp8)


def _tensor_or_number(name: str, scale: float | Tensor) -> tuple[Tensor | None, float]:
    return (scale, 1.0) if isinstance(scale, Tensor) else (None, check_number(name, scale))


def _unless_in_rows(scales: Tensor, which: int, first: Tensor, second: Tensor | None, kv_layout: str) -> Tensor | None:
    """A graph may not write two inputs that overlap in different dtypes, so the op makes such views again."""
    if is_dynamo_compiling():
        mark_static_while_compiling(scales)  # a symbolic size would keep them among the graph's inputs
        guard_aliasing(scales, second if which and second is not None else first)
    if not (is_compiling() and _lie_in_rows(scales, which, first, second, kv_layout)):
        return scales
    if not is_dynamo_compiling() and any(entry.fake is scales for entry in tracked_inputs(scales)):
        raise NotImplementedError(
            "kv_cache_sf is an input that lies in paged_kv_cache's rows, which an exported program cannot check of "
            "its later inputs; take those views inside the exported code"
        )
    return None


@constant_while_compiling  # Dynamo cannot trace storages
def _lie_in_rows(scales: Tensor, which: int, first: Tensor, second: Tensor | None, kv_layout: str) -> bool:
    """Whether the scales are the four bytes after each head's codes in K (if `which` is 0) or V (if 1)."""
    rows = paged_views("paged_kv_cache", first, second, kv_layout)[which]
    if scales.dtype is not torch.float32 or scales.shape != rows.shape[:-1]:
        return False
    return (
        scales.untyped_storage() is rows.untyped_storage()
        and bool(4 * scales.storage_offset() == rows.storage_offset() + rows.shape[3] - _ROW_TAIL)
        and all(scales.shape[dim] == 1 or 4 * scales.stride(dim) == rows.stride(dim) for dim in range(3))
    )


def _byte_pages(first: Tensor, second: Tensor | None, kv_layout: str) -> tuple[Tensor, Tensor]:
    k, v = paged_views("paged_kv_cache", first, second, kv_layout)
    return check_tensor("paged_kv_cache", k, [torch.uint8]), check_tensor("paged_kv_cache", v, [torch.uint8])


def _store(key: Tensor, value: Tensor, slot_mapping: Tensor, cache: CacheGroup) -> None:
    cache = cache._replace(k_min_scale=_MIN_SCALE, v_min_scale=_MIN_SCALE, k_power_of_two=False, v_power_of_two=False)
    bridge.run(_NAMES, APPEND_KV, (key, value, None), slots=slot_mapping, cache=cache)


@compiled.as_op(
    "nvfp4_append",
    f"{_TOKENS_AND_CACHES}, Tensor? k_scale, float k_number, Tensor? v_scale, float v_number, str kv_layout",
    when=is_traced,
)
def _store_nvfp4(
    key: Tensor,
    value: Tensor,
    slot_mapping: Tensor,
    first_cache: Tensor,
    second_cache: Tensor | None,
    first_scales: Tensor,
    second_scales: Tensor | None,
    k_scale: Tensor | None,
    k_number: float,
    v_scale: Tensor | None,
    v_number: float,
    kv_layout: str,
) -> None:
    key, value = first_tokens(slot_mapping, append_key=key, append_value=value)
    k, v = _byte_pages(first_cache, second_cache, kv_layout)
    k_scales, v_scales = paged_views("kv_cache_sf", first_scales, second_scales, kv_layout)
    for codes, scales in (k, k_scales), (v, v_scales):
        check_tensor("kv_cache_sf", scales, [_E4M3])
        if scales.shape[3] * _NVFP4_GROUP != 2 * codes.shape[3]:
            raise ValueError(
                f"kv_cache_sf must have a scale for each 8 bytes of paged_kv_cache, got {list(scales.shape)}"
            )
    k_scale = _global_scale("k_scale", k_scale, k_number, key)
    v_scale = _global_scale("v_scale", v_scale, v_number, key)
    k, v = k.view(torch.float4_e2m1fn_x2), v.view(torch.float4_e2m1fn_x2)
    _store(key, value, slot_mapping, CacheGroup(k, v, LAYOUTS[kv_layout], None, k_scale, v_scale, k_scales, v_scales))


def _global_scale(name: str, scale: Tensor | None, number: float, key: Tensor) -> Tensor | None:
    if scale is None:
        return constants.scale(name, number, key)
    if check_tensor(name, scale, [torch.float32]).numel() != 1:
        raise ValueError(f"{name} must have one entry, got {list(scale.shape)}")
    if scale.is_cpu and not key.is_cpu:  # reading it stalls no device
        return constants.scale(name, scale.item() if has_values(scale) else 1.0, key)
    return scale if scale.ndim < 2 else scale.view(())


@compiled.as_op("fp8_token_head_append", f"{_TOKENS_AND_CACHES}, str kv_layout, str kv_data_type")
def _store_fp8(
    key: Tensor,
    value: Tensor,
    slot_mapping: Tensor,
    first_cache: Tensor,
    second_cache: Tensor | None,
    k_scales: Tensor | None,
    v_scales: Tensor | None,
    kv_layout: str,
    fp8: str,
) -> None:
    key, value = first_tokens(slot_mapping, append_key=key, append_value=value)
    k_rows, v_rows = _byte_pages(first_cache, second_cache, kv_layout)
    k, k_scales = _codes_and_scales("append_key", key, k_rows, k_scales, _FP8_TYPES[fp8])
    v, v_scales = _codes_and_scales("append_value", value, v_rows, v_scales, _FP8_TYPES[fp8])
    _store(key, value, slot_mapping, CacheGroup(k, v, LAYOUTS[kv_layout], k_scales=k_scales, v_scales=v_scales))


def _codes_and_scales(
    name: str, new: Tensor, rows: Tensor, scales: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    if rows.shape[3] != (width := new.shape[-1]) + _ROW_TAIL:
        raise ValueError(f"paged_kv_cache must have {width} + 16 bytes in a head to fit {name}, got {list(rows.shape)}")
    codes = rows[..., :width].view(dtype)
    if scales is None:
        return codes, rows[..., width : width + 4].view(torch.float32)
    return codes, check_tensor("kv_cache_sf", scales, [torch.float32]).unsqueeze(-1)
