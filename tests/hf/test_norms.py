"""A norm runs in the rotation's launch only where nothing else can see or change its result."""

import copy
import linecache

import accelerate
import peft
import pytest
import torch
import transformers
from torch import nn
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm, apply_rotary_pos_emb

import rope_dispatch as rd

from .models import (
    ATTENTIONS,
    LAYERS,
    assert_same,
    causal_lm,
    fused_calls,
    multimodal_text_model,
    output_and_gradients,
    patched_twin,
    tokens,
)
from .test_lifecycle import reloaded, wrap_in_a_closure

FUSED = ["qwen3", "qwen3_moe", "qwen3_next", "glm4_moe", "gemma3", "gemma4"]
FUSED += ["olmo2", "olmo3", "olmoe", "cohere-normed", "persimmon", "phi", "hunyuan", "llama4", "nanochat"]


def check(twin, model, routed, fused):
    ids = tokens()
    routed.reset_mock()
    assert_same(output_and_gradients(twin, ids), output_and_gradients(model, ids))
    assert (routed.call_count, fused_calls(routed)) == (LAYERS, fused)


@pytest.mark.parametrize("family", [*FUSED, "llama", "cohere"])
def test_which_families_are_fused(family, routed):
    model = causal_lm(family)
    assert rd.hf.patch(model).fused == (ATTENTIONS if family in FUSED else [])
    routed.reset_mock()
    model(tokens())
    assert fused_calls(routed) == (LAYERS if family in FUSED else 0)
    assert all((call.kwargs["k_norm"] is not None) == (family in FUSED) for call in routed.call_args_list)


def test_qwen3_vl(routed):
    model = multimodal_text_model("Qwen3VL", [4, 2, 2])
    check(patched_twin(model), model, routed, LAYERS)


def test_patching_again_takes_the_new_options(routed):
    model = causal_lm("qwen3")
    twin = copy.deepcopy(model)
    for fuse_norms in (False, True, False):
        assert rd.hf.patch(twin, fuse_norms=fuse_norms).fused == (ATTENTIONS if fuse_norms else [])
        check(twin, model, routed, LAYERS * fuse_norms)
    with pytest.raises(TypeError, match="keep_dtype"):
        rd.hf.patch(twin, keep_dtype="yes")


class Doubling(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x):
        return 2 * self.norm(x)


INTERFERENCES = {
    "a hook": lambda it: it.k_norm.register_forward_hook(lambda module, args, result: 2 * result),
    "a backward hook": lambda it: it.q_norm.register_full_backward_hook(
        lambda module, gradients, incoming: (gradients[0] + incoming[0],)
    ),
    "a replaced forward": lambda it: wrap_in_a_closure(it.q_norm),
    "a wrapper": lambda it: setattr(it, "k_norm", Doubling(it.k_norm)),
    "another function": lambda it: setattr(it, "k_norm", nn.Softplus()),
    "a parametrisation": lambda it: nn.utils.parametrize.register_parametrization(it.q_norm, "weight", nn.Tanh()),
}


@pytest.mark.parametrize("patches_first", [False, True])
@pytest.mark.parametrize("interference", INTERFERENCES)
def test_a_watched_norm_runs_itself(interference, patches_first, routed):
    model = causal_lm("qwen3")
    twin = patched_twin(model) if patches_first else copy.deepcopy(model)
    for it in (model, twin):
        INTERFERENCES[interference](it.model.layers[0].self_attn)
    if not patches_first:
        assert rd.hf.patch(twin).fused == ATTENTIONS[1:]
    check(twin, model, routed, LAYERS - 1)


def test_hooks_on_every_module_and_a_changed_class(routed, monkeypatch):
    model = causal_lm("qwen3")
    twin, forward = patched_twin(model), Qwen3RMSNorm.forward
    with nn.modules.module.register_module_forward_hook(lambda *args: None):
        check(twin, model, routed, 0)
    check(twin, model, routed, LAYERS)
    monkeypatch.setattr(Qwen3RMSNorm, "forward", lambda self, x: forward(self, x).tanh())
    check(twin, model, routed, 0)


def test_a_changed_eps_and_a_replaced_weight_are_seen(routed):
    model = causal_lm("qwen3")
    twin, weight = patched_twin(model), torch.randn(16)
    for it in (model, twin):
        norm = it.model.layers[0].self_attn.q_norm
        norm.variance_epsilon, norm.weight = 0.5, nn.Parameter(weight.clone())
    check(twin, model, routed, LAYERS)


