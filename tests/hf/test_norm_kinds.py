"""Norms other than an RMSNorm over each head just before the rotation, and the code that surrounds them."""

import copy

import pytest
import torch
import transformers
from torch import nn
from transformers.models.chameleon.modeling_chameleon import ChameleonLayerNorm
from transformers.models.gemma4.modeling_gemma4 import apply_rotary_pos_emb as apply_rotary_to_one
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import rope_dispatch as rd

from ..support.processes import run_forked
from .models import (
    ATTENTIONS,
    LAYERS,
    assert_same,
    causal_lm,
    fused_calls,
    output_and_gradients,
    patched_twin,
    tokens,
)
from .test_lifecycle import reloaded
from .test_norms import check

# One family for each way from the projection to attention, and its norm of k.
K_NORMS = {"olmo2": "k_norm", "cohere-normed": "k_norm", "phi": "k_layernorm", "hunyuan": "key_layernorm"}
K_NORMS |= {"llama4": "qk_norm"}
each_way = pytest.mark.parametrize("family", K_NORMS)


@each_way
def test_a_hook_unfuses_its_layer_of_a_loaded_copy(family, routed):
    model = causal_lm(family)
    twin = reloaded(patched_twin(model))
    for it in (model, twin):
        norm = getattr(it.model.layers[0].self_attn, K_NORMS[family])
        norm.register_forward_hook(lambda module, args, result: 2 * result)
    check(twin, model, routed, LAYERS - 1)
    handle = rd.hf.patch(twin)
    assert handle.fused == ATTENTIONS[1:]
    handle.undo()
    ids = tokens()
    assert torch.equal(twin(ids).logits, model(ids).logits)


@each_way
def test_nothing_is_copied_from_the_projections_to_attention(family, routed):
    def attend(module, q, k, v, *args, **kwargs):
        addresses["attended"].append([q.data_ptr(), k.data_ptr()])
        return q.transpose(1, 2), None

    transformers.AttentionInterface.register("records_addresses", attend)
    model = patched_twin(causal_lm(family, attn_implementation="records_addresses"))
    addresses = {"projected": [], "attended": []}
    for layer in model.model.layers:
        layer.self_attn.q_proj.register_forward_hook(lambda *args: addresses["projected"].append(args[2].data_ptr()))
    routed.reset_mock()
    model(tokens(), use_cache=False)
    assert routed.call_count == LAYERS
    assert [call.args[0].data_ptr() for call in routed.call_args_list] == addresses["projected"]
    assert [[it.data_ptr() for it in call.kwargs["results"]] for call in routed.call_args_list] == addresses["attended"]


@each_way
def test_keep_dtype_with_checkpointing(family, routed):
    model, ids = causal_lm(family).train(), tokens(4, 32)
    twin, exact = copy.deepcopy(model), model(ids).logits
    rd.hf.patch(twin, keep_dtype=True)
    twin.gradient_checkpointing_enable({"use_reentrant": False})
    routed.reset_mock()
    with torch.autocast("cpu", torch.bfloat16):
        error, usual = ((it(ids, use_cache=False).logits - exact).norm() for it in (twin, model))
    error.backward()
    assert [call.args[0].dtype for call in routed.call_args_list] == [torch.bfloat16] * 2 * LAYERS
    assert fused_calls(routed) == 2 * LAYERS
    assert error < 1.5 * usual


def test_olmoe_is_fused_only_while_it_does_not_clip(routed):
    model = causal_lm("olmoe", clip_qkv=0.5)
    twin = copy.deepcopy(model)
    for clip, fused in ((0.5, 0), (None, LAYERS), (0.25, 0)):
        model.config.clip_qkv = twin.config.clip_qkv = clip
        assert len(rd.hf.patch(twin).fused) == fused
        check(twin, model, routed, fused)


