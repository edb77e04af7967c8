"""Under torch.compile: patched models against the same without the patch, and calls in place against eager ones."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import rope_dispatch as rd

from .. import timing
from ..bench import Bench
from ..model_contestants import (
    CEILING,
    LLAMA,
    PATCHED,
    QWEN3,
    STOCK,
    Contestant,
    Target,
    language_ceiling,
    language_model,
    patched,
    ratios,
)
from ..workloads import Layer, Step
from . import diffusion, model_training
from .model_training import FOUR_LAYERS, GEMMA3, OLMO2, SHORT_QWEN3

DEVICE = "cuda"
NO_SLOWER = Target(STOCK, 1 / 0.99)
TRAINED: dict[str, tuple[dict[str, Any], Target]] = {
    "Qwen3-0.6B": (SHORT_QWEN3, Target(CEILING, 1.04)),
    "Llama-3.2-1B": (LLAMA | FOUR_LAYERS, NO_SLOWER),
    "Gemma 3": (GEMMA3 | FOUR_LAYERS, NO_SLOWER),
    "OLMo 2": (OLMO2 | FOUR_LAYERS, NO_SLOWER),
}
DENOISERS = {
    "Qwen-Image, 4 blocks": (diffusion.qwen_image, "pos_embed", Target(STOCK, 1 / 1.04)),
    "Flux, 2 double and 4 single blocks": (diffusion.flux, "pos_embed", NO_SLOWER),
    "Wan 1.3B, 4 blocks": (diffusion.wan, "rope", NO_SLOWER),
}
DECODED, CACHED_TOKENS = QWEN3, 256
WRITTEN_TOKENS, MOST_OVER_EAGER = 2048, 1.15


def compiled_training(bench: Bench) -> None:
    """The whole model is one graph."""
    for title, (sizes, target) in TRAINED.items():
        torch.compiler.reset()
        model = language_model(sizes, DEVICE).train()
        ids = torch.randint(sizes["vocab_size"], (model_training.BATCH, model_training.SEQUENCE), device=DEVICE)
        contestants = {STOCK: Contestant(model), PATCHED: patched(model, bench.backend)}
        if target.over == CEILING:
            contestants[CEILING] = language_ceiling(model)
        steps = {name: model_training.step_of(ids, _compiled(contestant)) for name, contestant in contestants.items()}
        _compare(bench, f"compiled training step, 4 layers of {title}", steps, target)


def compiled_diffusion(bench: Bench) -> None:
    """Each block is compiled by itself, as diffusers advises."""
    for title, (make, rotary, target) in DENOISERS.items():
        torch.compiler.reset()
        contestants, inputs = diffusion.contestants_of(make, rotary, bench.backend)
        for contestant in contestants.values():
            contestant.model.compile_repeated_blocks(fullgraph=True)
        steps = {name: functools.partial(diffusion.denoise, inputs, it) for name, it in contestants.items()}
        _compare(bench, f"compiled {title}", steps, target)


def compiled_decoding(bench: Bench) -> None:
    """One token with a static cache, in a CUDA graph."""
    torch.compiler.reset()
    model, token = language_model(DECODED, DEVICE), torch.ones(1, 1, dtype=torch.long, device=DEVICE)

    def step_of(contestant: Contestant) -> timing.Step:
        cache = importlib.import_module("transformers").StaticCache(model.config, max_cache_len=CACHED_TOKENS)
        forward: Any = torch.compile(contestant.model.forward, fullgraph=True, mode="reduce-overhead")

        @torch.no_grad()
        def step(forward: Any = forward) -> tuple[Tensor]:
            with contestant.setting():
                return (forward(token, past_key_values=cache).logits.clone(),)

        step(contestant.model)  # allocates the cache
        return step

    steps = {STOCK: step_of(Contestant(model)), PATCHED: step_of(patched(model, bench.backend))}
    _compare(bench, "compiled decoding step, Qwen3-0.6B", steps, NO_SLOWER, calls=8)


def compiled_writes(bench: Bench) -> None:
    """GPU time of calls that write the caller's tensors. q and k are views of one tensor."""
    model, step = bench.model, Step(bench.model, WRITTEN_TOKENS)
    options: dict[str, Any] = {"table": step.table, "positions": step.positions, "backend": bench.backend}

    def in_place(q: Tensor, k: Tensor) -> None:
        rd.rotary_embedding(q, k, inplace=True, **options)

    def split_inside(qkv: Tensor) -> None:
        in_place(*qkv.split([model.q_heads, model.kv_heads, model.kv_heads], dim=1)[:2])

    def to_outputs(q: Tensor, k: Tensor, q_out: Tensor, k_out: Tensor) -> None:
        rd.rotary_embedding(q, k, q_out=q_out, k_out=k_out, **options)

    calls: dict[str, tuple[Any, Callable[[Layer], tuple[Tensor, ...]]]] = {
        "in place, given q and k": (in_place, lambda layer: (layer.q, layer.k)),
        "in place, given qkv": (split_inside, lambda layer: (layer.qkv,)),
        "to q_out and k_out": (to_outputs, lambda layer: (layer.q, layer.k, layer.q.clone(), layer.k.clone())),
    }
    layers, steps = [Layer(step) for _ in range(timing.layer_count(step.bytes_moved(0)))], {}
    for title, (eager, arguments_of) in calls.items():
        fast = torch.compile(eager, fullgraph=True)
        given = [arguments_of(layer) for layer in layers]
        layers[1].qkv.copy_(layers[0].qkv)
        eager(*given[0]), fast(*given[1])
        if not all(map(torch.equal, given[0], given[1])):
            raise SystemExit(f"{title}: the compiled call gives other results")
        for way, function in (("eager", eager), ("compiled", fast)):
            steps[f"{title}, {way}"] = [functools.partial(function, *arguments) for arguments in given]
    times = timing.graph_microseconds(steps)
    columns = {way: {title: times[f"{title}, {way}"] for title in calls} for way in ("eager", "compiled")}
    bench.report.table(f"`rotary_embedding`, {WRITTEN_TOKENS} tokens, GPU µs", columns)
    for title in calls:
        ratio = columns["compiled"][title] / columns["eager"][title]
        bench.report.target(f"{title}, compiled over eager", ratio, MOST_OVER_EAGER)


def _compiled(contestant: Contestant) -> Contestant:
    return contestant._replace(model=torch.compile(contestant.model, fullgraph=True))


def _compare(bench: Bench, title: str, steps: dict[str, Any], target: Target, calls: int = 4) -> None:
    results = {name: step() for name, step in steps.items()}
    for ours, theirs in zip(results[PATCHED], results[STOCK], strict=True):
        if not (ours - theirs).norm() <= 0.03 * theirs.norm():
            raise SystemExit(f"{PATCHED} gives wrong results under torch.compile")
    for step in 2 * list(steps.values()):  # a CUDA graph is captured at a later call
        step()
    times = timing.eager_microseconds(steps, calls=calls, waits=True)
    bench.report.table(title, {"ms": {name: time / 1e3 for name, time in times.items()}} | ratios(times))
    target.check(bench.report, title, times)