class Layer(nn.Module):
    """Each subclass does something else between its norms and its rotation."""

    def __init__(self):
        super().__init__()
        self.q_norm, self.k_norm = nn.RMSNorm(16, 1e-6), nn.RMSNorm(16, 1e-3)
        self.rotary_emb = causal_lm().model.rotary_emb
        for norm in (self.q_norm, self.k_norm):
            nn.init.normal_(norm.weight)


class Plain(Layer):
    def forward(self, x, tables, rotates):
        q, k = self.q_norm(x).transpose(1, 2), self.k_norm(x) if self.k_norm is not None else x
        k = k.transpose(1, 2)
        if rotates and q.shape[-1] > 0:
            q, k = apply_rotary_pos_emb(q, k, *tables)
        flat, mean = q.transpose(1, 2).flatten(2), k.mean()
        k *= 2
        return [flat, mean, k]


class UsedAgain(Layer):
    def forward(self, x, tables, rotates):
        q, k = self.q_norm(x).transpose(1, 2), self.k_norm(x).transpose(1, 2)
        return [*apply_rotary_pos_emb(q, k, *tables), k]


class UsedThroughAView(Layer):
    def forward(self, x, tables, rotates):
        normed = self.q_norm(x)
        q, k = normed.transpose(1, 2), self.k_norm(x).transpose(1, 2)
        normed[:, 0] = 0
        return apply_rotary_pos_emb(q, k, *tables)


class Kept(Layer):
    def forward(self, x, tables, rotates):
        self.seen = q = self.q_norm(x).transpose(1, 2)
        return [*apply_rotary_pos_emb(q, self.k_norm(x).transpose(1, 2), *tables), self.seen]


class Captured(Layer):
    def forward(self, x, tables, rotates):
        q, k = self.q_norm(x).transpose(1, 2), self.k_norm(x).transpose(1, 2)
        return [*apply_rotary_pos_emb(q, k, *tables), (lambda: q + 1)()]


class InputOverwritten(Layer):
    def forward(self, x, tables, rotates):
        q, k = self.q_norm(x).transpose(1, 2), self.k_norm(x).transpose(1, 2)
        x.data.add_(1)
        return apply_rotary_pos_emb(q, k, *tables)


class Scaled(Layer):
    def forward(self, x, tables, rotates):
        q, k = self.q_norm(x).transpose(1, 2), self.k_norm(x).transpose(1, 2)
        return apply_rotary_pos_emb(q + 1, k + 1, *tables)


@pytest.mark.parametrize("cls", [Plain, UsedAgain, UsedThroughAView, Kept, Captured, InputOverwritten, Scaled])
def test_what_else_a_method_does_with_the_result(cls, routed):
    def results(layer, rotates):
        leaf = x.clone().requires_grad_()
        outputs = layer(leaf * 1, tables, rotates)
        loss = sum(it.sin().sum() for it in outputs)
        return [*outputs, *torch.autograd.grad(loss, [leaf, *layer.parameters()])]

    layer, x = cls(), torch.randn(2, 5, 3, 16)
    twin, tables = copy.deepcopy(layer), layer.rotary_emb(x, torch.arange(5)[None])
    handle = rd.hf.patch(twin)
    assert (handle.patched, handle.fused) == ([""], [""] if cls is Plain else [])
    assert cls is Plain or "does more with the result of q_norm or k_norm" in handle.unfused[""]
    routed.reset_mock()
    for rotates in (True, False):
        assert_same(results(twin, rotates), results(layer, rotates))
    assert fused_calls(routed) == (cls is Plain)


def test_without_its_source_a_module_is_patched_but_not_fused(routed):
    scope = {"Layer": Layer, "apply_rotary_pos_emb": apply_rotary_pos_emb}
    source = "class Typed(Layer):\n def forward(self, x, c, s): return apply_rotary_pos_emb(self.q_norm(x), x, c, s)\n"
    for lines in ([], source.replace("q_norm", "k_norm").splitlines(keepends=True)):  # missing, then edited
        exec(compile(source, "<typed>", "exec"), scope)
        linecache.cache["<typed>"] = 0, None, lines, "<typed>"
        handle = rd.hf.patch(scope["Typed"]())
        assert (handle.patched, handle.fused) == ([""], []) and "source cannot be read" in handle.unfused[""]


class OnlyQ(Layer):
    def forward(self, x, tables, rotates):
        return apply_rotary_pos_emb(self.q_norm(x), x, *tables)


