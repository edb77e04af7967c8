"""The patch beside the real Liger, in either order. `--simulate triton` runs Liger's kernels on the CPU."""

import copy
import functools
import os
import sys

import pytest
import torch
from transformers.models.qwen3 import modeling_qwen3

import rope_dispatch as rd

from .models import ATTENTIONS, LAYERS, assert_same, causal_lm, fused_calls, output_and_gradients, tokens

pytestmark = [pytest.mark.peer("liger_kernel"), pytest.mark.targets("cuda-gpu", "triton-interpreted")]


@pytest.fixture
def apply_liger(monkeypatch):
    """As `Trainer(use_liger_kernel=True)` does, to a model that exists. What it does to the classes is undone."""
    from liger_kernel.ops import rms_norm
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3

    for name in ("apply_rotary_pos_emb", "Qwen3RMSNorm", "Qwen3MLP"):
        monkeypatch.setattr(modeling_qwen3, name, getattr(modeling_qwen3, name))
    monkeypatch.setattr(modeling_qwen3.Qwen3ForCausalLM, "forward", modeling_qwen3.Qwen3ForCausalLM.forward)
    if not os.environ.get("TRITON_INTERPRET"):
        return apply_liger_kernel_to_qwen3
    # The interpreter has no libdevice, and fails on Liger's SwiGLU.
    monkeypatch.setattr(rms_norm, "rsqrt", lambda x: rms_norm.tl.rsqrt(x))
    return functools.partial(apply_liger_kernel_to_qwen3, swiglu=False)


@pytest.mark.parametrize("patches_first", [False, True])
@pytest.mark.parametrize("has_norms", [False, True])
def test_outputs_and_gradients(target, patches_first, has_norms, apply_liger, routed):
    model, ids = causal_lm("qwen3"), tokens(device=target.device)
    twin = copy.deepcopy(model)
    handle = rd.hf.patch(twin) if patches_first else None
    for it in (model, twin):
        apply_liger(model=it, rms_norm=has_norms)
    handle = handle or rd.hf.patch(twin)
    assert patches_first or "its first call will show" in handle.skipped[ATTENTIONS[0]]
    model.to(target.device), twin.to(target.device)
    with rd.use_backend(target.backend):
        assert_same(output_and_gradients(twin, ids), output_and_gradients(model, ids))
        assert (handle.fused, handle.skipped, fused_calls(routed)) == (ATTENTIONS, {}, LAYERS), handle
        with torch.no_grad():
            positions = torch.tensor([[5]], device=target.device)
            found, expected = (it(ids[:, :1], position_ids=positions, use_cache=True) for it in (twin, model))
    assert_same(*([it.logits, it.past_key_values.layers[1].keys] for it in (found, expected)))
    assert (handle.fused, fused_calls(routed)) == (ATTENTIONS, 2 * LAYERS), handle


def test_a_first_step_with_checkpoints_under_autocast(target, apply_liger, routed):
    model, ids = causal_lm("qwen3").to(target.device).train(), tokens(device=target.device)
    twin, dtype = copy.deepcopy(model), torch.bfloat16 if target.device == "cuda" else torch.float16
    handle, exact = rd.hf.patch(twin), output_and_gradients(model, ids, use_cache=False)
    errors = []
    for it in (model, twin):
        apply_liger(model=it, rms_norm=False, swiglu=False)
        it.gradient_checkpointing_enable({"use_reentrant": False})
        with rd.use_backend(target.backend), torch.autocast(target.device, dtype):
            found = output_and_gradients(it, ids, use_cache=False)
        errors.append(sum((a - b).norm() / b.norm() for a, b in zip(found, exact, strict=True)))
    assert errors[1] < 1.5 * errors[0]
    assert (handle.fused, fused_calls(routed)) == (ATTENTIONS, 2 * LAYERS), handle


def _other_forward(monkeypatch):
    from liger_kernel.ops.rope import LigerRopeFunction

    forward = LigerRopeFunction.forward
    turns_back = staticmethod(lambda ctx, q, k, cos, sin, *rest: forward(ctx, q, k, cos, -sin, *rest))
    monkeypatch.setattr(LigerRopeFunction, "forward", turns_back)


def _other_norm(monkeypatch):
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    forward = LigerRMSNormFunction.forward
    monkeypatch.setattr(LigerRMSNormFunction, "forward", staticmethod(lambda *args: forward(*args).tanh()))


def _set_impl(monkeypatch):
    from liger_kernel.backends import set_impl

    monkeypatch.setattr(sys.modules[set_impl.__module__], "_GLOBAL_IMPL", None)  # so that they are put back
    monkeypatch.setattr(sys.modules[set_impl.__module__], "_GLOBAL_BACKEND", None)
    set_impl("other")


@pytest.mark.parametrize(
    "change", [_other_forward, _other_norm, _set_impl, lambda patch: patch.setenv("LIGER_KERNEL_IMPL_ROPE", "other")]
)
@torch.no_grad()
def test_a_change_behind_its_dispatcher(target, change, apply_liger, monkeypatch):
    from liger_kernel.backends import register_impl, registry

    monkeypatch.setitem(registry._REGISTRY, ("rope", "other"), None)  # so that it is removed
    register_impl("rope", impl_name="other", preference_rank=1000)(lambda q, k, *rest: (q, -k))
    model, ids = causal_lm("qwen3").to(target.device), tokens(1, 3, target.device)
    twin = copy.deepcopy(model)
    for it in (model, twin):
        apply_liger(model=it, swiglu=False)
    handle = rd.hf.patch(twin)
    with rd.use_backend(target.backend):
        before = [twin(ids).logits for _ in range(3)][-1]  # enough for a replay
        assert handle.fused == ATTENTIONS, handle
        change(monkeypatch)
        expected = model(ids).logits
        assert not torch.allclose(expected, before, atol=1e-3)
        assert_same([twin(ids).logits], [expected])
