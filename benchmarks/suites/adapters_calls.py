"""The arguments that each adapter and its original are timed on."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rope_dispatch.compat import flashinfer, liger, megatron, sglang, vllm

from ..workloads import NORM_EPS, PAGE_SIZE, Model, Step, random_bfloat16

MLA_HEADS, RANK, ROPE, NOPE, REQUESTS = 16, 512, 64, 128, 8
E4M3 = torch.float8_e4m3fn
Arguments = dict[str, Any]


class Adapter(NamedTuple):
    ours: ModuleType
    peer: str  # the original's module
    name: str
    arguments: Callable[[Step], Arguments]  # one layer's
    variant: str = ""
    limit: float | None = None  # for our GPU time over the original's
    learned: tuple[str, ...] = ()  # the arguments whose gradients are timed too
    is_mla: bool = False

    @property
    def label(self) -> str:
        name = self.name.removesuffix("_paged_kv_cache_with_slot_mapping")
        return f"`{self.ours.__name__.rpartition('.')[2]}.{name}`{self.variant and ', '}{self.variant}"

    def model(self, usual: Model) -> Model:
        return Model(MLA_HEADS, 1, ROPE, "interleaved") if self.is_mla else usual


def _zeros(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device="cuda")


@functools.lru_cache(maxsize=1)
def _shared(step: Step) -> Arguments:
    """What an engine makes once for all layers. The tokens are spread over a few requests, in scattered pages."""
    requests = min(REQUESTS, step.tokens)
    length = -(-step.tokens // requests)
    pages, tokens = -(-length // PAGE_SIZE), torch.arange(step.tokens, dtype=torch.int32, device="cuda")
    bounds = torch.arange(requests + 1, dtype=torch.int32, device="cuda")
    return {
        "batch_indices": tokens // length,
        "positions": tokens % length,
        "kv_indices": torch.randperm(_page_count(step), dtype=torch.int32, device="cuda")[: requests * pages],
        "kv_indptr": bounds * pages,
        "kv_last_page_len": torch.full_like(bounds[1:], (length - 1) % PAGE_SIZE + 1),
        "indptr": (bounds * length).clamp(max=step.tokens),
        "offsets": bounds[1:] * 7,
        "pos_ids": tokens % 2048,  # FlashInfer's fp32 angles drift at larger positions
        "bf16_table": step.cos_sin.bfloat16(),
        "scale": torch.full((1,), 0.125, device="cuda"),
    }


def _pick(step: Step, *names: str) -> Arguments:
    return {name: _shared(step)[name] for name in names}


def _page_count(step: Step) -> int:
    return step.pages + REQUESTS


def _page_table(step: Step, *more: str) -> Arguments:
    return _pick(step, "batch_indices", "positions", "kv_indices", "kv_indptr", *more)


def _projection(step: Step) -> tuple[Tensor, tuple[Tensor, ...]]:
    """And its q, k and v."""
    heads = step.model.q_heads, step.model.kv_heads, step.model.kv_heads
    qkv = random_bfloat16(step.tokens, sum(heads), step.model.head_size)
    return qkv, qkv.split(heads, dim=1)


def _heads(step: Step, *names: str, flat: bool = False) -> Arguments:
    """The names are those of q, k and v. One that is empty or missing is left out."""
    parts = zip(names, _projection(step)[1], strict=False)
    return {name: heads.flatten(1) if flat else heads for name, heads in parts if name}


def _latents(step: Step, latent: str, k_pe: str) -> Arguments:
    return dict(zip((latent, k_pe), random_bfloat16(step.tokens, RANK + ROPE).split([RANK, ROPE], 1), strict=True))


def _pages(step: Step, width: int | None = None, dtype: torch.dtype = torch.bfloat16) -> tuple[Tensor, ...]:
    shape = _page_count(step), PAGE_SIZE, step.model.kv_heads, width or step.model.head_size
    return tuple(_zeros(*shape, dtype=dtype) for _ in "kv")


def _mla_pages(step: Step, *widths: int, dtype: torch.dtype = torch.bfloat16) -> tuple[Tensor, ...]:
    return tuple(_zeros(_page_count(step), PAGE_SIZE, width, dtype=dtype) for width in widths)


def _table(step: Step, positions: str = "positions", in_bf16: bool = False) -> Arguments:
    table = _shared(step)["bf16_table"] if in_bf16 else step.cos_sin
    return {"cos_sin_cache": table, positions: step.positions, "is_neox": step.model.style == "half"}


def _weights(q_width: int, k_width: int) -> Arguments:
    return {"q_weight": 1 + random_bfloat16(q_width) / 8, "k_weight": 1 + random_bfloat16(k_width) / 8, "eps": NORM_EPS}


def _flat_rotation(step: Step, in_bf16: bool = False) -> Arguments:
    return _heads(step, "query", "key", flat=True) | _table(step, in_bf16=in_bf16) | {"head_size": step.model.head_size}


def _without_table(step: Step, places: tuple[str, ...]) -> Arguments:
    return _heads(step, "q", "k") | _pick(step, *places)


def _fp8_parts(step: Step) -> Arguments:
    if step.model.head_size == ROPE and step.model.kv_heads == 1:
        q_nope, q_rope = random_bfloat16(step.tokens, MLA_HEADS, RANK + ROPE).split([RANK, ROPE], 2)
        parts = {"q_rope": q_rope, "q_nope": q_nope} | _latents(step, "k_nope", "k_rope")
    else:
        parts = _heads(step, "q_rope", "k_rope") | {"q_nope": None, "k_nope": None}
    return parts | _table(step, "pos_ids") | _pick(step, "pos_ids") | {"quant_scale_q": 4.0, "quant_scale_kv": 8.0}


def _fp8_append(step: Step, enable_pdl: bool = False) -> Arguments:
    parts = _fp8_parts(step) | _page_table(step) | {"enable_pdl": enable_pdl}
    if parts["k_nope"] is None:
        return parts | _heads(step, "", "", "v") | {"paged_kv_cache": _pages(step, dtype=E4M3)}
    return parts | {"v": None, "paged_kv_cache": _mla_pages(step, RANK, ROPE, dtype=E4M3)}


def _append(step: Step, dtype: torch.dtype = torch.bfloat16) -> Arguments:
    new = {name: heads.to(dtype) for name, heads in _heads(step, "", "append_key", "append_value").items()}
    return new | _page_table(step, "kv_last_page_len") | {"paged_kv_cache": _pages(step, dtype=dtype)}


def _append_mla(step: Step) -> Arguments:
    caches = dict(zip(("ckv_cache", "kpe_cache"), _mla_pages(step, RANK, ROPE), strict=True))
    return _latents(step, "append_ckv", "append_kpe") | caches | _page_table(step, "kv_last_page_len")


def _nvfp4(step: Step) -> Arguments:
    width, scale = step.model.head_size, _shared(step)["scale"]
    caches = {"paged_kv_cache": _pages(step, width // 2, torch.uint8), "kv_cache_sf": _pages(step, width // 16, E4M3)}
    scales = {"k_scale": scale, "v_scale": scale, "slot_mapping": step.slots}
    return _heads(step, "", "append_key", "append_value") | caches | scales


def _fp8_by_head(step: Step) -> Arguments:
    rows = _pages(step, (width := step.model.head_size) + 16, torch.uint8)
    scales = tuple(row[..., width : width + 4].view(torch.float32)[..., 0] for row in rows)
    caches = {"paged_kv_cache": rows, "kv_cache_sf": scales, "slot_mapping": step.slots}
    return _heads(step, "", "append_key", "append_value") | caches


def _batch_indices(step: Step) -> Arguments:
    bounds = _shared(step)["indptr"]
    return {"append_indptr": bounds, "seq_lens": bounds.diff() + 100, "nnz": step.tokens}


def _video(step: Step) -> Arguments:
    """Wan 1.3B."""
    heads, width, side = 12, 128, 2 ** ((step.tokens.bit_length() - 1) // 3)
    grid = {"ppf": step.tokens // side**2, "pph": side, "ppw": side, "head_dim": width}
    grid |= {"num_frame_channels": 44, "num_height_channels": 42, "num_width_channels": 42}
    grid |= {f"num_heads_{name}": heads for name in "qkv"}
    return {"qkv": random_bfloat16(1, step.tokens, 3 * heads * width)} | _weights(heads * width, heads * width) | grid


def _vllm_norm(step: Step) -> Arguments:
    model, rotation = step.model, _table(step, "position_ids", in_bf16=True)
    sizes = {"num_heads_q": model.q_heads, "num_heads_k": model.kv_heads, "num_heads_v": model.kv_heads}
    tensors = {"qkv": _projection(step)[0].flatten(1)} | _weights(model.head_size, model.head_size)
    return tensors | sizes | rotation | {"head_dim": model.head_size}


def _vllm_store(step: Step, kv_cache_dtype: str) -> Arguments:
    key_cache, value_cache = _pages(step, dtype=torch.bfloat16 if kv_cache_dtype == "auto" else torch.uint8)
    caches = {"key_cache": key_cache, "value_cache": value_cache, "kv_cache_dtype": kv_cache_dtype}
    scales = dict.fromkeys(("k_scale", "v_scale"), _shared(step)["scale"])
    return _heads(step, "", "key", "value") | caches | scales | {"slot_mapping": step.slots}


def _vllm_rotation_out(step: Step) -> Arguments:
    arguments = _flat_rotation(step, in_bf16=True)
    return arguments | {f"{name}_out": _zeros(*arguments[name].shape) for name in ("query", "key")}


def _vllm_norm_store(step: Step) -> Arguments:
    model, (key_cache, value_cache) = step.model, _pages(step)
    sizes = {"num_q_heads": model.q_heads, "num_kv_heads": model.kv_heads, "head_dim": model.head_size}
    rotation = {"cos_sin_cache": _shared(step)["bf16_table"], "positions": step.positions}
    store = {"key_cache": key_cache, "value_cache": value_cache, "slot_mapping": step.slots}
    tensors = {"qkv": _projection(step)[0].flatten(1)} | _weights(model.head_size, model.head_size)
    return tensors | sizes | rotation | store | {"rotary_dim": step.table.rotary_dim}


def _vllm_mla(step: Step, kv_cache_dtype: str = "auto", scale: str = "scale") -> Arguments:
    (cache,) = _mla_pages(step, RANK + ROPE) if kv_cache_dtype == "auto" else _mla_pages(step, 656, dtype=torch.uint8)
    store = {"kv_cache": cache, "kv_cache_dtype": kv_cache_dtype, "slot_mapping": step.slots}
    return _latents(step, "kv_c", "k_pe") | store | {scale: _shared(step)["scale"]}


def _vllm_mla_rope(step: Step) -> Arguments:
    q_pe = random_bfloat16(step.tokens, MLA_HEADS, NOPE + ROPE)[..., NOPE:]
    return _vllm_mla(step, scale="kv_cache_scale") | _table(step, in_bf16=True) | {"q_pe": q_pe}


def _sglang_rotation(step: Step) -> Arguments:
    return _heads(step, "q", "k") | _table(step)


def _sglang_caches(step: Step) -> Arguments:
    return {f"{name}_cache": pages.flatten(2).flatten(0, 1) for name, pages in zip("kv", _pages(step), strict=True)}


def _sglang_append(step: Step) -> Arguments:
    return _heads(step, "q", "k", "v") | _table(step) | _sglang_caches(step) | {"out_loc": step.slots}


def _sglang_norm(step: Step) -> Arguments:
    return _sglang_rotation(step) | _weights(step.model.head_size, step.model.head_size)


def _sglang_flat_norm(step: Step) -> Arguments:
    width, rotation = step.model.head_size, {"cos_sin_cache": step.cos_sin, "positions": step.positions}
    return _heads(step, "q", "k", flat=True) | _weights(width, width) | rotation | {"head_dim": width}


def _sglang_store(step: Step, **options: int) -> Arguments:
    return _heads(step, "", "k", "v", flat=True) | _sglang_caches(step) | {"indices": step.slots} | options


def _sglang_mla(step: Step, **options: int) -> Arguments:
    buffer = _mla_pages(step, RANK + ROPE)[0].view(-1, 1, RANK + ROPE)
    return _latents(step, "cache_k_nope", "cache_k_rope") | {"kv_buffer": buffer, "loc": step.slots} | options


@functools.lru_cache(maxsize=1)
def _doubled_planes(step: Step) -> list[Tensor]:
    return [plane[: step.tokens].repeat(1, 2) for plane in step.cos_sin.chunk(2, 1)]


def _megatron(step: Step, **widths: tuple[int, int]) -> Arguments:
    cos, sin = (plane[:, None, None] for plane in _doubled_planes(step))
    tensors = {name: random_bfloat16(step.tokens, 1, *shape) for name, shape in widths.items()}
    return tensors | {"cos": cos, "sin": sin, "emb_dim": ROPE}


def _megatron_q(step: Step) -> Arguments:
    return _megatron(step, t=(MLA_HEADS, NOPE + ROPE)) | {"qk_head_dim": NOPE}


def _megatron_kv(step: Step) -> Arguments:
    return _megatron(step, kv=(MLA_HEADS, 2 * NOPE), k_pos_emb=(1, ROPE)) | {"k_dim": NOPE, "v_dim": NOPE}


def _liger(step: Step) -> Arguments:
    model, (cos, sin) = step.model, _doubled_planes(step)
    q, k = (random_bfloat16(1, step.tokens, heads, model.head_size) for heads in (model.q_heads, model.kv_heads))
    return {"q": q.transpose(1, 2), "k": k.transpose(1, 2), "cos": cos[None], "sin": sin[None]}


_with = functools.partial
_flashinfer = _with(Adapter, flashinfer, "flashinfer")
_paged = _with(Adapter, flashinfer, "flashinfer", limit=1.15)
_vllm = _with(Adapter, vllm, "vllm._custom_ops")
_megatrons = _with(Adapter, megatron, "megatron.core.fusions.fused_mla_yarn_rope_apply", is_mla=True)
_WITH_POSITIONS = 1.6  # the limit of the calls that find positions, and check the bounds as they do
_BOTH_PASSES, _NO_SKIP = "forward + backward", "no reserved slot"


def _sglang(module: str, *rest: Any, **options: Any) -> Adapter:
    return Adapter(sglang, f"sglang.kernels.ops.{module}", *rest, **options)


ADAPTERS = [
    _paged("append_paged_kv_cache", _append),
    _paged("append_paged_kv_cache", _with(_append, dtype=E4M3), "fp8"),
    _paged("append_paged_mla_kv_cache", _append_mla, is_mla=True),
    _paged("rope_quantize_fp8_append_paged_kv_cache", _fp8_append),
    _paged("rope_quantize_fp8_append_paged_kv_cache", _fp8_append, "MLA", is_mla=True),
    _paged("rope_quantize_fp8_append_paged_kv_cache", _with(_fp8_append, enable_pdl=True), "PDL"),
    _paged("rope_quantize_fp8_append_paged_kv_cache", _with(_fp8_append, enable_pdl=True), "MLA, PDL", is_mla=True),
    _paged("nvfp4_quantize_append_paged_kv_cache_with_slot_mapping", _nvfp4),
    _paged("fp8_token_head_quantize_append_paged_kv_cache_with_slot_mapping", _fp8_by_head),
    _flashinfer("get_batch_indices_positions", _batch_indices, limit=_WITH_POSITIONS),
    *(_flashinfer(f"apply_rope_with_cos_sin_cache{end}", _flat_rotation) for end in ("", "_inplace")),
    *(
        _flashinfer(f"apply{llama}_rope{form}{end}", _with(_without_table, places=places), limit=limit)
        for llama in ("", "_llama31")
        for form, places, limit in (("_pos_ids", ("pos_ids",), None), ("", ("indptr", "offsets"), _WITH_POSITIONS))
        for end in ("", "_inplace")
    ),
    _flashinfer("rope_quantize_fp8", _fp8_parts),
    _flashinfer("mla_rope_quantize_fp8", _fp8_parts, is_mla=True),
    _flashinfer("fused_qk_rmsnorm_rope", _video),
    _vllm("rotary_embedding_out", _vllm_rotation_out),
    _vllm("fused_qk_norm_rope", _vllm_norm),
    _vllm("fused_qknorm_rope_cache", _vllm_norm_store),
    _vllm("reshape_and_cache_flash", _with(_vllm_store, kv_cache_dtype="auto")),
    _vllm("reshape_and_cache_flash", _with(_vllm_store, kv_cache_dtype="fp8"), "fp8"),
    _vllm("concat_and_cache_mla", _vllm_mla, is_mla=True),
    _vllm("concat_and_cache_mla", _with(_vllm_mla, kv_cache_dtype="fp8_ds_mla"), "fp8_ds_mla", is_mla=True),
    _vllm("concat_and_cache_mla_rope_fused", _vllm_mla_rope, is_mla=True),
    _sglang("attention.rope", "rotary_embedding", _with(_flat_rotation, in_bf16=True)),
    _sglang("attention.rope", "apply_rope_inplace", _sglang_rotation),
    _sglang("attention.rope", "apply_rope_inplace_with_kvcache", _sglang_append),
    _sglang("attention.rope", "apply_rope_with_cos_sin_cache_inplace", _sglang_rotation),
    _sglang("attention.qk_norm_rope", "qk_norm_rope", _sglang_flat_norm),
    _sglang("diffusion", "fused_inplace_qknorm_rope", _sglang_norm),
    _sglang("kvcache.kvcache", "store_cache", _sglang_store),
    _sglang("kvcache.kvcache", "store_cache", _with(_sglang_store, reserved_skip_index=-1), _NO_SKIP),
    _sglang("kvcache.set_mla_kv_buffer", "set_mla_kv_buffer", _sglang_mla, is_mla=True),
    _sglang(
        "kvcache.set_mla_kv_buffer",
        "set_mla_kv_buffer",
        _with(_sglang_mla, reserved_skip_index=-1),
        _NO_SKIP,
        is_mla=True,
    ),
    _megatrons("fused_apply_mla_rope_for_q", _megatron_q, _BOTH_PASSES, learned=("t",)),
    _megatrons("fused_apply_mla_rope_for_kv", _megatron_kv, _BOTH_PASSES, learned=("kv", "k_pos_emb")),
    Adapter(liger, "liger_kernel.transformers.rope", "liger_rotary_pos_emb", _liger, _BOTH_PASSES, learned=("q", "k")),
]