def test_a_bias_that_is_added_later_is_seen(routed):
    model = causal_lm("phi")
    for layer in model.model.layers:
        layer.self_attn.q_layernorm.bias = None
    twin, bias = patched_twin(model), torch.randn(16)
    check(twin, model, routed, LAYERS)
    for it in (model, twin):
        it.model.layers[0].self_attn.q_layernorm.bias = nn.Parameter(bias.clone())
    routed.reset_mock()
    assert_same(output_and_gradients(twin, ids := tokens()), output_and_gradients(model, ids))
    norms = [call.kwargs[name] for call in routed.call_args_list for name in ("q_norm", "k_norm")]
    assert sum(norm is not None for norm in norms) == 2 * LAYERS - 1


@pytest.mark.slow
@pytest.mark.ci
def test_a_norm_across_sharded_heads_runs_itself(tmp_path):
    run_forked(f"""
import copy, os, sys, torch, rope_dispatch as rd
from unittest import mock
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from rope_dispatch.hf._run import launch
from tests.hf.models import assert_same
from tests.hf.test_norm_kinds import Split, Weightless, inputs_of

os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
torch.distributed.init_process_group("gloo", init_method="file://{tmp_path}/store", rank=0, world_size=1)
mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
layer = Split(Weightless)
x, tables = inputs_of(layer)
expected = layer(x, tables)
assert rd.hf.patch(layer).fused == [""]
with mock.patch.object(launch, "execute", wraps=launch.execute) as execute:
    found = layer(distribute_tensor(x, mesh, [Shard(2)]), [distribute_tensor(it, mesh, [Replicate()]) for it in tables])
assert_same([it.full_tensor() for it in found], expected)
assert [call.args[-1][-2:] for call in execute.call_args_list] == [(None, None)]  # no norms
""")


class Layer(nn.Module):
    """Takes `[batch, 3 tokens, 3 heads, 16]`, so that a shape cannot tell the heads from the tokens."""

    rotated_channels = 16

    def __init__(self, make_norm=lambda: nn.LayerNorm(16)):
        super().__init__()
        self.q_norm, self.k_norm = make_norm(), make_norm()
        config = transformers.LlamaConfig(head_dim=self.rotated_channels)
        self.rotary_emb = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config)
        for parameter in self.parameters():
            nn.init.normal_(parameter)


class Weightless(nn.Module):
    """torch's own RMSNorm does not take a DTensor that is sharded on its channels."""

    def __init__(self):
        super().__init__()
        self.eps = 1e-6

    def forward(self, x):
        return (x.float() * (x.float().square().mean(-1, keepdim=True) + self.eps).rsqrt()).to(x.dtype)


def inputs_of(layer):
    x = 1 + torch.randn(2, 3, 3, 16)
    return x, layer.rotary_emb(x, torch.arange(1, 4)[None])


def compare(layer, routed):
    """Whether the layer is listed as fused, our calls in a forward pass, and those of them with a norm."""

    def results(it):
        leaf = x.clone().requires_grad_()
        outputs = it(leaf * 1, tables)
        loss = sum((place + 1) * it.sin().sum() for place, it in enumerate(outputs))
        return [*outputs, *torch.autograd.grad(loss, [leaf, *it.parameters()])]

    twin, (x, tables) = copy.deepcopy(layer), inputs_of(layer)
    handle = rd.hf.patch(twin)
    assert handle.patched == [""]
    with torch.no_grad():
        assert_same(twin(x.clone(), tables), layer(x.clone(), tables))
    routed.reset_mock()
    assert_same(results(twin), results(layer))
    return handle.fused == [""], routed.call_count, fused_calls(routed)


class Before(Layer):
    def forward(self, x, tables):
        return apply_rotary_pos_emb(self.q_norm(x).transpose(1, 2), self.k_norm(2 * x).transpose(1, 2), *tables)


class After(Layer):
    def forward(self, x, tables):
        q, k = apply_rotary_pos_emb(x, 2 * x, *tables, unsqueeze_dim=2)
        q, k = self.q_norm(q), self.k_norm(k)
        return q, k


