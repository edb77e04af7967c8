"""The benchmarks of whole models, at a tiny size on the CPU. Nothing is timed."""

from unittest import mock

import pytest
import torch

from benchmarks import timing
from benchmarks.bench import Bench
from benchmarks.model_contestants import CEILING, LLAMA, PATCHED, QWEN3, STOCK, Target, language_model
from benchmarks.pages.models import work_of
from benchmarks.suites import compiled, diffusion, generation, model_training
from rope_dispatch.hf._run import launch

from . import diffusion_models

_SMALL = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "vocab_size": 64}
TINY = {"Qwen3-0.6B": QWEN3 | _SMALL, "Llama-3.2-1B": LLAMA | _SMALL}
TIMES = {STOCK: 1.2e6, PATCHED: 1.2e6, CEILING: 1e6}


@pytest.fixture(autouse=True)
def _tiny(monkeypatch):
    def run_once(steps, calls, waits, more_rounds=1):
        return {name: (step(), TIMES[name] if waits else TIMES[name] / 2)[1] for name, step in steps.items()}

    monkeypatch.setattr(generation, "MODELS", TINY)
    monkeypatch.setattr(model_training, "LORA_MODELS", TINY)
    monkeypatch.setattr(model_training, "LORA_SEQUENCE", 16)
    models = {title: (sizes, model_training.MODELS[title][1], 0) for title, sizes in TINY.items()}
    monkeypatch.setattr(model_training, "MODELS", models)
    ((olmo, *targets),) = model_training.OLMO_MODELS.values()
    small = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 64, "vocab_size": 64}
    monkeypatch.setattr(model_training, "OLMO_MODELS", {"tiny": (olmo | small, *targets)})
    monkeypatch.setattr(model_training, "SEQUENCE", 16)
    monkeypatch.setattr(diffusion, "MODELS", {"tiny": (lambda _: diffusion_models.flux(), "pos_embed", 1.3)})
    monkeypatch.setattr(model_training, "SHORT_QWEN3", TINY["Qwen3-0.6B"])
    for suite in (generation, model_training, diffusion, compiled):
        monkeypatch.setattr(suite, "DEVICE", "cpu")
    monkeypatch.setattr(timing, "eager_microseconds", run_once)
    monkeypatch.setattr(timing, "peak_bytes", lambda step: 0)


def wan_row(bench):
    with mock.patch.object(diffusion, "MODELS", {"tiny": (lambda _: diffusion_models.wan(), "rope", 1.07)}):
        diffusion.diffusion(bench)


# Each suite, and the targets that it misses when the patch gains nothing.
TARGETS = {
    generation.generation: [f"{title}, `generate`, patched time over the ceiling" for title in TINY],
    model_training.model_training: [f"{title}, training, patched time over the ceiling" for title in TINY],
    model_training.lora_training: [f"{title}, LoRA, patched time over the ceiling" for title in TINY],
    model_training.olmo_training: ["tiny, training, patched time over stock"],
    model_training.autocast_training: [
        "4 layers of Qwen3-0.6B under autocast, training, patched time over the ceiling"
    ],
    diffusion.diffusion: ["tiny, patched time over stock"],
    wan_row: ["tiny, patched time over stock"],
}
SUITES = pytest.mark.parametrize("suite", TARGETS)


@SUITES
def test_it_reports_each_contestant_and_the_target(suite, capsys):
    bench = Bench(None, [], "torch", set())
    suite(bench)
    rows = {line.split(" | ")[0]: line for line in capsys.readouterr().out.splitlines()}
    assert all(" | 1.00 | 1.20 |" in rows[f"| {name}"] for name in (STOCK, PATCHED))
    assert " | 1.20 | 1.00 |" in rows[f"| {CEILING}"]
    assert bench.report.missed == TARGETS[suite]


@pytest.mark.parametrize(("name", "tokens"), [("graph_decoding", 1), ("batch_generation", 2 * 16)])
@pytest.mark.ci
def test_other_ways_to_decode_reach_the_manual(name, tokens, monkeypatch):
    def run_once(steps):
        return {name: (step(), TIMES[name])[1] for name, (step,) in steps.items()}

    monkeypatch.setattr(timing, "graph_microseconds", run_once)
    monkeypatch.setattr(generation, "REQUESTS", 2)
    monkeypatch.setattr(generation, "NEW_TOKENS_IN_BATCH", 16)
    getattr(generation, name)(bench := Bench(None, [], "torch", set()))
    for title in TINY:
        ((_, table),) = work_of({(name, "cuda"): bench.report.run}, title)
        assert table["tokens/s"][PATCHED] == pytest.approx(tokens / 1.2, rel=1e-4)


def test_a_slow_host_is_held_to_the_ceiling(monkeypatch):
    monkeypatch.setattr(timing, "eager_microseconds", lambda steps, **options: TIMES)
    bench = Bench(None, [], "torch", set())
    diffusion.diffusion(bench)
    assert bench.report.missed == ["tiny, on a slow host, patched time over the ceiling"]


@pytest.mark.parametrize(("sizes", "parameters"), [(QWEN3, 596_049_920), (LLAMA, 1_235_814_400)])
def test_the_models_have_their_published_sizes(sizes, parameters):
    assert language_model(sizes, "meta").num_parameters() == parameters


@SUITES
def test_it_refuses_to_time_a_wrong_result(suite, monkeypatch):
    execute = launch.LaunchSpec.launch

    def wrong_beside_a_norm(spec, planes, q, k, q_norm, *rest):
        is_spared = q_norm is None or (suite is generation.generation and q.shape[2] > 1)
        return execute(spec, planes if is_spared else (planes[0], -planes[1]), q, k, q_norm, *rest)

    monkeypatch.setattr(launch.LaunchSpec, "launch", wrong_beside_a_norm)
    with pytest.raises(SystemExit, match="gives wrong results"):
        suite(Bench(None, [], "torch", set()))


@pytest.mark.ci
def test_it_refuses_to_time_a_batch_that_is_wrong_only_when_packed(monkeypatch):
    execute = launch.LaunchSpec.launch

    def wrong_for_two_requests(spec, planes, q, *rest):
        return execute(spec, (planes[0], -planes[1]) if q.shape[2] == 2 else planes, q, *rest)

    monkeypatch.setattr(launch.LaunchSpec, "launch", wrong_for_two_requests)
    monkeypatch.setattr(generation, "REQUESTS", 2)
    monkeypatch.setattr(generation, "NEW_TOKENS_IN_BATCH", 16)
    with pytest.raises(SystemExit, match="gives wrong results"):
        generation.batch_generation(Bench(None, [], "torch", set()))


@pytest.mark.slow
@pytest.mark.parametrize("suite", [compiled.compiled_training, compiled.compiled_diffusion, compiled.compiled_decoding])
@pytest.mark.ci
def test_the_compiled_suites(suite, monkeypatch):
    sizes, strict = TINY["Qwen3-0.6B"] | {"num_hidden_layers": 1}, Target(STOCK, 0.9)
    monkeypatch.setattr(compiled, "TRAINED", {"tiny": (sizes, strict)})
    monkeypatch.setattr(compiled, "DENOISERS", {"tiny": (lambda _: diffusion_models.qwen_image(), "pos_embed", strict)})
    monkeypatch.setattr(compiled, "DECODED", sizes)
    monkeypatch.setattr(compiled, "NO_SLOWER", strict)
    compile_ = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda it, fullgraph, mode=None: compile_(it, backend="eager", fullgraph=True)
    )
    bench = Bench(None, [], "torch", set())
    suite(bench)
    assert len(bench.report.missed) == 1
