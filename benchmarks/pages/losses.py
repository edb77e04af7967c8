"""The block that lists where another library is faster. It is found from the figures, so that no case is left out."""

from collections.abc import Iterator
from typing import NamedTuple

from ..contestants import FLOOR, OURS
from ..markdown import grid, listed
from ..model_contestants import LIGER, PATCHED, REAL_MODELS
from ..results import Results, Table
from ..suites.adapters import ORIGINAL
from ..suites.in_layer import WORST
from .kernels import JOBS, OPS, ratios_in_a_layer
from .models import work_of

NOTABLE = 1.1  # below this, the order of two contestants can change from one machine to the next


class Comparison(NamedTuple):
    case: str
    ratios: dict[str, float]  # our time over the other's, by where it was measured


def _by_tokens(times: Table, suffix: str = "") -> Iterator[Comparison]:
    """From a table with a column for each token count, and a row for each "work: contestant"."""
    ratios: dict[str, dict[str, float]] = {}
    for tokens, column in times.items():
        for row, time in column.items():
            work, _, who = row.rpartition(": ")
            if who not in (OURS, FLOOR):
                own = ratios.setdefault(work, {})
                own[tokens] = max(own.get(tokens, 0), column[f"{work}: {OURS}"] / time)
    return (Comparison(work + suffix, by_tokens) for work, by_tokens in ratios.items())


def _renamed(times: Table, work: str) -> Table:
    return {tokens: {f"{work}: {who}": time for who, time in column.items()} for tokens, column in times.items()}


def _comparisons(results: Results) -> Iterator[Comparison]:
    for model in REAL_MODELS:
        for work, table in work_of(results, model):
            if LIGER in (gains := table["speed-up"]):
                yield Comparison(f"{model}: {work}, beside Liger", {"": gains[LIGER] / gains[PATCHED]})
    for job, ratios in ratios_in_a_layer(results).items():
        yield Comparison(f"{JOBS[job]} in a layer, worst model", {tokens: it[WORST] for tokens, it in ratios.items()})
    for op in OPS:
        yield from _by_tokens(_renamed(results["serving", "cuda"].table(op), op))
        yield from _by_tokens(_renamed({"1": results["host", "cuda"].table()[op]}, op), ", host time")
    yield from _by_tokens(results["formats", "cuda"].table())
    adapters = results["adapters", "cuda"]
    yield from _by_tokens(adapters.table("GPU µs"))
    host = adapters.table("host µs")
    for call, time in host[OURS].items():
        yield Comparison(f"{call}, host time", {"1": time / host[ORIGINAL][call]})


def slower_cases(results: Results) -> str:
    rows = []
    for case, ratios in _comparisons(results):
        if lost := {where: ratio for where, ratio in ratios.items() if ratio >= NOTABLE}:
            rows.append([case, listed(lost), f"{max(lost.values()):.2f}"])
    return grid([f"Where we take at least {NOTABLE} times as long", "Tokens", "At worst"], rows)