def test_why_a_modules_norms_are_left_alone():
    assert "a tensor that has no such norm" in rd.hf.patch(OnlyQ()).unfused[""]
    assert (
        rd.hf.patch(causal_lm("deepseek_v3")).unfused
        == rd.hf.patch(causal_lm("llama4", no_rope_layers=[1, 1])).unfused
        == {}
    )
    sizes = {"vocab_size": 8, "hidden_size": 64, "intermediate_size": 8, "num_attention_heads": 4}
    config = transformers.StableLmConfig(**sizes, num_key_value_heads=4, num_hidden_layers=1, qk_layernorm=True)
    assert "StableLmLayerNormPerHead" in rd.hf.patch(transformers.StableLmModel(config)).unfused["layers.0.self_attn"]


class Unbiased(nn.LayerNorm):
    def forward(self, x):
        return (x - x.mean(-1, keepdim=True)) * (x.var(-1, keepdim=True) + self.eps).rsqrt() * self.weight + self.bias


class InGroups(nn.Module):
    def __init__(self, width, eps):
        super().__init__()
        self.eps = eps

    def forward(self, x):
        return nn.functional.rms_norm(x.unflatten(-1, (-1, 8)), [8], None, self.eps).flatten(-2)


class Frozen(nn.RMSNorm):
    def forward(self, x):
        return nn.functional.rms_norm(x, [16], self.weight.detach() + 0 * self.weight, self.eps)


class Noisy(nn.RMSNorm):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x), 0.1, self.training)


class EpsOutside(nn.RMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.eps)


@pytest.mark.parametrize("cls", [Unbiased, InGroups, Frozen, Noisy, EpsOutside])
def test_a_norm_that_computes_something_else(cls):
    layer = Plain().eval()
    layer.k_norm = cls(16, 1e-6).eval()
    handle = rd.hf.patch(layer)
    assert (handle.patched, handle.fused) == ([""], [])
    assert f"k_norm is tests's {cls.__name__}" in handle.unfused[""]


@pytest.mark.targets("cpu-cpu", "cuda-gpu", "triton-gpu", "hip-gpu")
@pytest.mark.parametrize(("family", "fuse_norms"), [("qwen3", True), ("qwen3", False), ("llama", True)])
def test_keep_dtype(target, family, fuse_norms, routed):
    model, ids = causal_lm(family).to(target.device), tokens(4, 32, target.device)
    twin, exact = copy.deepcopy(model), model(ids).logits
    rd.hf.patch(twin, fuse_norms=fuse_norms, keep_dtype=True)
    assert_same([twin(ids).logits], [exact])
    cache = transformers.DynamicCache(config=model.config)
    with rd.use_backend(target.backend), torch.autocast(target.device, torch.bfloat16):
        error, usual = (twin(ids, None, None, cache).logits - exact).norm(), (model(ids).logits - exact).norm()
    assert cache.layers[0].keys.dtype == torch.bfloat16
    assert routed.call_args.args[0].dtype == (torch.bfloat16 if fuse_norms else torch.float32)
    assert error < 1.5 * usual


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy_is_fused_with_its_own_weights(duplicate, routed):
    model = causal_lm("gemma3")
    original = patched_twin(model)
    twin = duplicate(original)
    for weight in original.parameters():
        weight.detach().zero_()
    check(twin, model, routed, LAYERS)


def test_lora(routed):
    def adapted(it):
        torch.manual_seed(1)
        options = {"target_modules": ["q_proj", "k_proj"], "init_lora_weights": False}
        return peft.get_peft_model(it, peft.LoraConfig(r=2, **options))

    model = causal_lm("qwen3")
    check(adapted(patched_twin(model)), adapted(model), routed, LAYERS)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_autocast(reentrant, routed):
    model, ids = patched_twin(causal_lm("qwen3")).train(), tokens()
    twin = copy.deepcopy(model)
    twin.gradient_checkpointing_enable({"use_reentrant": reentrant})
    routed.reset_mock()
    for it in (twin, model):
        with torch.autocast("cpu", torch.bfloat16):
            loss = it(ids, labels=ids, use_cache=False).loss
        loss.backward()
    assert fused_calls(routed) == 3 * LAYERS
    assert_same(*([weight.grad for weight in it.parameters()] for it in (twin, model)))


@torch.no_grad()
@pytest.mark.parametrize("patches_first", [False, True])
def test_offloading(patches_first, routed):
    model, ids = causal_lm("qwen3"), tokens()
    twin = accelerate.cpu_offload(patched_twin(model) if patches_first else copy.deepcopy(model), "cpu")
    assert rd.hf.patch(twin).patched == ATTENTIONS
    routed.reset_mock()
    assert_same([twin(ids).logits], [model(ids).logits])
    assert (routed.call_count, fused_calls(routed)) == (LAYERS, 0)
