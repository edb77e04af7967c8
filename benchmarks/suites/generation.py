"""Eager `generate` of transformers models at batch 1, where the host's time decides."""

import functools

import torch
from torch import Tensor

from .. import timing
from ..bench import Bench
from ..model_contestants import (
    CEILING,
    REAL_MODELS,
    Contestant,
    Target,
    language_contestants,
    language_model,
    ratios,
    verifier,
)

MODELS = REAL_MODELS
TARGET = Target(CEILING, 1.07)
DEVICE = "cuda"
PROMPT_TOKENS, NEW_TOKENS = 32, 8  # short turns, and many of them, since the host's speed drifts within a second


def generation(bench: Bench) -> None:
    for title, sizes in MODELS.items():
        model = language_model(sizes, DEVICE)
        prompt = torch.randint(sizes["vocab_size"], (1, PROMPT_TOKENS), device=DEVICE)
        contestants = language_contestants(model, bench.backend, verifier(model, functools.partial(logits, prompt)))
        times = microseconds(prompt, contestants)
        rates = {name: 1e6 * NEW_TOKENS / time for name, time in times.items()}
        bench.report.table(f"eager `generate`, {title}, batch 1", {"tokens/s": rates} | ratios(times))
        TARGET.check(bench.report, f"{title}, `generate`", times)


def microseconds(prompt: Tensor, contestants: dict[str, Contestant]) -> dict[str, float]:
    steps = {name: functools.partial(_generate, prompt, contestant) for name, contestant in contestants.items()}
    for step in steps.values():
        step()
    return timing.eager_microseconds(steps, calls=1, waits=True, more_rounds=3)


def _generate(prompt: Tensor, contestant: Contestant) -> None:
    with contestant.setting():
        mask = torch.ones_like(prompt)
        tokens = contestant.model.generate(prompt, attention_mask=mask, max_new_tokens=NEW_TOKENS, do_sample=False)
    if tokens.shape[1] != PROMPT_TOKENS + NEW_TOKENS:
        raise SystemExit(f"generate made {tokens.shape[1] - PROMPT_TOKENS} tokens, not {NEW_TOKENS}")


def logits(prompt: Tensor, contestant: Contestant) -> tuple[Tensor, Tensor]:
    """Of a prefill, and of the decoding step after it."""
    with contestant.setting(), torch.no_grad():
        prefill, cache = contestant.model(prompt[:, :-1], use_cache=True, return_dict=False)
        step, _ = contestant.model(prompt[:, -1:], None, None, cache, use_cache=True, return_dict=False)
    return prefill, step
