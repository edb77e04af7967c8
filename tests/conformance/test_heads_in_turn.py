"""In a long call, a row of Triton's kernels serves several heads in turn. Generated calls have too few heads."""

from unittest import mock

import pytest
import torch

import rope_dispatch as rd
from rope_dispatch.backends.triton import tiling

from ..support.harness import as_if_many_tokens, bits
from ..support.reading import check_gather, check_move

pytestmark = pytest.mark.backends("triton")
TOKENS, HEADS, WIDTH = 3, 12, 128


def in_one_program(call):
    with as_if_many_tokens(), mock.patch.object(tiling, "_SPREAD_PROGRAMS_PER_TURN", 0):
        return call()


@pytest.mark.parametrize(
    ("rotary_dim", "options", "hadamard"),
    [(128, {"axes": [0, 1] * 32}, 0), (64, {"stored": False, "style": "interleaved"}, 0), (128, {"stored": False}, 64)],
)
def test_each_head_is_served_once(target, rotary_dim, options, hadamard):
    table = target.table(rotary_dim, **options)
    table = table.with_hadamard(hadamard) if hadamard else table
    positions = target.positions(2, TOKENS) if "axes" in options else target.positions(TOKENS)
    q, k, v = target.guarded([TOKENS, 4 * HEADS, WIDTH], torch.bfloat16).split([2 * HEADS, HEADS, HEADS], dim=1)
    scales = {"k_scale": target.scale(HEADS), "v_scale": rd.DynamicScales(target.guarded([4, HEADS, 2]))}
    cache, slots = rd.KVCache(*target.guarded([2, 4, HEADS, WIDTH], torch.int8), **scales), target.tensor([2, -1, 0])
    norm = target.norm(WIDTH) if rotary_dim == WIDTH else None

    def rotated():
        return target.check_rotary(q, None, table, positions, q_norm=norm)[0]

    assert torch.equal(bits(in_one_program(rotated)), bits(rotated()))
    target.check_append(k, v, cache, slots, table, positions, q, k_norm=norm, inplace=True)
    in_one_program(lambda: target.check_append(k, v, cache, slots, table, positions, q, k_norm=norm, inplace=True))
    in_one_program(lambda: check_gather(target, cache, slots, table=table, positions=positions))


@pytest.mark.parametrize("is_long", [False, True])
def test_each_head_is_shifted_once(target, is_long):
    scales = rd.DynamicScales(target.guarded([4, HEADS, 4]))
    cache = rd.KVCache(target.guarded([4, HEADS, WIDTH], torch.float8_e4m3fn), None, k_scale=scales)
    slots = target.tensor([2, -1, 0, 1, 3])
    rd.append_kv(target.guarded([5, HEADS, WIDTH]), None, cache, slots, backend=target.backend)

    def shift():
        check_move(target, cache, slots[:TOKENS], table=target.table(WIDTH), shift=target.tensor([5, 1, -9]))

    in_one_program(shift) if is_long else shift()
