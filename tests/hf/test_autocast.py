"""With fp32 weights under autocast, q and k stay narrow by default wherever nothing could tell."""

import copy
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import rope_dispatch as rd

from .models import causal_lm, output_and_gradients, tokens

NARROW, WIDE = torch.bfloat16, torch.float32


def patched(model, **options):
    twin = copy.deepcopy(model)
    rd.hf.patch(twin, **options)
    return twin


@pytest.mark.parametrize(("family", "attention"), [("qwen3", "sdpa"), ("llama", "eager"), ("olmo2", "sdpa")])
@pytest.mark.parametrize("use_cache", [False, True])
def test_the_logits_are_those_of_widened_heads(family, attention, use_cache, routed):
    model, ids = causal_lm(family, attn_implementation=attention), tokens()
    default, widening = patched(model), patched(model, keep_dtype=False)
    with torch.autocast("cpu", NARROW):
        expected = widening(ids, use_cache=use_cache).logits
        found = default(ids, use_cache=use_cache).logits
    assert torch.equal(found, expected)
    assert [heads.dtype for heads in routed.call_args.args[:2]] == [NARROW, NARROW]


def test_the_gradients_are_as_close_to_the_exact_ones_as_the_models_own():
    model, ids = causal_lm("qwen3").train(), tokens()
    twin, exact = patched(model), output_and_gradients(model, ids)
    for it in (model, twin):
        it.forward = torch.autocast("cpu", NARROW)(it.forward)
    ours, theirs = (
        sum(
            float((found - wanted).norm() / wanted.norm())
            for found, wanted in zip(output_and_gradients(it, ids), exact, strict=True)
        )
        for it in (twin, model)
    )
    assert ours < 1.25 * theirs


def in_full_precision(module, q, k, v, *args, **kwargs):
    with torch.autocast("cpu", enabled=False):
        return F.scaled_dot_product_attention(q, k, v.float(), is_causal=True, enable_gqa=True).transpose(1, 2), None


@torch.no_grad()
@pytest.mark.parametrize("reader", ["an attention without autocast", "a cache with a buffer"])
def test_a_reader_that_could_tell_gets_wide_heads(reader, routed):
    transformers.AttentionInterface.register("in_full_precision", in_full_precision)
    twin, cache = patched(causal_lm("qwen3")), None
    if reader == "a cache with a buffer":
        cache = mock.Mock(update=lambda k, v, *rest, **options: (k, v))
    else:
        twin.config._attn_implementation = "in_full_precision"
    hidden = torch.randn(2, 7, twin.config.hidden_size)
    with torch.autocast("cpu", NARROW):
        twin.model.layers[0].self_attn(hidden, twin.model.rotary_emb(hidden, torch.arange(7)[None]), None, cache)
    assert routed.call_args.args[0].dtype == WIDE


class Attends(nn.Module):
    def forward(self, q, k, v, cos, sin):
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        return (q @ k.transpose(-1, -2)).softmax(-1) @ v


class ReturnsKeys(nn.Module):
    def forward(self, q, k, v, cos, sin):
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        return F.scaled_dot_product_attention(q, k, v), k


class ScalesQueries(nn.Module):
    def forward(self, q, k, v, cos, sin):
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        return F.scaled_dot_product_attention(q * 1.1, k, v)


class LeavesAutocast(nn.Module):
    def forward(self, q, k, v, cos, sin):
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        with torch.autocast("cpu", enabled=False):
            return F.scaled_dot_product_attention(q, k, v.float())


class CastsToTheQueries(nn.Module):
    def forward(self, q, k, v, cos, sin):
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        return F.scaled_dot_product_attention(q, k, v).to(q.dtype)


def attend(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


class WidensValues(nn.Module):
    def forward(self, q, k, v, cos, sin):
        v = v * cos[:, None]
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        return attend(q, k, v)


@pytest.mark.parametrize("cls", [Attends, ReturnsKeys, ScalesQueries, LeavesAutocast, CastsToTheQueries, WidensValues])
def test_only_attention_may_read_narrow_heads(cls, routed):
    inputs = *torch.randn(3, 2, 4, 5, 8, dtype=NARROW), *torch.rand(2, 1, 5, 8)
    default, widening = patched(cls()), patched(cls(), keep_dtype=False)
    with torch.autocast("cpu", NARROW):
        expected, found = widening(*inputs), default(*inputs)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert routed.call_args.args[0].dtype == (NARROW if cls is Attends else WIDE)
