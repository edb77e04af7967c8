"""A training step of transformers models in eager mode: the forward pass, the loss and the backward pass."""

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
    LIGER,
    LLAMA,
    PATCHED,
    QWEN3,
    REAL_MODELS,
    STOCK,
    Contestant,
    Target,
    language_ceiling,
    language_contestants,
    language_model,
    patched,
    ratios,
    verifier,
    with_all_of_liger,
)

GEMMA3 = {
    "model_type": "gemma3_text",
    "num_hidden_layers": 8,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "vocab_size": 4096,
}
# Each model's sizes, its target, and the GiB of the stock model's peak memory to save.
Models = dict[str, tuple[dict[str, Any], Target, float]]
MODELS: Models = {
    "Qwen3-0.6B": (QWEN3, Target(CEILING, 1.05), 4.9),
    "Llama-3.2-1B": (LLAMA, Target(CEILING, 1.05), 0),
    "Gemma 3": (GEMMA3, Target(STOCK, 1 / 1.42), 0),
}
OLMO2 = {
    "model_type": "olmo2",
    "num_hidden_layers": 8,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "vocab_size": 4096,
}
OLMO_MODELS: Models = {"OLMo 2 (hidden 2048, MLP 8192, 16 heads)": (OLMO2, Target(STOCK, 1 / 1.35), 0)}
LORA_MODELS, LORA_TARGET = REAL_MODELS, Target(CEILING, 1.10)
FOUR_LAYERS = {"num_hidden_layers": 4, "vocab_size": 4096}  # so few layers would be lost beside a real vocabulary
SHORT_QWEN3, AUTOCAST_TARGET = QWEN3 | FOUR_LAYERS, Target(CEILING, 1.06)
LIGER_MODEL, LIGER_TARGET = QWEN3, Target(STOCK, 1 / 1.03)
DEVICE = "cuda"
BATCH, SEQUENCE = 8, 2048
LORA_SEQUENCE, LORA_RANK = 512, 16


def model_training(bench: Bench) -> None:
    _compare_steps(bench, MODELS)


def olmo_training(bench: Bench) -> None:
    """OLMo's q and k norms span all the heads."""
    _compare_steps(bench, OLMO_MODELS)


def lora_training(bench: Bench) -> None:
    """One short sequence and frozen weights, so the host's time decides."""
    peft = importlib.import_module("peft")
    for title, sizes in LORA_MODELS.items():
        # Adapters that start at zero would have no gradients to check.
        projections = [f"{name}_proj" for name in "qkvo"]
        config = peft.LoraConfig(r=LORA_RANK, target_modules=projections, init_lora_weights=False)
        model = peft.get_peft_model(language_model(sizes, DEVICE), config).get_base_model().train()
        steps = _verified_steps(bench, model, torch.randint(sizes["vocab_size"], (1, LORA_SEQUENCE), device=DEVICE))
        for step in steps.values():
            step()
        times = timing.eager_microseconds(steps, calls=2, waits=True)
        bench.report.table(f"LoRA step, {title}, 1 x {LORA_SEQUENCE}", _columns(times))
        LORA_TARGET.check(bench.report, f"{title}, LoRA", times)


def _verified_steps(bench: Bench, model: Any, ids: Tensor) -> dict[str, timing.Step]:
    verify = verifier(model, functools.partial(_logits_and_gradients, ids[:2, :256]))
    contestants = language_contestants(bench, model, verify)
    return {name: step_of(ids, contestant) for name, contestant in contestants.items()}


def _compare_steps(bench: Bench, models: Models) -> None:
    for title, (sizes, target, saving) in models.items():
        model = language_model(sizes, DEVICE).train()
        steps = _verified_steps(bench, model, torch.randint(sizes["vocab_size"], (BATCH, SEQUENCE), device=DEVICE))
        weights = sum(weight.nbytes for weight in model.parameters())
        peaks = {name: (weights + timing.peak_bytes(step)) / 2**30 for name, step in steps.items()}
        times = timing.eager_microseconds(steps, calls=1, waits=True)
        bench.report.table(f"training step, {title}, {BATCH} x {SEQUENCE}", _columns(times) | {"peak GiB": peaks})
        target.check(bench.report, f"{title}, training", times)
        bench.report.target(f"{title}, training, patched GiB less stock", peaks[PATCHED] - peaks[STOCK], 0 - saving)


