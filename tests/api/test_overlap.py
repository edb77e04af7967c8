"""The overlap tests are exact: they agree with listing every byte."""

import itertools
import random

import torch

from rope_dispatch._base.overlap import overlapping_pairs, overlaps_itself

BUFFER = torch.zeros(4096, dtype=torch.uint8)


def overlap(a, b):
    return bool(overlapping_pairs([a, b], {0}))


def random_view(choose):
    dims = range(choose.randint(1, 4))
    shape, strides = [choose.randint(1, 4) for _ in dims], [choose.randint(0, 24) for _ in dims]
    return BUFFER.view(choose.choice([torch.int16, torch.int32])).as_strided(shape, strides, choose.randint(0, 40))


def byte_addresses(tensor):
    size = tensor.element_size()
    steps = [
        [i * stride * size for i in range(count)] for count, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    return [tensor.data_ptr() + sum(parts) for parts in itertools.product(*steps, range(size))]


def test_random_views():
    choose, outcomes = random.Random(0), set()
    for _ in range(3000):
        a, b = random_view(choose), random_view(choose)
        a_bytes = byte_addresses(a)
        expected = not set(a_bytes).isdisjoint(byte_addresses(b)), len(set(a_bytes)) < len(a_bytes)
        assert (overlap(a, b), overlaps_itself(a)) == expected
        outcomes.add(expected)
    assert len(outcomes) == 4


def test_large_interleaved_views():
    k, v = torch.empty(4096, 8, 2, 16, 8, 16, dtype=torch.uint8)[:, 3].unbind(1)
    assert not overlap(k, v)
    assert overlap(k, v.as_strided(v.shape, v.stride(), v.storage_offset() - 1))
