"""`KVCache`, its `slots`, and `packed_positions`."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import rope_dispatch as rd
from rope_dispatch.backends._reference.index_jobs import unpack

T = torch.tensor
PAGED = rd.KVCache(torch.zeros(3, 4, 2, 8), torch.zeros(3, 4, 2, 6))
HEADS_FIRST = rd.KVCache(torch.zeros(3, 2, 4, 8), torch.zeros(3, 2, 4, 8), layout="hnd")
FLAT = rd.KVCache(torch.zeros(12, 2, 8), torch.zeros(12, 2, 8))
PAGES = T([[2, 0], [1, -1]], dtype=torch.int32)


@pytest.mark.parametrize(("cache", "paging"), [(PAGED, {}), (HEADS_FIRST, {}), (FLAT, {"page_size": 4})])
@pytest.mark.parametrize(
    ("positions", "options", "expected"),
    [
        ([[0, 3], [1, -1]], {}, [[0, 3], [5, -1]]),
        ([1, 2], {}, [[1, 2], [5, 6], [9, 10]]),
        ([[0, 3]], {"rows": T([2])}, [[8, 11]]),
        ([3, 0, -1], {"rows": T([1, 2, -1])}, [7, 8, -1]),
        ([[3, 4], [0, -1]], {"page_table": PAGES}, [[11, 0], [4, -1]]),
        ([1], {"page_table": PAGES}, [[9], [5]]),
        ([2, 7], {"page_table": PAGES, "rows": T([1, 0])}, [6, 3]),
        ([[2, 3, 7, -1]], {"window": 3}, [[2, 0, 1, -1]]),
        ([[0, 1, 2, 3, 4], [7, 4, 1, -1, 2]], {"window": 3}, [[-1, -1, 2, 0, 1], [5, -1, -1, -1, 6]]),
        ([0, 0, 3, 3, 6], {"window": 3, "rows": T([0, 1, 0, 2, 0])}, [-1, 4, -1, 8, 0]),
        ([[], []], {"window": 3}, [[], []]),
        ([[5, 6, 10]], {"window": 6, "page_table": PAGES}, [[1, 8, 0]]),
    ],
)
def test_slots(cache, paging, positions, options, expected):
    slots = cache.slots(T(positions, dtype=torch.int32), **options, **paging)
    assert (slots.tolist(), slots.dtype) == (expected, torch.int64)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: PAGED.slots(T([[4]])), IndexError, "4 for sequence 0, with no page"),
        (lambda: PAGED.slots(T([[0]] * 4)), IndexError, "sequence 3"),
        (lambda: PAGED.slots(T([[5]]), window=6), IndexError, "no page"),
        (lambda: PAGED.slots(T([[0]]), window=0), ValueError, "window must be at least 1"),
        (lambda: PAGED.slots(T([0.0])), TypeError, "positions must have dtype"),
        (lambda: PAGED.slots(T([0, 1]), rows=T([0])), ValueError, r"rows must have shape \[2\]"),
        (lambda: PAGED.slots(T([0]), page_table=T([0])), ValueError, "page_table must have shape"),
        (lambda: PAGED.slots(T([0]), page_size=2), ValueError, "page_size is for flat caches"),
        (lambda: FLAT.slots(T([0])), ValueError, "page_size is needed"),
        (lambda: rd.KVCache(PAGED.k, FLAT.v), ValueError, "cache.v must have cache.k's shape"),
        (lambda: rd.KVCache(FLAT.k, FLAT.v, layout="hnd"), ValueError, r"\[pages, heads, page_size, width\]"),
        (lambda: rd.KVCache(FLAT.k, FLAT.v, layout="NHD"), ValueError, "'nhd' or 'hnd'"),
        (lambda: rd.KVCache(FLAT.k, FLAT.v, k_scale=T(1.0)), ValueError, "for fp8 caches"),
        (lambda: rd.packed_positions(T([0, 3, 2]), 4), ValueError, "got 2 at index 2"),
        (lambda: rd.packed_positions(T([0, 5]), 4), ValueError, "at most total_tokens = 4"),
        (lambda: rd.packed_positions(T([0, 2]), 4, T([1, 1])), ValueError, r"offsets must have shape \[1\]"),
        (lambda: rd.packed_positions([0, 2], 4), TypeError, "cu_seqlens must be a tensor"),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    ("bounds", "total", "offsets", "positions", "rows"),
    [
        ([0, 2, 5], 5, None, [0, 1, 0, 1, 2], [0, 0, 1, 1, 1]),
        ([0, 0, 2, 2, 3], 5, [9, 4, 9, 7], [4, 5, 7, -1, -1], [1, 1, 3, -1, -1]),
        ([0], 2, None, [-1, -1], [-1, -1]),
        ([0, 0], 0, None, [], []),
    ],
)
def test_packed_positions(bounds, total, offsets, positions, rows):
    cu_seqlens = T(bounds, dtype=torch.int32)
    results = rd.packed_positions(cu_seqlens, total, offsets and T(offsets))
    assert [(result.tolist(), result.dtype) for result in results] == [(positions, torch.int64), (rows, torch.int64)]
    assert cu_seqlens.tolist() == bounds


@pytest.mark.targets("torch-deferred")
def test_packed_positions_takes_few_launches(target):
    class Counter(TorchDispatchMode):
        launches = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.launches += not op.is_view
            return op(*args, **kwargs or {})

    arguments = T([0, 2, 5], dtype=torch.int32), 6, T([3, 4], dtype=torch.int32)
    unpack(*arguments)  # the first call also makes the record of faults
    with Counter() as counter:
        positions, _ = unpack(*arguments)
    assert positions.tolist() == [3, 4, 4, 5, 6, -1]
    assert counter.launches <= 15


def test_sinks_keep_their_rows_while_the_rest_wraps(target):
    cache = rd.KVCache(*torch.zeros(2, 1, 6, 1, 2, device=target.device))
    steps = [cache.slots(target.tensor([[position]]), window=6, sinks=2).item() for position in range(-1, 12)]
    assert steps == [-1, 0, 1, 2, 3, 4, 5, 2, 3, 4, 5, 2, 3]
    prompt = cache.slots(target.tensor([list(range(9))]), window=6, sinks=2)
    assert prompt.tolist() == [[0, 1, -1, -1, -1, 5, 2, 3, 4]]


@pytest.mark.parametrize("options", [{"sinks": 1}, {"window": 4, "sinks": 4}, {"window": 4, "sinks": -1}], ids=str)
def test_sinks_need_a_larger_window(options):
    with pytest.raises(ValueError, match="sinks"):
        rd.KVCache(*torch.zeros(2, 1, 6, 1, 2)).slots(torch.tensor([[0]]), **options)


@pytest.mark.parametrize("backend", ["cuda", "ascend"])
def test_tensor_ops_serve_where_the_chosen_backend_cannot(backend):
    with rd.use_backend(backend):
        positions, rows = rd.packed_positions(T([0, 2, 3]), 3)
        assert PAGED.slots(positions, rows=rows).tolist() == [0, 1, 4]


def test_tensors_whose_memory_does_not_hold_their_values():
    assert rd.packed_positions(torch._neg_view(T([0, -2, -3])), 3)[0].tolist() == [0, 1, 0]
    assert rd.packed_positions(T([0, 2, 3], device="meta"), 3)[0].shape == (3,)
    weighted = torch.func.grad(lambda x: (x * rd.packed_positions(T([0, 2, 3]), 3)[0]).sum())
    assert weighted(torch.ones(3)).tolist() == [0, 1, 0]
