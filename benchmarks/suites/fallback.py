"""The `torch` backend, which is all that a device without kernels gets, beside the plain formula with no checks."""

import functools

from .. import contestants, timing
from ..bench import Bench
from ..contestants import EAGER, OURS
from ..verify import verify_serving
from ..workloads import Layer, Step

_CALLS = 50
_WALL_TARGETS = {1: 2.0, 4096: 1.2}  # by token count


def fallback(bench: Bench) -> None:
    entries = contestants.for_append_kv("torch", in_pytorch=True)
    steps = {}
    for tokens in _WALL_TARGETS:
        layer = Layer(Step(bench.model, tokens))
        verify = functools.partial(verify_serving, step=layer.step)
        chosen = bench.verified({name: entries[name] for name in (OURS, EAGER)}, verify)
        steps[tokens] = {name: make(layer).run for name, make in chosen.items()}

    columns: dict[str, dict[str, float]] = {}
    for tokens, limit in _WALL_TARGETS.items():  # first, since the profiler may leave later launches slower
        wall = columns[f"wall µs at {tokens}"] = timing.eager_microseconds(steps[tokens], _CALLS, waits=True)
        bench.report.target(f"torch backend, {tokens} tokens, over the plain formula", wall[OURS] / wall[EAGER], limit)
    kernels = {name: timing.kernels(step, _CALLS) for name, step in steps[4096].items()}
    columns["GPU µs at 4096"] = {name: sum(times) / _CALLS for name, times in kernels.items()}
    launches = columns["launches"] = {name: len(times) / _CALLS for name, times in kernels.items()}
    bench.report.target("torch backend, launches over the plain formula's", launches[OURS] / launches[EAGER], 1.75)
    bench.report.table("`append_kv` with the rotation, on the `torch` backend", columns)
