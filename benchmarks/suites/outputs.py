"""GPU time of quantised outputs against the memory floor, and of a Hadamard table against a plain one."""

import functools
from typing import Any

import torch
from torch import Tensor

import rope_dispatch as rd

from .. import timing
from ..bench import Bench
from ..contestants import FLOOR, OURS, normalized, rotated
from ..verify import compare
from ..workloads import PAGE_SIZE, Layer, Step

E4M3 = torch.float8_e4m3fn
_ERRORS = {E4M3: 0.06, torch.int8: 0.02}  # the largest relative error of a head of normal values


def _with_scales(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Tensor, rd.DynamicScales]:
    return torch.empty(shape, dtype=dtype, device="cuda"), rd.DynamicScales(torch.empty(*shape[:-1], 1, device="cuda"))


def _rotated(step: Step, heads: Tensor) -> Tensor:
    cos, sin = step.cos_sin[step.positions, None].chunk(2, dim=-1)
    return rotated(heads, cos, sin, step.model.style)


def _fp8_outputs(layer: Layer, backend: str, is_checked: bool) -> timing.Step:
    step, sources = layer.step, (layer.q, layer.k)
    (q_out, q_scale), (k_out, k_scale) = outputs = [_with_scales(source.shape, E4M3) for source in sources]
    options: dict[str, Any] = {"q_out": q_out, "k_out": k_out, "q_scale": q_scale, "k_scale": k_scale}
    options |= {"q_norm": layer.norms[0], "k_norm": layer.norms[1], "backend": backend}
    call = functools.partial(rd.rotary_embedding, *sources, step.table, step.positions, **options)
    if is_checked:
        call()
        expected = [
            _rotated(step, normalized(own, norm.weight)) for own, norm in zip(sources, layer.norms, strict=True)
        ]
        compare(OURS, [codes.float() * scale.scales for codes, scale in outputs], expected, _ERRORS[E4M3])
    return call


def _int8_append(layer: Layer, backend: str, size: int, has_q: bool, is_checked: bool) -> timing.Step:
    step, shape = layer.step, (layer.step.pages, PAGE_SIZE, *layer.k.shape[1:])
    (k, k_scale), (v, v_scale) = (_with_scales(shape, torch.int8) for _ in "kv")
    cache = rd.KVCache(k, v, layout="nhd", k_scale=k_scale, v_scale=v_scale)
    tensors = (
        layer.k,
        layer.v,
        cache,
        step.slots,
        step.table.with_hadamard(size) if size else step.table,
        step.positions,
    )
    options: dict[str, Any] = {"q": layer.q, "inplace": True} if has_q else {"return_k": False}
    call = functools.partial(rd.append_kv, *tensors, **options, backend=backend)
    if is_checked:
        matrix = torch.ones(1, 1, dtype=torch.float64, device="cuda")
        while len(matrix) < size:
            matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]) / 2**0.5, matrix)
        keys = (_rotated(step, layer.k.double()).unflatten(2, (-1, len(matrix))) @ matrix).flatten(2)
        call()
        compare(OURS, cache.gather(step.slots, dtype=torch.float32), [keys, layer.v.double()], _ERRORS[torch.int8])
    return call


def outputs(bench: Bench) -> None:
    model, columns = bench.model, {}
    size = min(model.head_size & -model.head_size, 256)
    fp8, appends = "norm + rotation + fp8 q and k, a scale for each head", ("int8 append", "int8 append with q")
    for tokens in bench.tokens:
        step = Step(model, tokens)
        moved = tokens * ((model.q_heads + model.kv_heads) * (3 * model.head_size + 4) + 4 * model.head_size)
        layers = [Layer(step) for _ in range(timing.layer_count(moved))]
        makers = {fp8: functools.partial(_fp8_outputs, backend=bench.backend)}
        for work, has_q in zip(appends, (False, True), strict=True):
            for name, own in ((work, 0), (f"{work}, Hadamard table of {size}", size)):
                makers[name] = functools.partial(_int8_append, backend=bench.backend, size=own, has_q=has_q)
        steps = {name: [make(it, is_checked=it is layers[0]) for it in layers] for name, make in makers.items()}
        times = columns[str(tokens)] = timing.graph_microseconds(steps) | {f"{FLOOR} of fp8": moved / bench.bandwidth}
        if tokens >= 16384:
            bench.report.target(f"{fp8}, over the floor", times[fp8] / times[f"{FLOOR} of fp8"], 1.25)
            for work in appends:
                name = f"{work}, Hadamard table of {size}"
                bench.report.target(f"{name}, over a plain table", times[name] / times[work], 1.2)
    bench.report.table("quantised outputs and Hadamard tables, GPU µs by token count", columns)
