"""The launches and graphs of the cache formats, `gather` and `move_tokens`."""

import pytest
import torch

import rope_dispatch as rd

from ..support.formats import E4M3, FORMATS, SLOTS, append_of, make_cache, new_tokens
from ..support.harness import Snapshot, Target
from .test_runtime import NATIVE, backends, kernels, kernels_launched

pytestmark = pytest.mark.gpu
GPU = Target(NATIVE, "cuda", defers_faults=True)


def append_call(cache, slots, table):
    new, q = new_tokens(GPU, cache, len(slots)), GPU.guarded([len(slots), 4, 64], torch.bfloat16)
    options = {"q": q, "q_out": q.to(E4M3), "q_scale": GPU.scale(2), "q_norm": GPU.norm(64)}
    return lambda: append_of(cache)(*new, cache, slots, table, slots, **options)


@kernels
@pytest.mark.parametrize("name", FORMATS)
def test_a_store_and_a_gather_are_one_launch_each(backend, name):
    cache, slots, table = make_cache(GPU, name), GPU.slots(5, below=SLOTS), GPU.table(64)
    with rd.use_backend(backend):
        for call in (append_call(cache, slots, table), lambda: cache.gather(slots, table=table, positions=slots)):
            call()
            assert len(kernels_launched(call)) == 1


@kernels
@pytest.mark.parametrize("in_place", [False, True])
def test_the_launches_of_a_move_do_not_grow_with_its_layers(backend, in_place):
    caches, source, table = [make_cache(GPU, "nvfp4") for _ in range(150)], GPU.slots(5, below=SLOTS), GPU.table(64)
    destination = None if in_place else source.flip(0)

    def launches(layers):
        move = lambda: rd.move_tokens(layers, source, destination, table=table, shift=3, backend=backend)  # noqa: E731
        move()
        return kernels_launched(move)

    few, many = launches(caches[:2]), launches(caches)
    assert len(few) == len(many)
    assert sum("reading_kernel" in name for name in many) == (1 if in_place else 2)


@backends
@pytest.mark.parametrize("name", ["bf16", "nvfp4", "fp8_ds_mla"])
def test_a_graph_follows_its_indices_without_a_warm_up(backend, name):
    caches, table = [make_cache(GPU, name) for _ in range(3)], GPU.table(64)
    source, destination, shift = GPU.slots(5, below=SLOTS), GPU.slots(5, below=SLOTS), GPU.positions(5) - 30
    append = append_call(caches[1], source, table)

    def step():
        append()
        rd.move_tokens(caches, source, destination, table=table, shift=shift)
        rd.move_tokens(caches, destination, table=table, shift=-2)
        return caches[2].gather(destination)[0]

    with rd.use_backend(backend):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = step()
        for _ in range(2):
            source.copy_(GPU.slots(5, below=SLOTS)), destination.copy_(GPU.slots(5, below=SLOTS)), shift.neg_()
            before = Snapshot(*caches)
            graph.replay()
            after = Snapshot(*caches)
            before.restore()
            assert torch.equal(step(), replayed)
            after.assert_unchanged()
    rd.check_indices()


@backends
def test_no_call_waits_for_the_device(backend):
    caches, slots, table = [make_cache(GPU, "inline int8") for _ in range(2)], GPU.slots(5, below=SLOTS), GPU.table(64)
    append = append_call(caches[0], slots, table)
    try:
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            with rd.use_backend(backend):
                append(), caches[0].gather(slots), rd.move_tokens(caches, slots, slots + 0)
                rd.move_tokens(caches, slots, table=table, shift=1)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@kernels
def test_a_large_overlapping_move_and_shift_match_the_reference(backend):
    pools = [torch.randn(4, 2, 40000, 4, 128, dtype=torch.bfloat16, device="cuda")]
    pools.append(pools[0].clone())
    slots, table = torch.arange(39999, device="cuda"), GPU.table(128)
    for pool, name in zip(pools, (backend, "torch"), strict=True):
        caches = [rd.KVCache(k, v) for k, v in pool]
        rd.move_tokens(caches, slots, slots + 1, backend=name)
        rd.move_tokens(caches, slots // 2, table=table, shift=5, backend=name)
    assert torch.equal(pools[0][:, 1], pools[1][:, 1])
    torch.testing.assert_close(*pools)
