import mmap
import sys

import pytest
import torch

import rope_dispatch as rd

from ..support.harness import DTYPES, LAYOUTS, STYLES, bits, shape_in

# Each makes 24 slots of 2 heads of 32, from a function that makes a guarded tensor.
CACHES = {
    "paged": lambda new: rd.KVCache(new([6, 4, 2, 32]), new([6, 4, 2, 32])),
    "paged hnd": lambda new: rd.KVCache(new([8, 2, 3, 32]), new([8, 2, 3, 32]), layout="hnd"),
    "flat": lambda new: rd.KVCache(new([24, 2, 32]), new([24, 2, 32])),
    "pages of one": lambda new: rd.KVCache(new([24, 1, 2, 32]), new([24, 1, 2, 32])),
    "one page": lambda new: rd.KVCache(new([1, 24, 2, 32]), new([1, 24, 2, 32])),
    "halves of one tensor": lambda new: rd.KVCache(*new([2, 6, 4, 2, 32])),
    "alternating pages": lambda new: rd.KVCache(*new([6, 2, 4, 2, 32]).unbind(1)),
    "joined channels": lambda new: rd.KVCache(*new([6, 2, 4, 64]).transpose(1, 2).chunk(2, dim=3)),
    "layer of a pool": lambda new: rd.KVCache(*new([6, 3, 2, 4, 2, 32])[:, 1].unbind(1)),
    "transposed v": lambda new: rd.KVCache(new([6, 2, 4, 32]), new([6, 2, 32, 4]).transpose(2, 3), layout="hnd"),
    "misaligned": lambda new: rd.KVCache(new([6, 4, 2, 32]), new([6, 4, 2, 32], misalign=1)),
}


def make_cache(target, kind="paged", dtype=torch.float32):
    return CACHES[kind](lambda shape, misalign=0: target.guarded(shape, dtype, misalign))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_dtype_and_style(target, layout, dtype, style, inplace):
    qkv = target.guarded(shape_in(layout, 3, 6, 9, 32), dtype)
    q, k, v = qkv.split([5, 2, 2], dim=layout.index("h"))
    tokens = (18,) if layout == "thd" else (3, 6)
    slots, positions = target.slots(*tokens, below=24), target.positions(*tokens)
    cache, table = make_cache(target, dtype=dtype), target.table(32, style=style)
    target.check_append(k, v, cache, slots, table, positions, q=q, layout=layout, inplace=inplace)


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_cache_layouts(target, kind, index_dtype):
    k, v = (target.guarded([20, 2, 32], torch.bfloat16) for _ in "kv")
    slots = target.slots(20, below=24, dtype=index_dtype)
    slots[::3] = -1
    target.check_append(k, v, make_cache(target, kind, torch.bfloat16), slots, target.table(32), target.positions(20))


