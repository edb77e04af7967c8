"""The slot that SGLang's stores never write."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import rope_dispatch as rd
from rope_dispatch.compat.sglang import store_cache


def stored(store, target, slots, dtype=torch.int64, **options):
    """Token i holds i + 1. Returns what each of four slots holds."""
    rows, caches = target.tensor([[1.0] * 4, [2.0] * 4, [3.0] * 4]), torch.zeros(2, 4, 4, device=target.device)
    with rd.use_backend(target.backend):
        store(rows, rows, *caches, target.tensor(slots, dtype), **options)
    assert torch.equal(*caches)
    return caches[0, :, 0].tolist()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_each_call_skips_the_slot_that_it_names(target, dtype):
    for reserved, held in [(0, [0, 2, 0, 3]), (3, [1, 2, 0, 0]), (-1, [1, 2, 0, 3]), (2**64, [1, 2, 0, 3])] * 3:
        assert stored(store_cache, target, [0, 1, 3], dtype, reserved_skip_index=reserved) == held


def test_a_reserved_slot_past_the_cache_is_no_bad_index(target):
    for _ in range(3):
        assert stored(store_cache, target, [0, 3, 1], size_limit=3, reserved_skip_index=3) == [1, 3, 0, 0]
    rd.check_indices()


@pytest.mark.targets("cpu-cpu")
def test_a_trace_holds_one_op_that_skips_it(target):
    example = *torch.zeros(2, 3, 4), *torch.zeros(2, 4, 4), torch.arange(3)
    graph = make_fx(lambda *tensors: store_cache(*tensors, reserved_skip_index=1))(*example)
    (node,) = (node for node in graph.graph.nodes if node.op == "call_function")
    assert node.target is torch.ops.rope_dispatch_compat.store_cache.default
    assert stored(graph, target, [0, 1, 3]) == [1, 0, 0, 3]
