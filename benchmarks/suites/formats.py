"""Stores to quantised caches against the peers' own kernels, and reading and shifting against the memory floor."""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import rope_dispatch as rd

from .. import timing
from ..bench import Bench
from ..contestants import FLASHINFER, FLOOR, OURS, VLLM, rotated
from ..verify import compare
from ..workloads import PAGE_SIZE, Model, Step, random_bfloat16

TOKENS = [1, 32, 256, 2048, 16384]
MLA_HEADS, RANK, ROPE, SHIFTED_LAYERS, SHIFT = 128, 512, 64, 8, -37
E4M3, FP4 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2
# The largest relative error of a head of normal values.
_ERRORS = {torch.bfloat16: 0.008, torch.int8: 0.02, E4M3: 0.06, FP4: 0.25}
_DITHER = 1.4  # a shift sometimes rounds to the farther code


class ReadFormat(NamedTuple):
    dtype: torch.dtype
    error: float  # a fixed scale must leave room for 6 deviations
    scales_dtype: torch.dtype | None = None  # if they are dynamic
    group: int | None = None  # the channels that share a scale, if not a whole head
    rotating_share: float = 1.0


_READ_FORMATS = {
    "bf16": ReadFormat(torch.bfloat16, _ERRORS[torch.bfloat16]),
    "e4m3": ReadFormat(E4M3, _ERRORS[E4M3]),
    "e4m3, half of each head rotating": ReadFormat(E4M3, _ERRORS[E4M3], rotating_share=0.5),
    "e4m3fnuz": ReadFormat(torch.float8_e4m3fnuz, _ERRORS[E4M3]),
    "e5m2": ReadFormat(torch.float8_e5m2, 2 * _ERRORS[E4M3]),
    "int8": ReadFormat(torch.int8, 1.5 * _ERRORS[torch.int8]),
    "e4m3 by head": ReadFormat(E4M3, _ERRORS[E4M3], torch.float32),
    "int8 by head": ReadFormat(torch.int8, _ERRORS[torch.int8], torch.float32),
    "MXFP8": ReadFormat(E4M3, _ERRORS[E4M3], torch.float8_e8m0fnu, group=32),
    "NVFP4": ReadFormat(FP4, _ERRORS[FP4], E4M3, group=16),
}


class Store(NamedTuple):
    """One layer's buffers, and each contestant's call on them."""

    calls: dict[str, timing.Step]
    check: Callable[[str], None]


def _bytes(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.uint8, device="cuda")


def _peer(module: str, name: str, *arguments: Any, **options: Any) -> timing.Step:
    return lambda: getattr(importlib.import_module(module), name)(*arguments, **options)


def _compare(name: str, results: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype) -> None:
    compare(name, results, [exact.double() for exact in expected], _ERRORS[dtype])


def _check_cache(
    cache: rd.KVCache | rd.MLACache, slots: Tensor, new: Sequence[Tensor], dtype: torch.dtype, name: str
) -> None:
    with rd.use_backend("torch"):
        _compare(name, cache.gather(slots, dtype=torch.float32), new, dtype)


def _kv_store(step: Step, backend: str, cache: rd.KVCache, peer: Callable[..., timing.Step]) -> Store:
    k, v = (random_bfloat16(step.tokens, step.model.kv_heads, step.model.head_size) for _ in "kv")
    ours = functools.partial(rd.append_kv, k, v, cache, step.slots, backend=backend)
    check = functools.partial(_check_cache, cache, step.slots, (k, v), cache.k.dtype)
    return Store({OURS: ours, FLASHINFER: peer(k, v, step.slots)}, check)