@pytest.mark.parametrize("kind", ["paged", "misaligned"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("cache_dtype", DTYPES, ids=str)
def test_the_cache_takes_one_rounding_to_its_dtype(target, kind, dtype, cache_dtype):
    k, v = (target.guarded([9, 2, 32], dtype) for _ in "kv")
    cache = make_cache(target, kind, cache_dtype)
    target.check_append(k, v, cache, target.slots(9, below=24), target.table(16), target.positions(9), inplace=True)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    ("k_width", "v_width", "rotary_dim", "offset"),
    [(192, 128, 64, 128), (64, 136, 32, 0), (88, 8, 16, 24), (46, 46, 46, 0), (9, 1, 2, 5), (520, 2100, 512, 8)],
)
def test_widths_and_partial_rotation(target, k_width, v_width, rotary_dim, offset, style, inplace):
    q, k, v = (target.guarded([5, 3, width], torch.float16) for width in (k_width, k_width, v_width))
    cache = rd.KVCache(*(target.guarded([2, 4, 3, width], torch.float16) for width in (k_width, v_width)))
    arguments = cache, target.slots(5, below=8), target.table(rotary_dim, style=style), target.positions(5)
    target.check_append(k, v, *arguments, q=q, rotary_offset=offset, inplace=inplace)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("with_q", [False, True])
def test_without_a_table_it_only_stores(target, with_q, inplace):
    q, k, v = (target.guarded([2, 5, 2, 32]) for _ in "qkv")
    target.check_append(
        k, v, make_cache(target), target.slots(2, 5, below=24), q=q if with_q else None, inplace=inplace
    )


@pytest.mark.parametrize("slots", [[-1, -1, -1], [-1, 0, -1], [0, -7, 23], [-(2**40), 5, -(2**32)]], ids=str)
def test_padding_is_rotated_but_not_stored(target, slots):
    q, k, v = (target.guarded([3, 2, 32]) for _ in "qkv")
    target.check_append(
        k, v, make_cache(target), target.tensor(slots), target.table(32), target.tensor([4, -1, 9]), q=q
    )


def test_positions_shared_by_the_batch(target):
    k, v = (target.guarded([3, 2, 4, 32]) for _ in "kv")
    slots = target.slots(4, 3, below=24).T
    target.check_append(k, v, make_cache(target), slots, target.table(32), target.positions(4), layout="bhsd")


def test_one_tensor_as_positions_and_slots_and_one_as_k_and_v(target):
    k, indices, table = target.guarded([5, 2, 32]), target.slots(5, below=24), target.table(32)
    target.check_append(k, k, make_cache(target), indices, table, indices)
    target.check_append(k, target.guarded([5, 2, 32]), make_cache(target), indices, table, target.positions(5))


def test_equal_slots_keep_one_of_their_tokens(target):
    k = torch.arange(1.0, 4, device=target.device).view(3, 1, 1).repeat(1, 2, 32)
    cache = rd.KVCache(*torch.zeros(2, 4, 2, 32, device=target.device))
    rd.append_kv(k, k, cache, target.tensor([2, 1, 2]), backend=target.backend)
    assert set(cache.k[2].unique().tolist()) <= {1.0, 3.0}
    assert (cache.k[1] == 2).all()
    assert not cache.k[[0, 3]].any()


def test_values_keep_their_bits(target):
    v, cache = target.guarded([4, 2, 32], torch.bfloat16), make_cache(target, "flat", torch.bfloat16)
    bits(v)[:] = target.tensor([-1, -2, 1, -32768]).view(4, 1, 1)
    target.call(rd.append_kv, v, v, cache, target.tensor([0, 1, 2, 3]))
    assert torch.equal(bits(cache.v[:4]), bits(v))


def test_zero_tokens(target):
    k, none = target.guarded([0, 2, 32]), target.positions(0)
    target.check_append(k, k, make_cache(target), none, target.table(32), none)


def test_the_caches_version_counters_move(target):
    k, cache = target.guarded([3, 2, 32]), make_cache(target)
    for _ in range(2):
        before = cache.k._version, cache.v._version, k._version
        rd.append_kv(k, k, cache, target.tensor([0, 1, 2]), backend=target.backend)
        assert cache.k._version > before[0]
        assert cache.v._version > before[1]
        assert k._version == before[2]


def test_a_paged_step_from_lengths_to_cache(target):
    cache, table = make_cache(target), target.table(32)
    positions, rows = rd.packed_positions(target.tensor([0, 5, 6]), 8, offsets=target.tensor([0, 9]))
    slots = cache.slots(positions, page_table=target.tensor([[4, 1, -1], [0, 5, 2]]), rows=rows)
    assert slots.tolist() == [16, 17, 18, 19, 4, 9, -1, -1]
    target.check_append(target.guarded([8, 2, 32]), target.guarded([8, 2, 32]), cache, slots, table, positions)


@pytest.mark.parametrize("packed", [False, True])
def test_a_prompt_longer_than_its_ring_leaves_its_last_tokens(target, packed):
    cache, positions = rd.KVCache(*target.guarded([2, 2, 16, 1, 8])), target.tensor([[*range(24)], [*range(3, 27)]])
    rows = target.tensor([0] * 24 + [1] * 24) if packed else None
    positions = positions.flatten() if packed else positions
    slots, new = cache.slots(positions, rows=rows, window=16), positions[..., None, None].expand(*positions.shape, 1, 8)
    assert slots.view(2, 24)[:, :8].tolist() == [[-1] * 8] * 2
    target.check_append(new.float(), new.float(), cache, slots)
    assert cache.v[0, :, 0, 0].tolist() == [*range(16, 24), *range(8, 16)]
    assert cache.k[1, :, 0, 0].tolist() == [*range(16, 27), *range(11, 16)]


@pytest.mark.targets("cpu-cpu", "torch-cpu", "cuda-emulated")
@pytest.mark.skipif(sys.platform != "linux", reason="it needs memory that faults when written")
@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_padding_alone_writes_nothing_at_all(target):
    """Even a write of the old bytes could undo another thread's. Here it would kill the process."""
    memory = torch.frombuffer(mmap.mmap(-1, 4096, prot=mmap.PROT_READ), dtype=torch.float32)
    cache, new = rd.KVCache(*memory.view(2, 16, 2, 16)), target.guarded([3, 2, 16])
    rd.append_kv(new, new, cache, target.tensor([-1, -1, -1]), backend=target.backend)
    assert not memory.any()
