"""The benchmarks of whole models, at a tiny size on the CPU. Nothing is timed."""

from unittest import mock

import pytest

import rope_dispatch as rd
from benchmarks import timing
from benchmarks.bench import Bench
from benchmarks.model_contestants import CEILING, PATCHED, QWEN3, STOCK
from benchmarks.suites import diffusion, generation, model_training
from rope_dispatch.hf._run import launch

from . import diffusion_models

TINY = QWEN3 | {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "vocab_size": 64}


@pytest.fixture(autouse=True)
def _tiny(monkeypatch):
    def run_once(steps, **options):
        return {name: (step(), 1e6)[1] for name, step in steps.items()}

    monkeypatch.setattr(generation, "MODELS", {"tiny": (TINY, 1.35)})
    monkeypatch.setattr(model_training, "MODELS", {"tiny": (TINY, 1.65, 1)})
    ((olmo, *targets),) = model_training.OLMO_MODELS.values()
    small = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 64, "vocab_size": 64}
    monkeypatch.setattr(model_training, "OLMO_MODELS", {"tiny": (olmo | small, *targets)})
    monkeypatch.setattr(model_training, "SEQUENCE", 16)
    monkeypatch.setattr(diffusion, "MODELS", {"tiny": (lambda _: diffusion_models.flux(), "pos_embed", 1.3)})
    for suite in (generation, model_training, diffusion):
        monkeypatch.setattr(suite, "DEVICE", "cpu")
    monkeypatch.setattr(timing, "eager_microseconds", run_once)
    monkeypatch.setattr(timing, "peak_bytes", lambda step: 0)


def wan_row(bench):
    with mock.patch.object(diffusion, "MODELS", {"tiny": (lambda _: diffusion_models.wan(), "rope", 1.07)}):
        diffusion.diffusion(bench)


SUITES = pytest.mark.parametrize(
    "suite",
    [generation.generation, model_training.model_training, model_training.olmo_training, diffusion.diffusion, wan_row],
)


@SUITES
def test_it_reports_each_contestant_and_the_target(suite, capsys):
    bench = Bench(None, [], "torch", set())
    suite(bench)
    rows = {line.split(" | ")[0]: line for line in capsys.readouterr().out.splitlines()}
    assert all(" | 1.00 |" in rows[f"| {name}"] for name in (STOCK, PATCHED, CEILING))
    (missed,) = bench.report.missed
    assert missed.endswith("patched time over stock")


@SUITES
def test_it_refuses_to_time_a_wrong_result(suite, monkeypatch):
    apply_cos_sin = rd.apply_cos_sin

    def wrong_beside_a_norm(q, k, cos, sin, **options):
        is_spared = options["q_norm"] is None or (suite is generation.generation and q.shape[2] > 1)
        return apply_cos_sin(q, k, cos, sin if is_spared else -sin, **options)

    monkeypatch.setattr(launch, "apply_cos_sin", wrong_beside_a_norm)
    with pytest.raises(SystemExit, match="gives wrong results"):
        suite(Bench(None, [], "torch", set()))


def test_a_model_without_q_and_k_norms_is_timed_too(monkeypatch, capsys):
    monkeypatch.setattr(generation, "MODELS", {"tiny": (TINY | {"model_type": "llama"}, 1.2)})
    generation.generation(Bench(None, [], "cpu", set()))
    assert f"| {PATCHED} |" in capsys.readouterr().out
