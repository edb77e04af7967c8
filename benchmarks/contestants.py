"""Each library's way to do each job.

A contestant takes a layer, does any set-up that an engine would do once, and returns an `Entry`.
It raises ImportError if its library is absent.
"""

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import rope_dispatch as rd

from .workloads import FP8_SCALE, NORM_EPS, PAGE_SIZE, Layer

OURS, EAGER, FLOOR = "rope_dispatch", "eager PyTorch", "copy-bandwidth floor"
SGLANG, FLASHINFER, VLLM = "SGLang", "FlashInfer", "vLLM"
_SGLANG = "sglang.kernels.ops.attention.rope"


class Entry(NamedTuple):
    run: Callable[[], Any]
    caches: Sequence[Tensor] = ()  # those that it writes
    q: Tensor | None = None  # where q goes, if not over itself
    cache_scale: float = 1.0
    normed: bool = False
    by_axis: bool = False
    returns_q: bool = False  # as the first of `run`'s results


Contestants = dict[str, Callable[[Layer], Entry]]


def normalized(x: Tensor, weight: Tensor | None) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return wide * (wide.square().mean(-1, keepdim=True) + NORM_EPS).rsqrt() * (1 if weight is None else weight)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, style: str) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, cos.dtype))
    a, b = wide.chunk(2, dim=-1) if style == "half" else (wide[..., 0::2], wide[..., 1::2])
    pair = a * cos - b * sin, a * sin + b * cos
    return (torch.stack(pair, dim=-1).flatten(-2) if style == "interleaved" else torch.cat(pair, dim=-1)).to(x.dtype)


def plain_rotate(q: Tensor, k: Tensor, cos_sin: Tensor, positions: Tensor, style: str) -> None:
    cos, sin = cos_sin[positions].unsqueeze(1).chunk(2, dim=-1)
    for heads in (q, k):
        channels = heads[..., : cos_sin.shape[1]]
        channels.copy_(rotated(channels, cos, sin, style))


def plain_append(v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, q: Tensor, k: Tensor, *rest: Any) -> None:
    plain_rotate(q, k, *rest)
    k_cache[slots], v_cache[slots] = k, v


def _plain_fused(qkv: Tensor, caches: list[Tensor], factors: list[Tensor], slots: Tensor, *rotation: Any) -> None:
    (cos_sin, positions, style), (q_weight, k_weight, k_scale, v_scale) = rotation, factors
    kv_heads = caches[0].shape[1]
    q, k, v = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    cos, sin = cos_sin[positions].unsqueeze(1).chunk(2, dim=-1)
    keys = rotated(normalized(k, k_weight), cos, sin, style)
    for cache, new in zip(caches, (keys / k_scale, v.float() / v_scale), strict=True):
        cache[slots] = new.clamp(-448, 448).to(cache.dtype)
    q.copy_(rotated(normalized(q, q_weight), cos, sin, style))
    k.copy_(keys)


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch._dynamo.config.recompile_limit = 256  # one graph for each size: its best case
    return torch.compile(function, fullgraph=True, dynamic=False)


def ours_rotate(layer: Layer, backend: str, normed: bool = False, computed: bool = False) -> Entry:
    step, (q_norm, k_norm) = layer.step, layer.norms if normed else (None, None)
    q, k, table, positions = layer.q, layer.k, step.computed_table if computed else step.table, step.positions
    if not normed:  # the host's time is measured on this call, so it is written as a user would
        return Entry(lambda: rd.rotary_embedding(q, k, table, positions, inplace=True, backend=backend))
    options: dict[str, Any] = {"q_norm": q_norm, "k_norm": k_norm, "inplace": True, "backend": backend}
    return Entry(lambda: rd.rotary_embedding(q, k, table, positions, **options), normed=True)


def _sglang_rotate(layer: Layer) -> Entry:
    rotate, neox = importlib.import_module(_SGLANG).apply_rope_inplace, layer.step.model.style == "half"
    q, k, cos_sin, positions = layer.q, layer.k, layer.step.cos_sin, layer.step.positions
    return Entry(lambda: rotate(q, k, cos_sin, positions, is_neox=neox))


