"""The blocks on whole models."""

from collections.abc import Iterator, Sequence

from ..markdown import figure, grid, paragraph, span
from ..model_contestants import CEILING, LIGER, PATCHED, REAL_MODELS, STOCK
from ..results import Results, Table
from ..suites import compiled
from .provenance import gpu

# By suite.
WORK = {
    "model_training": "training step, 8 x 2048 tokens",
    "lora_training": "LoRA step, 512 tokens",
    "generation": "`generate`, batch 1",
    "graph_decoding": "decoding in a CUDA graph, batch 1",
    "batch_generation": "`generate_batch`, 16 requests",
}
# Each row's title, its suite, and words from its table's title.
_SHORTENED = [
    ("Gemma 3, 8 layers: training step", "model_training", "Gemma 3"),
    ("OLMo 2, 8 layers: training step", "olmo_training", ""),
    ("Qwen3-0.6B, 4 layers: training step with fp32 weights under autocast", "autocast_training", ""),
    ("Flux, 6 blocks: denoising 4608 tokens", "diffusion", "Flux"),
    ("Wan 1.3B, 4 blocks: denoising 32760 tokens", "diffusion", "Wan"),
]


def work_of(results: Results, model: str) -> Iterator[tuple[str, Table]]:
    """For each kind of work that has been measured, its name and its table."""
    return ((work, results[suite, "cuda"].table(model)) for suite, work in WORK.items() if (suite, "cuda") in results)


def _gain(table: Table, contestant: str = PATCHED) -> str:
    return f"{table['speed-up'][contestant]:.2f}x" if contestant in table["speed-up"] else ""


def _gains(tables: Sequence[Table]) -> str:
    return span([table["speed-up"][PATCHED] for table in tables], "x")


def _unpatched(table: Table) -> str:
    unit, column = next(iter(table.items()))
    return f"{figure(column[STOCK])} {unit}"


def _beside_liger(rows: Sequence[tuple[str, Table]]) -> str:
    cells = [[name, _unpatched(table), *(_gain(table, it) for it in (PATCHED, LIGER, CEILING))] for name, table in rows]
    return grid(["Work", "Unpatched", "Our patch", "Liger", "Ceiling"], cells)


def _compiled(results: Results) -> list[tuple[str, Table]]:
    training, denoising = results["compiled_training", "cuda"], results["compiled_diffusion", "cuda"]
    return [
        *((f"{model}, 4 layers: training step", training.table(model)) for model in compiled.TRAINED),
        *((f"{model}: denoising", denoising.table(model)) for model in compiled.DENOISERS),
        ("Qwen3-0.6B: decoding in a CUDA graph", results["compiled_decoding", "cuda"].table()),
    ]


def _on_cpu(results: Results) -> Table:
    return results["cpu", "cpu"].table("SmolLM2")


def model_headlines(results: Results) -> str:
    by_model = {model: dict(work_of(results, model)) for model in REAL_MODELS}
    rows = [
        [work[0].upper() + work[1:], *(_gain(tables[work]) for tables in by_model.values())]
        for work in next(iter(by_model.values()))
    ]
    start = f"These are the speed-ups over the unpatched model, at its real size, in bf16 on an {gpu(results)}:"
    end = (
        "Models that normalise q and k, as Qwen3 does, gain most. **The gain is small** without those norms, as in "
        f"Llama. It is also small under `torch.compile` ({_gains([table for _, table in _compiled(results)])}), "
        f"beside all of Liger's kernels ({_gain(results['liger_training', 'cuda'].table())}), and on the CPU "
        f"({span([column['speed-up'] for column in _on_cpu(results).values()], 'x')})."
    )
    return "\n\n".join([paragraph(start), grid(["Without `torch.compile`", *by_model], rows), paragraph(end)])


def real_models(results: Results) -> str:
    rows = [(f"{model}: {work}", table) for model in REAL_MODELS for work, table in work_of(results, model)]
    peaks = results["model_training", "cuda"].table("Qwen3")["peak GiB"]
    end = (
        f"Qwen3's training step also needs less memory: {figure(peaks[PATCHED])} GiB at its peak, against "
        f"{figure(peaks[STOCK])}. If the model has all of Liger's kernels already, the patch makes that step "
        f"{_gain(results['liger_training', 'cuda'].table())} as fast."
    )
    return f"{_beside_liger(rows)}\n\n{paragraph(end)}"


def shortened_models(results: Results) -> str:
    return _beside_liger([(title, results[suite, "cuda"].table(words)) for title, suite, words in _SHORTENED])


def compiled_models(results: Results) -> str:
    rows = [[name, _unpatched(table), _gain(table)] for name, table in _compiled(results)]
    return grid(["Under `torch.compile`", "Unpatched", "Our patch"], rows)


def model_on_cpu(results: Results) -> str:
    rows = [[work, f"{figure(it[STOCK])} ms", f"{it['speed-up']:.2f}x"] for work, it in _on_cpu(results).items()]
    return grid(["SmolLM2-135M, with a prompt of 512 tokens", "Unpatched", "Our patch"], rows)
