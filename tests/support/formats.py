"""Caches of 24 slots and 2 heads of 64 in each format, and two of MLA's."""

import torch

import rope_dispatch as rd

from .harness import E8M0, FP4

E4M3, SLOTS = torch.float8_e4m3fn, 24


def _dynamic(new, dtype, scales_dtype, groups, **options):
    k, v = (new([6, 4, 2, 32 if dtype == FP4 else 64], dtype) for _ in "kv")
    k_scale, v_scale = (rd.DynamicScales(new([6, 4, 2, groups], scales_dtype), **options) for _ in "kv")
    return rd.KVCache(k, v, k_scale=k_scale, v_scale=v_scale)


def _scale(new, *shape):
    return new(shape, torch.float32).abs_().div_(50).add_(0.01)


def _inline(new):
    """vLLM's Triton attention: each row is K, its scale, V and its scale."""
    k, k_scales, v, v_scales = new([6, 2, 4, 34], torch.float32).view(torch.int8).split([64, 4, 64, 4], dim=3)
    k_scale, v_scale = (rd.DynamicScales(it.view(torch.float32), min_scale=1e-6) for it in (k_scales, v_scales))
    return rd.KVCache(k, v, layout="hnd", k_scale=k_scale, v_scale=v_scale)


def _five_dimensions(new):
    k, v = new([6, 2, 4, 4, 16], E4M3), new([6, 2, 64, 4], E4M3).transpose(2, 3)
    return rd.KVCache(k, v, layout="hnd", k_scale=rd.DynamicScales(new([6, 2, 4, 2], torch.float32)))


def _packed(new):
    buffer = new([6, 4, 656], torch.int8).view(torch.uint8)
    cache = rd.MLACache.from_packed(buffer, "fp8_ds_mla")
    for part in (cache.latent, cache.scale.scales, cache.rope):
        part.view(torch.uint8).copy_(new(part.shape, part.dtype).view(torch.uint8))
    return cache


# Each takes a function of a shape and a dtype that makes a tensor.
FORMATS = {
    "bf16": lambda new: rd.KVCache(*new([2, 6, 4, 2, 64], torch.bfloat16)),
    "keys alone": lambda new: rd.KVCache(new([SLOTS, 2, 64], torch.float16), None),
    "bf16 and fp8": lambda new: rd.KVCache(
        new([6, 4, 2, 64], torch.bfloat16), new([6, 4, 2, 64], torch.float8_e5m2), v_scale=_scale(new, 2)
    ),
    "int8 and fp4": lambda new: rd.KVCache(
        new([6, 4, 2, 64], torch.int8), new([6, 4, 2, 32], FP4), k_scale=_scale(new, 2), v_scale=_scale(new) * 20
    ),
    "fp8 by head": lambda new: _dynamic(new, E4M3, torch.float32, 1),
    "inline int8": _inline,
    "mxfp4": lambda new: _dynamic(new, FP4, E8M0, 2),
    "nvfp4": lambda new: _dynamic(new, FP4, E4M3, 4, global_scale=_scale(new)),
    "5-D keys": _five_dimensions,
    "fp8_ds_mla": _packed,
    "MLA with an fp8 rope": lambda new: rd.MLACache(
        new([SLOTS, 512], torch.bfloat16), new([SLOTS, 64], torch.float8_e4m3fnuz), scale=_scale(new)
    ),
}


def make_cache(target, name):
    return FORMATS[name](target.guarded)


def new_tokens(target, cache, tokens, dtype=torch.bfloat16):
    """The two tensors to store."""
    if isinstance(cache, rd.MLACache):
        return target.guarded([tokens, 576], dtype).split([512, 64], dim=1)
    return target.guarded([tokens, 2, 64], dtype), None if cache.v is None else target.guarded([tokens, 2, 64], dtype)


def append_of(cache):
    return rd.append_mla if isinstance(cache, rd.MLACache) else rd.append_kv
