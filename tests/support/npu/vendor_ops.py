"""Models of torch_npu's ops under their real schemas.

Each refuses what the real op refuses, and also what the real op is not specified for or is known to
get wrong in silence. They round as coarsely as the hardware may: after every product.
"""

import collections
import sys
import types

import torch

from .device import on_cpu, on_npu

_MROPE = (
    "npu::npu_mrope(Tensor positions, Tensor query, Tensor key, Tensor cos_sin_cache, int head_size, *, "
    "int[]? mrope_section=None, str? rotary_mode='half'{}) -> (Tensor, Tensor)"
)
_SCATTER = (
    "npu::npu_scatter_pa_kv_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, "
    "Tensor slot_mapping, *, Tensor? compress_lens=None, Tensor? compress_seq_offsets=None, "
    "Tensor? seq_lens=None{}) -> ()"
)
_ROTARY_MUL = "npu::npu_rotary_mul(Tensor input, Tensor r1, Tensor r2, str rotary_mode='half'{}) -> Tensor"
NNAL = [
    "atb::_npu_rotary_embedding(Tensor positions, Tensor(a!) query, Tensor(b!) key, int head_size, "
    "Tensor cos_sin_cache, bool is_neox_style) -> ()",
    "atb::_npu_reshape_and_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, "
    "Tensor slot_indices) -> ()",
    "atb::_npu_reshape_and_cache_siso(Tensor key, Tensor(a!) key_cache, Tensor slot_indices) -> ()",
]
CURRENT = [
    _MROPE.format(", str? cache_mode='default'"),
    _SCATTER.format(", str? cache_mode='PA_NZ'"),
    _ROTARY_MUL.format(", Tensor? rotate=None"),
    *NNAL,
]
RELEASE_2_9 = [_MROPE.format(""), _SCATTER.format(""), _ROTARY_MUL.format("")]

HALVES = (torch.float16, torch.bfloat16)
CACHED = (*HALVES, torch.int8)
calls = collections.Counter()
_libraries = []


def _demand(condition, message):
    if not condition:
        raise RuntimeError(f"the vendor op's contract is broken: {message}")


def _dense(*tensors):
    _demand(all(tensor.is_contiguous() and tensor.numel() > 0 for tensor in tensors), "contiguous and not empty")


def _turned(x, interleaved):
    if interleaved:
        return torch.stack([-x[..., 1::2], x[..., 0::2]], dim=-1).flatten(-2)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([-second, first], dim=-1)


def _rotate_by_table(x, positions, table, head_size, interleaved):
    _demand(((positions >= 0) & (positions < len(table))).all(), "positions in range")
    _demand(x.ndim == 2 and positions.shape == x.shape[:1] and x.shape[1] % head_size == 0, "[T, heads * head_size]")
    planes = table[positions].to(x.dtype)[:, None].chunk(2, dim=-1)
    cos, sin = (it.repeat_interleave(2, dim=-1) if interleaved else it.repeat(1, 1, 2) for it in planes)
    heads = x.unflatten(1, (-1, head_size)).clone()
    part = heads[..., : table.shape[1]]
    part.copy_(part * cos + _turned(part, interleaved) * sin)
    return heads.flatten(1)


def _scatter(key, value, key_cache, value_cache, slots):
    _dense(key, value, key_cache, value_cache, slots)
    _demand(key_cache.ndim == 4 and key_cache.shape[:3] == value_cache.shape[:3], "[blocks, block_size, H, D]")
    _demand(len(slots) <= key_cache.shape[0] * key_cache.shape[1], "no more tokens than slots")
    _demand(((slots >= -1) & (slots < key_cache.shape[0] * key_cache.shape[1])).all(), "slots in range, or -1")
    live = slots >= 0
    _demand(len(slots[live].unique()) == live.sum(), "no repeated slots")
    for new, cache in ((key, key_cache), (value, value_cache)):
        _demand(new.dtype == cache.dtype == key.dtype, "one dtype")
        _demand(new.shape == (len(slots), *cache.shape[2:]), "[T, H, D]")
        cache.flatten(0, 1)[slots[live].long()] = new[live]


