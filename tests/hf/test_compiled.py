"""Under torch.compile a patched module runs its own ops, which the compiler fuses with their neighbours."""

import pytest
import torch
import transformers

import rope_dispatch as rd

from ..compiled.conftest import _fresh_compiler  # noqa: F401
from ..support.covering import only_in_full
from .diffusion_models import diffusion_model, run
from .models import assert_same, causal_lm, output_and_gradients, patched_twin, tokens

pytestmark = pytest.mark.slow


class Graphs:
    """A compiler that records the ops of each graph, and runs it as it is."""

    def __init__(self):
        self.ops = []

    def __call__(self, graph, inputs):
        self.ops.append([str(node.target) for node in graph.graph.nodes if node.op.startswith("call")])
        return graph


@pytest.mark.targets("cuda-gpu", "hip-gpu")
def test_inductor_with_dynamic_shapes(target):
    model = causal_lm("qwen3", num_hidden_layers=1).to(target.device)
    batches = [tokens(3, length, target.device) for length in (7, 10)]
    expected = [output_and_gradients(model, ids, use_cache=False) for ids in batches]
    assert rd.hf.patch(model).fused
    model.compile(fullgraph=True, dynamic=True)
    for ids, wanted, stance in zip(batches, expected, ("default", "fail_on_recompile"), strict=True):
        with torch.compiler.set_stance(stance):
            assert_same(output_and_gradients(model, ids, use_cache=False), wanted)


@pytest.mark.parametrize("family", only_in_full(["qwen3", "deepseek_v3", "phi"], but=["qwen3", "deepseek_v3"]))
def test_the_compiler_gets_the_stock_models_graph(family):
    model, ids, graphs = causal_lm(family), tokens(), Graphs()
    twin, stock = (torch.compile(it, backend=graphs, fullgraph=True) for it in (patched_twin(model), model))
    assert_same(*(output_and_gradients(it, ids, use_cache=False) for it in (twin, stock)))
    assert graphs.ops[0] == graphs.ops[1]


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
