"""Checks a cache's tensors and scales, and describes each tensor as the sink of a job."""

from typing import Any

import torch
from torch import Tensor

from .._base.checks import FLOAT_DTYPES, check_choice, check_device, check_flag, check_real, check_tensor, is_dtensor
from .._base.options import CacheGroup
from ..backends._reference.codes import LARGEST_CODES
from ..backends.job import ABSENT, ROWS, GroupScales, Operand, Sink, channels_per_element

# The first tensor's, and the second's if there is one.
Sinks = tuple[Sink, Sink | None]

_DTYPES = (*FLOAT_DTYPES, *LARGEST_CODES)
NEED_A_SCALE = torch.int8, torch.float4_e2m1fn_x2
_SCALES_DTYPES = torch.float32, torch.float8_e8m0fnu, torch.float8_e4m3fn
# For each layout: its shapes in words, and the dimensions of (page, row, head) by the number of dimensions.
_Layout = tuple[str, dict[int, tuple[int, int, int]]]
_KV_LAYOUTS: dict[str, _Layout] = {
    "nhd": (
        "[pages, page_size, heads, width] or [slots, heads, width] in layout 'nhd'",
        {4: (0, 1, 2), 3: (ABSENT, 0, 1)},
    ),
    "hnd": (
        "[pages, heads, page_size, width] in layout 'hnd', where k may also be [pages, heads, width / x, page_size, x]",
        {4: (0, 2, 1)},
    ),
}
_MLA_LAYOUT: _Layout = "[pages, page_size, width] or [slots, width]", {3: (0, 1, ABSENT), 2: ROWS}


def default_layout(k: object) -> str:
    """Only equal middle sizes are ambiguous: with others, an append to an "hnd" cache finds the wrong head count."""
    if isinstance(k, Tensor) and k.ndim == 4 and k.shape[1] == k.shape[2] and k.shape[1] > 1:
        raise ValueError(
            f"layout is needed, since the cache {list(k.shape)} has as many heads as rows in a page; pass "
            "layout='nhd' for [pages, page_size, heads, width], or layout='hnd' for [pages, heads, page_size, width]"
        )
    return "nhd"


def check_scaled(name: str, sink: Sink | None, remedy: str) -> None:
    if sink is None or sink.scale is not None or sink.group_scales is not None:
        return
    if (dtype := sink.operand.tensor.dtype) in NEED_A_SCALE:
        raise ValueError(f"{name} has dtype {dtype} and no scale, so small values would be stored as zeros; {remedy}")


def kv_sinks(cache: CacheGroup) -> Sinks:
    layout = _KV_LAYOUTS[check_choice("the cache's layout", cache.layout, _KV_LAYOUTS)]
    keys = _operand("cache.k", cache.k, layout, may_have_runs=cache.layout == "hnd")
    key_sink = _sink("k_scale", keys, cache.k_scale, cache.k_scales, cache.k_min_scale, cache.k_power_of_two)
    if cache.v is None:
        if cache.v_scale is not None or cache.v_scales is not None:
            raise ValueError("v_scale is given, but the cache's v is None")
        return key_sink, None
    values = _second_operand("cache.v", cache.v, layout, "cache.k", keys)
    return key_sink, _sink("v_scale", values, cache.v_scale, cache.v_scales, cache.v_min_scale, cache.v_power_of_two)


def mla_sinks(cache: CacheGroup) -> Sinks:
    """A plain scale is for each tensor that is quantised, and dynamic scales are for the latent."""
    latent = _operand("cache.latent", cache.k, _MLA_LAYOUT)
    rope = None if cache.v is None else _second_operand("cache.rope", cache.v, _MLA_LAYOUT, "cache.latent", latent)
    scales_rope = rope is not None and _is_quantized(rope) and cache.k_scales is None
    latent_scale = None if scales_rope and not _is_quantized(latent) else cache.k_scale
    latent_sink = _sink("scale", latent, latent_scale, cache.k_scales, cache.k_min_scale, cache.k_power_of_two)
    return latent_sink, None if rope is None else _sink("scale", rope, cache.k_scale if scales_rope else None)


def sinks_of(cache: CacheGroup) -> Sinks:
    """For a cache that its class has accepted."""
    return mla_sinks(cache) if cache.layout is None else kv_sinks(cache)


def named_tensors(cache: CacheGroup) -> tuple[dict[str, Any], list[str]]:
    """The cache's tensors by the names that error messages give them, and the names of those that a store writes."""
    k, v, k_scale = ("latent", "rope", "scale") if cache.layout is None else ("k", "v", "k_scale")
    written = {k: cache.k, v: cache.v, f"{k_scale}.scales": cache.k_scales, "v_scale.scales": cache.v_scales}
    tensors = written | {k_scale: cache.k_scale, "v_scale": cache.v_scale}
    named = {f"cache.{name}": tensor for name, tensor in tensors.items() if tensor is not None}
    return named, [f"cache.{name}" for name, tensor in written.items() if tensor is not None]


