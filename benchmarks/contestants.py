"""Each library's way to do each job.

A contestant takes a layer, does any set-up that an engine would do once, and returns an `Entry`.
It raises ImportError if its library is absent.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import rope_dispatch as rd

from .workloads import PAGE_SIZE, Layer

OURS = "rope_dispatch"
OTHER_JOB = "FlashInfer (fp8)"  # shown, but no target: it moves 30% fewer bytes
_SGLANG = "sglang.kernels.ops.attention.rope"


class Entry(NamedTuple):
    run: Callable[[], Any]
    # Where the results are after a run, if not in the layer's own tensors.
    results: Sequence[Tensor] | None = None


def rotated(x: Tensor, cos: Tensor, sin: Tensor, style: str) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, cos.dtype))
    a, b = wide.chunk(2, dim=-1) if style == "half" else (wide[..., 0::2], wide[..., 1::2])
    pair = a * cos - b * sin, a * sin + b * cos
    return (torch.stack(pair, dim=-1).flatten(-2) if style == "interleaved" else torch.cat(pair, dim=-1)).to(x.dtype)


def plain_rotate(q: Tensor, k: Tensor, cos_sin: Tensor, positions: Tensor, style: str) -> None:
    cos, sin = cos_sin[positions].unsqueeze(1).chunk(2, dim=-1)
    q.copy_(rotated(q, cos, sin, style))
    k.copy_(rotated(k, cos, sin, style))


def plain_append(v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, q: Tensor, k: Tensor, *rest: Any) -> None:
    plain_rotate(q, k, *rest)
    k_cache[slots], v_cache[slots] = k, v


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch._dynamo.config.recompile_limit = 256  # one graph for each size: its best case
    return torch.compile(function, fullgraph=True, dynamic=False)


def _ours_rotate(layer: Layer, backend: str) -> Entry:
    q, k, table, positions = layer.q, layer.k, layer.step.table, layer.step.positions
    return Entry(lambda: rd.rotary_embedding(q, k, table, positions, inplace=True, backend=backend))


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


@functools.lru_cache(maxsize=1)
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
    return Entry(lambda: rd.append_kv(k, v, cache, slots, table, positions, q=q, inplace=True, backend=backend))


def _sglang_append(layer: Layer) -> Entry:
    append, step = importlib.import_module(_SGLANG).apply_rope_inplace_with_kvcache, layer.step
    caches = (cache.flatten(0, 1).flatten(1) for cache in (layer.cache.k, layer.cache.v))
    arguments = layer.q, layer.k, layer.v, *caches, step.cos_sin, step.positions, step.slots
    neox = step.model.style == "half"
    return Entry(lambda: append(*arguments, is_neox=neox))


def _flashinfer_append(layer: Layer) -> Entry:
    """Its only fused store is to fp8, and quantises q too: a different job, with fewer bytes to move."""
    append, step = importlib.import_module("flashinfer.rope").rope_quantize_fp8_append_paged_kv_cache, layer.step
    q_out, k_cache, v_cache = (x.to(torch.float8_e4m3fn) for x in (layer.q, layer.cache.k, layer.cache.v))
    # One sequence that owns every page in order, so that a cache position is a slot.
    pages = torch.arange(step.pages, dtype=torch.int32, device="cuda")
    paging = pages, pages.new_tensor([0, step.pages]), pages.new_zeros(step.tokens), step.slots.int()
    tensors = layer.q, layer.k, layer.q[..., :0], layer.k[..., :0], layer.v, step.cos_sin, step.positions.int()
    options = {"is_neox": step.model.style == "half", "page_size": PAGE_SIZE, "enable_pdl": True}
    outputs = {"q_rope_out": q_out, "q_nope_out": q_out[..., :0]}
    return Entry(lambda: append(*tensors, (k_cache, v_cache), *paging, **options, **outputs), (q_out, k_cache, v_cache))


def _storing(layer: Layer) -> tuple[Any, ...]:
    caches = layer.cache.k.flatten(0, 1), layer.cache.v.flatten(0, 1)
    return layer.v, *caches, layer.step.slots, *_rotation(layer)


def _in_pytorch(function: Callable[..., Any], arguments: Callable[[Any], tuple[Any, ...]]) -> dict[str, Any]:
    return {
        "torch.compile": lambda layer: Entry(functools.partial(compiled(function), *arguments(layer))),
        "eager PyTorch": lambda layer: Entry(functools.partial(function, *arguments(layer))),
    }


def for_rotary_embedding(backend: str) -> dict[str, Callable[[Layer], Entry]]:
    return {
        OURS: functools.partial(_ours_rotate, backend=backend),
        "SGLang": _sglang_rotate,
        "FlashInfer": _flashinfer_rotate,
        "vLLM": _vllm_rotate,
        **_in_pytorch(plain_rotate, _rotation),
    }


def for_append_kv(backend: str) -> dict[str, Callable[[Layer], Entry]]:
    return {
        OURS: functools.partial(_ours_append, backend=backend),
        "SGLang": _sglang_append,
        OTHER_JOB: _flashinfer_append,
        **_in_pytorch(plain_append, _storing),
    }
