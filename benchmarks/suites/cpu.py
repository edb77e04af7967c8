"""The `cpu` backend, beside one pass over the same bytes and `torch.compile`, and in a small model."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

import rope_dispatch as rd

from .. import timing
from ..bench import Bench
from ..contestants import OURS, compiled, normalized, plain_rotate
from ..model_contestants import PATCHED, STOCK, Contestant, language_model, patched, verifier
from ..verify import compare
from ..workloads import NORM_EPS, Model
from .startup import first_calls

PASS, NORMED, COMPILED = "one pass", f"{OURS} with the norm", "torch.compile"
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
SHAPES = (32, 8, 128), (32, 8, 64), (9, 3, 64)  # the heads of Llama 3 8B, Llama 3.2 1B and SmolLM2-135M
TOKENS, PROMPT_TOKENS, NEW_TOKENS = 4096, 512, 8
SMOLLM2: dict[str, Any] = {
    "model_type": "llama",
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}
_FIRST_CALL = """
import time, torch, rope_dispatch as rd

q, table, positions = torch.randn(1, 32, 128), rd.RopeTable.build(128, 16), torch.zeros(1, dtype=torch.int64)
start = time.perf_counter()
rd.rotary_embedding(q, None, table, positions, backend="cpu")
print(time.perf_counter() - start)
"""


def cpu(bench: Bench) -> None:
    _rotations(bench)
    (empty,), (filled,) = first_calls(_FIRST_CALL)
    bench.report.target("first call on the CPU with an empty build cache, seconds", empty, 20)
    bench.report.target("first call on the CPU of a later process, seconds", filled, 0.1)
    _small_model(bench)


def _rotations(bench: Bench) -> None:
    columns: dict[str, dict[str, float]] = {}
    for shape, dtype, style in itertools.product(SHAPES, DTYPES, ("half", "interleaved")):
        case, model = "{}/{} heads of {}, ".format(*shape) + f"{dtype}, {style}", Model(*shape, style)
        # An even count of passes leaves the bits as they were.
        many = timing.eager_microseconds(_steps(model, DTYPES[dtype], TOKENS), 4, False)
        one = timing.eager_microseconds(_steps(model, DTYPES[dtype], 1), 200, False)
        figures: list[tuple[str, float, float | None]] = [
            (f"{TOKENS} tokens, µs", many[OURS], None),
            ("over one pass", many[OURS] / many[PASS], 1.5),
            ("over torch.compile", many[OURS] / many[COMPILED], 0.5),
            ("with the norm, over one pass", many[NORMED] / many[PASS], 2.5),
            ("one token, µs", one[OURS], None),
            ("one token over torch.compile", one[OURS] / one[COMPILED], 0.25),
        ]
        for title, value, limit in figures:
            columns.setdefault(title, {})[case] = value
            if limit is not None:
                bench.report.target(f"CPU, {case}: {title}", value, limit)
    bench.report.table("`rotary_embedding` in place on the CPU", columns)


def _steps(model: Model, dtype: torch.dtype, tokens: int) -> dict[str, timing.Step]:
    """A prefill: q and k are slices of one tensor, and the positions count up."""
    both = torch.randn(tokens, model.q_heads + model.kv_heads, model.head_size, dtype=dtype)
    (q, k), words = both.split([model.q_heads, model.kv_heads], dim=1), both.view(torch.int32)
    table, positions = rd.RopeTable.build(model.head_size, 8192, style=model.style), torch.arange(tokens) + 7
    cos_sin, rotate = torch.cat([table.cos, table.sin], dim=1), compiled(plain_rotate)
    norm = rd.HeadNorm(torch.randn(model.head_size, dtype=dtype).sign(), NORM_EPS)  # no channel fades to a denormal
    options: dict[str, Any] = {"q_norm": norm, "k_norm": norm, "inplace": True, "backend": "cpu"}
    own_q, own_k = q.clone(), k.clone()  # Inductor is slower on two views of one tensor
    steps: dict[str, tuple[timing.Step, Tensor, Tensor]] = {
        OURS: (lambda: rd.rotary_embedding(q, k, table, positions, inplace=True, backend="cpu"), q, k),
        NORMED: (lambda: rd.rotary_embedding(q, k, table, positions, **options), q, k),
        COMPILED: (lambda: rotate(own_q, own_k, cos_sin, positions, model.style), own_q, own_k),
    }
    for name, (step, *heads) in 2 * list(steps.items()):  # the second call is replayed
        exact = [normalized(x.double(), norm.weight) if name == NORMED else x.to(torch.float64) for x in heads]
        plain_rotate(exact[0], exact[1], cos_sin.double(), positions, model.style)
        step()
        compare(name, heads, exact, 4 * torch.finfo(dtype).eps if dtype == torch.float32 else None)
    return {PASS: words.bitwise_not_} | {name: step for name, (step, _, _) in steps.items()}


def _small_model(bench: Bench) -> None:
    """SmolLM2-135M's sizes, with random weights."""
    prompt, columns = torch.randint(SMOLLM2["vocab_size"], (1, PROMPT_TOKENS)), {}
    for dtype in ("fp32", "bf16"):
        model = language_model(SMOLLM2, "cpu").to(DTYPES[dtype])
        contestants = {STOCK: Contestant(model), PATCHED: patched(model, "cpu")}
        if dtype != "fp32":  # which is the yardstick
            verify = verifier(model, lambda contestant: [_prefill(prompt[:, :32], contestant).logits])
            verify(PATCHED, contestants[PATCHED])
        prefills = {name: functools.partial(_prefill, prompt, contestant) for name, contestant in contestants.items()}
        steps = {
            name: functools.partial(_decode, contestant, prefills[name]().past_key_values)
            for name, contestant in contestants.items()
        }
        for title, work, count in (("prefill", prefills, 1), ("a decoding step", steps, NEW_TOKENS)):
            times = timing.eager_microseconds(work, count, False)
            figures = {name: time / 1e3 for name, time in times.items()}
            columns[f"{title}, {dtype}"] = figures | {"speed-up": times[STOCK] / times[PATCHED]}
    bench.report.table(f"SmolLM2-135M on the CPU, a prompt of {PROMPT_TOKENS} tokens, ms", columns)


def _prefill(prompt: Tensor, contestant: Contestant) -> Any:
    with contestant.setting(), torch.no_grad():
        return contestant.model(prompt, use_cache=True, logits_to_keep=1)


def _decode(contestant: Contestant, cache: Any) -> None:
    with contestant.setting(), torch.no_grad():
        contestant.model(torch.ones(1, 1, dtype=torch.int64), past_key_values=cache, use_cache=True)
