"""Eager `generate` of a transformers Llama at batch 1, where the host's time decides."""

import contextlib
import copy
import functools
import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

import rope_dispatch as rd

from .. import timing
from ..bench import Bench

SIZES = {
    "num_hidden_layers": 16,
    "hidden_size": 4096,
    "intermediate_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 1024,
}
DEVICE = "cuda"
PROMPT_TOKENS, NEW_TOKENS = 32, 16
SPEEDUP = 1.2
UNPATCHED, PATCHED, LIGER, CEILING = "transformers", "rope_dispatch.hf.patch", "Liger", "no rotation (the ceiling)"


class Contestant(NamedTuple):
    model: Any
    setting: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext

    def generate(self, prompt: Tensor) -> None:
        with self.setting():
            mask = torch.ones_like(prompt)
            tokens = self.model.generate(prompt, attention_mask=mask, max_new_tokens=NEW_TOKENS, do_sample=False)
        if tokens.shape[1] != PROMPT_TOKENS + NEW_TOKENS:
            raise SystemExit(f"generate made {tokens.shape[1] - PROMPT_TOKENS} tokens, not {NEW_TOKENS}")

    def logits(self, prompt: Tensor) -> tuple[Tensor, Tensor]:
        """Of a prefill, and of the decoding step after it."""
        with self.setting(), torch.no_grad():
            prefill, cache = self.model(prompt[:, :-1], use_cache=True, return_dict=False)
            step, _ = self.model(prompt[:, -1:], None, None, cache, use_cache=True, return_dict=False)
        return prefill.float(), step.float()


def generation(bench: Bench) -> None:
    report, backend = bench.report, bench.backend
    torch.manual_seed(0)
    model = _random_llama()
    prompt = torch.randint(SIZES["vocab_size"], (1, PROMPT_TOKENS), device=DEVICE)
    verify = _verifier(model, prompt)

    contestants = {UNPATCHED: Contestant(model), PATCHED: _patched(model, backend)}
    verify(PATCHED, contestants[PATCHED])
    try:
        liger = _with_rotation(model, importlib.import_module("liger_kernel.ops.rope").LigerRopeFunction.apply)
        verify(LIGER, liger)
        contestants[LIGER] = liger
    except Exception as error:  # absent, or without a kernel for this device
        print(f"Skipping {LIGER}: {type(error).__name__}: {error}")
    contestants[CEILING] = _with_rotation(model, lambda q, k, cos, sin: (q, k))

    steps = {name: functools.partial(it.generate, prompt) for name, it in contestants.items()}
    for step in steps.values():
        step()
    times = timing.eager_microseconds(steps, calls=1, waits=True)
    columns = {
        "tokens/s": {name: 1e6 * NEW_TOKENS / time for name, time in times.items()},
        "speed-up": {name: times[UNPATCHED] / time for name, time in times.items()},
    }
    report.table(f"eager `generate`, {SIZES['num_hidden_layers']}-layer Llama, batch 1", columns)
    report.target("generate, patched time over unpatched", times[PATCHED] / times[UNPATCHED], 1 / SPEEDUP)


def _random_llama() -> Any:
    transformers = importlib.import_module("transformers")
    config = transformers.LlamaConfig(**SIZES, eos_token_id=None)
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _patched(model: Any, backend: str) -> Contestant:
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    handle = rd.hf.patch(twin)
    if len(handle.patched) != SIZES["num_hidden_layers"]:
        raise SystemExit(f"not every layer was patched: {handle}")
    return Contestant(twin, lambda: rd.use_backend(backend))


def _with_rotation(model: Any, rotate: Callable[..., Any]) -> Contestant:
    """Rebinds the function in Llama's file, as Liger does."""
    return Contestant(model, lambda: mock.patch(f"{type(model).__module__}.apply_rotary_pos_emb", rotate))


def _verifier(model: Any, prompt: Tensor) -> Callable[[str, Contestant], None]:
    """Rounding grows from layer to layer, so the yardstick is the unpatched model's own distance from fp32."""
    exact = Contestant(copy.deepcopy(model).float()).logits(prompt)

    def errors(contestant: Contestant) -> list[float]:
        pairs = zip(contestant.logits(prompt), exact, strict=True)
        return [float((logits - wanted).norm() / wanted.norm()) for logits, wanted in pairs]

    usual_errors = errors(Contestant(model))

    def verify(name: str, contestant: Contestant) -> None:
        for error, usual in zip(errors(contestant), usual_errors, strict=True):
            if not error <= 2 * usual:
                raise SystemExit(f"{name} gives wrong logits: relative error {error:.3g}, and {usual:.3g} unpatched")

    return verify
