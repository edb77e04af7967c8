"""A training step of transformers models, eager and compiled: the forward pass, the loss and the backward pass."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import timing
from ..bench import Bench
from ..model_contestants import (
    PATCHED,
    QWEN3,
    STOCK,
    Contestant,
    language_contestants,
    language_model,
    patched,
    verifier,
)

_GEMMA3 = QWEN3 | {
    "model_type": "gemma3_text",
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
}
# Each model's sizes, the speed-up to reach, and the share of the stock model's peak memory to stay under.
MODELS: dict[str, tuple[dict[str, Any], float, float]] = {
    "Qwen3-0.6B": (QWEN3, 1.65, 0.85),
    "Gemma 3": (_GEMMA3, 1.42, 1),
}
_OLMO2 = {
    "model_type": "olmo2",
    "num_hidden_layers": 8,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "vocab_size": 4096,
}
OLMO_MODELS: dict[str, tuple[dict[str, Any], float, float]] = {
    "OLMo 2 (hidden 2048, MLP 8192, 16 heads)": (_OLMO2, 1.35, 1),
}
COMPILED_MODEL = QWEN3 | {"num_hidden_layers": 4}
DEVICE = "cuda"
BATCH, SEQUENCE = 8, 2048
_NOISE = 1.01  # the same compiled graph, timed twice, differs by less than this


def model_training(bench: Bench) -> None:
    _compare_steps(bench, MODELS)


def olmo_training(bench: Bench) -> None:
    """OLMo's q and k norms span all the heads."""
    _compare_steps(bench, OLMO_MODELS)


def _compare_steps(bench: Bench, models: dict[str, tuple[dict[str, Any], float, float]]) -> None:
    for title, (sizes, speedup, memory) in models.items():
        model = language_model(sizes, DEVICE).train()
        ids = torch.randint(sizes["vocab_size"], (BATCH, SEQUENCE), device=DEVICE)
        verify = verifier(model, functools.partial(_logits_and_gradients, ids[:2, :256]))
        contestants = language_contestants(model, bench.backend, verify)
        steps = {name: functools.partial(_step, ids, it) for name, it in contestants.items()}
        weights = sum(weight.nbytes for weight in model.parameters())
        peaks = {name: (weights + timing.peak_bytes(step)) / 2**30 for name, step in steps.items()}
        times = timing.eager_microseconds(steps, calls=1, waits=True)
        bench.report.table(f"training step, {title}, {BATCH} x {SEQUENCE}", _columns(times) | {"peak GiB": peaks})
        bench.report.target(f"{title}, training, patched time over stock", times[PATCHED] / times[STOCK], 1 / speedup)
        bench.report.target(f"{title}, training, patched memory over stock", peaks[PATCHED] / peaks[STOCK], memory)


def compiled_models(bench: Bench) -> None:
    model = language_model(COMPILED_MODEL, DEVICE).train()
    ids = torch.randint(COMPILED_MODEL["vocab_size"], (BATCH, SEQUENCE), device=DEVICE)
    hidden = model.model.embed_tokens(ids).detach().requires_grad_()
    tables = model.model.rotary_emb(hidden, torch.arange(SEQUENCE, device=DEVICE)[None])
    contestants = {STOCK: Contestant(model), PATCHED: patched(model, bench.backend)}

    def layer_step(contestant: Contestant) -> Callable[[], tuple[Tensor, ...]]:
        layer: Any = torch.compile(contestant.model.model.layers[0], fullgraph=True)
        inputs = [hidden, *layer.parameters()]
        return lambda: torch.autograd.grad(layer(hidden, position_embeddings=tables), inputs, hidden)

    def model_step(contestant: Contestant) -> Callable[[], tuple[Tensor, ...]]:
        return functools.partial(_step, ids, contestant._replace(model=torch.compile(contestant.model)))

    for title, make in {"one layer": layer_step, f"{COMPILED_MODEL['num_hidden_layers']} layers": model_step}.items():
        steps = {name: make(it) for name, it in contestants.items()}
        for ours, theirs in zip(*(steps[name]() for name in (PATCHED, STOCK)), strict=True):
            if not (ours - theirs).norm() <= 0.02 * theirs.norm():
                raise SystemExit(f"{PATCHED} gives wrong gradients under torch.compile")
        times = timing.eager_microseconds(steps, calls=10, waits=True)
        bench.report.table(f"compiled training step, {title} of Qwen3-0.6B", _columns(times))
        bench.report.target(f"{title}, compiled, patched time over stock", times[PATCHED] / times[STOCK], _NOISE)


def _columns(times: dict[str, float]) -> dict[str, dict[str, float]]:
    return {
        "ms": {name: time / 1e3 for name, time in times.items()},
        "speed-up": {name: times[STOCK] / time for name, time in times.items()},
    }


def _step(ids: Tensor, contestant: Contestant) -> tuple[Tensor, ...]:
    with contestant.setting():
        loss = contestant.model(ids, labels=ids, use_cache=False).loss
        return torch.autograd.grad(loss, list(contestant.model.parameters()))


def _logits_and_gradients(ids: Tensor, contestant: Contestant) -> tuple[Tensor, Tensor]:
    """The gradients are those of the q and k norms' weights."""
    named = zip(contestant.model.named_parameters(), _step(ids, contestant), strict=True)
    gradients = torch.cat(
        [gradient for (name, _), gradient in named if name.endswith(("q_norm.weight", "k_norm.weight"))]
    )
    with contestant.setting(), torch.no_grad():
        return contestant.model(ids, use_cache=False).logits, gradients