def check_dynamic_scales(scales: object, min_scale: object, power_of_two: object, global_scale: object) -> None:
    """What can be checked without the cache."""
    tensor = check_tensor("scales", scales, _SCALES_DTYPES, sharded=True)
    if not torch.finfo(torch.float32).tiny <= check_real("min_scale", min_scale, 0) <= 2.0**126:
        raise ValueError(f"min_scale must be positive, from 2^-126 to 2^126, got {min_scale}")
    check_flag("power_of_two", power_of_two)
    if global_scale is None:
        return
    if tensor.dtype != torch.float8_e4m3fn:
        raise ValueError(f"global_scale is for float8_e4m3fn scales, but these have dtype {tensor.dtype}")
    if (factor := check_tensor("global_scale", global_scale, [torch.float32])).ndim > 1 or factor.numel() != 1:
        raise ValueError(f"global_scale must have shape [] or [1], got {list(factor.shape)}")


def _is_quantized(operand: Operand) -> bool:
    return operand.tensor.dtype in LARGEST_CODES


def _operand(name: str, value: object, layout: _Layout, may_have_runs: bool = False) -> Operand:
    (shapes, axes), tensor = layout, check_tensor(name, value, _DTYPES)
    has_runs = may_have_runs and tensor.ndim == 5
    if (tensor.ndim not in axes and not has_runs) or tensor.numel() == 0:
        raise ValueError(f"{name} must be {shapes}, and not empty, got {list(tensor.shape)}")
    return Operand(tensor, (0, 3, 1), run_dim=2) if has_runs else Operand(tensor, axes[tensor.ndim])


def _leading_sizes(operand: Operand) -> list[int]:
    """The sizes of the dimensions that do not count channels."""
    return [size for dim, size in enumerate(operand.tensor.shape[:-1]) if dim != operand.run_dim]


def _second_operand(name: str, value: object, layout: _Layout, first_name: str, first: Operand) -> Operand:
    second = _operand(name, value, layout)
    check_device(name, second.tensor, first_name, first.tensor.device)
    if _leading_sizes(second) != _leading_sizes(first):
        raise ValueError(
            f"{name} must have {first_name}'s shape {list(first.tensor.shape)} but for its width, "
            f"got {list(second.tensor.shape)}"
        )
    return second


def _sink(
    name: str, cache: Operand, scale: Any, scales: Any = None, min_scale: Any = None, power_of_two: Any = None
) -> Sink:
    if scale is None and scales is None:
        return Sink(cache, True)
    if not _is_quantized(cache):
        raise ValueError(f"{name} is for fp8 caches, int8 and fp4, but this one has dtype {cache.tensor.dtype}")
    if scales is not None:
        return Sink(cache, True, scale, group_scales(name, cache, "the cache", scale, scales, min_scale, power_of_two))
    _check_scale(name, scale, cache)
    return Sink(cache, True, scale)


def _check_scale(name: str, scale: object, cache: Operand) -> None:
    tensor = check_tensor(name, scale, (torch.float32,))
    check_device(name, tensor, "the cache", cache.tensor.device)
    if tensor.ndim > 1 or (tensor.numel() != 1 and tensor.numel() != cache.size(2)):
        per_head = f", or [{cache.size(2)}] with one entry a head" if cache.size(2) > 1 else ""
        raise ValueError(f"{name} must have shape [] or [1]{per_head}, got {list(tensor.shape)}")


def group_scales(
    name: str, codes: Operand, codes_name: str, global_scale: Any, scales: Any, min_scale: Any, power_of_two: Any
) -> GroupScales:
    """From the fields of a `DynamicScales`, for a cache or an output."""
    check_dynamic_scales(scales, min_scale, power_of_two, global_scale)
    check_tensor(f"{name}.scales", scales, _SCALES_DTYPES, sharded=is_dtensor(codes.tensor))
    check_device(f"{name}.scales", scales, codes_name, codes.tensor.device)
    if global_scale is not None:
        check_device(name, global_scale, codes_name, codes.tensor.device)
    rounds_up = power_of_two or scales.dtype == torch.float8_e8m0fnu
    return GroupScales(_scales_operand(name, scales, codes), float(min_scale), rounds_up)


def _scales_operand(name: str, scales: Tensor, codes: Operand) -> Operand:
    sizes, elements = _leading_sizes(codes), codes.width // channels_per_element(codes.tensor.dtype)
    fits = scales.ndim == len(sizes) + 1 and list(scales.shape[:-1]) == sizes
    if not fits or scales.shape[-1] == 0 or elements % scales.shape[-1] != 0:
        raise ValueError(
            f"{name}.scales must have shape [{', '.join(map(str, sizes))}, groups], where groups divides the "
            f"{elements} elements of a head, got {list(scales.shape)}"
        )
    return Operand(scales, codes.axes if codes.run_dim == ABSENT else (0, 2, 1))