def _nvfp4(step: Step, backend: str) -> Store:
    shape, width = (step.pages, PAGE_SIZE, step.model.kv_heads), step.model.head_size
    codes = tuple(_bytes(*shape, width // 2) for _ in "kv")
    scales, factor = tuple(_bytes(*shape, width // 16).view(E4M3) for _ in "kv"), torch.tensor(0.01, device="cuda")
    k_scale, v_scale = (rd.DynamicScales(part, global_scale=factor) for part in scales)
    cache = rd.KVCache(codes[0].view(FP4), codes[1].view(FP4), layout="nhd", k_scale=k_scale, v_scale=v_scale)
    name = "nvfp4_quantize_append_paged_kv_cache_with_slot_mapping"
    return _kv_store(
        step, backend, cache, lambda *new: _peer("flashinfer.page", name, *new, codes, scales, factor, factor)
    )


def _fp8_by_head(step: Step, backend: str) -> Store:
    """In FlashInfer's rows: the codes, the scale, and 12 spare bytes."""
    width = step.model.head_size
    rows = tuple(_bytes(step.pages, PAGE_SIZE, step.model.kv_heads, width + 16) for _ in "kv")
    k, v = (row[..., :width].view(E4M3) for row in rows)
    k_scale, v_scale = (rd.DynamicScales(row[..., width : width + 4].view(torch.float32)) for row in rows)
    name = "fp8_token_head_quantize_append_paged_kv_cache_with_slot_mapping"
    scales = k_scale.scales[..., 0], v_scale.scales[..., 0]
    cache = rd.KVCache(k, v, layout="nhd", k_scale=k_scale, v_scale=v_scale)
    return _kv_store(step, backend, cache, lambda *new: _peer("flashinfer.page", name, *new, rows, scales))


def _packed_mla(step: Step, backend: str) -> Store:
    buffer, new = _bytes(step.pages, PAGE_SIZE, 656), [random_bfloat16(step.tokens, width) for width in (RANK, ROPE)]
    cache, unused_scale = rd.MLACache.from_packed(buffer, "fp8_ds_mla"), torch.ones(1, device="cuda")
    ours = functools.partial(rd.append_mla, new[0], new[1], cache, step.slots, backend=backend)
    theirs = _peer("vllm._custom_ops", "concat_and_cache_mla", *new, buffer, step.slots, "fp8_ds_mla", unused_scale)
    return Store({OURS: ours, VLLM: theirs}, functools.partial(_check_cache, cache, step.slots, new, E4M3))


def _mla_decoding(step: Step, backend: str) -> Store:
    q_nope, q = (random_bfloat16(step.tokens, MLA_HEADS, width) for width in (RANK, ROPE))
    latent, k_pe = (random_bfloat16(step.tokens, width) for width in (RANK, ROPE))
    q_out = _bytes(step.tokens, MLA_HEADS, RANK + ROPE).view(E4M3)
    cache = rd.MLACache(*(_bytes(step.pages, PAGE_SIZE, width).view(E4M3) for width in (RANK, ROPE)))
    options: dict[str, Any] = {"q": q, "q_nope": q_nope, "q_out": q_out, "return_k": False, "backend": backend}
    ours = functools.partial(rd.append_mla, latent, k_pe, cache, step.slots, step.table, step.positions, **options)

    paging = step.page_table()
    tensors = q, k_pe, q_nope, latent, None, step.cos_sin, step.positions.int(), (cache.latent, cache.rope)
    options = {"q_nope_out": q_out[..., :RANK], "q_rope_out": q_out[..., RANK:], "page_size": PAGE_SIZE}
    options |= {"is_neox": step.model.style == "half", "enable_pdl": True}
    theirs = _peer("flashinfer.rope", "rope_quantize_fp8_append_paged_kv_cache", *tensors, *paging, **options)

    def check(name: str) -> None:
        cos, sin = step.cos_sin[step.positions, None].chunk(2, dim=-1)
        q_pe, keys = (rotated(heads.float(), cos, sin, step.model.style) for heads in (q, k_pe[:, None]))
        _compare(name, q_out.split([RANK, ROPE], dim=2), (q_nope, q_pe), E4M3)
        _check_cache(cache, step.slots, (latent, keys[:, 0]), E4M3, name)

    return Store({OURS: ours, FLASHINFER: theirs}, check)


def formats(bench: Bench) -> None:
    mla, columns = Model(MLA_HEADS, 1, ROPE, "interleaved"), dict[str, dict[str, float]]()
    heads = 2 * bench.model.kv_heads * bench.model.head_size
    for work, make, model, channels, limit in (
        ("NVFP4", _nvfp4, bench.model, heads, 0.8),
        ("fp8 by token and head", _fp8_by_head, bench.model, heads, 1),
        ("fp8_ds_mla", _packed_mla, mla, RANK + ROPE, 1),
        ("MLA decoding with fp8 q", _mla_decoding, mla, (MLA_HEADS + 1) * (RANK + ROPE), 1),
    ):
        ratios = []
        for tokens in TOKENS:
            new_store = functools.partial(make, Step(model, tokens), bench.backend)

            def verify(name: str, _: object, new_store: Callable[[], Store] = new_store) -> None:
                (store := new_store()).calls[name]()
                store.check(name)

            layers = [new_store() for _ in range(timing.layer_count(3 * tokens * channels))]
            names = bench.verified(layers[0].calls, verify)
            times = timing.graph_microseconds({name: [layer.calls[name] for layer in layers] for name in names})
            columns.setdefault(str(tokens), {}).update({f"{work}: {name}": time for name, time in times.items()})
            ratios += [times[OURS] / time for name, time in times.items() if name != OURS]
        if ratios:
            bench.report.target(f"{work}, over the peer, worst of {len(ratios)} token counts", max(ratios), limit)
    bench.report.table("stores to quantised caches, GPU µs by token count", columns)


def _filled_cache(step: Step, form: ReadFormat) -> tuple[rd.KVCache, tuple[Tensor, Tensor]]:
    """A cache and the tokens that it holds."""
    shape, width = (step.pages, PAGE_SIZE, step.model.kv_heads), step.model.head_size
    elements = width // 2 if form.dtype == FP4 else width
    k, v = (torch.empty(*shape, elements, dtype=form.dtype, device="cuda") for _ in "kv")

    def scale() -> Tensor | rd.DynamicScales | None:
        fixed = torch.tensor(0.052, device="cuda") if form.dtype.itemsize == 1 else None
        if form.scales_dtype is None:
            return fixed
        scales = torch.empty(*shape, width // (form.group or width), dtype=form.scales_dtype, device="cuda")
        return rd.DynamicScales(scales, global_scale=fixed if form.scales_dtype == E4M3 else None)

    cache = rd.KVCache(k, v, layout="nhd", k_scale=scale(), v_scale=scale())
    new = random_bfloat16(2, step.tokens, step.model.kv_heads, width)
    rd.append_kv(new[0], new[1], cache, step.slots, backend="torch")
    return cache, (new[0], new[1])


def _shifted(step: Step, keys: Tensor) -> Tensor:
    (cos, sin), width = step.cos_sin[abs(SHIFT)].chunk(2), step.table.rotary_dim
    return torch.cat([rotated(keys[..., :width], cos, -sin, step.model.style), keys[..., width:]], dim=-1)


def verify_shift(
    shift: timing.Step, step: Step, caches: Sequence[rd.KVCache], tokens: Sequence[tuple[Tensor, Tensor]], form: str
) -> None:
    """Judges the store's rounding and the shift's apart: among a million heads, their sum can pass for a fault."""
    name, error = f"{OURS}, in {form},", _READ_FORMATS[form].error
    stored_keys = [cache.gather(step.slots)[0] for cache in caches]
    shift()
    for cache, stored, (k, v) in zip(caches, stored_keys, tokens, strict=True):
        keys, values = cache.gather(step.slots)
        compare(name, [stored, values], [k.double(), v.double()], error)
        compare(name, [keys], [_shifted(step, stored.double())], _DITHER * error)


def reading(bench: Bench) -> None:
    model, columns = bench.model, dict[str, dict[str, float]]()
    for name, form in _READ_FORMATS.items():
        if model.head_size % (form.group or 1):
            continue
        step = Step(dataclasses.replace(model, rotary_dim=int(model.head_size * form.rotating_share)), TOKENS[-1])
        caches, tokens = zip(*(_filled_cache(step, form) for _ in range(SHIFTED_LAYERS)), strict=True)
        with rd.use_backend(bench.backend):
            shift = functools.partial(rd.move_tokens, caches, step.slots, table=step.table, shift=SHIFT)
            verify_shift(shift, step, caches, tokens, name)
            gathers = [functools.partial(cache.gather, step.slots) for cache in caches]
            times = timing.graph_microseconds({"gather": gathers, f"shift over {SHIFTED_LAYERS} layers": [shift] * 2})
        key_bytes = step.tokens * caches[0].k[0, 0].nbytes
        sizes = 2 * (key_bytes + tokens[0][0].nbytes), 2 * SHIFTED_LAYERS * key_bytes * form.rotating_share
        shift_limit = 2.5 if bench.backend == "triton" else 1.8 if form.dtype.itemsize == 1 else 1.2
        for (work, time), size, limit in zip(times.items(), sizes, (1.15, shift_limit), strict=True):
            row, floor = f"{work}, {name}", size / bench.bandwidth
            for column, value in (("GPU µs", time), (FLOOR, floor), ("over the floor", time / floor)):
                columns.setdefault(column, {})[row] = value
            bench.report.target(f"{row}, over the floor", time / floor, limit)
    bench.report.table(f"{TOKENS[-1]} scattered tokens", columns)
