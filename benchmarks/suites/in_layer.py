"""The GPU time that each op adds to a layer, between the QKV projection and the next matmul.

A loop of one kernel lets each launch overlap the last, and keeps its code in the caches. A model does neither.
"""

import dataclasses
import functools
from collections.abc import Callable
from statistics import geometric_mean

import torch
from torch import Tensor

from .. import contestants, timing
from ..bench import Bench
from ..contestants import OURS, SGLANG, VLLM, Contestants, Entry
from ..results import Table
from ..verify import verify_serving
from ..workloads import STYLED_MODELS, Layer, Model, Step, random_bfloat16

LAYERS, HIDDEN = 12, 4096
TOKENS = [1, 8, 32, 100, 256, 768, 2048]  # beyond these, the matmuls' noise hides the op
ROTATE, STORE, NORM, NORM_STORE = "rotate", "rotate + store", "norm + rotate", "norm + rotate + store"
COMPUTED = "rotate + store, computed angles"
MEAN, WORST = "geometric mean", "worst"
# No peer has these in both styles, so they are held to SGLang's plain store. Each has its targets, as (tokens, limit).
_WITHOUT_PEER = {NORM_STORE: [(TOKENS, 1.2)], COMPUTED: [(TOKENS[:3], 0.95)]}
_TARGETS = [(TOKENS[:2], 1.08), (TOKENS[2:5], 1.03), (TOKENS[5:], 1.06)]
Times = dict[str, dict[str, float]]  # by work, then by contestant


def _entries(backend: str) -> dict[str, Contestants]:
    return {
        ROTATE: contestants.for_rotary_embedding(backend, in_pytorch=False),
        STORE: contestants.for_append_kv(backend, in_pytorch=False),
        NORM: contestants.for_norm_and_rotation(backend),
        NORM_STORE: {
            OURS: functools.partial(contestants.ours_fused, backend=backend, normed=True),
            VLLM: contestants.vllm_norm_append,
        },
        COMPUTED: {OURS: functools.partial(contestants.ours_fused, backend=backend, computed=True)},
    }


@functools.lru_cache(maxsize=1)
def _weights(q_width: int, kv_width: int) -> list[tuple[Tensor, Tensor]]:
    shapes = (q_width + 2 * kv_width, HIDDEN), (HIDDEN, q_width)
    return [(random_bfloat16(*shapes[0]) / 64, random_bfloat16(*shapes[1]) / 64) for _ in range(LAYERS)]


class Stack:
    """Layers with their own weights and caches."""

    def __init__(self, step: Step) -> None:
        self.layers = [Layer(step) for _ in range(LAYERS)]
        self.weights = _weights(self.layers[0].q[0].numel(), self.layers[0].k[0].numel())
        self.hidden, self.result = (random_bfloat16(step.tokens, HIDDEN) for _ in range(2))

    def steps(self, contestant: Callable[[Layer], Entry] | None) -> list[timing.Step]:
        def run(layer: Layer, weights: tuple[Tensor, Tensor], op: timing.Step) -> None:
            torch.mm(self.hidden, weights[0].T, out=layer.qkv.flatten(1))
            op()
            torch.mm(layer.q.flatten(1), weights[1].T, out=self.result)

        ops = [(lambda: None) if contestant is None else contestant(layer).run for layer in self.layers]
        return [functools.partial(run, *parts) for parts in zip(self.layers, self.weights, ops, strict=True)]


def _measure(bench: Bench, model: Model) -> dict[int, Times]:
    # A peer may lack a kernel for one op or one model alone.
    benches = {work: dataclasses.replace(bench, skipped=set(bench.skipped)) for work in _entries(bench.backend)}
    measured: dict[int, Times] = {}
    for tokens in TOKENS:
        step = Step(model, tokens)
        stack, verify = Stack(step), functools.partial(verify_serving, step=step)
        steps = {
            (work, name): stack.steps(contestant)
            for work, entries in _entries(bench.backend).items()
            for name, contestant in benches[work].verified(entries, verify).items()
        }
        for (work, name), time in timing.added_microseconds(stack.steps(None), steps).items():
            if time <= 0:
                raise SystemExit(f"noise hides {name}'s time in a layer; is another process using the GPU?")
            measured.setdefault(tokens, {}).setdefault(work, {})[name] = time
    return measured


def in_layer(bench: Bench) -> None:
    models = dict(STYLED_MODELS)
    if bench.model not in models.values():
        models["the chosen model"] = bench.model
    ratios: dict[str, dict[str, dict[int, float]]] = {}  # by work, model and token count
    over_vllm: Table = {}  # by token count and model
    for name, model in models.items():
        measured = _measure(bench, model)
        for tokens, times in measured.items():
            for work in times:
                rivals = times[STORE if work in _WITHOUT_PEER else work]
                if (ratio := contestants.over_best_peer(times[work][OURS], rivals)) is not None:
                    ratios.setdefault(work, {}).setdefault(name, {})[tokens] = ratio
            if VLLM in (fused := times[NORM_STORE]):
                over_vllm.setdefault(str(tokens), {})[name] = fused[OURS] / fused[VLLM]
        if model == bench.model:
            columns = {
                str(tokens): {f"{work}: {who}": time for work, row in times.items() for who, time in row.items()}
                for tokens, times in measured.items()
            }
            bench.report.table(f"{name}: µs added to a layer, by token count", columns)
    for work, rows in ratios.items():
        _report(bench, work, rows)
    if over_vllm:
        title = f"{NORM_STORE} in a layer, over {VLLM}'s fused kernel"
        bench.report.table(f"{title}, by token count", _with_summary(over_vllm))
        bench.report.worst(title, [ratio for column in over_vllm.values() for ratio in column.values()], 0.75)
    compared = {work: rows for work, rows in ratios.items() if work not in _WITHOUT_PEER}
    if compared:
        mean = geometric_mean(ratio for rows in compared.values() for row in rows.values() for ratio in row.values())
        bench.report.target("in a layer, over the best peer, geometric mean", mean, 0.97)


def _with_summary(columns: Table) -> Table:
    return {count: it | {MEAN: geometric_mean(it.values()), WORST: max(it.values())} for count, it in columns.items()}


def _report(bench: Bench, work: str, rows: dict[str, dict[int, float]]) -> None:
    title = f"{work} in a layer, over " + (f"{SGLANG}'s plain store" if work in _WITHOUT_PEER else "the best peer")
    columns = {str(tokens): {name: row[tokens] for name, row in rows.items()} for tokens in TOKENS}
    bench.report.table(f"{title}, by token count", _with_summary(columns))
    for counts, limit in _WITHOUT_PEER.get(work, _TARGETS):
        ratios = [row[tokens] for row in rows.values() for tokens in counts]
        bench.report.worst(f"{title}, {counts[0]} to {counts[-1]} tokens", ratios, limit)
