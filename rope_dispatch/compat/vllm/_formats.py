"""What vLLM's `kv_cache_dtype` says a cache holds."""

import functools

import torch
from torch import Tensor

from ..._base.checks import check_tensor, one_of, wrong_type
from ..._base.options import CacheGroup
from ..._compile.pool import CODES_END, ROPE_END, SCALES_END, packed_views
from .._shared.arguments import require_tensor

_UNQUANTIZED = ("auto", "float16", "bfloat16")
_E4M3 = torch.float8_e4m3fn, torch.float8_e4m3fnuz
_FP8 = {"fp8": _E4M3, "fp8_e4m3": _E4M3, "fp8_e5m2": (torch.float8_e5m2,)}
_PACKED_MLA = "fp8_ds_mla"
CACHE_NAMES = {
    "cache.k": "key_cache",
    "cache.v": "value_cache",
    "cache.k_scale": "k_scale",
    "cache.v_scale": "v_scale",
    "slots": "slot_mapping",
}


def takes_scale(kv_cache_dtype: str, is_mla: bool = False) -> bool:
    unscaled = (*_UNQUANTIZED, _PACKED_MLA) if is_mla else _UNQUANTIZED
    if kv_cache_dtype in unscaled:
        return False
    if not isinstance(kv_cache_dtype, str):
        raise wrong_type("kv_cache_dtype", kv_cache_dtype, "a string")
    if kv_cache_dtype not in _FP8:
        known = one_of([repr(name) for name in (*unscaled, *_FP8)])
        raise NotImplementedError(f"kv_cache_dtype={kv_cache_dtype!r} is not implemented; pass {known}")
    return True


def typed_cache(name: str, cache: Tensor, kv_cache_dtype: str) -> Tensor:
    """vLLM allocates fp8 caches as bytes. One that already has an fp8 dtype keeps it."""
    require_tensor(name, cache)
    dtype, formats = cache.dtype, _FP8.get(kv_cache_dtype)
    if formats is None:
        if dtype.itemsize == 1:
            raise TypeError(f"{name} has dtype {dtype}, so kv_cache_dtype must name its format, got {kv_cache_dtype!r}")
        return cache
    if dtype is torch.uint8:
        if not _uses_fnuz(cache.device):
            return cache.view(formats[0])
        if formats is not _E4M3:
            raise NotImplementedError(
                f"kv_cache_dtype='fp8_e5m2' is not implemented for bytes on gfx94x, whose own e5m2 is the fnuz kind; "
                f"pass {name}.view(torch.float8_e5m2) to store the standard kind"
            )
        return cache.view(torch.float8_e4m3fnuz)
    if dtype not in formats:
        fitting = one_of([torch.uint8, *formats])
        raise TypeError(f"{name} must have dtype {fitting} for kv_cache_dtype={kv_cache_dtype!r}, got {dtype}")
    return cache


def key_value_cache(
    keys: Tensor, values: Tensor, layout: str, kv_cache_dtype: str, k_scale: Tensor | None, v_scale: Tensor | None
) -> CacheGroup:
    keys, values = typed_cache("key_cache", keys, kv_cache_dtype), typed_cache("value_cache", values, kv_cache_dtype)
    return CacheGroup(keys, values, layout, k_scale=k_scale, v_scale=v_scale)


def mla_cache(
    kv_cache: Tensor, kv_cache_dtype: str, scale: Tensor | None, kv_c: Tensor, k_pe: Tensor
) -> tuple[CacheGroup, Tensor | None]:
    """The cache's rows, split into latent and rope, and the tensor to store as the rope: None if they have none."""
    if kv_c.ndim < 2 or k_pe.ndim < 2:
        raise ValueError(f"kv_c and k_pe must be [tokens, channels], got {list(kv_c.shape)} and {list(k_pe.shape)}")
    if kv_cache_dtype == _PACKED_MLA:
        return _packed_rows(kv_cache, kv_c.shape[-1], k_pe)
    kv_cache = typed_cache("kv_cache", kv_cache, kv_cache_dtype)
    rank, pe_dim, shape = kv_c.shape[-1], k_pe.shape[-1], kv_cache.shape
    if len(shape) != 3 or shape[2] != rank + pe_dim:
        raise ValueError(
            f"kv_cache must be [blocks, block_size, {rank} + {pe_dim}] to fit kv_c and k_pe, got {list(shape)}"
        )
    if pe_dim == 0:
        return CacheGroup(kv_cache, None, k_scale=scale), None
    latent, rope = kv_cache.split_with_sizes((rank, pe_dim), 2)
    return CacheGroup(latent, rope, k_scale=scale), k_pe


def _packed_rows(kv_cache: Tensor, rank: int, k_pe: Tensor) -> tuple[CacheGroup, Tensor | None]:
    shape, pe_dim = check_tensor("kv_cache", kv_cache, (torch.uint8, torch.float8_e4m3fn)).shape, k_pe.shape[-1]
    if rank != CODES_END or (pe_dim, *shape[2:]) not in ((64, ROPE_END), (0, ROPE_END), (0, SCALES_END)):
        raise ValueError(
            f"{_PACKED_MLA!r} needs 512 channels in kv_c, 64 or none in k_pe, and a kv_cache of [blocks, block_size, "
            f"656], or 528 without k_pe; got {rank}, {pe_dim} and {list(shape)}"
        )
    if _uses_fnuz(kv_cache.device):
        raise NotImplementedError(f"kv_cache_dtype={_PACKED_MLA!r} is not implemented on gfx94x, whose codes differ")
    try:
        codes, scales, rest = packed_views(kv_cache)
    except RuntimeError:
        raise ValueError("kv_cache's rows must be contiguous, and start at multiples of 4 bytes") from None
    rope = held = None
    if shape[2] == ROPE_END:
        rope = rest.view(torch.float16) if k_pe.dtype is torch.float16 else rest  # vLLM copies k_pe's bits
        held = k_pe if pe_dim else k_pe.new_zeros(k_pe.shape[0], 64)
    return CacheGroup(codes, rope, k_scales=scales, k_min_scale=1e-4, k_power_of_two=True), held


@functools.cache
def _uses_fnuz(device: torch.device) -> bool:
    is_amd = device.type == "cuda" and torch.version.hip is not None
    return is_amd and "gfx94" in torch.cuda.get_device_properties(device).gcnArchName
