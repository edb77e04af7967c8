"""An adapter's peer fixes the layout and the columns, so it takes what a native call would refuse as ambiguous."""

import pytest
import torch

import rope_dispatch as rd
from rope_dispatch.compat import flash_attn, flashinfer, liger, vllm


@pytest.mark.parametrize("adapter", ["flash-attn", "vllm", "liger"])
def test_a_transposed_view_and_pairs_that_repeat_their_angles(target, adapter):
    q = torch.randn(2, 4, 4, 16, device=target.device).transpose(1, 2)
    positions = torch.arange(4, device=target.device)
    angles = positions[:, None] * target.tensor([1.0, 0.5, 0.3, 0.1]).repeat(2)
    cos, sin = angles.cos(), angles.sin()
    expected, _ = rd.apply_cos_sin(q, None, cos, sin, layout="bshd", rotary_dim=16)
    if adapter == "flash-attn":
        q = flash_attn.apply_rotary_emb(q, cos, sin)
    elif adapter == "vllm":
        vllm.rotary_embedding(positions.expand(2, 4), q, None, 16, torch.cat([cos, sin], 1), True)
    else:
        heads_first = q.transpose(1, 2)
        q = liger.liger_rotary_pos_emb(heads_first, heads_first, cos.repeat(1, 2), sin.repeat(1, 2))[0].transpose(1, 2)
    torch.testing.assert_close(q, expected)


@pytest.mark.parametrize("adapter", ["vllm", "NHD", "HND"])
def test_a_cache_with_as_many_heads_as_rows(target, adapter):
    new, caches = torch.randn(1, 4, 8, device=target.device), torch.zeros(2, 2, 4, 4, 8, device=target.device)
    zero, one, row = (target.tensor([index]) for index in (0, 1, 2))
    if adapter == "vllm":
        vllm.reshape_and_cache_flash(new, new, *caches, row + 4, "auto", None, None)
    else:
        flashinfer.append_paged_kv_cache(new, new, zero, row, tuple(caches), one, target.tensor([0, 1]), one, adapter)
    expected = torch.zeros_like(caches)
    (expected.transpose(2, 3) if adapter == "HND" else expected)[:, 1, 2] = new
    assert torch.equal(caches, expected)
