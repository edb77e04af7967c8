"""`q_out` and `k_out` with their scales, `q_factor`, `q_nope`, `return_k=False`, and the run without a cache."""

from unittest import mock

import pytest
import torch

import rope_dispatch as rd
from rope_dispatch._dispatch import registry

from ..support.harness import E8M0, FP4, bits, shape_in


def test_two_streams_land_in_one_buffer(target):
    table, (q, k) = target.table(32), target.guarded([2, 2, 9, 3, 32], torch.bfloat16)
    for tokens, first in ((slice(0, 4), 0), (slice(4, 9), 20)):
        sources = target.guarded([2, 2, tokens.stop - tokens.start, 3, 32], torch.bfloat16)
        outputs = {"q_out": q[:, tokens], "k_out": k[:, tokens]}
        target.check_rotary(*sources, table, first, layout="bshd", q_norm=target.norm(32), inplace=True, **outputs)


def test_a_replay_follows_the_outputs_address_and_token_count(target):
    table, buffer = target.table(16), target.guarded([20, 2, 16])
    for start, tokens in ((0, 6), (8, 6), (3, 2)):
        q, positions = target.guarded([tokens, 2, 16]), target.positions(tokens)
        target.check_rotary(q, q.clone(), table, positions, k_out=buffer[start : start + tokens])


def test_a_replay_follows_the_token_count_of_scales_and_factors(target):
    table = target.table(16)

    def arguments(tokens, scaled_tokens, factors):
        scales, codes = target.guarded([scaled_tokens, 2, 2]), target.guarded([tokens, 2, 16], torch.int8)
        options = {"q_out": codes, "q_scale": rd.DynamicScales(scales), "q_factor": target.guarded([factors])}
        return (target.guarded([tokens, 2, 16]), None, table, target.positions(tokens)), options

    for tokens in (6, 2, 6, 1):
        given, options = arguments(tokens, tokens, tokens)
        target.check_rotary(*given, **options)
    for counts, name in (((4, 6, 4), "q_scale.scales"), ((4, 4, 6), "q_factor"), ((4, 6, 6), "q_factor")):
        given, options = arguments(*counts)
        with pytest.raises(ValueError, match=f"{name} must have shape"):
            rd.rotary_embedding(*given, **options, backend=target.backend)


@pytest.mark.targets("cpu-cpu")
def test_a_new_token_count_needs_no_new_validation(target):
    def call(tokens):
        q, scales = torch.ones(tokens, 2, 16), rd.DynamicScales(torch.empty(tokens, 2, 1))
        options = {"q_factor": torch.ones(tokens), "k_out": q.to(torch.int8), "k_scale": scales}
        rd.rotary_embedding(q, q.clone(), table, torch.arange(tokens), **options, backend="cpu")

    table = target.table(16)
    call(9)
    with mock.patch.object(registry.load_backend("cpu"), "run", side_effect=AssertionError):
        call(5)


