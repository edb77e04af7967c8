"""A patched model exports wherever the stock one does, and to the same standard ops."""

import copy
import sys

import pytest
import torch
from diffusers.models.normalization import RMSNorm

import rope_dispatch as rd

from ..compiled.exporters import CAN_TRACE, TO_ONNX, Calling, exported, our_ops, quiet
from .diffusion_models import diffusion_model, run
from .models import assert_same, causal_lm, tokens

pytestmark = [pytest.mark.slow, quiet, pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")]


def non_strict(module, inputs, strict=False):
    program = exported(module, inputs, strict=strict)
    assert not our_ops(program)
    assert program.state_dict.keys() == module.state_dict(prefix="inner.").keys()
    return lambda *inputs: program.module()(list(inputs))


def strict(module, inputs):
    return non_strict(module, inputs, strict=True)


def traced(module, inputs):
    program = torch.jit.trace(module, tuple(inputs))
    assert not [node for node in program.inlined_graph.nodes() if node.kind().startswith("rope_dispatch")]
    return program


def module_and_inputs(family):
    if family != "flux":
        model = causal_lm(family, num_hidden_layers=1)
        module = Calling(lambda self, ids, mask: (self.model(ids, mask, use_cache=False).logits,), model=model)
        return module, [tokens(), torch.ones(7, 7).tril().log().repeat(2, 1, 1, 1)]
    model, named = diffusion_model(family)
    for name, norm in list(model.named_modules()):
        if isinstance(norm, torch.nn.RMSNorm):  # which dynamo=False cannot export, with or without the patch
            model.set_submodule(name, RMSNorm(norm.normalized_shape, norm.eps))
    module = Calling(lambda self, *inputs: (run(self.model, dict(zip(named, inputs, strict=True))),), model=model)
    return module, list(named.values())


CASES = [
    (family, export)
    for family in ("llama", "qwen3", "flux")
    for export in (non_strict, strict, *TO_ONNX, *([traced] if CAN_TRACE else []))
    # Flux's own code takes a Cos in float64, which no ONNX Runtime for Python 3.10 has.
    if not (family == "flux" and export in TO_ONNX and sys.version_info < (3, 11))
]


@torch.no_grad()
@pytest.mark.parametrize(("family", "export"), CASES)
@pytest.mark.parametrize("keep_dtype", [False, True])
@pytest.mark.ci
def test_a_patched_model(export, family, keep_dtype):
    stock, inputs = module_and_inputs(family)
    patched = copy.deepcopy(stock)
    assert rd.hf.patch(patched.model, keep_dtype=keep_dtype).patched
    patched(*inputs)  # so that there is a plan to replay
    others = [it.flip(0) for it in inputs]
    assert_same(export(patched, inputs)(*others), stock(*others))
