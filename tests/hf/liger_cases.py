"""What test_liger_norms.py runs in a process of its own, since Liger changes transformers for good."""

import copy
import tempfile

import torch
import transformers
from liger_kernel import transformers as liger
from liger_kernel.transformers.rms_norm import LigerRMSNorm

import rope_dispatch as rd

from .models import ATTENTIONS, LAYERS, assert_same, causal_lm, expecting_fused_launches, output_and_gradients, tokens

_APPLY = {"qwen3": liger.apply_liger_kernel_to_qwen3, "gemma3": liger.apply_liger_kernel_to_gemma3_text}


def _options(family, device):
    """The interpreter runs only the norms, and a loss would take the place of the logits."""
    others = {"rope": device != "cpu", "swiglu" if family == "qwen3" else "geglu": False}
    return others | {"fused_linear_cross_entropy": False}


def _compare(model, twin, handle, device):
    ids = tokens(1, 3, device)
    expected = output_and_gradients(model.to(device), ids, use_cache=False)
    with expecting_fused_launches(LAYERS):
        assert_same(output_and_gradients(twin.to(device), ids, use_cache=False), expected)
    assert (handle.fused, handle.unfused, handle.skipped) == (ATTENTIONS, {}, {}), handle


def on_instances(model, family, device, patches_first):
    model, twin = copy.deepcopy(model), copy.deepcopy(model)
    handle = rd.hf.patch(twin) if patches_first else None
    for one in (model, twin):
        _APPLY[family](model=one, **_options(family, device))
    _compare(model, twin, handle or rd.hf.patch(twin), device)


def on_classes(family, device):
    model = causal_lm(family)
    assert isinstance(model.model.layers[0].self_attn.q_norm, LigerRMSNorm)
    twin = copy.deepcopy(model)
    _compare(model, twin, rd.hf.patch(twin), device)


def under_a_trainer(model, device):
    """The first call is inside a checkpoint, and on a GPU under autocast."""
    handle, ids = rd.hf.patch(model), tokens(1, 3)
    with tempfile.TemporaryDirectory() as folder:
        options = {"use_liger_kernel": True, "liger_kernel_config": _options("qwen3", device), "report_to": []}
        options |= {"max_steps": 1, "gradient_checkpointing": True, "use_cpu": device == "cpu", "bf16": device != "cpu"}
        arguments = transformers.TrainingArguments(folder, save_strategy="no", **options)
        with expecting_fused_launches(2 * LAYERS):
            transformers.Trainer(model, arguments, train_dataset=[{"input_ids": ids[0], "labels": ids[0]}]).train()
    assert model.model.layers[0].self_attn.q_norm.forward.__func__ is LigerRMSNorm.forward
    assert handle.fused == ATTENTIONS, handle


def main(device):
    if device == "cpu":  # the interpreter has no libdevice
        import triton.language as tl
        from liger_kernel.ops import rms_norm

        rms_norm.rsqrt = lambda x: tl.rsqrt(x)
    torch.manual_seed(0)
    stock = {family: causal_lm(family) for family in _APPLY}
    under_a_trainer(copy.deepcopy(stock["qwen3"]), device)
    on_instances(stock["gemma3"], "gemma3", device, patches_first=True)
    on_instances(stock["qwen3"], "qwen3", device, patches_first=False)
    on_classes("qwen3", device)
