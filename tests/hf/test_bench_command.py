"""`python -m rope_dispatch bench`, on folders that hold only a config."""

import json
import re

import pytest
import torch

from rope_dispatch._cli import bench, main

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3, "head_dim": 16}
QWEN3 = SIZES | {"model_type": "qwen3", "num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(bench, "_LEAST_ROUNDS", 1)
    monkeypatch.setattr(bench, "_MOST_ROUNDS", 0)
    monkeypatch.setattr(bench, "_NEW_TOKENS", 2)

    def run_on(config, *options):
        if config is not None:
            (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
        return main(["bench", str(tmp_path), "--device", "cpu", "--tokens", "8", *options]), *capsys.readouterr()

    return run_on


def test_it_prints_both_speed_ups_and_the_handle(run):
    status, output, progress = run(QWEN3, "--layers", "2")
    assert status == 0
    assert output.startswith("Qwen3ForCausalLM, 2 layers")
    timed = r"^(\w+).* with the patch: \d+\.\d\dx\.\n  Those are the fastest of 2 rounds.*\n  The results agree"
    assert re.findall(timed, output, re.M) == ["Decoding", "Training"]
    assert output.endswith("<Patch: 2 patched, 2 fused, 0 unfused, 0 skipped>\n")
    assert "with random weights" in progress


@pytest.mark.parametrize(
    ("patched_ms", "summary"),
    [
        ([5, 5, 5, 5, 5, 5, 40], "2.00x.\n  Those are the fastest of 7 rounds. A typical round gave 2.00x to 2.00x."),
        ([20] * 7, "0.50x.\n  Those are the fastest of 7 rounds. A typical round gave 0.50x to 0.50x."),
        ([8, 8, 8, 12.5, 12.5, 12.5, 12.5], "gave 0.80x to 1.25x, so the difference is within the noise."),
    ],
)
def test_it_says_when_a_difference_is_noise(patched_ms, summary):
    assert bench._summary([10] * 7, patched_ms).endswith(summary)


def test_it_loads_weights_only_when_asked(run, tmp_path):
    assert "found no weights" in run(QWEN3, "--pretrained")[2]
    transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**QWEN3)).save_pretrained(tmp_path)
    status, _, progress = run(None, "--pretrained")
    assert status == 0
    assert "with its own weights" in progress


def test_a_difference_that_rounding_explains_is_accepted(run, monkeypatch):
    """A deep model's rounding alone exceeds the fixed bound, as this one's exceeds a tiny bound."""
    monkeypatch.setitem(bench._BOUNDS, torch.bfloat16, 1e-5)
    status, output, _ = run(QWEN3, "--dtype", "bfloat16")
    assert status == 0
    assert max(map(float, re.findall(r"The results agree to (\S+)\.", output))) > 1e-5


def test_results_that_differ_are_not_timed(run, monkeypatch):
    def broken_patch(model):
        model.model.layers[0].self_attn.q_norm.register_forward_hook(lambda module, inputs, result: -result)
        return real_patch(model)

    real_patch = bench.patch
    monkeypatch.setattr(bench, "patch", broken_patch)
    status, output, _ = run(QWEN3)
    assert status == 1
    assert output.count("THE RESULTS DIFFER") == 2
    assert " ms" not in output


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (None, [], "found no usable config.json"),
        ("{", [], "found no usable config.json.*not a valid JSON"),
        ({"model_type": "t5"}, [], "takes causal language models"),
        ({"model_type": "gpt2", "n_layer": 1, "n_embd": 12, "vocab_size": 8}, [], "no rotary embedding"),
        (QWEN3 | {"vocab_size": 2**40}, [], r"the model does not fit: it needs [\d.]+ GiB.*--layers"),
        (QWEN3, ["--tokens", str(2**40)], "a training step does not fit.*--tokens"),
    ],
)
def test_each_failure_is_one_message(run, config, options, message):
    status, _, errors = run(config, *options)
    assert status == 1
    assert re.search(f"^error: .*{message}", errors, re.M)


def test_a_device_that_runs_out_of_memory_gets_one_too(run, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(bench, "_training", exhausted)
    status, output, errors = run(QWEN3)
    assert (status, errors.splitlines()[-1]) == (
        1,
        "error: the device ran out of memory; pass fewer --tokens or --layers",
    )
    assert "Decoding" in output
