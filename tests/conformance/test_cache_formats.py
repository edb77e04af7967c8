"""Stores to int8, fp4 and packed caches, scales that the append finds, and q in fp8."""

import pytest
import torch

import rope_dispatch as rd

from ..support.formats import E4M3, FORMATS, SLOTS, make_cache, new_tokens
from ..support.harness import CODE_DTYPES, E8M0, FP4, FP8_DTYPES, Snapshot, as_array, as_if_many_tokens, bits

every_format = pytest.mark.parametrize("name", FORMATS)


def check_append(target, cache, slots, table, positions, dtype=torch.bfloat16, **options):
    check = target.check_append_mla if isinstance(cache, rd.MLACache) else target.check_append
    q = target.guarded([len(slots), 3, 64], dtype)
    return check(*new_tokens(target, cache, len(slots), dtype), cache, slots, table, positions, q=q, **options)


def with_padding(target):
    slots = target.slots(7, below=SLOTS)
    slots[::3] = -1
    return slots


@every_format
def test_each_format_with_a_rotation_and_padding(target, name):
    check_append(target, make_cache(target, name), with_padding(target), target.table(64), target.positions(7))


@pytest.mark.parametrize("name", ["fp8 by head", "nvfp4", "5-D keys"])
@pytest.mark.parametrize("across_heads", [False, True])
def test_groups_that_span_a_partial_rotation_behind_a_norm(target, across_heads, name):
    norm = rd.HeadNorm(target.guarded([64]), across_heads=across_heads)
    options = {"rotary_offset": 8, "k_norm": norm, "v_norm": norm, "inplace": True}
    rotation = target.table(48, style="interleaved_to_half"), target.positions(7)
    with as_if_many_tokens():
        check_append(target, make_cache(target, name), with_padding(target), *rotation, **options)


def test_fp4_where_two_threads_share_a_byte(target):
    rotation = target.table(6), target.positions(7)
    check_append(target, make_cache(target, "nvfp4"), with_padding(target), *rotation, rotary_offset=3)


@pytest.mark.parametrize("name", ["inline int8", "nvfp4", "fp8_ds_mla"])
def test_a_bad_index_damages_no_codes_and_no_scales(target, name):
    cache, slots, positions = make_cache(target, name), target.tensor([3, SLOTS, 5, 6]), target.tensor([0, 1, 64, 2])
    before = Snapshot(cache)
    with pytest.raises(IndexError):
        check_append(target, cache, slots, target.table(64), positions)
        rd.check_indices()
    if not target.defers_faults:
        before.assert_unchanged()


@pytest.mark.parametrize("dtype", [torch.int8, FP4], ids=str)
@pytest.mark.parametrize("scale", [1.0, 0.0123])
def test_every_bf16_value_gets_the_nearest_code(target, scale, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).view(8, 32, 256).to(target.device)
    keys = target.guarded([8, 32, 128 if dtype == FP4 else 256], dtype)
    target.check_append(values, None, rd.KVCache(keys, None, k_scale=target.tensor(scale)), target.slots(8, below=8))


def test_the_codes_of_ties_and_of_values_out_of_range(target):
    values = [0.25, 0.75, 2.5, -5.0, 1e9, -torch.inf, torch.nan, -0.0, 126.5, 127.5, -128.5, 1e-45]
    one = target.tensor(1.0)
    cache = rd.KVCache(target.guarded([1, 1, 12], torch.int8), target.guarded([1, 1, 6], FP4), k_scale=one, v_scale=one)
    rd.append_kv(*[target.tensor([[values]])] * 2, cache, target.tensor([0]), backend=target.backend)
    assert cache.k.flatten().tolist() == [0, 1, 2, -5, 127, -128, 0, 0, 126, 127, -128, 0]
    assert bits(cache.v).flatten().tolist() == [0x20, 0xE4, 0xF7, 0x80, 0x77, 0x0F]


