"""Our bytes beside those of the peers' own kernels. docs/quantization.md lists the differences that these allow."""

import importlib

import pytest
import torch

import rope_dispatch as rd

from ..support.harness import FP4
from .test_peers import GPU

pytestmark = [pytest.mark.gpu, pytest.mark.nvidia]
E4M3, TOKENS, PAGES = torch.float8_e4m3fn, 500, 32


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.uint8, device="cuda")


def tokens(*shape):
    """Their sizes span many powers of two, and one is all zeros."""
    values = torch.randn(TOKENS, *shape, device="cuda").movedim(0, -1) * torch.logspace(-4, 2, TOKENS, device="cuda")
    return values.movedim(-1, 0).index_fill(0, GPU.tensor([7]), 0).bfloat16().contiguous()


def slots():
    return GPU.slots(TOKENS, below=16 * PAGES).index_fill(0, GPU.tensor([3]), -1)


def differences(ours, theirs):
    """How many bytes differ, and by how much at most."""
    steps = (ours.int() - theirs.int()).abs()
    return steps.count_nonzero().item(), steps.max().item()


@pytest.mark.peer("flashinfer.page")
@pytest.mark.parametrize("global_scale", [2**-5, 0.03])
def test_flashinfers_nvfp4(global_scale):
    k, v, places, factor = tokens(2, 128), tokens(2, 128), slots(), GPU.tensor(global_scale)
    codes, scales = zeros(2, 2, PAGES, 16, 2, 64), zeros(2, 2, PAGES, 16, 2, 8)
    k_scale, v_scale = (rd.DynamicScales(it, global_scale=factor) for it in scales[0].view(E4M3))
    rd.append_kv(k, v, rd.KVCache(*codes[0].view(FP4), k_scale=k_scale, v_scale=v_scale), places)
    theirs = importlib.import_module("flashinfer.page").nvfp4_quantize_append_paged_kv_cache_with_slot_mapping
    theirs(k, v, places, tuple(codes[1]), tuple(scales[1].view(E4M3)), factor, factor)
    count, most = differences(*scales)
    assert most <= 1 and count <= (0 if global_scale == 2**-5 else scales[0].numel() / 100)

    # Under equal scales, signs differ only where the scale is 0, and magnitudes only at ties.
    nibbles = torch.stack([codes % 16, codes // 16], dim=-1).view(*scales.shape, 16)
    are_alike = scales[0] == scales[1]
    assert torch.equal(*nibbles[:, are_alike & (scales[0] != 0)] // 8)
    count, most = differences(*nibbles[:, are_alike] % 8)
    assert most <= 1 and count <= nibbles[0].numel() / 100


@pytest.mark.peer("flashinfer.page")
def test_flashinfers_fp8_by_token_and_head():
    k, v, places, rows = tokens(2, 128), tokens(2, 128), slots(), zeros(2, 2, PAGES, 16, 2, 144)
    codes, scales = rows[..., :128], rows[..., 128:132].view(torch.float32)
    k_scale, v_scale = map(rd.DynamicScales, scales[0])
    rd.append_kv(k, v, rd.KVCache(*codes[0].view(E4M3), k_scale=k_scale, v_scale=v_scale), places)
    theirs = importlib.import_module("flashinfer.page").fp8_token_head_quantize_append_paged_kv_cache_with_slot_mapping
    theirs(k, v, places, tuple(rows[1]), tuple(scales[1, ..., 0]))
    assert torch.equal(*rows)


@pytest.mark.peer("vllm._custom_ops")
def test_vllms_packed_rows():
    latent, k_pe, places, rows = tokens(512), tokens(64), slots(), zeros(2, PAGES, 16, 656)
    rd.append_mla(latent, k_pe, rd.MLACache.from_packed(rows[0], "fp8_ds_mla"), places)
    theirs = importlib.import_module("vllm._custom_ops").concat_and_cache_mla
    theirs(latent, k_pe, rows[1], places, "fp8_ds_mla", GPU.tensor([1.0]))
    assert torch.equal(*rows)


@pytest.mark.peer("flashinfer.rope")
def test_flashinfers_mla_decoding():
    """Its scales multiply, so they are powers of two here."""
    q_nope, q, latent, k_pe = tokens(8, 512), tokens(8, 64), tokens(512), tokens(64)
    places, positions, table = GPU.slots(TOKENS, below=16 * PAGES), GPU.positions(TOKENS), GPU.table(64)
    outs, latents, ropes = (
        it.view(E4M3) for it in (zeros(2, TOKENS, 8, 576), zeros(2, PAGES, 16, 512), zeros(2, PAGES, 16, 64))
    )
    cache, options = rd.MLACache(latents[0], ropes[0], scale=GPU.tensor(0.5)), {"q_scale": GPU.tensor(0.25)}
    rd.append_mla(latent, k_pe, cache, places, table, positions, q=q, q_nope=q_nope, q_out=outs[0], **options)
    pages = torch.arange(PAGES, dtype=torch.int32, device="cuda")
    paging = pages, pages.new_tensor([0, PAGES]), pages.new_zeros(TOKENS), places.int()
    tensors = (
        q,
        k_pe,
        q_nope,
        latent,
        None,
        torch.cat([table.cos, table.sin], 1),
        positions.int(),
        (latents[1], ropes[1]),
    )
    options = {
        "quant_scale_q": 4.0,
        "quant_scale_kv": 2.0,
        "q_nope_out": outs[1, ..., :512],
        "q_rope_out": outs[1, ..., 512:],
    }
    importlib.import_module("flashinfer.rope").rope_quantize_fp8_append_paged_kv_cache(*tensors, *paging, **options)
    assert all(torch.equal(*it.view(torch.uint8)) for it in (outs, latents, ropes))
