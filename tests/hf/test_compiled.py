"""Under torch.compile a patched module gives the compiler our op where that pays, and otherwise its own ops."""

import copy
import inspect

import pytest
import torch
import transformers
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from transformers.models.qwen3 import modeling_qwen3

import rope_dispatch as rd
from rope_dispatch.hf._traced import choice

from ..compiled.conftest import _fresh_compiler  # noqa: F401
from ..support.covering import only_in_full
from .diffusion_models import diffusion_model, run
from .models import ATTENTIONS, LAYERS, assert_same, causal_lm, output_and_gradients, patched_twin, tokens

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")]
OURS = "rope_dispatch.apply_cos_sin.default"


@pytest.fixture(autouse=True)
def _tiny_work_pays(monkeypatch):
    monkeypatch.setattr(choice, "_MOST_DECODED_TOKENS", 2)
    monkeypatch.setattr(choice, "_FEWEST_GPU_ELEMENTS", 0)


class Graphs:
    """A compiler that records the ops of each forward graph, without those that are unused, and runs it as it is."""

    def __init__(self):
        self.ops = []
        compilers = {"fw_compiler": self._record, "bw_compiler": lambda graph, inputs: graph}
        self._compile = aot_autograd(**compilers, partition_fn=min_cut_rematerialization_partition)  # as Inductor does

    def __call__(self, graph, inputs):
        return self._compile(graph, inputs)

    def _record(self, graph, inputs):
        self.ops.append(sorted(str(node.target) for node in graph.graph.nodes if node.op.startswith("call")))
        return graph

    def count(self, op=OURS):
        return [ops.count(op) for ops in self.ops]


def compiled_twin(model, **options):
    twin, graphs = copy.deepcopy(model), Graphs()
    handle = rd.hf.patch(twin)
    twin.compile(backend=graphs, fullgraph=True, **options)
    return twin, handle, graphs


def assert_trains_alike(twin, model, ids):
    assert_same(*(output_and_gradients(it, ids, use_cache=False) for it in (twin, model)))


@pytest.mark.targets("cuda-gpu", "hip-gpu", "triton-gpu")
def test_inductor_with_dynamic_shapes(target):
    model = causal_lm("qwen3", num_hidden_layers=1).to(target.device)
    batches = [tokens(3, length, target.device) for length in (7, 10)]
    expected = [output_and_gradients(model, ids, use_cache=False) for ids in batches]
    handle = rd.hf.patch(model)
    model.compile(fullgraph=True, dynamic=True)
    for ids, wanted, stance in zip(batches, expected, ("default", "fail_on_recompile"), strict=True):
        with torch.compiler.set_stance(stance):
            assert_same(output_and_gradients(model, ids, use_cache=False), wanted)
    assert handle.fused == ATTENTIONS[:1]


@pytest.mark.parametrize("family", only_in_full(["qwen3", "gemma3", "persimmon"], but=["qwen3"]))
def test_our_op_takes_the_place_of_the_norms_and_the_rotation(family):
    model = causal_lm(family, num_hidden_layers=1)
    twin, handle, graphs = compiled_twin(model, dynamic=True)
    for length in (7, 10):
        assert_trains_alike(twin, model, tokens(3, length))
    is_served = family != "persimmon"  # it rotates a slice of the norm's result
    assert graphs.count() == [is_served]
    assert ("aten.neg.default" in graphs.ops[0]) is not is_served
    assert (len(handle.fused), len(handle.skipped)) == (is_served, not is_served)


@torch.no_grad()
@pytest.mark.parametrize(
    ("family", "length", "reason"),
    [("qwen3", 1, "so few tokens"), ("llama", 7, "such a layer"), ("olmo2", 7, "such a layer")],
)
@pytest.mark.ci
def test_other_work_keeps_the_stock_models_ops(family, length, reason):
    model, ids = causal_lm(family, num_hidden_layers=1), tokens(2, length)
    twin, handle, graphs = compiled_twin(model)
    model.compile(backend=graphs, fullgraph=True)
    assert_same(*([it(ids, use_cache=False).logits] for it in (twin, model)))
    assert graphs.ops[0] == graphs.ops[1]
    assert not handle.patched and reason in handle.skipped[ATTENTIONS[0]]


@pytest.mark.parametrize("whole", [False, True])
def test_checkpointed_layers(whole, monkeypatch):
    # The `kernels` package wraps this method in a side effect, which Dynamo refuses in a checkpoint.
    monkeypatch.setattr(attention := modeling_qwen3.Qwen3Attention, "forward", inspect.unwrap(attention.forward))
    model, graphs = causal_lm("qwen3").train(), Graphs()
    twin = copy.deepcopy(model)
    handle = rd.hf.patch(twin)
    twin.gradient_checkpointing_enable({"use_reentrant": False})
    twin.disable_input_require_grads()
    for module in [twin] if whole else twin.model.layers:
        module.forward = torch.compile(module.forward, backend=graphs, fullgraph=True)
    assert_trains_alike(twin, model, tokens())
    assert graphs.count() == [LAYERS if whole else 1]
    assert handle.fused == ATTENTIONS