class Split(Layer):
    def forward(self, x, tables):
        q, k = self.q_norm(x.flatten(2)), self.k_norm(2 * x.flatten(2))
        q, k = q.view(*q.shape[:2], -1, 16), k.unflatten(-1, (3, 16))
        return apply_rotary_pos_emb(q.transpose(1, 2), k.transpose(1, 2), *tables)


@pytest.mark.parametrize("make", [nn.LayerNorm, nn.RMSNorm])
@pytest.mark.parametrize("has_weights", [False, True])
@pytest.mark.parametrize(("cls", "shape"), [(Before, 16), (Before, (3, 16)), (After, (3, 16)), (Split, 48)])
def test_any_module_that_computes_such_a_norm(cls, shape, has_weights, make, routed):
    assert compare(cls(lambda: make(shape, 1e-3, has_weights)), routed) == (True, 1, 1)


class LiteralEps(nn.Module):
    def __init__(self, inverse_root=lambda mean, dtype: (mean + 1e-5).rsqrt()):
        super().__init__()
        self.scale, type(self).inverse_root = nn.Parameter(torch.ones(16)), staticmethod(inverse_root)

    def forward(self, x):
        return (x * self.inverse_root(x.float().square().mean(-1, keepdim=True), x.dtype)).to(x.dtype) * self.scale


@pytest.mark.parametrize(
    ("make", "is_fused"),
    [
        (LiteralEps, True),
        (lambda: nn.RMSNorm(16), True),
        (lambda: ChameleonLayerNorm((3, 16), eps=0.5), True),
        (lambda: LiteralEps(lambda mean, dtype: mean.clamp(min=1e-12).rsqrt()), False),
        (lambda: LiteralEps(lambda mean, dtype: 1 / (mean.sqrt() + 1e-8)), False),
    ],
    ids=["a literal", "None", "ignored", "a floor", "outside the root"],
)
def test_an_eps_that_no_attribute_holds(make, is_fused, routed):
    assert compare(Before(make), routed) == (is_fused, 1, is_fused)


def test_an_eps_that_depends_on_the_dtype():
    layer = Before(lambda: LiteralEps(lambda mean, dtype: (mean + torch.finfo(dtype).eps).rsqrt()))
    handle = rd.hf.patch(layer)
    assert handle.fused == [""]
    layer.bfloat16()
    assert "bfloat16" in handle.unfused[""]


class BeforeWithHeadsFirst(Layer):
    def forward(self, x, tables):
        return apply_rotary_pos_emb(self.q_norm(x), self.k_norm(2 * x), *tables)


class AfterWithHeadsFirst(Layer):
    def forward(self, x, tables):
        q, k = apply_rotary_pos_emb(x, 2 * x, *tables)
        return self.q_norm(q), self.k_norm(k)


@pytest.mark.parametrize("cls", [BeforeWithHeadsFirst, AfterWithHeadsFirst])
def test_a_norm_across_tokens_is_not_taken_for_one_across_heads(cls, routed):
    assert compare(cls(lambda: nn.LayerNorm((3, 16))), routed)[1:] == (1, 0)


class AlsoReadUnnormed(Layer):
    def forward(self, x, tables):
        q, k = apply_rotary_pos_emb(x, 2 * x, *tables)
        normed = self.q_norm(q)
        return normed, self.k_norm(k), q


class ChangedBeforeTheNorm(Layer):
    def forward(self, x, tables):
        q, k = apply_rotary_pos_emb(x, 2 * x, *tables)
        q.add_(torch.arange(16))
        return self.q_norm(q), self.k_norm(k)


class InputOverwrittenAfterTheNorm(Layer):
    def forward(self, x, tables):
        q, k = apply_rotary_pos_emb(x.detach(), 2 * x, *tables)
        q, k = self.q_norm(q), self.k_norm(k)
        if not torch.is_grad_enabled():
            x.add_(torch.arange(16))
        return q, k


