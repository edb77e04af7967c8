"""Each message that docs/troubleshooting.md quotes is one that the library gives."""

import re

import pytest
import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

import rope_dispatch as rd

from ..support.processes import ROOT, run_python
from .test_docs import blocks

QUOTES = blocks(ROOT / "docs/troubleshooting.md", "message")
TABLE, HEADS, POSITIONS = rd.RopeTable.build(64, 16), torch.ones(2, 4, 64), torch.arange(2)


def handle_after(change):
    config = Qwen3Config(vocab_size=16, hidden_size=32, intermediate_size=32, num_hidden_layers=2, head_dim=16)
    model = Qwen3ForCausalLM(config)
    handle = rd.hf.patch(model)
    change(model)
    model(torch.tensor([[1, 2]]))
    return str(handle)


def add_hook(model):
    exec("def log_norms(*arguments): pass", script := {"__name__": "__main__"})  # the message names any other package
    model.model.layers[0].self_attn.q_norm.register_forward_hook(script["log_norms"])


def error_of_append(slots=POSITIONS, positions=POSITIONS, **options):
    cache = rd.KVCache(torch.zeros(8, 4, 64), torch.zeros(8, 4, 64))
    with pytest.raises((IndexError, RuntimeError)) as raised:
        rd.append_kv(HEADS, HEADS, cache, slots, TABLE, positions, **options)
    return f"{raised.typename}: {raised.value}"


def warning_with(compiler, cache):
    program = """
        import warnings
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            rd.rotary_embedding(torch.ones(2, 4, 64), None, rd.RopeTable.build(64, 16), layout="thd")
        print(*(f"{warning.category.__name__}: {warning.message}" for warning in caught))
    """
    return run_python(program, {"CXX": compiler, "ROPE_DISPATCH_CACHE_DIR": str(cache)}).stdout


# By a word that only its quotation has.
CASES = {
    "forward hook": lambda _: handle_after(add_hook),
    "float64": lambda _: handle_after(torch.nn.Module.double),
    "no C++ compiler": lambda folder: warning_with(str(folder / "missing"), folder),
    "failed": lambda folder: warning_with("false", folder),
    "positions[1]": lambda _: error_of_append(positions=torch.tensor([0, 16])),
    "slots[1]": lambda _: error_of_append(slots=torch.tensor([0, 8])),
    "no_grad": lambda _: error_of_append(k_norm=torch.nn.RMSNorm(64)),
}


@pytest.mark.parametrize("quote", QUOTES, ids=range(len(QUOTES)))
def test_the_message_is_real(quote, tmp_path):
    (case,) = (case for word, case in CASES.items() if word in quote)
    assert re.search(".+".join(map(re.escape, quote.strip().split("..."))), case(tmp_path))
