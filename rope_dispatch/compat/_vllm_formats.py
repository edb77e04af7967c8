"""What vLLM's `kv_cache_dtype` says a cache holds."""

import functools

import torch
from torch import Tensor

from .._base.checks import one_of, wrong_type

_UNQUANTIZED = ("auto", "float16", "bfloat16")
_E4M3 = torch.float8_e4m3fn, torch.float8_e4m3fnuz
_FP8 = {"fp8": _E4M3, "fp8_e4m3": _E4M3, "fp8_e5m2": (torch.float8_e5m2,)}


def is_fp8(kv_cache_dtype: str) -> bool:
    if kv_cache_dtype in _UNQUANTIZED:
        return False
    if not isinstance(kv_cache_dtype, str):
        raise wrong_type("kv_cache_dtype", kv_cache_dtype, "a string")
    if kv_cache_dtype not in _FP8:
        known = one_of([repr(name) for name in (*_UNQUANTIZED, *_FP8)])
        raise NotImplementedError(f"kv_cache_dtype={kv_cache_dtype!r} is not implemented; pass {known}")
    return True


def typed_cache(name: str, cache: Tensor, kv_cache_dtype: str) -> Tensor:
    """vLLM allocates fp8 caches as bytes. One that already has an fp8 dtype keeps it."""
    if not isinstance(cache, Tensor):
        raise wrong_type(name, cache, "a tensor")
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


@functools.cache
def _uses_fnuz(device: torch.device) -> bool:
    is_amd = device.type == "cuda" and torch.version.hip is not None
    return is_amd and "gfx94" in torch.cuda.get_device_properties(device).gcnArchName
