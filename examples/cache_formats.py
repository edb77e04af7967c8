"""The cache formats that the examples offer."""

import torch

import rope_dispatch as rd

E4M3, FP4 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2
# The codes' dtype; the scales' dtype, if the append finds them; and the channels for each scale, or 0 for a head.
FORMATS: dict[str, tuple[torch.dtype, torch.dtype | None, int]] = {
    "float32": (torch.float32, None, 0),
    "float16": (torch.float16, None, 0),
    "bfloat16": (torch.bfloat16, None, 0),
    "fp8": (E4M3, None, 0),
    "fp8_e5m2": (torch.float8_e5m2, None, 0),
    "fp8_by_head": (E4M3, torch.float32, 0),
    "int8_by_head": (torch.int8, torch.float32, 0),
    "int8_by_32": (torch.int8, torch.float32, 32),
    "nvfp4": (FP4, E4M3, 16),
    "mxfp4": (FP4, torch.float8_e8m0fnu, 32),
}


def new_cache(name: str, shape: tuple[int, ...], head_size: int, device: torch.device) -> rd.KVCache:
    """`shape` is that of K and of V, but for their last dimension."""
    dtype, scales_dtype, group = FORMATS[name]

    def zeros(width: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(*shape, width * dtype.itemsize, dtype=torch.uint8, device=device).view(dtype)

    def scales() -> rd.DynamicScales | None:
        return (
            None if scales_dtype is None else rd.DynamicScales(zeros(head_size // (group or head_size), scales_dtype))
        )

    k, v = (zeros(head_size // 2 if dtype == FP4 else head_size, dtype) for _ in "kv")
    return rd.KVCache(k, v, layout="nhd", k_scale=scales(), v_scale=scales())


def size_in_bytes(cache: rd.KVCache) -> int:
    scales = [scale.scales for scale in (cache.k_scale, cache.v_scale) if isinstance(scale, rd.DynamicScales)]
    return sum(tensor.nbytes for tensor in (cache.k, cache.v, *scales))