@pytest.mark.parametrize(
    ("dtype", "scales_dtype", "groups"),
    [(torch.float8_e4m3fn, torch.float32, 1), (torch.float8_e4m3fn, E8M0, 4), (FP4, torch.float8_e4m3fn, 8)],
    ids=str,
)
@pytest.mark.parametrize("width", [128, 512])
def test_an_output_holds_what_a_cache_would(target, width, dtype, scales_dtype, groups):
    """With a bad position too, and rotated back at the end of the head, as DeepSeek-V4 does with attention's output."""
    k, table, slots = target.guarded([4, 2, width], torch.bfloat16), target.table(64), target.tensor([0, 1, 2, 3])
    codes = target.guarded([2, 4, 2, width // 2 if dtype == FP4 else width], dtype)
    scales, norm = target.guarded([2, 4, 2, groups], scales_dtype), target.norm(width)
    options = {"k_out": codes[0], "k_scale": rd.DynamicScales(scales[0]), "rotary_offset": width - 64}
    target.check_rotary(k.clone(), k, table, slots, k_norm=norm, **options)
    cache = rd.KVCache(codes[1], None, k_scale=rd.DynamicScales(scales[1]))
    rd.append_kv(k, None, cache, slots, table, slots, k_norm=norm, rotary_offset=width - 64, backend=target.backend)
    assert all(torch.equal(*bits(pair)) for pair in (codes, scales))
    with pytest.raises(IndexError):
        target.check_rotary(k.clone(), k, table, slots * 30, inverse=True, **options)
        rd.check_indices()


def test_an_output_beside_a_result_that_needs_a_gradient(target):
    q, k, out = target.guarded([3, 4, 2, 16]).unbind()
    leaf, table, norm = k.clone().requires_grad_(), target.table(16), target.norm(16)
    options = {"layout": "thd", "k_norm": norm, "backend": target.backend}
    expected = rd.rotary_embedding(q, leaf, table, **options)
    results = rd.rotary_embedding(q, leaf * 1, table, q_out=out, inplace=True, **options)
    assert results[0] is out
    assert not out.requires_grad
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    gradients = [torch.autograd.grad(it[1], leaf, q) for it in (results, expected)]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_writing_an_output_moves_its_version(target):
    q, out = target.guarded([4, 2, 16]), target.guarded([4, 2, 16]).clone()
    for _ in range(2):
        version = out._version
        rd.rotary_embedding(q, None, target.table(16), layout="thd", q_out=out, backend=target.backend)
        assert out._version > version


def test_without_a_table_q_is_copied_or_joined(target):
    (q, nope), (k, v) = target.guarded([2, 4, 3, 16]), target.guarded([2, 4, 1, 16])
    target.check_append(k, v, None, None, q=q, layout="thd", q_out=target.guarded([4, 3, 16]))
    target.check_append(k, v, None, None, q=q, layout="thd", k_out=k.clone().zero_(), q_factor=target.guarded([4]))
    cache = rd.MLACache(*target.guarded([2, 8, 16]))
    for front in (nope, nope[..., :0]):
        out = target.guarded([4, 3, 16 + front.shape[2]])
        target.check_append_mla(v, k, cache, target.slots(4, below=8), q=q, q_nope=front, q_out=out)
    target.check_append_mla(v, k, cache, target.slots(4, below=8), q=q, q_nope=nope, return_k=False)


def test_absorbed_decoding(target):
    """q_nope comes from a batched matmul, with the heads first."""
    dtype, table = torch.bfloat16, target.table(64, style="interleaved")
    q, nope = target.guarded([5, 16, 192], dtype)[..., 128:], target.guarded([16, 5, 512], dtype).transpose(0, 1)
    cache = rd.MLACache(*target.guarded([2, 8, 576], dtype).split([512, 64], dim=2))
    tensors = *target.guarded([5, 576], dtype).split([512, 64], dim=1), cache, target.slots(5, below=16)
    options = {"q_nope": nope, "latent_norm": target.norm(512), "return_k": False}
    target.check_append_mla(*tensors, table, target.positions(5), q, **options)


@pytest.mark.parametrize("axes", [None, [0, 1, 2, 1]])
@pytest.mark.parametrize("has_head_axis", [False, True])
@pytest.mark.parametrize(
    ("layout", "batch", "sequence"), [("thd", 1, 3), ("bshd", 3, 1), ("bshd", 1, 1), ("bshd", 2, 3)]
)
def test_a_warm_up_run_finds_the_layout_from_the_positions(target, layout, batch, sequence, has_head_axis, axes):
    letters, table = layout if has_head_axis else layout.replace("h", ""), target.table(8, axes=axes)
    latent, k_pe = (target.guarded(shape_in(letters, batch, sequence, 1, width)) for width in (16, 8))
    positions = target.positions(*([3] if axes else []), *([sequence] if layout == "thd" else [batch, sequence]))
    _, expected = target.check_append_mla(latent, k_pe, None, None, table, positions, layout=layout)
    q, rotated = rd.append_mla(latent, k_pe, None, None, table, positions, backend=target.backend)
    assert q is None
    assert torch.equal(rotated, expected)
