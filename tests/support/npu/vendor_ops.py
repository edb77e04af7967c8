"""Models of torch_npu's ops under their real schemas.

Each refuses what the real op refuses, and also what the real op is not specified for or is known to
get wrong in silence. They round as coarsely as the hardware may: after every product. A result that the real op
leaves unspecified is poisoned. `tests/backends/torch_npu_cases.py` holds `CURRENT` to the real torch_npu.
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
_APPLY = (
    "npu::npu_apply_rotary_pos_emb(Tensor query, Tensor key, Tensor cos, Tensor sin, str layout='{}', "
    "str rotary_mode='half') -> (Tensor, Tensor)"
)
_QUANT = (
    "npu::npu_dynamic_quant(Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None, {}) "
    "-> (Tensor, Tensor)"
)
_IN_EVERY_RELEASE = [
    "npu::get_npu_format(Tensor input) -> int",
    "npu::npu_rms_norm(Tensor input, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    "npu::npu_rms_norm_backward(Tensor dy, Tensor input, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)",
    "npu::npu_interleave_rope(Tensor x, Tensor cos, Tensor sin) -> Tensor",
    "npu::npu_kv_rmsnorm_rope_cache(Tensor kv, Tensor gamma, Tensor cos, Tensor sin, Tensor index, Tensor k_cache, "
    "Tensor ckv_cache, *, Tensor? k_rope_scale=None, Tensor? c_kv_scale=None, Tensor? k_rope_offset=None, "
    "Tensor? c_kv_offset=None, Tensor? v=None, float epsilon=1e-5, str cache_mode='Norm', bool is_output_kv=False) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
]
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
    _APPLY.format("BSND"),
    _QUANT.format("int? dst_type=None, str quant_mode='pertoken', float dst_type_max=0."),
    "npu::npu_scatter_pa_cache.value(Tensor key, Tensor slot_mapping, *, Tensor? compress_lens=None, "
    "Tensor? compress_seq_offsets=None, Tensor? seq_lens=None, Tensor(a!) key_cache) -> Tensor(a!)",
    *_IN_EVERY_RELEASE,
    *NNAL,
]
RELEASE_2_9 = [
    _MROPE.format(""),
    _SCATTER.format(""),
    _ROTARY_MUL.format(""),
    _APPLY.format("BSH"),
    _QUANT.format("ScalarType? dst_type=None"),
    *_IN_EVERY_RELEASE,
]

HALVES = (torch.float16, torch.bfloat16)
CACHED = (*HALVES, torch.int8)
calls = collections.Counter()
tiled = set()  # the addresses of the storages that are in the FRACTAL_NZ format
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
    _demand(slots.ndim == 1 and slots.dtype in (torch.int32, torch.int64), "one int32 or int64 slot a token")
    _demand(not {key_cache.untyped_storage().data_ptr(), value_cache.untyped_storage().data_ptr()} & tiled, "ND caches")
    live = slots >= 0
    for new, cache in ((key, key_cache), (value, value_cache)):
        _demand(new.dtype == cache.dtype == key.dtype, "one dtype")
        _demand(new.shape == (len(slots), *cache.shape[2:]), "[T, H, D]")
        cache.flatten(0, 1)[slots[live].long()] = new[live]


def _one_dtype(*tensors):
    _demand(len({tensor.dtype for tensor in tensors}) == 1 and tensors[0].dtype != torch.float64, "one dtype")


def _rms_norm(x, gamma, epsilon):
    dims = tuple(range(x.ndim - gamma.ndim, x.ndim))
    _demand(2 <= x.ndim <= 8 and dims[0] > 0 and x.shape[dims[0] :] == gamma.shape, "gamma has x's last dimensions")
    rstd = (x.float().square().mean(dims, keepdim=True) + epsilon).rsqrt()
    return ((x * rstd).to(gamma.dtype) * gamma).to(x.dtype).contiguous(), rstd


class Models:
    def __init__(self, soc_version):
        self.is_a2_or_a3, self.is_a5 = 220 <= soc_version <= 225 or 250 <= soc_version <= 256, soc_version == 260
        self.is_310p = 200 <= soc_version <= 205
        self.first_table = None
        self.is_current = True

    def _demand_a_later_chip(self, *tensors):
        _demand(self.is_a2_or_a3 or self.is_a5 or self.is_310p, "A2, A3, A5 or 310P")
        _demand(not self.is_310p or all(tensor.dtype != torch.bfloat16 for tensor in tensors), "no bfloat16 on 310P")

    def _computed(self, result):
        """The chips before A2 may saturate, which turns NaN into 0."""
        return result if self.is_a2_or_a3 or self.is_a5 else result.nan_to_num()

    def get_npu_format(self, tensor):
        return 29 if tensor.untyped_storage().data_ptr() in tiled else 2

    def npu_apply_rotary_pos_emb(self, query, key, cos, sin, layout="BSND", rotary_mode="half"):
        self._demand_a_later_chip(query)
        _dense(query, key, cos, sin)
        _one_dtype(query, key, cos, sin)
        _demand(layout == "BSND" and query.ndim == key.ndim == 4, "[B, S, N, D]")
        batch, sequence, heads, width = query.shape
        _demand(key.shape == (batch, sequence, key.shape[2], width), "q and k differ only in their heads")
        _demand(cos.shape == sin.shape == (batch, sequence, 1, width), "full-width tables")
        if self.is_a5:
            _demand(rotary_mode in ("half", "interleave") and width <= 1024, "A5's limits")
        else:
            _demand(rotary_mode == "half" and (width == 128 or (width == 64 and self.is_current)), "half, 64 or 128")
            is_cast, size = query.dtype == torch.bfloat16, query.element_size()
            row_bytes = 5 * (heads + key.shape[2]) * (4 if is_cast else size) + 4 * size + 8 * is_cast
            _demand(row_bytes * width <= 192 * 1024, "a token fits the unified buffer")
        for x in (query, key):
            x.copy_(self._computed(x * cos + _turned(x, rotary_mode == "interleave") * sin))
        return query, key

    def npu_interleave_rope(self, x, cos, sin):
        _demand(self.is_a2_or_a3, "A2 or A3")
        _dense(x, cos, sin)
        _one_dtype(x, cos, sin)
        _demand(x.dtype in HALVES and x.ndim == 4 and x.shape[3] == 64, "16-bit [B, N, S, 64]")
        _demand(cos.shape == sin.shape and cos.shape in [(len(x), 1, rows, 64) for rows in (1, x.shape[2])], "tables")
        x = torch.cat([x[..., 0::2], x[..., 1::2]], dim=3)
        return x * cos + _turned(x, interleaved=False) * sin

    def npu_kv_rmsnorm_rope_cache(
        self, kv, gamma, cos, sin, index, k_cache, ckv_cache, *, epsilon=1e-5, cache_mode="Norm", is_output_kv=False
    ):
        _dense(kv, gamma)
        _one_dtype(kv, gamma, k_cache, ckv_cache)
        _demand(cache_mode == "PA" and index.dtype == torch.int64, "paged, by int64 slots")
        batch, heads, sequence, width = kv.shape
        _demand((heads, width, gamma.shape, cos.shape) == (1, 576, (512,), (batch, 1, sequence, 64)), "512 + 64")
        pages, page_size = k_cache.shape[:2]
        _demand(page_size % 16 == 0 and pages >= -(-sequence // page_size) * batch, "pages of 16n, for each sequence")
        latent = _rms_norm(kv[..., :512], gamma, epsilon)[0]
        rotated = self.npu_interleave_rope(kv[..., 512:].contiguous(), cos, sin)
        _scatter(rotated.view(-1, 1, 64), latent.view(-1, 1, 512), k_cache, ckv_cache, index)
        return k_cache, ckv_cache, *(result if is_output_kv else result * torch.nan for result in (rotated, latent))

    def npu_rms_norm(self, x, gamma, epsilon=1e-6):
        self._demand_a_later_chip(x, gamma)
        _demand(gamma.dtype == x.dtype or (gamma.dtype == torch.float32 and not self.is_310p), "gamma's dtype")
        _demand(not self.is_310p or x.shape[-1] * x.element_size() >= 32, "32 bytes a row on 310P")
        return _rms_norm(x, gamma, epsilon)

    def npu_rms_norm_backward(self, dy, x, gamma, rstd):
        self._demand_a_later_chip(x)
        _one_dtype(dy, x, gamma)
        kept = x.ndim - gamma.ndim
        _demand(dy.shape == x.shape and x.shape[kept:] == gamma.shape, "gamma has x's last dimensions")
        _demand(rstd.dtype == torch.float32 and rstd.shape == (*x.shape[:kept], *[1] * gamma.ndim), "npu_rms_norm's")
        unit, weighted = x * rstd, dy.float() * gamma
        along_unit = (weighted * unit).mean(tuple(range(kept, x.ndim)), keepdim=True)
        return ((weighted - unit * along_unit) * rstd).to(x.dtype).contiguous(), (dy * unit).sum(tuple(range(kept)))

    def npu_dynamic_quant(self, x):
        self._demand_a_later_chip(x)
        _demand(x.dtype in HALVES and x.ndim > 1 and not x.isnan().any(), "16-bit numbers in rows")
        scale = x.float().abs().amax(-1) / 127
        return (x / scale[..., None]).round().nan_to_num(99).to(torch.int8), scale.contiguous()

    def npu_scatter_pa_cache(self, key, slot_mapping, *, key_cache):
        _demand(self.is_a5, "A5")
        _scatter(key, key, key_cache, key_cache, slot_mapping)
        return key_cache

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
        return self._computed(x * r1.to(x.dtype) + _turned(x, rotary_mode == "interleave") * r2.to(x.dtype))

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
        if model.__name__ != "get_npu_format":  # it launches nothing
            calls[model.__name__] += 1
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        _demand(all(tensor.device.type == "npu" for tensor in tensors), "tensors on the NPU")
        result = model(*map(on_cpu, args), **{name: on_cpu(value) for name, value in kwargs.items()})
        return tuple(map(on_npu, result)) if isinstance(result, tuple) else on_npu(result)

    return run


def without_kernel(*args, **kwargs):
    raise RuntimeError("aclnnRopeWithSinCosCache is not in libopapi.so")


def _without_nnal(*args):
    raise OSError("libatb.so: cannot open shared object file")


def install(soc_version, schemas):
    models, torch_npu = Models(soc_version), types.ModuleType("torch_npu")
    torch_npu.npu, models.is_current = torch.npu, _APPLY.format("BSH") not in schemas
    torch.npu.get_soc_version = lambda: soc_version
    torch_npu._npu_rotary_embedding = torch_npu._npu_reshape_and_cache = _without_nnal  # the real stubs always exist
    for schema in schemas:
        namespace, definition = schema.split("::")
        library = torch.library.Library(namespace, "FRAGMENT")
        _libraries.append(library)
        library.define(definition)
        overload = definition.partition("(")[0]
        name = overload.partition(".")[0]
        library.impl(overload, _kernel(getattr(models, name)), "PrivateUse1")
        setattr(torch_npu, name, getattr(getattr(torch.ops, namespace), name))
    sys.modules["torch_npu"] = torch_npu
    return models
