"""Stores to fp8 caches."""

import pytest
import torch

import rope_dispatch as rd

from ..support.harness import DTYPES, FP8_DTYPES, bits
from .test_append_kv import CACHES, make_cache

every_format = pytest.mark.parametrize("fp8", FP8_DTYPES, ids=str)


def scaled(cache, k_scale, v_scale):
    return rd.KVCache(cache.k, cache.v, layout=cache.layout, k_scale=k_scale, v_scale=v_scale)


@every_format
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scales", [(None, None), ((), (2,)), ((2,), None), ((1,), (1,))], ids=str)
def test_every_format_dtype_and_kind_of_scale(target, scales, dtype, fp8):
    q, k, v = target.guarded([9, 7, 32], dtype).split([3, 2, 2], dim=1)
    cache = scaled(make_cache(target, dtype=fp8), *(None if it is None else target.scale(*it) for it in scales))
    slots = target.slots(9, below=24)
    slots[::4] = -1
    target.check_append(k, v, cache, slots, target.table(16), target.positions(9), q=q, inplace=True)


@pytest.mark.parametrize("kind", CACHES)
def test_cache_layouts_and_strided_scales(target, kind):
    k, v = (target.guarded([20, 2, 32], torch.bfloat16) for _ in "kv")
    cache = scaled(make_cache(target, kind, torch.float8_e4m3fn), *target.scale(2, 2).T)
    target.check_append(k, v, cache, target.slots(20, below=24), target.table(32), target.positions(20))


@every_format
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("scale", [None, 3.0, 0.0123, 448 / 7])
def test_every_16_bit_value_gets_the_nearest_code(target, scale, dtype, fp8):
    values = torch.arange(-(2**15), 2**15).short().view(dtype).view(8, 32, 256).to(target.device)
    cache = rd.KVCache(*(target.guarded([8, 32, it], fp8) for it in (256, 8)), k_scale=scale and target.tensor(scale))
    target.check_append(values, values[..., :8], cache, target.slots(8, below=8))


@every_format
@pytest.mark.parametrize("misalign", [0, 1])
def test_ties_and_their_neighbours_in_fp32(target, misalign, fp8):
    codes = torch.arange(256, dtype=torch.uint8).view(fp8).float()
    grid = codes[codes.isfinite()].unique()
    ties = (grid[1:] + grid[:-1]) / 2
    specials = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, 3e38, -3e38, 1e-45, -1e-45])
    wanted = torch.cat([grid, ties, ties.nextafter(grid[1:]), ties.nextafter(grid[:-1]), specials])
    values = target.guarded([1, 5, 256], misalign=misalign).zero_()
    values.view(-1)[: len(wanted)] = wanted.to(target.device)
    cache = rd.KVCache(*target.guarded([2, 1, 5, 256], fp8))
    target.check_append(values, values, cache, target.tensor([0]))
    largest, numbers = grid[-1].item(), ~wanted.isnan()
    stored = bits(cache.v.cpu()).view(-1)[: len(wanted)]
    assert torch.equal(stored[numbers], bits(wanted.clamp(-largest, largest).to(fp8))[numbers])  # the zeros' signs too


def test_the_cache_gets_the_value_before_it_is_rounded_to_the_activations_dtype(target):
    """1.0625 is the tie between the codes of 1 and 1.125. Rounded to bf16 first, this value would land on it."""
    table = rd.RopeTable(target.tensor([[1.063] * 8]), target.tensor([[0.0] * 8]))
    k, zero = target.tensor([[[1.0] * 16]], torch.bfloat16), target.tensor([0])
    cache = rd.KVCache(*target.guarded([2, 1, 1, 16], torch.float8_e4m3fn))
    _, rotated = target.check_append(k, k, cache, zero, table, zero)
    assert (rotated.cpu().unique().item(), cache.k.cpu().float().unique().item()) == (1.0625, 1.125)


def test_saturation_keeps_nan_and_follows_a_scale_that_changes(target):
    values, scale = target.tensor([[[448, 500, -1e4, torch.nan, 1000]]]), target.tensor(1.0)
    cache = rd.KVCache(*target.guarded([2, 1, 1, 5], torch.float8_e4m3fn), k_scale=scale)
    target.check_append(values, values, cache, target.tensor([0]))
    assert str(cache.k.cpu().float().flatten().tolist()) == "[448.0, 448.0, -448.0, nan, 448.0]"
    scale.fill_(4)
    target.check_append(values, values, cache, target.tensor([0]))
    assert cache.k.cpu().float()[0, 0, 4] == 256
