"""The host's time for an eager call."""

import functools

from .. import contestants, timing
from ..bench import Bench
from ..contestants import FLASHINFER, OURS, SGLANG
from ..verify import verify_serving
from ..workloads import Layer, Step
from .serving import OPS, entries

OURS_ON_TRITON = f"{OURS} on triton"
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
