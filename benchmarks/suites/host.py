"""The host's time for an eager call."""

import functools

import rope_dispatch as rd

from .. import contestants, timing
from ..bench import Bench
from ..contestants import FLASHINFER, OURS, SGLANG
from ..verify import compare, verify_serving
from ..workloads import Layer, Step
from .serving import OPS, entries

OURS_ON_TRITON = f"{OURS} on triton"
MOVED_LAYERS = 32
_LIMITS = {"rotary_embedding": 1.1, "append_kv": 1.0}


def host(bench: Bench) -> None:
    columns = {}
    layer = Layer(Step(bench.model, 1))
    for op in OPS:
        chosen = entries(op, bench.backend)
        if bench.backend != "triton":
            chosen[OURS_ON_TRITON] = entries(op, "triton")[OURS]
        chosen.setdefault(FLASHINFER, contestants.flashinfer_append)
        chosen = bench.verified(chosen, functools.partial(verify_serving, step=layer.step))
        steps = {name: make(layer).run for name, make in chosen.items()}
        times = columns[f"`{op}`"] = timing.eager_microseconds(steps, calls=200, waits=False)
        bench.report.target(f"{op} in place, bytes allocated", timing.peak_bytes(steps[OURS]), 0)
        if bench.backend != "triton" and SGLANG in times:
            bench.report.target(f"{op} host time, over SGLang's", times[OURS] / times[SGLANG], _LIMITS[op])
        if FLASHINFER in times:
            triton = times.get(OURS_ON_TRITON, times[OURS])
            bench.report.target(f"{op} host time on triton, over FlashInfer's", triton / times[FLASHINFER], 1)
    bench.report.table("host µs per eager one-token call", columns)
    if bench.backend != "triton" and (flashinfer := columns["`rotary_embedding`"].get(FLASHINFER)):
        for op, times in columns.items():
            bench.report.target(f"{op} host time, over FlashInfer's rotation", times[OURS] / flashinfer, 1)


def moves(bench: Bench) -> None:
    step = Step(bench.model, 1)
    layers = [Layer(step) for _ in range(MOVED_LAYERS)]
    caches, destination = [layer.cache for layer in layers], step.slots ^ 1

    def appends() -> None:
        for layer in layers:
            rd.append_kv(layer.k, layer.v, layer.cache, step.slots)

    steps: dict[str, timing.Step] = {
        "an append to each": appends,
        "a move": functools.partial(rd.move_tokens, caches, step.slots, destination),
        "a shift in place": functools.partial(rd.move_tokens, caches, step.slots, table=step.table, shift=-1),
    }
    with rd.use_backend(bench.backend):
        for name in ("an append to each", "a move", "a move"):  # the second move is replayed
            steps[name]()
        for layer in layers:
            compare(OURS, layer.cache.gather(destination), (layer.k.double(), layer.v.double()))
        times = timing.eager_microseconds(steps, calls=20, waits=False)
    bench.report.table(f"one token in {MOVED_LAYERS} layers", {"host µs": times})
    for name in ("a move", "a shift in place"):
        bench.report.target(f"{name}, host time over an append to each", times[name] / times["an append to each"], 1.5)
