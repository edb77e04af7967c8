"""Positions and slots in compiled code."""

from unittest import mock

import pytest
import torch

import rope_dispatch as rd
from rope_dispatch.backends._reference import index_jobs as reference
from rope_dispatch.compat import flashinfer

from .helpers import compiled, inductor_in_full, on_cpu_and_gpu

pytestmark = on_cpu_and_gpu


@pytest.mark.parametrize("uses_kernels", [True, False], ids=["kernels", "tensor ops"])
def test_one_graph_serves_every_size_on_the_backend_that_it_names(target, uses_kernels, request):
    cache = rd.KVCache(torch.zeros(12, 4, 1, 2, device=target.device), None)

    def step(bounds, lengths, tokens):
        with rd.use_backend(target.backend if uses_kernels else "torch"):
            positions, rows = rd.packed_positions(bounds, len(tokens), lengths)
            requests = flashinfer.get_batch_indices_positions(bounds, lengths, len(tokens), positions=tokens.clone())
            return cache.slots(positions, rows=rows, window=4, sinks=1), *requests

    fast = compiled(step, inductor_in_full(request))
    for bounds, lengths, count in (([0, *range(6, 11)], [6] * 5, 13), ([0, *range(2, 12)], [4] * 10, 15)):
        inputs = target.tensor(bounds), target.tensor(lengths), target.positions(count, dtype=torch.int32)
        expected = step(*inputs)
        with (
            mock.patch.object(reference, "unpack", wraps=reference.unpack) as unpack,
            mock.patch.object(reference, "slots_of", wraps=reference.slots_of) as slots_of,
        ):
            torch.testing.assert_close(fast(*inputs), expected, rtol=0, atol=0)
        assert (unpack.call_count, slots_of.call_count) == ((0, 0) if uses_kernels else (2, 1))
    assert fast.graphs.frame_count == 1
