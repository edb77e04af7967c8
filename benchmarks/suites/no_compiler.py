"""A machine with no compiler on its path: with an empty build cache, and with one that `build` has filled."""

import functools
import json
import tempfile
from pathlib import Path

import torch

from .. import contestants, timing
from ..bench import Bench
from ..contestants import EAGER, OURS
from ..model_contestants import PATCHED, QWEN3, STOCK, Contestant, language_model, patched, verifier
from ..verify import verify_serving
from ..workloads import Layer, Model, Step
from . import generation, startup

EMPTY, BUILT, COMPILER = "no compiler, empty cache", "no compiler, built cache", "with a compiler"
FIRST_CALL, HOST, KERNEL = "first call, s", "host µs, one token", "GPU µs, 16384 tokens"
OVER_PLAIN, GENERATE = "host time over the plain formula's", "patched Qwen3-0.6B `generate`, speed-up"


def no_compiler(bench: Bench) -> None:
    with tempfile.TemporaryDirectory() as folder:
        hidden = {"PATH": folder, "CC": "", "CXX": "", "CUDA_HOME": folder, "ROCM_HOME": folder}
        startup.python_output("-m", "rope_dispatch", "build", cache=Path(folder, "built"))
        places = {EMPTY: ("empty", hidden), BUILT: ("built", hidden), COMPILER: ("built", {})}
        columns = {}
        for title, (name, variables) in places.items():
            run = functools.partial(startup.python_output, "-c", cache=Path(folder, name), **variables)
            first_call = float(run(startup.PROGRAM.format(backend="auto")).split()[0])
            program = f"from {__name__} import *; print(json.dumps(figures({bench.model!r}, {title == EMPTY})))"
            columns[title] = {FIRST_CALL: first_call} | json.loads(run(program).splitlines()[-1])
    bench.report.table("`append_kv` with the rotation", columns)
    empty, built, usual = columns.values()
    bench.report.target("no compiler, first call, seconds", empty[FIRST_CALL], 2)
    bench.report.target(f"no compiler, {OVER_PLAIN}", empty[OVER_PLAIN], 0.2)
    bench.report.target(
        "a built cache, host time over that with a compiler", built[OVER_PLAIN] / usual[OVER_PLAIN], 1.1
    )
    bench.report.target("no compiler, GPU time over that with a compiler", empty[KERNEL] / usual[KERNEL], 1.02)
    bench.report.target("no compiler, `generate`, patched time over stock", 1 / empty[GENERATE], 1 / 1.25)


def figures(model: Model, generates: bool) -> dict[str, float]:
    """Measured in the process that has the environment."""
    bench, entries = Bench(model, [], "auto", set()), contestants.for_append_kv("auto", in_pytorch=True)
    layer = Layer(Step(model, 1))
    chosen = bench.verified(
        {it: entries[it] for it in (OURS, EAGER)}, functools.partial(verify_serving, step=layer.step)
    )
    host = timing.eager_microseconds({name: make(layer).run for name, make in chosen.items()}, calls=200, waits=False)
    step = Step(model, 16384)
    kernel = bench.graph_times({OURS: entries[OURS]}, step, step.bytes_moved(cache_bytes=2))[OURS]
    found = {HOST: host[OURS], OVER_PLAIN: host[OURS] / host[EAGER], KERNEL: kernel}
    return found | {GENERATE: _speed_up_of_generate()} if generates else found


def _speed_up_of_generate() -> float:
    model = language_model(QWEN3, "cuda")
    prompt = torch.randint(QWEN3["vocab_size"], (1, generation.PROMPT_TOKENS), device="cuda")
    models = {STOCK: Contestant(model), PATCHED: patched(model, "auto")}
    verifier(model, functools.partial(generation.logits, prompt))(PATCHED, models[PATCHED])
    times = generation.microseconds(prompt, models)
    return times[STOCK] / times[PATCHED]