def _flat_heads(rotate: Callable[..., None], layer: Layer, cos_sin: Tensor) -> Entry:
    q, k, positions = layer.q.flatten(1), layer.k.flatten(1), layer.step.positions
    head_size, neox = layer.step.model.head_size, layer.step.model.style == "half"
    return Entry(lambda: rotate(positions, q, k, head_size, cos_sin, neox))


def _flashinfer_rotate(layer: Layer) -> Entry:
    rotate = importlib.import_module("flashinfer.rope").apply_rope_with_cos_sin_cache_inplace
    return _flat_heads(rotate, layer, layer.step.cos_sin)


@functools.cache
def _in_bfloat16(table: Tensor) -> Tensor:
    return table.bfloat16()


def _vllm_rotate(layer: Layer) -> Entry:
    """SGLang's port of vLLM's kernel, with a table in the model's dtype as in vLLM."""
    return _flat_heads(importlib.import_module(_SGLANG).rotary_embedding, layer, _in_bfloat16(layer.step.cos_sin))


def _rotation(layer: Layer) -> tuple[Any, ...]:
    return layer.q, layer.k, layer.step.cos_sin, layer.step.positions, layer.step.model.style


def _ours_append(layer: Layer, backend: str) -> Entry:
    q, k, v, cache = layer.q, layer.k, layer.v, layer.cache
    slots, table, positions = layer.step.slots, layer.step.table, layer.step.positions
    return Entry(
        lambda: rd.append_kv(k, v, cache, slots, table, positions, q=q, inplace=True, backend=backend),
        (cache.k, cache.v),
    )


def _vllm_norm_rotate(layer: Layer) -> Entry:
    fused, model, step = importlib.import_module("vllm._custom_ops").fused_qk_norm_rope, layer.step.model, layer.step
    heads = model.q_heads, model.kv_heads, model.kv_heads, model.head_size
    rotation = _in_bfloat16(step.cos_sin), model.style == "half", step.positions
    arguments = layer.qkv.flatten(1), *heads, NORM_EPS, *(norm.weight for norm in layer.norms), *rotation
    return Entry(lambda: fused(*arguments), normed=True)


def vllm_norm_append(layer: Layer) -> Entry:
    """It returns new copies of q, k and v, so it has more bytes to move."""
    fused, step = importlib.import_module("vllm._custom_ops").fused_qknorm_rope_cache, layer.step
    if step.model.style != "half":
        raise NotImplementedError("its fused store pairs only the halves of a head")
    caches, weights = (layer.cache.k, layer.cache.v), (norm.weight for norm in layer.norms)
    sizes = step.model.q_heads, step.model.kv_heads, step.model.head_size, step.table.rotary_dim
    tensors = layer.qkv.flatten(1), *weights, _in_bfloat16(step.cos_sin), step.positions, step.slots, *caches
    return Entry(lambda: fused(*tensors, *sizes, NORM_EPS), caches, normed=True, returns_q=True)


def _sglang_norm_rotate(layer: Layer) -> Entry:
    fused, step = importlib.import_module("sglang.kernels.ops.diffusion").fused_inplace_qknorm_rope, layer.step
    arguments = layer.q, layer.k, *(norm.weight for norm in layer.norms), step.cos_sin, step.positions
    return Entry(lambda: fused(*arguments, is_neox=step.model.style == "half", eps=NORM_EPS), normed=True)


def ours_fused(
    layer: Layer, backend: str, fp8: bool = False, normed: bool = False, by_axis: bool = False, computed: bool = False
) -> Entry:
    step, cache = layer.step, layer.fp8_cache if fp8 else layer.cache
    rotation = step.by_axis if by_axis else (step.computed_table if computed else step.table, step.positions)
    arguments = layer.k, layer.v, cache, step.slots, *rotation
    q_norm, k_norm = layer.norms if normed else (None, None)
    options: dict[str, Any] = {"q": layer.q, "q_norm": q_norm, "k_norm": k_norm, "inplace": True, "backend": backend}
    scale = FP8_SCALE if fp8 else 1.0
    return Entry(lambda: rd.append_kv(*arguments, **options), (cache.k, cache.v), None, scale, normed, by_axis)


