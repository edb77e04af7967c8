"""What the kernels' benchmarks accept as a right result, on the CPU."""

from types import SimpleNamespace

import pytest
import torch

import rope_dispatch as rd
from benchmarks.suites.formats import E4M3, SHIFT, verify_shift
from benchmarks.workloads import Model

TOKENS, WIDTH = 16, 128


def check_shift(k, shifted_tokens=TOKENS):
    table, slots = rd.RopeTable.build(WIDTH, 64), torch.arange(TOKENS)
    cos_sin, model = torch.cat([table.cos, table.sin], dim=1), Model(1, 1, WIDTH, "half")
    step = SimpleNamespace(table=table, slots=slots, cos_sin=cos_sin, model=model)
    cache = rd.KVCache(*(torch.zeros(TOKENS, 1, WIDTH).to(E4M3) for _ in "kv"))
    rd.append_kv(k, k, cache, slots)

    def shift():
        rd.move_tokens(cache, slots[:shifted_tokens], table=table, shift=SHIFT)

    verify_shift(shift, step, [cache], [(k, k)], "e4m3")


def test_a_shift_that_misses_one_token_is_refused():
    k = torch.randn(TOKENS, 1, WIDTH, generator=torch.Generator().manual_seed(0)).bfloat16()
    check_shift(k)
    with pytest.raises(SystemExit, match="in e4m3, gives a wrong result"):
        check_shift(k, shifted_tokens=TOKENS - 1)