class FirstReadWithoutGradients(Layer):
    def forward(self, x, tables):
        q, k = apply_rotary_pos_emb(x, 2 * x, *tables)
        q, k = self.q_norm(q).transpose(1, 2), self.k_norm(k)
        with torch.no_grad():
            scale = q.abs().max()
        return q / scale, k


class OverwrittenIfNotRotated(Layer):
    def forward(self, x, tables):
        q, k = self.q_norm(x), self.k_norm(2 * x)
        if torch.is_grad_enabled():
            q, k = apply_rotary_pos_emb(q, k, *tables)
        else:
            x.add_(torch.arange(16))
        return q, k


class OneAtATime(Layer):
    def forward(self, x, tables):
        q = apply_rotary_to_one(self.q_norm(x), *tables)
        k = apply_rotary_to_one(self.k_norm(2 * x), *tables)
        return q, k


class WithDifferentAngles(Layer):
    def forward(self, x, tables):
        q = apply_rotary_to_one(self.q_norm(x), tables[0] * 1, tables[1] * 1)
        k = apply_rotary_to_one(self.k_norm(2 * x), tables[0] * 1, tables[1] * -1)
        return q, k


class TrailingChannels(Layer):
    rotated_channels = 4

    def forward(self, x, tables):
        q, k = self.q_norm(x), self.k_norm(2 * x)
        q_end, k_end = apply_rotary_pos_emb(q[..., -4:], k[..., -4:], *tables)
        q, k = torch.cat([q[..., :-4], q_end], -1), torch.cat([k[..., :-4], k_end], -1)
        return q.view(6, 3, 16), k


class ChannelsJoinedInAnotherOrder(Layer):
    rotated_channels = 4

    def forward(self, x, tables):
        q, k = self.q_norm(x), self.k_norm(2 * x)
        q_start, k_start = apply_rotary_pos_emb(q[..., :4], k[..., :4], *tables)
        return torch.cat([q[..., 4:], q_start], -1), torch.cat([k_start, k[..., 6:]], -1)


class ChannelsOfTheOther(Layer):
    rotated_channels = 4

    def forward(self, x, tables):
        q, k = self.q_norm(x), self.k_norm(2 * x)
        q_start, k_start = apply_rotary_pos_emb(q[..., :4], k[..., :4], *tables)
        return torch.cat([q_start, k[..., 4:]], -1), torch.cat([k_start, q[..., 4:]], -1)


class RotatedInPlace(Layer):
    rotated_channels = 4

    def forward(self, x, tables):
        q, k = self.q_norm(x), self.k_norm(2 * x)
        q[..., 4:8] = apply_rotary_to_one(q[..., 4:8], *tables)
        k[..., 4:8] = apply_rotary_to_one(k[..., 4:8], *tables)
        return q, k


class RotatedInPlaceUnderAView(Layer):
    rotated_channels = 4

    def forward(self, x, tables):
        q, k = self.q_norm(x), self.k_norm(2 * x)
        view = q.transpose(1, 2)
        q[..., :4] = apply_rotary_to_one(q[..., :4], *tables)
        return view, k


OUTCOMES = {
    AlsoReadUnnormed: (False, 1, 0),
    ChangedBeforeTheNorm: (False, 1, 0),
    InputOverwrittenAfterTheNorm: (True, 1, 1),
    FirstReadWithoutGradients: (True, 1, 1),
    OverwrittenIfNotRotated: (True, 1, 1),
    OneAtATime: (True, 1, 1),
    WithDifferentAngles: (True, 2, 2),
    TrailingChannels: (True, 1, 1),
    ChannelsJoinedInAnotherOrder: (False, 1, 1),  # the other channels need the module's own norm
    ChannelsOfTheOther: (False, 1, 1),
    RotatedInPlace: (True, 1, 1),
    RotatedInPlaceUnderAView: (False, 1, 0),
}


@pytest.mark.parametrize("cls", OUTCOMES)
def test_what_a_method_does_around_its_rotation(cls, routed):
    assert compare(cls(), routed) == OUTCOMES[cls]
