import pytest
import torch
from functorch.compile import nop
from torch._dynamo.backends.common import aot_autograd

import rope_dispatch as rd

from ..compiled.conftest import _fresh_compiler  # noqa: F401
from .models import LAYERS, assert_same, causal_lm, output_and_gradients, patched_twin, tokens

pytestmark = pytest.mark.slow


class Graphs:
    """A compiler that counts our ops in each forward graph, and runs it as it is."""

    def __init__(self):
        self.our_ops = []
        self.backend = aot_autograd(fw_compiler=self._count, bw_compiler=nop)

    def _count(self, graph, inputs):
        self.our_ops.append(sum(str(node.target).startswith("rope_dispatch.") for node in graph.graph.nodes))
        return nop(graph, inputs)


@pytest.mark.targets("cuda-gpu", "hip-gpu")
def test_inductor_with_dynamic_shapes(target):
    model = causal_lm(num_hidden_layers=1).to(target.device)
    batches = [tokens(3, length, target.device) for length in (7, 10)]
    expected = [output_and_gradients(model, ids, use_cache=False) for ids in batches]
    assert rd.hf.patch(model).patched
    model.compile(fullgraph=True, dynamic=True)
    with rd.use_backend(target.backend):
        for ids, wanted, stance in zip(batches, expected, ("default", "fail_on_recompile"), strict=True):
            with torch.compiler.set_stance(stance):
                assert_same(output_and_gradients(model, ids, use_cache=False), wanted)


@pytest.mark.parametrize(("family", "calls"), [("cohere", 1), ("deepseek_v3", 1), ("gemma4", 2)])
def test_one_graph_holds_our_ops(family, calls):
    model, ids, graphs = causal_lm(family), tokens(), Graphs()
    twin = torch.compile(patched_twin(model), backend=graphs.backend, fullgraph=True)
    assert_same(*(output_and_gradients(it, ids, use_cache=False) for it in (twin, model)))
    assert graphs.our_ops == [calls * LAYERS]


@torch.no_grad()
def test_a_compiled_model_notices_a_patch_and_its_undo():
    model, ids, graphs = causal_lm(), tokens(), Graphs()
    optimized = torch.compile(model, backend=graphs.backend, fullgraph=True)
    logits = optimized(ids).logits
    handle = rd.hf.patch(optimized)
    assert_same([optimized(ids).logits], [logits])
    handle.undo()
    assert torch.equal(optimized(ids).logits, logits)
    assert graphs.our_ops == [0, LAYERS]


@torch.no_grad()
def test_a_graph_break_inside_a_patched_module():
    model, ids, graphs = causal_lm(), tokens(), Graphs()
    for layer in model.model.layers:
        layer.self_attn.q_proj.register_forward_hook(lambda *args: torch._dynamo.graph_break())
    twin = patched_twin(model)
    plain = torch.compile(model, backend=graphs.backend)(ids).logits
    assert not any(graphs.our_ops)
    assert_same([torch.compile(twin, backend=graphs.backend)(ids).logits], [plain])
    assert any(graphs.our_ops)
