"""Tables without rows, and float positions."""

import math

import pytest
import torch

import rope_dispatch as rd

from ..support.harness import DTYPES, STYLES, as_if_many_tokens
from .test_gradients import leaves, like
from .test_norm import check_gradients

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}


@pytest.mark.parametrize(("dtype", "style"), list(zip(DTYPES, STYLES, strict=True)), ids=str)
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64, torch.float32], ids=str)
def test_positions_up_to_sixteen_million(target, dtype, style, index_dtype):
    table = rd.RopeTable.build(128, 2**24 + 1, scaling=YARN, style=style, stored=False, device=target.device)
    positions = torch.cat([torch.tensor([0, -1, 1, 2**24]), torch.randint(2**24, [60])]).to(target.device, index_dtype)
    inputs = leaves(target, [64, 2, 128], [64, 1, 128], dtype=dtype)
    outputs = rd.rotary_embedding(*inputs, table, positions, backend=target.backend)
    check_gradients(target, outputs, inputs, [None, None], like(target, outputs), "thd", table, positions)
    with torch.no_grad():
        target.check_rotary(*inputs, table, positions)
        with as_if_many_tokens():
            target.check_rotary(*inputs, table, positions, q_norm=target.norm(128))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_fractional_and_negative_positions_at_frequencies_of_many_turns(target, dtype):
    frequencies = torch.logspace(-6, 4.2, 32, dtype=torch.float64) * torch.tensor([1, -1]).repeat(16)
    table = rd.RopeTable.from_frequencies(frequencies, attention_factor=1.25).to(target.device)
    edges = torch.tensor([0.5, -0.5, 1.5, -1.0, -0.0, 1e-4, -1e-9, 1e-40, 0.49999997])
    positions = torch.cat([edges, torch.randn(20), 500 * torch.randn(20)]).to(target.device)
    target.check_rotary(target.guarded([49, 2, 64], dtype), None, table, positions)


def test_the_last_position_and_any_finite_float_give_a_rotation(target):
    table = rd.RopeTable.from_frequencies(torch.tensor([2.0**-20, 1.0])).to(target.device)
    q = target.guarded([2, 1, 4])
    target.check_rotary(q, None, table, 2**31 - 3, layout="thd")
    rotated, _ = rd.rotary_embedding(q, None, table, target.tensor([3e38, -1e19]), backend=target.backend)
    torch.testing.assert_close(rotated.norm(dim=-1), q.norm(dim=-1))


@pytest.mark.parametrize("position", [math.nan, math.inf, 64])
def test_a_bad_position_is_reported_and_stores_nothing(target, position):
    (k, v), cache = target.guarded([2, 3, 2, 16]), rd.KVCache(*target.guarded([2, 4, 2, 16]))
    arguments = k, v, cache, target.slots(3, below=4), target.table(16, stored=False), target.tensor([1, position, 2])
    with pytest.raises(IndexError, match="finite" if position != 64 else "table"):
        target.check_append(*arguments)
        rd.check_indices()


def test_an_fp32_cache_gets_fp32_angles_from_narrower_keys(target):
    (k, v), cache = target.guarded([2, 64, 2, 128], torch.bfloat16), rd.KVCache(*target.guarded([2, 64, 2, 128]))
    table = target.table(128, 2**20, stored=False)
    target.check_append(k, v, cache, target.slots(64, below=64), table, target.positions(64, below=2**20))


def test_a_changed_attention_factor_is_seen(target):
    q, table = target.guarded([4, 2, 16]), target.table(16, stored=False)
    for table.attention_factor in (1.0, 0.5):
        target.check_rotary(q, None, table, 3, layout="thd")


@pytest.mark.parametrize(
    ("heads", "rotary_dim", "options"),
    [
        (16, 128, {}),
        (32, 64, {"style": "interleaved", "axes": [0, 1] * 16}),
        (12, 96, {"style": "interleaved_to_half"}),
    ],
)
def test_heads_enough_to_share_their_angles(target, heads, rotary_dim, options):
    """In a long call, a block of the GPU kernel that serves one token computes each of its angles once."""
    q, k, v = target.guarded([3, heads + 8, 128], torch.bfloat16).split([heads, 4, 4], dim=1)
    table, slots = target.table(rotary_dim, stored=False, **options), target.tensor([2, -1, 0])
    positions = target.positions(2, 3) if "axes" in options else target.positions(3)
    scales = {name: rd.DynamicScales(target.guarded([4, 4, 1])) for name in ("k_scale", "v_scale")}
    cache = rd.KVCache(*target.guarded([2, 4, 4, 128], torch.int8), **scales)
    with as_if_many_tokens():
        target.check_rotary(q, k, table, positions + 0.25)
        target.check_append(k, v, cache, slots, table, positions, q, q_norm=target.norm(128), inplace=True)
