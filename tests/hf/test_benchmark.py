"""The `generate` benchmark's code, at a tiny size on the CPU. Nothing is timed."""

import pytest
import torch

import rope_dispatch as rd
from benchmarks import timing
from benchmarks.bench import Bench
from benchmarks.suites import generation


@pytest.fixture(autouse=True)
def _tiny(monkeypatch):
    sizes = {"num_hidden_layers": 2, "hidden_size": 512, "intermediate_size": 64, "vocab_size": 64}
    monkeypatch.setattr(generation, "SIZES", generation.SIZES | sizes)
    monkeypatch.setattr(generation, "DEVICE", "cpu")
    monkeypatch.setattr(timing, "eager_microseconds", lambda steps, **options: dict.fromkeys(steps, 1e6))


def test_it_reports_each_contestant_and_the_target(capsys):
    bench = Bench(None, [], "torch", set())
    generation.generation(bench)
    table = capsys.readouterr().out
    for name in (generation.UNPATCHED, generation.PATCHED, generation.CEILING):
        assert f"| {name} | 16.0 | 1.00 |" in table
    assert bench.report.missed == ["generate, patched time over unpatched"]


def test_it_refuses_to_time_a_wrong_result(monkeypatch):
    apply_cos_sin = rd.apply_cos_sin

    def wrong_when_decoding(q, k, cos, sin, **options):
        is_decoding = q.shape[2] == 1 and not torch.is_grad_enabled()
        return apply_cos_sin(q, k, cos, -sin if is_decoding else sin, **options)

    monkeypatch.setattr(rd, "apply_cos_sin", wrong_when_decoding)
    with pytest.raises(SystemExit, match="gives wrong logits"):
        generation.generation(Bench(None, [], "torch", set()))
