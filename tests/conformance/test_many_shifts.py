"""Many small shifts add up to a large one, and keep the keys' lengths."""

import pytest
import torch

import rope_dispatch as rd

from ..support.harness import E8M0, FP4, Snapshot, as_if_many_tokens, bits, parts_of
from ..support.reading import check_move

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
TOKENS, HEADS, WIDTH, SHIFTS = 32, 4, 64, 512
# The dtype; a fixed scale, or the dtype and groups of dynamic ones; and the most error after all the shifts.
FORMATS = {
    "fp16": (torch.float16, None, 0.01),
    "bf16": (torch.bfloat16, None, 0.08),
    "int8": (torch.int8, 4 / 127, 0.3),
    "int8 by head": (torch.int8, (torch.float32, 1), 0.3),
    "e4m3": (E4M3, None, 0.8),
    "e4m3 by head": (E4M3, (torch.float32, 1), 0.8),
    "fnuz by group": (torch.float8_e4m3fnuz, (torch.float32, 4), 0.8),
    "e5m2 by head": (E5M2, (torch.float32, 1), 1.5),
    "fp4": (FP4, 0.5, 1.5),
    "fp4 by head": (FP4, (torch.float32, 1), 1.5),
    "mxfp4": (FP4, (E8M0, 2), 1.5),
    "nvfp4": (FP4, (E4M3, 4), 1.5),
}


def filled_cache(target, name, keys, table, position):
    (dtype, scale, _), (tokens, heads, width) = FORMATS[name], keys.shape
    if isinstance(scale, tuple):
        scale = rd.DynamicScales(target.guarded([tokens, heads, scale[1]], scale[0]))
    elif scale is not None:
        scale = target.tensor(scale)
    cache = rd.KVCache(target.guarded([tokens, heads, width // (2 if dtype == FP4 else 1)], dtype), None, k_scale=scale)
    slots = torch.arange(tokens).to(target.device)
    rd.append_kv(keys, None, cache, slots, table, torch.full_like(slots, position), backend=target.backend)
    return cache, slots


@pytest.mark.targets("cpu-cpu", "torch-cpu", "torch-gpu", "cuda-gpu", "triton-gpu", "hip-gpu", "ascend-npu")
@pytest.mark.parametrize("name", FORMATS)
def test_many_shifts_by_one(target, name):
    keys, table = target.guarded([TOKENS, HEADS, WIDTH]), target.table(WIDTH, 2 * SHIFTS)
    cache, slots = filled_cache(target, name, keys, table, SHIFTS)
    for _ in range(SHIFTS):
        rd.move_tokens(cache, slots, table=table, shift=-1, backend=target.backend)
    shifted = cache.gather(slots, dtype=torch.float32)[0]
    assert 1 / 1.5 < shifted.norm() / keys.norm() < 1.5
    assert (shifted - keys).norm() / keys.norm() < FORMATS[name][2]


@pytest.mark.parametrize("name", FORMATS)
def test_a_shift_by_0_changes_no_value_and_no_scale(target, name):
    table = target.table(32)
    cache, slots = filled_cache(target, name, target.guarded([5, 2, 64]), table, 3)
    before = parts_of(cache)["k"].arrays()
    rd.move_tokens(cache, slots, table=table, shift=0, backend=target.backend)
    assert all((now == earlier).all() for now, earlier in zip(parts_of(cache)["k"].arrays(), before, strict=True))


@pytest.mark.parametrize("name", ["bf16", "int8 by head"])
@pytest.mark.parametrize("width", [48, 640])
def test_a_shifted_key_depends_on_nothing_but_itself(target, name, width):
    table = target.table(width - 16)
    cache, slots = filled_cache(target, name, target.guarded([4, 3, width]), table, 3)
    start = Snapshot(cache)
    check_move(target, cache, slots, None, table, -1)
    expected = bits(cache.k).cpu().clone()
    start.restore()
    with as_if_many_tokens():
        rd.move_tokens(cache, slots[:2], slots[2:], table=table, shift=-1, backend=target.backend)
    assert torch.equal(bits(cache.k)[2:].cpu(), expected[:2])


@pytest.mark.parametrize("dtype", [torch.int8, E4M3, torch.float8_e4m3fnuz, FP4], ids=str)
def test_one_narrow_head_in_unaligned_rows(target, dtype):
    """Its codes are stored a byte at a time, and ptxas has compiled such a store of a float's bits as a conversion."""
    cache = rd.KVCache(target.guarded([6, 1, 12], dtype)[..., :8], None, k_scale=target.scale())
    check_move(target, cache, target.tensor([0, 3, 5]), None, target.table(8), 7)