class Models:
    def __init__(self, soc_version):
        self.is_a2_or_a3, self.is_a5 = 220 <= soc_version <= 225 or 250 <= soc_version <= 256, soc_version == 260
        self.first_table = None

    def npu_mrope(self, positions, query, key, cos_sin_cache, head_size, *, mrope_section=None, rotary_mode="half"):
        _demand(mrope_section == [0, 0, 0], "ordinary RoPE needs mrope_section=[0, 0, 0]; the default dangles")
        _demand(max(query.shape[1], key.shape[1]) <= 4096, "at most 4096 channels a token")
        _demand(self.is_a2_or_a3, "A2 or A3")
        _dense(positions, query, key, cos_sin_cache)
        _demand(rotary_mode in ("half", "interleave"), "rotary_mode is half or interleave")
        _demand(positions.dtype == torch.int64, "int64 positions")
        _demand(query.dtype == key.dtype == cos_sin_cache.dtype != torch.float64, "the table has the query's dtype")
        multiple, width = 32 if query.dtype in HALVES else 16, cos_sin_cache.shape[1]
        _demand(head_size % multiple == 0 == width % multiple and width <= head_size, f"multiples of {multiple}")
        interleaved = rotary_mode == "interleave"
        return tuple(_rotate_by_table(x, positions, cos_sin_cache, head_size, interleaved) for x in (query, key))

    def npu_rotary_mul(self, x, r1, r2, rotary_mode="half"):
        _dense(x, r1, r2)
        _demand(rotary_mode in ("half", "interleave"), "rotary_mode is half or interleave")
        _demand(x.ndim == 4 and x.dtype != torch.float64, "4-D, and not float64")
        batch, sequence, heads, width = x.shape
        _demand(r1.shape == r2.shape == (1, sequence, 1, width), "full-width tables")
        _demand(width % 2 == 0 and width < 896 and batch * heads < 1000, "sizes")
        _demand(not (r1.abs() > 1).any() and not (r2.abs() > 1).any(), "table values in [-1, 1]")
        if not (self.is_a2_or_a3 or self.is_a5):
            _demand(rotary_mode == "half" and width == 128 and x.dtype != torch.bfloat16, "the older chips' limits")
        return x * r1.to(x.dtype) + _turned(x, rotary_mode == "interleave") * r2.to(x.dtype)

    def _npu_rotary_embedding(self, positions, query, key, head_size, cos_sin_cache, is_neox_style):
        if self.first_table is None:
            self.first_table = cos_sin_cache.clone()
        _dense(positions, query, key)
        _demand(query.dtype in HALVES and query.dtype == key.dtype, "float16 or bfloat16")
        _demand(query.shape[1] % key.shape[1] == 0, "q's heads are a multiple of k's")
        _demand(16 <= head_size == self.first_table.shape[1] <= 4096, "the whole head rotates")
        for x in (query, key):
            x.copy_(_rotate_by_table(x, positions, self.first_table, head_size, not is_neox_style))

    def npu_scatter_pa_kv_cache(self, key, value, key_cache, value_cache, slot_mapping, *, cache_mode="PA_NZ"):
        _demand(self.is_a2_or_a3 or self.is_a5, "A2, A3 or A5")
        _demand(cache_mode == "Norm", "any other mode writes tiles")
        _demand(key.dtype in CACHED or (self.is_a5 and key.dtype == torch.float32), "the chip's dtypes")
        _scatter(key, value, key_cache, value_cache, slot_mapping)

    def _npu_reshape_and_cache(self, key, value, key_cache, value_cache, slot_indices):
        _demand(self.is_a2_or_a3 or self.is_a5, "the 310 chips want tiled caches")
        _demand(key.dtype in CACHED and slot_indices.dtype == torch.int32, "16-bit or int8 values and int32 slots")
        _demand(key[0].nbytes % 32 == 0 == value[0].nbytes % 32, "whole 32-byte units")
        _scatter(key, value, key_cache, value_cache, slot_indices)

    def _npu_reshape_and_cache_siso(self, key, key_cache, slot_indices):
        self._npu_reshape_and_cache(key, key, key_cache, key_cache, slot_indices)


def _kernel(model):
    def run(*args, **kwargs):
        calls[model.__name__] += 1
        _demand(all(it.device.type == "npu" for it in args if isinstance(it, torch.Tensor)), "tensors on the NPU")
        result = model(*map(on_cpu, args), **kwargs)
        return tuple(map(on_npu, result)) if isinstance(result, tuple) else on_npu(result)

    return run


def without_kernel(*args, **kwargs):
    raise RuntimeError("aclnnRopeWithSinCosCache is not in libopapi.so")


def _without_nnal(*args):
    raise OSError("libatb.so: cannot open shared object file")


def install(soc_version, schemas):
    models, torch_npu = Models(soc_version), types.ModuleType("torch_npu")
    torch_npu.npu = torch.npu
    torch.npu.get_soc_version = lambda: soc_version
    torch_npu._npu_rotary_embedding = torch_npu._npu_reshape_and_cache = _without_nnal  # the real stubs always exist
    for schema in schemas:
        namespace, definition = schema.split("::")
        library = torch.library.Library(namespace, "FRAGMENT")
        _libraries.append(library)
        name = library.define(definition)
        library.impl(name, _kernel(getattr(models, name)), "PrivateUse1")
        setattr(torch_npu, name, getattr(getattr(torch.ops, namespace), name))
    sys.modules["torch_npu"] = torch_npu
    return models
