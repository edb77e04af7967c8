"""Decoding with transformers models: by `generate`, in a CUDA graph, and by `generate_batch`."""

import copy
import functools
import importlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import rope_dispatch as rd

from .. import timing
from ..bench import Bench
from ..model_contestants import (
    CEILING,
    PATCHED,
    REAL_MODELS,
    STOCK,
    Contestant,
    Target,
    language_contestants,
    language_model,
    ratios,
    refuse_large_error,
    verifier,
)

MODELS = REAL_MODELS
TARGET = Target(CEILING, 1.07)
DEVICE = "cuda"
PROMPT_TOKENS, NEW_TOKENS = 32, 8  # short turns, and many of them, since the host's speed drifts within a second
REQUESTS, NEW_TOKENS_IN_BATCH = 16, 32
# Each replay of a graph appends a token, and a timed one follows an untimed one.
_CACHED_TOKENS = PROMPT_TOKENS + 4 * timing.ROUNDS * timing.CAPTURES


def _cases(bench: Bench) -> Iterator[tuple[str, Tensor, dict[str, Contestant]]]:
    """Each model's title, a prompt, and the contestants, which have been checked on it."""
    for title, sizes in MODELS.items():
        model = language_model(sizes, DEVICE)
        prompt = torch.randint(sizes["vocab_size"], (1, PROMPT_TOKENS), device=DEVICE)
        yield title, prompt, language_contestants(bench, model, verifier(model, functools.partial(logits, prompt)))


def _columns(times: dict[str, float], tokens: int) -> dict[str, dict[str, float]]:
    return {"tokens/s": {name: 1e6 * tokens / time for name, time in times.items()}} | ratios(times)


def generation(bench: Bench) -> None:
    """Eager, at batch 1, where the host's time decides."""
    for title, prompt, contestants in _cases(bench):
        times = microseconds(prompt, contestants)
        bench.report.table(f"eager `generate`, {title}, batch 1", _columns(times, NEW_TOKENS))
        TARGET.check(bench.report, f"{title}, `generate`", times)


def graph_decoding(bench: Bench) -> None:
    """The eager model's kernels with a static cache, captured by hand, so that only the GPU's time counts."""
    for title, prompt, contestants in _cases(bench):
        steps = {name: [_static_step(prompt, contestant)] for name, contestant in contestants.items()}
        times = timing.graph_microseconds(steps)
        bench.report.table(f"decoding in a CUDA graph, {title}, batch 1", _columns(times, 1))


def _static_step(prompt: Tensor, contestant: Contestant) -> timing.Step:
    cache = importlib.import_module("transformers").StaticCache(contestant.model.config, max_cache_len=_CACHED_TOKENS)

    def step(tokens: Tensor = prompt[:, -1:]) -> object:
        with contestant.setting(), torch.no_grad():
            return contestant.model(tokens, past_key_values=cache).logits

    step(prompt[:, :-1])
    return step


def batch_generation(bench: Bench) -> None:
    """transformers' continuous batching, in eager mode. The time includes its set-up for each call."""
    for title, _, contestants in _cases(bench):
        model = contestants[PATCHED].model
        model.forward = rd.use_backend(bench.backend)(model.forward)  # it runs on a thread of its own
        prompts = torch.randint(model.config.vocab_size, (REQUESTS, PROMPT_TOKENS)).tolist()
        _verify_batch(prompts, contestants)
        steps = {name: functools.partial(_generate_batch, prompts, contestants[name]) for name in (STOCK, PATCHED)}
        times = timing.eager_microseconds(steps, calls=1, waits=True)
        columns = _columns(times, REQUESTS * NEW_TOKENS_IN_BATCH)
        bench.report.table(f"`generate_batch`, {title}, {REQUESTS} requests", columns)


def _verify_batch(prompts: list[list[int]], contestants: dict[str, Contestant]) -> None:
    """A near tie can part two contestants' texts, so each one's own tokens are scored by the model in fp32."""
    exact = copy.deepcopy(contestants[STOCK].model).float()

    def error(contestant: Contestant) -> float:
        results = _generate_batch(prompts, contestant, with_scores=True)
        tokens = torch.tensor([it.prompt_ids + it.generated_tokens for it in results], device=DEVICE)
        with torch.no_grad():
            scores = exact(tokens[:, :-1], logits_to_keep=NEW_TOKENS_IN_BATCH).logits.log_softmax(-1)
        wanted = scores.gather(2, tokens[:, PROMPT_TOKENS:, None])[..., 0].cpu()
        return float((torch.tensor([it.logprobs for it in results]) - wanted).norm() / wanted.norm())

    refuse_large_error(PATCHED, error(contestants[PATCHED]), usual=error(contestants[STOCK]))


def _generate_batch(prompts: list[list[int]], contestant: Contestant, with_scores: bool = False) -> list[Any]:
    transformers = importlib.import_module("transformers")
    sampling = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS_IN_BATCH, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(
        num_blocks=4 * REQUESTS,
        max_batch_tokens=REQUESTS * PROMPT_TOKENS,
        use_cuda_graph=False,
        return_logprobs=with_scores,
    )
    results = list(contestant.model.generate_batch(prompts, sampling, batching, progress_bar=False).values())
    if (made := sum(len(result.generated_tokens) for result in results)) != REQUESTS * NEW_TOKENS_IN_BATCH:
        raise SystemExit(f"generate_batch made {made} tokens, not {REQUESTS * NEW_TOKENS_IN_BATCH}")
    return results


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