@pytest.mark.parametrize("dtype", CODE_DTYPES, ids=str)
@pytest.mark.parametrize("scales_dtype", [torch.float32, E8M0, E4M3], ids=str)
def test_groups_of_zeros_nan_infinities_and_denormals(target, scales_dtype, dtype):
    groups = [
        [0.0, -0.0],
        [torch.nan, 3.0],
        [torch.nan] * 2,
        [-torch.inf, 1.0],
        [1e-45, -1e-39],
        [3e38, 1e38],
        [448, 6],
    ]
    values = torch.tensor(groups).repeat(1, 4).view(1, 1, -1).to(target.device)
    scales = rd.DynamicScales(target.guarded([2, 1, 7], scales_dtype))
    cache = rd.KVCache(target.guarded([2, 1, 28 if dtype == FP4 else 56], dtype), None, k_scale=scales)
    target.check_append(values, None, cache, target.tensor([1]))
    found = torch.tensor(as_array(scales.scales, "shd")[0, 1, 0])
    assert found.isfinite().all() and found[0] == found[2] == found[4] < 2e-12


def test_the_bytes_of_deepseeks_packed_row(target):
    buffer = torch.zeros(1, 2, 656, dtype=torch.uint8, device=target.device)
    latent, k_pe = torch.zeros(1, 512), torch.full((1, 64), 1.5)
    latent[0, [0, 128, 256]] = torch.tensor([448.0, -449.0, 1.0])
    cache, new = rd.MLACache.from_packed(buffer, "fp8_ds_mla"), (it.to(target.device) for it in (latent, k_pe))
    rd.append_mla(*new, cache, target.tensor([1]), backend=target.backend)
    untouched, row = buffer.cpu()[0]
    assert not untouched.any()
    assert row[512:528].view(torch.float32).tolist() == [1, 2, 2**-8, 2**-13]
    assert row[:512].view(E4M3).float()[[0, 128, 256, 384]].tolist() == [448, -224, 256, 0]
    assert row[528:].view(torch.bfloat16).tolist() == [1.5] * 64


def test_mla_with_a_latent_alone_still_rotates_q(target):
    cache = rd.MLACache(
        target.guarded([SLOTS, 32], torch.int8), None, scale=rd.DynamicScales(target.guarded([SLOTS, 2]))
    )
    rotation, q = (target.table(16), target.positions(7)), target.guarded([7, 3, 48])
    assert (
        target.check_append_mla(target.guarded([7, 32]), None, cache, with_padding(target), *rotation, q=q)[1] is None
    )


@pytest.mark.parametrize("dtype", FP8_DTYPES, ids=str)
@pytest.mark.parametrize("entries", [None, 1, 3], ids=str)
def test_q_in_fp8(target, entries, dtype):
    cache, slots = make_cache(target, "bf16 and fp8"), with_padding(target)
    q, out = target.guarded([7, 6, 64], torch.bfloat16), target.guarded([7, 6, 64], dtype)
    options = {"q": q, "q_out": out, "q_scale": entries and target.scale(entries), "inplace": True}
    target.check_append(*new_tokens(target, cache, 7), cache, slots, target.table(32), target.positions(7), **options)
    target.check_append(*new_tokens(target, cache, 7), cache, slots, **options)


def test_mla_decoding_joins_q_in_fp8(target):
    cache, slots = make_cache(target, "fp8_ds_mla"), with_padding(target)
    options = {"q_nope": target.guarded([7, 3, 512], torch.bfloat16), "q_out": target.guarded([7, 3, 576], E4M3)}
    with as_if_many_tokens():
        check_append(target, cache, slots, target.table(64), target.positions(7), q_scale=target.scale(), **options)


@pytest.mark.backends("cuda", "hip")
def test_the_native_kernels_decline_scales_for_more_channels_than_a_block_holds(target):
    cache = rd.KVCache(
        target.guarded([1, 1, 2048], torch.int8), None, k_scale=rd.DynamicScales(target.guarded([1, 1, 1]))
    )
    target.check_append(target.guarded([1, 1, 2048]), None, cache, target.tensor([0]))
    with pytest.raises(rd.BackendUnavailableError, match="at most 1024 channels"):
        rd.append_kv(target.guarded([1, 1, 2048], misalign=1), None, cache, target.tensor([0]), backend=target.backend)