def compiled_fused(layer: Layer) -> Entry:
    step, cache = layer.step, layer.fp8_cache
    factors = [*(norm.weight for norm in layer.norms), cache.k_scale, cache.v_scale]
    caches = [cache.k.flatten(0, 1), cache.v.flatten(0, 1)]
    arguments = layer.qkv, caches, factors, step.slots, step.cos_sin, step.positions, step.model.style
    return Entry(lambda: compiled(_plain_fused)(*arguments), (cache.k, cache.v), None, FP8_SCALE, normed=True)


def sglang_append(layer: Layer) -> Entry:
    append, step = importlib.import_module(_SGLANG).apply_rope_inplace_with_kvcache, layer.step
    caches = (cache.flatten(0, 1).flatten(1) for cache in (layer.cache.k, layer.cache.v))
    arguments = layer.q, layer.k, layer.v, *caches, step.cos_sin, step.positions, step.slots
    neox = step.model.style == "half"
    return Entry(lambda: append(*arguments, is_neox=neox), (layer.cache.k, layer.cache.v))


def flashinfer_append(layer: Layer) -> Entry:
    """Its only fused store is to fp8, and quantises q too, so it has fewer bytes to move."""
    append, step = importlib.import_module("flashinfer.rope").rope_quantize_fp8_append_paged_kv_cache, layer.step
    q_out, k_cache, v_cache = (x.to(torch.float8_e4m3fn) for x in (layer.q, layer.cache.k, layer.cache.v))
    paging = step.page_table()
    tensors = layer.q, layer.k, layer.q[..., :0], layer.k[..., :0], layer.v, step.cos_sin, step.positions.int()
    options = {"is_neox": step.model.style == "half", "page_size": PAGE_SIZE, "enable_pdl": True}
    outputs = {"q_rope_out": q_out, "q_nope_out": q_out[..., :0]}
    return Entry(lambda: append(*tensors, (k_cache, v_cache), *paging, **options, **outputs), (k_cache, v_cache), q_out)


def _storing(layer: Layer) -> tuple[Any, ...]:
    caches = layer.cache.k.flatten(0, 1), layer.cache.v.flatten(0, 1)
    return layer.v, *caches, layer.step.slots, *_rotation(layer)


def _in_pytorch(function: Callable[..., Any], arguments: Callable[[Any], tuple[Any, ...]], stores: bool) -> Contestants:
    def entry(run: Callable[..., Any], layer: Layer) -> Entry:
        return Entry(functools.partial(run, *arguments(layer)), (layer.cache.k, layer.cache.v) if stores else ())

    return {
        "torch.compile": lambda layer: entry(compiled(function), layer),
        EAGER: lambda layer: entry(function, layer),
    }


def for_rotary_embedding(backend: str, in_pytorch: bool) -> Contestants:
    return {
        OURS: functools.partial(ours_rotate, backend=backend),
        SGLANG: _sglang_rotate,
        FLASHINFER: _flashinfer_rotate,
        VLLM: _vllm_rotate,
        **(_in_pytorch(plain_rotate, _rotation, stores=False) if in_pytorch else {}),
    }


def for_append_kv(backend: str, in_pytorch: bool) -> Contestants:
    return {
        OURS: functools.partial(_ours_append, backend=backend),
        SGLANG: sglang_append,
        **(_in_pytorch(plain_append, _storing, stores=True) if in_pytorch else {}),
    }


def for_norm_and_rotation(backend: str) -> Contestants:
    ours = functools.partial(ours_rotate, backend=backend, normed=True)
    return {OURS: ours, VLLM: _vllm_norm_rotate, SGLANG: _sglang_norm_rotate}


def over_best_peer(ours: float, times: Mapping[str, float]) -> float | None:
    peers = [time for name, time in times.items() if name not in (OURS, FLOOR)]
    return ours / min(peers) if peers else None
