"""GPU time of rotation and of rotate-and-store in a loop of itself. Judge few tokens by `in_layer` instead."""

import functools
from collections.abc import Callable
from statistics import geometric_mean

from .. import contestants
from ..bench import Bench
from ..contestants import FLOOR, OURS, SGLANG, Contestants, Entry, over_best_peer
from ..workloads import STYLED_MODELS, Model, Step

OPS = ("rotary_embedding", "append_kv")
SWEPT_TOKENS = [3000, 8192, 32768]
# No peer has a fused kernel for these.
UNUSUAL_MODELS = {
    "32/8 heads of 80": Model(32, 8, 80, "half"),
    "32/32 heads of 96": Model(32, 32, 96, "half"),
    "16/8 heads of 256": Model(16, 8, 256, "half"),
    "32/2 heads of 128, 64 interleaved": Model(32, 2, 128, "interleaved", rotary_dim=64),
    "16/2 heads of 256, 64 rotating": Model(16, 2, 256, "half", rotary_dim=64),
}


def entries(op: str, backend: str, in_pytorch: bool = True) -> Contestants:
    return (contestants.for_append_kv if op == "append_kv" else contestants.for_rotary_embedding)(backend, in_pytorch)


def _times(bench: Bench, op: str, model: Model, tokens: int, chosen: Contestants) -> dict[str, float]:
    step = Step(model, tokens)
    return bench.graph_times(chosen, step, step.bytes_moved(cache_bytes=2 if op == "append_kv" else 0))


def serving(bench: Bench) -> None:
    for op in OPS:
        columns = {}
        for tokens in bench.tokens:
            times = columns[str(tokens)] = _times(bench, op, bench.model, tokens, entries(op, bench.backend))
            if (ratio := over_best_peer(times[OURS], times)) and tokens >= 2048:
                bench.report.target(f"{op}, {tokens} tokens, over the fastest peer", ratio, 1.10)
        bench.report.table(f"`{op}`, GPU µs by token count", columns)


def sweep(bench: Bench) -> None:
    """Without the PyTorch contestants, which `serving` shows to be far behind and which take long to compile."""
    for op in OPS:
        rows: dict[str, dict[int, float]] = {}
        for name, model in STYLED_MODELS.items():
            for tokens in SWEPT_TOKENS:
                times = _times(bench, op, model, tokens, entries(op, bench.backend, in_pytorch=False))
                if (ratio := over_best_peer(times[OURS], times)) is None:
                    bench.report.note("The sweep was skipped, as it has no peer to compare with.")
                    return
                rows.setdefault(name, {})[tokens] = ratio
        peer = SGLANG if op == "append_kv" else "the fastest peer"
        columns = {str(tokens): {name: row[tokens] for name, row in rows.items()} for tokens in SWEPT_TOKENS}
        bench.report.table(f"`{op}`, time over {peer}, by token count", columns)
        ratios = [ratio for row in rows.values() for ratio in row.values()]
        bench.report.worst(f"{op} over {peer}", ratios, 1.01 if op == "append_kv" else 1.03)
        bench.report.target(f"{op} over {peer}, geometric mean", geometric_mean(ratios), 1)


def shapes(bench: Bench) -> None:
    for op in OPS:
        ours = {OURS: entries(op, bench.backend)[OURS]}
        columns: dict[str, dict[str, float]] = {}
        for name, model in UNUSUAL_MODELS.items():
            for tokens in (256, 16384):
                times = _times(bench, op, model, tokens, ours)
                columns.setdefault(f"µs at {tokens}", {})[name] = times[OURS]
            columns.setdefault("over the floor at 16384", {})[name] = times[OURS] / times[FLOOR]
        bench.report.table(f"`{op}`", columns)


def computed_angles(bench: Bench) -> None:
    columns: dict[str, dict[str, float]] = {}
    makers: list[Callable[..., Entry]] = [contestants.ours_rotate, contestants.ours_fused]
    for op, ours in zip(OPS, makers, strict=True):
        tables: Contestants = {
            f"{OURS}: {name}": functools.partial(ours, backend=bench.backend, computed=name == "computed")
            for name in ("stored", "computed")
        }
        for name, model in STYLED_MODELS.items():
            stored, computed, _ = _times(bench, op, model, 16384, tables).values()
            columns.setdefault(op, {})[name] = computed / stored
        bench.report.target(f"{op}, computed over stored angles, worst model", max(columns[op].values()), 1.03)
    bench.report.table("computed over stored angles, 16384 tokens", columns)
