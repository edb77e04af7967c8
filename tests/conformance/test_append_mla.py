import pytest
import torch

import rope_dispatch as rd

from ..support.harness import DTYPES, FP8_DTYPES, LAYOUTS, STYLES, shape_in
from .test_bad_indices import expect_fault

# Each makes the two tensors of 24 slots, from a function that makes a guarded tensor.
CACHES = {
    "joined": lambda new, rank, rope: new([6, 4, rank + rope]).split([rank, rope], dim=2),
    "joined and flat": lambda new, rank, rope: new([24, rank + rope]).split([rank, rope], dim=1),
    "rope first": lambda new, rank, rope: new([6, 4, rank + rope]).split([rope, rank], dim=2)[::-1],
    "split": lambda new, rank, rope: (new([8, 3, rank]), new([8, 3, rope])),
    "split and flat": lambda new, rank, rope: (new([24, rank]), new([24, rope])),
    "layer of a pool": lambda new, rank, rope: new([6, 3, 4, rank + rope])[:, 1].split([rank, rope], dim=2),
}


def make_cache(target, dtype, rank=64, rope=32, kind="joined"):
    tensors = CACHES[kind](lambda shape: target.guarded(shape, dtype), rank, rope)
    return rd.MLACache(*tensors, scale=target.scale(1) if dtype in FP8_DTYPES else None)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_dtype_and_style(target, layout, dtype, style, inplace):
    q = target.guarded(shape_in(layout, 3, 6, 5, 48), dtype)
    latent, k_pe = target.guarded(shape_in(layout.replace("h", ""), 3, 6, 1, 96), dtype).split([64, 32], dim=-1)
    tokens = (18,) if layout == "thd" else (3, 6)
    arguments = target.slots(*tokens, below=24), target.table(32, style=style), target.positions(*tokens)
    target.check_append_mla(latent, k_pe, make_cache(target, dtype), *arguments, q=q, layout=layout, inplace=inplace)


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, torch.float32, *FP8_DTYPES], ids=str)
def test_cache_layouts_and_dtypes_with_padding(target, kind, cache_dtype):
    latent, k_pe, q = (target.guarded([20, *head], torch.bfloat16) for head in ((64,), (32,), (3, 32)))
    slots, positions = target.slots(20, below=24, dtype=torch.int32), target.positions(20)
    slots[::3] = positions[::6] = -1
    cache = make_cache(target, cache_dtype, kind=kind)
    target.check_append_mla(latent, k_pe, cache, slots, target.table(32), positions, q=q)


@pytest.mark.parametrize("cache_dtype", [torch.float16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize(
    ("rank", "rope", "heads"), [(512, 64, 128), (256, 32, 3), (2104, 16, 12), (37, 6, 80), (1, 2, 0)]
)
def test_any_latent_width_and_head_count(target, rank, rope, heads, cache_dtype):
    latent, k_pe = target.guarded([3, rank + rope], torch.float16).split([rank, rope], dim=1)
    q, table = target.guarded([3, heads, 16 + rope], torch.float16), target.table(rope, style="interleaved_to_half")
    arguments = make_cache(target, cache_dtype, rank, rope), target.slots(3, below=24), table, target.positions(3)
    target.check_append_mla(latent, k_pe, *arguments, q=q, inplace=True)


@pytest.mark.parametrize("tokens", [(4,), (4, 1), (1, 4), (0,)], ids=str)
@pytest.mark.parametrize("head_axes", [((), ()), ((1,), ()), ((), (1,)), ((1,), (1,))], ids=str)
def test_the_slots_tell_the_layout_with_or_without_head_axes(target, head_axes, tokens):
    latent, k_pe = (target.guarded([*tokens, *axis, width]) for axis, width in zip(head_axes, (64, 32), strict=True))
    arguments = make_cache(target, torch.float32), target.slots(*tokens, below=24), target.table(32)
    target.check_append_mla(latent, k_pe, *arguments, target.positions(*tokens))


@pytest.mark.parametrize("inplace", [False, True])
def test_without_a_table_it_only_stores(target, inplace):
    latent, k_pe, q = (target.guarded([5, *head]) for head in ((64,), (32,), (3, 40)))
    cache = make_cache(target, torch.float8_e5m2)
    target.check_append_mla(latent, k_pe, cache, target.slots(5, below=24), q=q, inplace=inplace)


@pytest.mark.parametrize(("cause", "slot", "position"), [("slot", 24, 0), ("position", 1, 64), ("position", 1, -2)])
def test_a_bad_index_stores_neither_part(target, cause, slot, position):
    tensors = target.guarded([2, 64]), target.guarded([2, 32]), make_cache(target, torch.float32)
    indices = target.tensor([slot, 5]), target.table(32), target.tensor([position, 3])
    expect_fault(target, target.check_append_mla, cause, *tensors, *indices, q=target.guarded([2, 3, 48]))
