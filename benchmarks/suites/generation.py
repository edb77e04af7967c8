"""Eager `generate` of transformers models at batch 1, where the host's time decides."""

import functools
from typing import Any

import torch
from torch import Tensor

from .. import timing
from ..bench import Bench
from ..model_contestants import PATCHED, QWEN3, STOCK, Contestant, language_contestants, language_model, verifier

_LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 16,
    "hidden_size": 4096,
    "intermediate_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 1024,
}
# Each model's sizes, and the speed-up to reach.
MODELS: dict[str, tuple[dict[str, Any], float]] = {"Qwen3-0.6B": (QWEN3, 1.35), "a 16-layer Llama": (_LLAMA, 1.2)}
DEVICE = "cuda"
PROMPT_TOKENS, NEW_TOKENS = 32, 16


def generation(bench: Bench) -> None:
    for title, (sizes, speedup) in MODELS.items():
        model = language_model(sizes, DEVICE)
        prompt = torch.randint(sizes["vocab_size"], (1, PROMPT_TOKENS), device=DEVICE)
        contestants = language_contestants(model, bench.backend, verifier(model, functools.partial(_logits, prompt)))
        steps = {name: functools.partial(_generate, prompt, it) for name, it in contestants.items()}
        for step in steps.values():
            step()
        times = timing.eager_microseconds(steps, calls=1, waits=True)
        columns = {
            "tokens/s": {name: 1e6 * NEW_TOKENS / time for name, time in times.items()},
            "speed-up": {name: times[STOCK] / time for name, time in times.items()},
        }
        bench.report.table(f"eager `generate`, {title}, batch 1", columns)
        bench.report.target(f"{title}, `generate`, patched time over stock", times[PATCHED] / times[STOCK], 1 / speedup)


def _generate(prompt: Tensor, contestant: Contestant) -> None:
    with contestant.setting():
        mask = torch.ones_like(prompt)
        tokens = contestant.model.generate(prompt, attention_mask=mask, max_new_tokens=NEW_TOKENS, do_sample=False)
    if tokens.shape[1] != PROMPT_TOKENS + NEW_TOKENS:
        raise SystemExit(f"generate made {tokens.shape[1] - PROMPT_TOKENS} tokens, not {NEW_TOKENS}")


def _logits(prompt: Tensor, contestant: Contestant) -> tuple[Tensor, Tensor]:
    """Of a prefill, and of the decoding step after it."""
    with contestant.setting(), torch.no_grad():
        prefill, cache = contestant.model(prompt[:, :-1], use_cache=True, return_dict=False)
        step, _ = contestant.model(prompt[:, -1:], None, None, cache, use_cache=True, return_dict=False)
    return prefill, step
