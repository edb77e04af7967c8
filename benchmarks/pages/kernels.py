"""The blocks on single calls."""

from collections.abc import Mapping, Sequence

from ..contestants import EAGER, FLASHINFER, FLOOR, OURS, SGLANG, VLLM
from ..markdown import figure, grid, paragraph, span
from ..results import Results, Table
from ..suites.in_layer import MEAN, NORM, NORM_STORE, ROTATE, STORE, WORST

LIBRARIES = SGLANG, FLASHINFER, VLLM
JOBS = {ROTATE: "Rotate", STORE: "Rotate and store", NORM: "Norm and rotate", NORM_STORE: "Norm, rotate and store"}
OPS = {"`rotary_embedding`": JOBS[ROTATE], "`append_kv`": JOBS[STORE]}
_SHOWN_TOKENS = "1", "32", "256", "2048"


def layer_times(results: Results) -> Table:
    return results["in_layer", "cuda"].table("µs added to a layer")


def ratios_in_a_layer(results: Results) -> dict[str, Table]:
    """By job: our time over the fastest library's, for each token count and model."""
    run = results["in_layer", "cuda"]
    rivals = dict.fromkeys((ROTATE, STORE, NORM), "the best peer") | {NORM_STORE: VLLM}
    return {job: run.table(f"{job} in a layer, over {rival}", at_start=True) for job, rival in rivals.items()}


def _cells(column: Mapping[str, float], names: Sequence[str]) -> list[str]:
    return [figure(column[name]) if name in column else "" for name in names]


def kernel_headlines(results: Results) -> str:
    times = results["serving", "cuda"].table("`append_kv`")["2048"]
    mean = results["in_layer", "cuda"].value("over the best peer, geometric mean")
    worst = max(column[WORST] for ratios in ratios_in_a_layer(results).values() for column in ratios.values())
    return paragraph(
        f"For 2048 tokens with Llama 3 8B's heads, a rotation and a store take {figure(times[OURS])} µs, where plain "
        f"PyTorch takes {figure(times[EAGER])} and SGLang {figure(times[SGLANG])}. Inside the layers of six models, "
        f"our kernels take {mean:.2f} times as long as the fastest of SGLang, FlashInfer and vLLM on average, and "
        f"{worst:.2f} times at worst."
    )


def in_a_layer(results: Results) -> str:
    times, names = layer_times(results), (OURS, *LIBRARIES)
    rows = [
        [title if tokens == _SHOWN_TOKENS[0] else "", tokens, *_cells(times[tokens], [f"{job}: {it}" for it in names])]
        for job, title in JOBS.items()
        for tokens in _SHOWN_TOKENS
    ]
    return grid(["µs added to a layer", "Tokens", *names], rows)


def over_the_best_library(results: Results) -> str:
    rows = [
        [JOBS[job], *(f"{ratios[it][MEAN]:.2f} ({ratios[it][WORST]:.2f})" for it in _SHOWN_TOKENS)]
        for job, ratios in ratios_in_a_layer(results).items()
    ]
    return grid(["Our time over the fastest library's, by tokens", *_SHOWN_TOKENS], rows)


def long_prefills(results: Results) -> str:
    names = OURS, *LIBRARIES, EAGER, FLOOR
    rows = [[job, *_cells(results["serving", "cuda"].table(op)["16384"], names)] for op, job in OPS.items()]
    return grid(["µs for 16384 tokens", *names[:-2], "Plain PyTorch", "A copy"], rows)


def quantised_stores(results: Results) -> str:
    times, names = results["formats", "cuda"].table(), (OURS, FLASHINFER, VLLM)
    formats = dict.fromkeys(row.rpartition(": ")[0] for row in times["16384"])
    rows = [[work, *_cells(times["16384"], [f"{work}: {name}" for name in names])] for work in formats]
    return grid(["µs to store 16384 tokens", *names], rows)


def host_time(results: Results) -> str:
    times, names = results["host", "cuda"].table(), (OURS, *LIBRARIES, EAGER)
    rows = [[job, *_cells(times[op], names)] for op, job in OPS.items()]
    return grid(["Host µs for one token", *names[:-1], "Plain PyTorch"], rows)


def first_calls(results: Results) -> str:
    on_gpu, on_cpu = results["startup", "cuda"], results["cpu", "cpu"]
    cases = {"With an empty build cache": "empty build cache", "In a later process": "later process"}
    rows = [[title, *(f"{run.value(words):.2g}" for run in (on_gpu, on_cpu))] for title, words in cases.items()]
    rows.insert(1, ["With new head counts or options", f"{on_gpu.value('new kind'):.2g}", "Nothing compiles"])
    return grid(["Seconds for the first call", "GPU", "CPU"], rows)


def rotation_on_cpu(results: Results) -> str:
    columns = results["cpu", "cpu"].table("`rotary_embedding`")
    many, one, passes = (
        span(list(columns[name].values()))
        for name in ("over torch.compile", "one token over torch.compile", "over one pass")
    )
    return paragraph(
        "Over three models' heads, three dtypes and both styles, an in-place rotation of 4096 tokens takes "
        f"{many} times as long as the plain formula under `torch.compile`, and one of a single token {one} times. "
        f"The long one takes {passes} times as long as the simplest pass over the same bytes."
    )


def torch_backend(results: Results) -> str:
    run, names = results["fallback", "cuda"], {OURS: "The `torch` backend", EAGER: "The plain formula"}
    rows = [[title, *(f"{column[name]:.0f}" for column in run.table().values())] for name, title in names.items()]
    return grid([f"Rotate and store, on an {run.hardware}", *run.table()], rows)
