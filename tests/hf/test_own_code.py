"""Where "auto" has only the `torch` backend, a patched model runs its own code, and its handle says why."""

import copy
from types import SimpleNamespace

import pytest
import torch

import rope_dispatch as rd
from rope_dispatch._dispatch import registry
from rope_dispatch.hf._run import own_code

from ..compiled.exporters import CAN_TRACE
from ..support.processes import run_python
from . import diffusion_models
from .models import ATTENTIONS, LAYERS, assert_same, causal_lm, output_and_gradients, tokens


@pytest.fixture
def only_torch(monkeypatch):
    monkeypatch.setattr(registry.load_backend("cpu"), "unavailable", lambda device: "it is broken")
    monkeypatch.setattr(own_code, "_reasons", {})
    monkeypatch.setattr(own_code, "_answers", {})


def patched(model, routed, **options):
    handle = rd.hf.patch(twin := copy.deepcopy(model), **options)
    routed.reset_mock()
    return twin, handle


@pytest.mark.parametrize("family", ["qwen3", "phi"])
def test_the_results_are_the_models_own_bits(only_torch, routed, family):
    model, ids = causal_lm(family), tokens()
    twin, handle = patched(model, routed)
    assert all(map(torch.equal, output_and_gradients(twin, ids), output_and_gradients(model, ids)))
    assert (routed.call_count, handle.patched, handle.fused, list(handle.skipped)) == (0, [], [], ATTENTIONS)
    assert "only the torch backend is left" in repr(handle) and "cpu: it is broken" in repr(handle)


def test_a_processor_runs_its_own_code(only_torch, routed):
    model, inputs = diffusion_models.diffusion_model("flux")
    twin, handle = patched(model, routed)
    assert torch.equal(diffusion_models.run(twin, inputs), diffusion_models.run(model, inputs))
    assert handle.skipped and not handle.patched and not routed.called


def test_a_backend_that_is_named_still_serves(only_torch, routed):
    twin, handle = patched(causal_lm("qwen3"), routed)
    with rd.use_backend("torch"):
        twin(tokens())
        assert (routed.call_count, handle.fused, handle.skipped) == (LAYERS, ATTENTIONS, {})


@pytest.mark.parametrize(("order", "launches"), [("torch", 2 * LAYERS), ("auto", 0)])
def test_a_checkpoint_is_recomputed_as_it_was_computed(only_torch, routed, order, launches):
    model, ids = causal_lm("qwen3").train(), tokens()
    twin, _ = patched(model, routed)
    twin.gradient_checkpointing_enable({"use_reentrant": False})
    with rd.use_backend(order):
        loss = twin(ids, labels=ids).loss
    loss.backward()
    model(ids, labels=ids).loss.backward()
    assert_same(*([weight.grad for weight in own.parameters()] for own in (twin, model)))
    assert routed.call_count == launches


def test_keep_dtype_holds(only_torch, routed):
    twin, _ = patched(causal_lm("qwen3"), routed, keep_dtype=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert twin(tokens(), use_cache=True).past_key_values.layers[0].keys.dtype == torch.bfloat16
    assert not routed.called


if CAN_TRACE:

    def test_the_jit_tracer_gets_the_models_own_code_with_keep_dtype(routed):
        attention = (
            patched(causal_lm("qwen3").requires_grad_(False), routed, keep_dtype=True)[0].model.layers[0].self_attn
        )
        keys, tables = [], tuple(torch.randn(2, 1, 3, attention.head_dim))
        cache = SimpleNamespace(update=lambda k, v, *rest, **options: keys.append(k) or (k, v))
        with torch.autocast("cpu", torch.bfloat16):
            states = torch.randn(1, 3, attention.config.hidden_size)
            torch.jit.trace(lambda states: attention(states, tables, None, cache)[0], states, check_trace=False)
        assert (keys[0].dtype, routed.call_count) == (torch.bfloat16, 0)


def test_the_choice_follows_the_models_dtype(routed):
    twin, handle = patched(causal_lm("qwen3").double(), routed)
    twin(tokens())
    assert not routed.called and all("float64" in reason for reason in handle.skipped.values()) and not handle.patched
    twin.float()(tokens())
    assert (routed.call_count, handle.fused, handle.skipped) == (LAYERS, ATTENTIONS, {})


@pytest.mark.slow
@pytest.mark.ci
def test_with_no_compiler_the_handle_knows_before_any_call(tmp_path):
    program = """
        from tests.hf.models import causal_lm
        print(rd.hf.patch(causal_lm("qwen3")))
    """
    printed = run_python(program, {"PATH": tmp_path, "CXX": None, "ROPE_DISPATCH_CACHE_DIR": tmp_path}).stdout
    assert f"0 patched, 0 fused, 0 unfused, {LAYERS} skipped" in printed and "C++ compiler" in printed
