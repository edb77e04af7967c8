"""Positions and slots on a real GPU: launches, graphs, and jobs that are large enough for blocks to race."""

import pytest
import torch

import rope_dispatch as rd
from rope_dispatch._paging.slots import without_repeats
from rope_dispatch.compat import flashinfer, sglang

from .test_runtime import kernels, kernels_launched, random

pytestmark = pytest.mark.gpu


def calls(sequences, length):
    """And the bounds, which a graph's replay may find changed."""
    tokens, bounds = sequences * length, torch.arange(sequences + 1, dtype=torch.int32, device="cuda") * length
    cache, pages = rd.KVCache(random(500, 16, 1, 2), None), torch.randint(500, (sequences, 8), device="cuda")
    grid, lengths = torch.randint(-1, 10**4, (sequences, length), device="cuda"), bounds[1:] + 3
    positions, rows, in_pages = grid.flatten(), torch.randint(sequences, (tokens,), device="cuda"), grid % 128
    return bounds, {
        "packed": lambda: rd.packed_positions(bounds, tokens + 3, lengths),
        "requests": lambda: flashinfer.get_batch_indices_positions(bounds, lengths, tokens + 3),
        "pages": lambda: cache.slots(in_pages, page_table=pages),
        "rings": lambda: cache.slots(grid, page_table=pages, window=100, sinks=4),
        "packed rings": lambda: cache.slots(positions, page_table=pages, rows=rows, window=3),
    }


@kernels
@pytest.mark.parametrize(("sequences", "length"), [(3, 2), (2, 150_000), (70_000, 3)])
def test_each_is_one_launch_with_the_result_of_tensor_ops(backend, sequences, length):
    for name, call in calls(sequences, length)[1].items():
        with rd.use_backend("torch"):
            expected = call()
        with rd.use_backend(backend):
            torch.testing.assert_close(call(), expected, rtol=0, atol=0, msg=name)
            assert len(kernels_launched(call)) == 1, name
    rd.check_indices()


@kernels
def test_a_graph_follows_its_inputs_and_records_their_faults(backend):
    (bounds, by_name), graph = calls(5, 40), torch.cuda.CUDAGraph()
    with rd.use_backend(backend), torch.cuda.graph(graph):
        results = [call() for call in by_name.values()]
    for _ in range(2):
        bounds[1] -= 7
        graph.replay()
        with rd.use_backend("torch"):
            torch.testing.assert_close(results, [call() for call in by_name.values()], rtol=0, atol=0)
    rd.check_indices()
    bounds[2] = 0
    graph.replay()
    with pytest.raises(IndexError, match="cu_seqlens"):
        rd.check_indices()


@kernels
@pytest.mark.parametrize("slot_count", [3, 100_000])
def test_one_of_each_slots_entries_is_kept(backend, slot_count):
    for _ in range(3):  # the scratch memory then holds what an earlier call left
        slots = torch.randint(-1, slot_count, (200_000,), device="cuda")
        kept = without_repeats(slots, slot_count, backend)
        assert torch.equal(kept[kept >= 0].sort().values, slots[slots >= 0].unique())
        assert ((kept == slots) | (kept == -1)).all()


@kernels
def test_sglangs_stores_are_one_launch_with_a_reserved_slot(backend):
    rows, caches, slots = random(5, 64), random(2, 8, 128), torch.arange(5, device="cuda")
    for store in (
        lambda: sglang.store_cache(rows, rows, *caches[..., :64], slots),
        lambda: sglang.set_mla_kv_buffer(caches[0], slots, rows, rows, reserved_skip_index=2),
    ):
        with rd.use_backend(backend):
            store()
            assert len(kernels_launched(store)) == 1