def autocast_training(bench: Bench) -> None:
    """The weights are fp32."""
    model = language_model(SHORT_QWEN3, DEVICE).train().float()
    ids = torch.randint(SHORT_QWEN3["vocab_size"], (BATCH, SEQUENCE), device=DEVICE)
    contestants = {STOCK: Contestant(model), PATCHED: patched(model, bench.backend), CEILING: language_ceiling(model)}
    for contestant in contestants.values():
        contestant.model.forward = torch.autocast(DEVICE, torch.bfloat16)(contestant.model.forward)
    exact = language_model(SHORT_QWEN3, DEVICE).train()
    verifier(model, functools.partial(_logits_and_gradients, ids[:2, :256]), exact)(PATCHED, contestants[PATCHED])
    _compare(bench, "4 layers of Qwen3-0.6B under autocast", ids, contestants, AUTOCAST_TARGET)


def liger_training(bench: Bench) -> None:
    """Both contestants have all of Liger's kernels, so "stock" is Liger alone."""
    model = language_model(LIGER_MODEL, DEVICE).train()
    ids = torch.randint(LIGER_MODEL["vocab_size"], (BATCH, SEQUENCE), device=DEVICE)
    verify = verifier(model, functools.partial(_logits_and_gradients, ids[:2, :256]))
    try:
        liger, both = with_all_of_liger(model), with_all_of_liger(model)
    except ImportError as error:
        bench.report.skip(LIGER, error)
        return
    with rd.use_backend(bench.backend):
        with both.setting():
            handle = rd.hf.patch(both.model)
        verify(PATCHED, both)
        if len(handle.fused) != LIGER_MODEL["num_hidden_layers"]:  # Liger's kernels are probed at their first call
            raise SystemExit(f"not every layer was patched and fused: {handle}")
        _compare(bench, "Qwen3-0.6B with all of Liger", ids, {STOCK: liger, PATCHED: both}, LIGER_TARGET)


def _compare(bench: Bench, title: str, ids: Tensor, contestants: dict[str, Contestant], target: Target) -> None:
    steps = {name: step_of(ids, contestant) for name, contestant in contestants.items()}
    for step in steps.values():
        step()
    times = timing.eager_microseconds(steps, calls=1, waits=True)
    bench.report.table(f"training step, {title}, {BATCH} x {SEQUENCE}", _columns(times))
    target.check(bench.report, f"{title}, training", times)


def _columns(times: dict[str, float]) -> dict[str, dict[str, float]]:
    return {"ms": {name: time / 1e3 for name, time in times.items()}} | ratios(times)


def step_of(ids: Tensor, contestant: Contestant) -> Callable[[], tuple[Tensor, ...]]:
    weights = list(_trained(contestant).values())  # found once, as walking the modules would add to every time

    def step() -> tuple[Tensor, ...]:
        with contestant.setting():
            return torch.autograd.grad(contestant.model(ids, labels=ids, use_cache=False).loss, weights)

    return step


def _trained(contestant: Contestant) -> dict[str, Tensor]:
    return {name: weight for name, weight in contestant.model.named_parameters() if weight.requires_grad}


def _logits_and_gradients(ids: Tensor, contestant: Contestant) -> tuple[Tensor, Tensor]:
    """The gradients are those of the q and k norms, or of their projections if no such norm is trained."""
    named = dict(zip(_trained(contestant), step_of(ids, contestant)(), strict=True))
    part = "norm" if any(".q_norm." in name for name in named) else "proj"
    gradients = torch.cat([named[name].flatten() for name in named if f".q_{part}." in name or f".k_{part}." in name])
    with contestant.setting(), torch.no_grad():
        return contestant.model(ids, use_cache=False).logits, gradients