@torch.no_grad()
def test_the_handle_follows_layers_that_share_a_graph():
    twin = copy.deepcopy(causal_lm("qwen3"))
    handle = rd.hf.patch(twin)
    twin(tokens())
    for layer in twin.model.layers:
        layer.compile(backend="eager", fullgraph=True)
    twin(tokens(2, 1), use_cache=False)
    assert list(handle.skipped) == ATTENTIONS
    with torch.compiler.set_stance("force_eager"):
        twin(tokens(2, 1))
    assert handle.fused == ATTENTIONS


def _doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


LATER_CHANGES = {
    "helper": lambda model, patch: patch.setattr(modeling_qwen3, "rotate_half", _doubled(modeling_qwen3.rotate_half)),
    "norm": lambda model, patch: patch.setattr(
        norm := model.model.layers[0].self_attn.q_norm, "forward", _doubled(norm.forward)
    ),
    "eps": lambda model, patch: patch.setattr(model.model.layers[0].self_attn.k_norm, "variance_epsilon", 0.5),
}


@torch.no_grad()
@pytest.mark.parametrize("change", LATER_CHANGES)
def test_a_compiled_model_follows_a_change(change, monkeypatch):
    model, ids = causal_lm("qwen3", num_hidden_layers=1), tokens()
    twin, _, graphs = compiled_twin(model)
    twin(ids, use_cache=False)
    for changed in (twin,) if change == "helper" else (twin, model):
        LATER_CHANGES[change](changed, monkeypatch)
    assert_same(*([it(ids, use_cache=False).logits] for it in (twin, model)))
    assert graphs.count()[0] == 1


@torch.no_grad()
def test_a_hook_on_a_norm_runs():
    model, ids = causal_lm("qwen3"), tokens()
    model.model.layers[0].self_attn.q_norm.register_forward_hook(lambda module, args, result: 2 * result)
    twin, handle, graphs = compiled_twin(model)
    assert_same(*([it(ids, use_cache=False).logits] for it in (twin, model)))
    assert graphs.count() == [1]
    assert handle.fused == ATTENTIONS[1:] and "hook" in handle.skipped[ATTENTIONS[0]]


@torch.no_grad()
def test_under_autocast_nothing_is_widened_for_our_op():
    model, ids = causal_lm("qwen3"), tokens()
    twin, handle, graphs = compiled_twin(model)
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = (it(ids, use_cache=False).logits for it in (twin, patched_twin(model)))
    torch.testing.assert_close(found, expected)
    assert graphs.count() == [LAYERS] and handle.fused


@torch.no_grad()
def test_under_autocast_the_models_own_ops_keep_their_dtypes():
    model, ids = causal_lm("hunyuan", num_hidden_layers=1), tokens()
    twin, _, graphs = compiled_twin(model)
    model.compile(backend=graphs, fullgraph=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(*(it(ids, use_cache=False).logits for it in (twin, model)))
    assert graphs.ops[0] == graphs.ops[1]


@torch.no_grad()
def test_q_and_k_of_each_stream_share_a_launch():
    (model, inputs), graphs = diffusion_model("qwen_image"), Graphs()
    expected, handle = run(model, inputs), rd.hf.patch(model)
    model.compile_repeated_blocks(backend=graphs, fullgraph=True)
    assert_same([run(model, inputs)], [expected])
    assert graphs.count() == [2] and graphs.count("aten.view_as_complex.default") == [0]
    assert len(handle.fused) == 2


@torch.no_grad()
@pytest.mark.parametrize(
    ("family", "keep_dtype"), [("flux", False), pytest.param("flux", True, marks=pytest.mark.full), ("cogvideox", True)]
)
def test_a_diffusion_model(family, keep_dtype):
    model, inputs = diffusion_model(family)
    expected = run(model, inputs)
    assert rd.hf.patch(model, keep_dtype=keep_dtype).fused
    assert_same([run(torch.compile(model, backend="eager", fullgraph=True), inputs)], [expected])


@torch.no_grad()
def test_a_compiled_model_notices_a_patch_and_its_undo():
    def key_dtype():
        with torch.autocast("cpu", torch.bfloat16):
            optimized(ids, use_cache=False)
        return keys.pop()

    def attend(module, q, k, v, *args, **kwargs):
        keys.append(k.dtype)
        return v.repeat_interleave(2, 1).transpose(1, 2), None

    transformers.AttentionInterface.register("records_dtypes", attend)
    model, ids, keys = causal_lm("qwen3", num_hidden_layers=1, attn_implementation="records_dtypes"), tokens(), []
    optimized = torch.compile(model, backend="eager", fullgraph=True)
    assert key_dtype() == torch.float32
    handle = rd.hf.patch(optimized, keep_dtype=True)
    assert key_dtype() == torch.bfloat16
    handle.undo()
    assert key_dtype() == torch.float32


@torch.no_grad()
@pytest.mark.parametrize("family", only_in_full(["qwen3", "hunyuan"], but=["qwen3"]))
@pytest.mark.ci
def test_a_graph_break_inside_a_patched_module(family):
    model, ids = causal_lm(family), tokens()
    for layer in model.model.layers:
        layer.self_attn.k_proj.register_forward_hook(lambda *args: torch._dynamo.graph_break())
    assert_same([torch.compile(patched_twin(model), backend="eager")(ids).logits], [model(ids).logits])
