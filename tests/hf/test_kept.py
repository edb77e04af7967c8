"""What a patched layer keeps between calls, and that it never goes stale."""

import copy
import gc
import io
import pickletools
import weakref
import zipfile
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import rope_dispatch as rd
from rope_dispatch.hf._probes.norm import recognise_norm
from rope_dispatch.hf._run import call_site, fused_norm, fusion, plans

from .diffusion_models import diffusion_model, run
from .models import LAYERS, assert_same, causal_lm, fused_calls, output_and_gradients, patched_twin, tokens


@pytest.fixture
def specs(monkeypatch):
    spy = mock.Mock(wraps=call_site.Plan)
    monkeypatch.setattr(call_site, "Plan", spy)
    return spy


@pytest.mark.targets("cpu-cpu", "torch-deferred")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("family", ["qwen3", "olmo2", "hunyuan"])
def test_each_shape_takes_one_spec_and_each_module_one_norm(target, family, mode, routed, specs, monkeypatch):
    twin, norms = patched_twin(causal_lm(family)), mock.Mock(wraps=fused_norm.KeptNorm)
    monkeypatch.setattr(fused_norm, "KeptNorm", norms)
    routed.reset_mock(), specs.reset_mock()
    with mode(), rd.use_backend(target.backend):
        for length in (7, 1, 7):
            twin(tokens(length=length))
    assert (specs.call_count, norms.call_count, fused_calls(routed)) == (2, 2 * LAYERS, 3 * LAYERS)


@pytest.mark.targets("cpu-cpu", "cuda-gpu", "triton-gpu")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3", "gpt_neox"])
def test_a_later_pass_without_gradients_is_replayed_on_its_own_tables(target, family, mode, monkeypatch):
    model = causal_lm(family).to(target.device)
    twin, ids = patched_twin(model), tokens(device=target.device)
    positions = torch.arange(ids.shape[1], device=target.device)[None]
    with mode(), rd.use_backend(target.backend):
        for _ in range(2):
            twin(ids, position_ids=positions)
        monkeypatch.setattr(plans.Plan, "rotate", mock.Mock(side_effect=AssertionError("it was not replayed")))
        assert_same(*([one(ids.flip(1), position_ids=3 * positions, use_cache=True)[0]] for one in (twin, model)))


@pytest.mark.targets("torch-deferred")
def test_more_blocks_of_a_diffusion_model_make_no_more_specs(target, specs):
    (model, inputs), counts = diffusion_model("flux"), []
    for _ in range(2):
        twin = copy.deepcopy(model)
        rd.hf.patch(twin)
        specs.reset_mock()
        with rd.use_backend(target.backend):
            assert_same([run(twin, inputs)], [run(model, inputs)])
        counts.append(specs.call_count)
        for blocks in (model.transformer_blocks, model.single_transformer_blocks):
            blocks.append(copy.deepcopy(blocks[0]))
    assert counts[0] == counts[1] > 0


K_NORMS = {"qwen3": "k_norm", "hunyuan": "key_layernorm"}
NORM_CHANGES = {
    "weight": lambda norm: setattr(norm, "weight", nn.Parameter(norm.weight.detach().flip(0))),
    "an equal weight": lambda norm: setattr(norm, "weight", nn.Parameter(norm.weight.detach())),
    "weight's data": lambda norm: setattr(norm.weight, "data", norm.weight.detach().flip(0)),
    "weight's shape": lambda norm: setattr(norm.weight, "data", norm.weight.detach()[:1]),
    "weight's dtype": lambda norm: setattr(norm.weight, "data", norm.weight.detach().half()),
    "frozen weight": lambda norm: norm.weight.requires_grad_(False),
    "eps": lambda norm: setattr(norm, "variance_epsilon", 0.5),
    "a hook": lambda norm: norm.register_forward_hook(lambda module, args, result: 2 * result),
}


@pytest.mark.parametrize("change", NORM_CHANGES)
@pytest.mark.parametrize("family", ["qwen3", "hunyuan"])
def test_a_norm_that_changes_after_a_call(family, change):
    model, ids = causal_lm(family), tokens()
    twin = patched_twin(model)
    for mode in (torch.enable_grad, torch.no_grad, torch.no_grad):
        with mode():
            twin(ids)
    for changed in (model, twin):
        NORM_CHANGES[change](changed.model.layers[0].self_attn.get_submodule(K_NORMS[family]))
    with torch.no_grad():
        assert_same([twin(ids)[0]], [model(ids)[0]])
    found, expected = (output_and_gradients(one, ids) for one in (twin, model))
    assert [tensor.dtype for tensor in found] == [tensor.dtype for tensor in expected]
    assert_same(*([tensor for tensor in tensors if tensor.dtype == torch.float32] for tensors in (found, expected)))


