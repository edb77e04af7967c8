import json
import runpy
import sys
import warnings
from unittest import mock

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, Qwen2Config, Qwen2ForCausalLM

import rope_dispatch as rd

from ..support.processes import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def generate(monkeypatch, capsys):
    """Runs the script in this process, since importing transformers takes longer than most runs."""

    def run(*arguments, script="generate.py", compares=True):
        monkeypatch.setattr(sys, "argv", [script, *["--compare"] * compares, *map(str, arguments)])
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*falls back")
            runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def checkpoint(tmp_path):
    """Large weights, so that a wrong rotation changes the tokens."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=256, num_hidden_layers=2, initializer_range=0.3, eos_token_id=None, **sizes)
    LlamaForCausalLM(config).save_pretrained(tmp_path)
    vocabulary = {byte: token for token, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_random_checkpoint_decodes_as_in_transformers(generate, checkpoint, device):
    assert "All 96 tokens equal transformers'." in generate("--model", checkpoint, "--device", device)


def test_a_scaled_checkpoint_decodes_as_in_transformers(generate, checkpoint):
    config = checkpoint / "config.json"
    scaling = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 32.0, "original_max_position_embeddings": 64}
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_parameters": scaling}))
    assert "All 96 tokens equal transformers'." in generate("--model", checkpoint, "--device", "cpu")


def test_a_hadamard_table_changes_the_codes_but_not_attention(generate, checkpoint):
    assert "All 96 tokens equal transformers'." in generate("--model", checkpoint, "--hadamard")
    options = "--model", checkpoint, "--cache", "nvfp4"
    assert generate(*options, "--hadamard", compares=False) != generate(*options, compares=False)


def test_the_formats_are_ranked_by_their_precision(generate, checkpoint):
    output = generate("--model", checkpoint, "--tokens", 60, script="compare_formats.py", compares=False)
    rows = {
        name.strip(" `"): (int(size), float(kl))
        for _, name, size, kl, *_ in (it.split("|") for it in output.splitlines()[2:])
    }
    channels = 2 * 2 * 2 * 32
    assert (rows["float32"], rows["nvfp4"][0]) == ((4 * channels, 0), channels * 9 // 16)
    assert rows["float16"][1] < rows["int8_by_head"][1] < rows["fp8_by_head"][1] < rows["nvfp4"][1]
    assert generate("--model", checkpoint, "--cache", "nvfp4", compares=False) != generate(
        "--model", checkpoint, compares=False
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_shifted_ring_attends_as_a_fresh_pass_over_its_tokens(generate, checkpoint, device):
    """In one layer, keys and values depend only on their own token and position."""
    options = "--window", 12, "--shift", 5, "--max-new-tokens", 9, "--device", device
    assert "in a window of 12" in generate("--model", checkpoint, *options, script="stream.py", compares=False)
    model = LlamaForCausalLM.from_pretrained(checkpoint, num_hidden_layers=1).to(device).requires_grad_(False)
    decoder = runpy.run_path(str(ROOT / "examples/stream.py"))["RingDecoder"](model, "float32", 12, 3, 5)
    tokens = torch.randint(256, [50]).tolist()
    states = [decoder.hidden_states([[token]]) for token in tokens][-1]
    positions = [0, 1, 2, *range(decoder.position - 9, decoder.position)]
    assert positions[-1] < 17
    inputs = {"input_ids": tokens[:3] + tokens[-9:], "position_ids": positions, "attention_mask": [1] * 12}
    expected = model.model(**{name: torch.tensor([it], device=device) for name, it in inputs.items()})
    torch.testing.assert_close(states[0], expected.last_hidden_state[0, -1], rtol=1e-3, atol=1e-3)


def test_continuous_batching_decodes_from_the_wrapped_cache(generate, checkpoint, monkeypatch):
    """The long prompt fills more than a page, in several steps."""
    appends = mock.Mock(wraps=rd.append_kv)
    monkeypatch.setattr(rd, "append_kv", appends)
    options = "--model", checkpoint, "--device", "cpu", "--max-new-tokens", 8, "short", "a longer one " * 22
    assert "All 16 tokens equal transformers'." in generate(*options, script="continuous_batching.py", compares=False)
    assert sum(len(call.args[0]) for call in appends.call_args_list) >= 2 * (13 * 22 + 7)


def test_a_wrapped_layer_of_either_group_holds_what_transformers_stored():
    example = runpy.run_path(str(ROOT / "examples/continuous_batching.py"))
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    types = ["sliding_attention", "full_attention", "sliding_attention"]
    window = {"use_sliding_window": True, "sliding_window": 64, "layer_types": types}
    model, matches = Qwen2ForCausalLM(Qwen2Config(vocab_size=64, num_hidden_layers=3, **window, **sizes)).eval(), {}

    def compare(attention, _, step, __):
        if "write_index" in step:
            layer = example["PagedLayer"](step["cache"], attention.layer_idx)
            held, new = layer.cache.gather(layer.slots(step["write_index"]))[1], attention.v_proj(step["hidden_states"])
            matches.setdefault(attention.layer_idx, set()).add(torch.equal(held.flatten(), new.flatten()))

    for layer in model.model.layers:
        layer.self_attn.register_forward_hook(compare, with_kwargs=True)
    example["generate_batch"](model, [[1, 2, 3], list(range(40))], 3)
    assert matches == {index: {True} for index in range(3)}


@pytest.mark.network
def test_smollm2_decodes_as_in_transformers(generate, request):
    output = generate("--device", "cpu", "--max-new-tokens", 32 if request.config.getoption("--full") else 6)
    assert "tokens equal transformers'." in output
    assert "The capital of France is Paris" in output


@pytest.mark.parametrize(
    ("clean", "saved", "cause"),
    [("{", "\ufeff{", "BOM"), ('"vocab_size": 256', '"vocab_size": "256"', "vocab_size"), ("silu", "SILU", "SILU")],
)
def test_a_config_that_transformers_cannot_read_is_explained(generate, checkpoint, clean, saved, cause):
    config = checkpoint / "config.json"
    config.write_text(config.read_text().replace(clean, saved, 1), encoding="utf-8")
    with pytest.raises(SystemExit, match=f"(?s)cannot load.*{cause}"):
        generate("--model", checkpoint)
