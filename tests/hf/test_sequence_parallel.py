"""Ulysses on two gloo ranks, installed as sequence-parallel libraries do it: on the class, or in the file."""

import datetime
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from diffusers.models.attention_processor import CogVideoXAttnProcessor2_0
from diffusers.models.embeddings import apply_rotary_emb
from transformers.models.qwen3 import modeling_qwen3

import rope_dispatch as rd

from ..support.processes import finish, start_python
from .diffusion_models import diffusion_model
from .models import assert_same, causal_lm, expecting_fused_launches

RANKS = 2


def exchanged(heads, cut, join):
    """Each rank gives up a part of one axis, and gains all of another."""
    parts = torch.stack(heads.chunk(RANKS, cut))
    dist.all_to_all_single(received := torch.empty_like(parts), parts)
    return torch.cat(received.unbind(), join)


def attend_across_ranks(q, k, v):
    whole = (exchanged(heads, cut=1, join=2) for heads in (q, k, v))
    return exchanged(F.scaled_dot_product_attention(*whole, enable_gqa=True), cut=2, join=1).transpose(1, 2)


def qwen3_forward(self, hidden_states, position_embeddings, attention_mask):
    q, k, v = (project(hidden_states).unflatten(2, (-1, 16)) for project in (self.q_proj, self.k_proj, self.v_proj))
    q, k, v = (heads.transpose(1, 2) for heads in (self.q_norm(q), self.k_norm(k), v))
    q, k = modeling_qwen3.apply_rotary_pos_emb(q, k, *position_embeddings)
    return self.o_proj(attend_across_ranks(q, k, v).flatten(2)), None


def cogvideox_call(self, attn, hidden_states, encoder_hidden_states, attention_mask=None, image_rotary_emb=None):
    text, joined = encoder_hidden_states.shape[1], torch.cat([encoder_hidden_states, hidden_states], 1)
    q, k, v = (to(joined).unflatten(2, (attn.heads, -1)).transpose(1, 2) for to in (attn.to_q, attn.to_k, attn.to_v))
    q, k = attn.norm_q(q), attn.norm_k(k)
    for heads in (q, k):
        heads[:, :, text:] = apply_rotary_emb(heads[:, :, text:], image_rotary_emb)
    output = attn.to_out[0](attend_across_ranks(q, k, v).flatten(2))
    return output[:, text:], output[:, :text]


@torch.no_grad()
def main(rank, store):
    patience = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", patience, RANKS, rank)
    torch.manual_seed(0)

    def own(tokens, dim=1):
        return tokens.chunk(RANKS, dim)[rank]

    model, x = causal_lm("qwen3", attn_implementation="eager"), torch.randn(2, 8, 64)
    attention, tables = model.model.layers[0].self_attn, model.model.rotary_emb(x, torch.arange(8)[None])
    expected = own(attention(x, tables, None)[0])
    assert rd.hf.patch(model).fused
    in_file = "eager_attention_forward", lambda module, q, k, v, *args, **kwargs: (attend_across_ranks(q, k, v), None)
    for owner, name, replacement, calls in (
        (modeling_qwen3.Qwen3Attention, "forward", qwen3_forward, 0),
        (type(attention), "forward", qwen3_forward, 0),
        (modeling_qwen3, *in_file, 1),
    ):
        with mock.patch.object(owner, name, replacement), expecting_fused_launches(calls):
            assert_same([attention(own(x), tuple(map(own, tables)), None)[0]], [expected])

    model, inputs = diffusion_model("cogvideox")
    attention, tables = model.transformer_blocks[0].attn1, inputs["image_rotary_emb"]
    streams = torch.randn(2, 12, 32), torch.randn(2, 4, 32)
    expected = list(map(own, attention(*streams, image_rotary_emb=tables)))
    assert rd.hf.patch(model).fused
    for owner in (CogVideoXAttnProcessor2_0, type(attention.processor)):
        with mock.patch.object(owner, "__call__", cogvideox_call), expecting_fused_launches(0):
            shard = attention(*map(own, streams), image_rotary_emb=tuple(own(table, 0) for table in tables))
        assert_same(shard, expected)
    with expecting_fused_launches(1):
        assert_same(map(own, attention(*streams, image_rotary_emb=tables)), expected)
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.ci
def test_each_rank_attends_to_every_shard(tmp_path):
    env = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": 1}
    programs = (f"main({rank}, {str(tmp_path / 'store')!r})\nprint('passed')" for rank in range(RANKS))
    ranks = [start_python(program, env, f"from {__name__} import main") for program in programs]
    assert [finish(process).stdout.splitlines()[-1] for process in ranks] == ["passed"] * RANKS