class MarkedParameter(nn.Parameter):
    pass


UNPROBED_STATES = {
    "a buffer": lambda norm: norm.register_buffer("scale", torch.ones(1)),
    "a child": lambda norm: norm.add_module("inner", nn.Identity()),
    "another parameter": lambda norm: norm.register_parameter("gain", nn.Parameter(torch.ones(1))),
    "a bias that was None": lambda norm: setattr(norm, "bias", nn.Parameter(torch.ones(16))),
    "a subclass for the weight": lambda norm: setattr(norm, "weight", MarkedParameter(norm.weight.detach())),
    "an equal eps that is a tensor": lambda norm: setattr(norm, "eps", torch.tensor(norm.eps, dtype=torch.float64)),
    "a setting": lambda norm: setattr(norm, "elementwise_affine", False),
    "a setting that is a tensor": lambda norm: setattr(norm, "elementwise_affine", torch.ones(2)),
    "a backward pre-hook": lambda norm: norm.register_full_backward_pre_hook(lambda module, gradients: None),
    "compilation": lambda norm: norm.compile(backend="eager"),
}


@pytest.mark.parametrize("change", UNPROBED_STATES)
def test_a_norm_in_a_state_that_was_not_probed_is_not_fused(change):
    module = nn.LayerNorm(16, bias=False)
    attention, fused = nn.ModuleDict({"norm": module}), fusion.Fusion({"norm": recognise_norm(module)}, [])
    assert fused.why_unfused(attention) is None
    UNPROBED_STATES[change](module)
    assert fused.why_unfused(attention)


def test_a_bias_that_is_replaced_after_a_call():
    model, ids, bias = causal_lm("phi"), tokens(), torch.randn(16)
    twin = patched_twin(model)
    twin(ids)
    for changed in (model, twin):
        changed.model.layers[0].self_attn.q_layernorm.bias = nn.Parameter(bias.clone())
    assert_same([twin(ids).logits], [model(ids).logits])


def test_no_weight_is_kept_alive():
    original, name = patched_twin(causal_lm("qwen3")), "model.layers.0.self_attn.q_norm.weight"
    twin, stand_in = copy.deepcopy(original), 2 * original.get_parameter(name)
    twin(tokens())
    torch.func.functional_call(original, {name: stand_in}, tokens())
    references = weakref.ref(twin.get_parameter(name)), weakref.ref(stand_in)
    del twin, stand_in
    gc.collect()
    assert [reference() is None for reference in references] == [True, True]


@pytest.mark.targets("cpu-cpu", "torch-deferred")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_tables_that_served_inference_then_serve_training(target, mode):
    def results(stack):
        output = stack.model.layers[0].self_attn(x, tables, None)[0]
        return [output, *torch.autograd.grad(output.sin().sum(), [x, *learned])]

    model, x = causal_lm("qwen3"), torch.randn(2, 5, 64, requires_grad=True)
    twin, tables = patched_twin(model), model.model.rotary_emb(x, torch.arange(5)[None])
    with rd.use_backend(target.backend):
        with mode():
            twin.model.layers[0].self_attn(x, tables, None)
        for learned in ([], [tables[0]]):
            tables[0].requires_grad_(bool(learned))
            assert_same(results(twin), results(model))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_dispatch_mode_sees_the_same_ops_at_each_call(mode):
    """A selective checkpoint needs that when it is recomputed."""

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            ops[-1].append(op)
            return op(*args, **(kwargs or {}))

    twin, x, ops = patched_twin(causal_lm("qwen3")), torch.randn(2, 5, 64), []
    tables = twin.model.rotary_emb(x, tokens(1, 5))
    for _ in range(2):
        ops.append([])
        with mode(), Recorder():
            twin.model.layers[0].self_attn(x, tables, None)
    assert torch.ops.rope_dispatch.apply_cos_sin.default in ops[0]
    assert ops[0] == ops[1]


def test_a_pickle_names_only_its_loader():
    model, file = diffusion_model("flux")[0], io.BytesIO()
    rd.hf.patch(model)
    torch.save([model, patched_twin(causal_lm("qwen3"))], file)
    with zipfile.ZipFile(file) as archive:
        (pickled,) = (archive.read(name) for name in archive.namelist() if name.endswith("data.pkl"))
    names = {name for code, name, _ in pickletools.genops(pickled) if code.name == "GLOBAL" and "rope_disp" in name}
    assert names == {"rope_dispatch.hf._pickles load_attention"}
