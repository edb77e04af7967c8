"""Appends that find their slots in FlashInfer's page table, as `compat` asks them to."""

from unittest import mock

import pytest
import torch

import rope_dispatch as rd
from rope_dispatch._base.options import PagedSlots
from rope_dispatch._dispatch import registry

from ..support.harness import Snapshot

PAGES, STARTS = [5, 2, 0, 3, 1], [0, 2, 2, 3, 5]  # pages of 4 tokens; request 1 has none


def paged(target, tokens, pages=PAGES, starts=STARTS, dtypes=(torch.int64,) * 4):
    """`tokens` are pairs of a request and a position."""
    lists = [position for _, position in tokens], [request for request, _ in tokens], pages, starts
    return PagedSlots(*map(target.tensor, lists, dtypes))


def assert_stores_at(target, slots, expected_slots, cache=None):
    cache = cache or rd.KVCache(*target.guarded([2, 6, 4, 2, 16], torch.bfloat16))
    k, v = (target.guarded([len(expected_slots), 2, 16], torch.bfloat16) for _ in "kv")
    expected = rd.KVCache(cache.k.clone(), cache.v.clone())
    for token, slot in enumerate(expected_slots):
        if slot >= 0:
            expected.k[slot // 4, slot % 4], expected.v[slot // 4, slot % 4] = k[token], v[token]
    before = Snapshot(cache, *slots)
    rd.append_kv(k, v, cache, slots, backend=target.backend)
    assert torch.equal(cache.k, expected.k) and torch.equal(cache.v, expected.v)
    before.assert_unchanged(but=(cache.k, cache.v))


@pytest.mark.parametrize("dtypes", [[torch.int32] * 4, [torch.int64, torch.int32] * 2, [torch.int32, torch.int64] * 2])
def test_tokens_go_to_their_requests_pages(target, dtypes):
    tokens = [(0, 0), (3, 7), (0, 5), (2, 3), (3, -1), (-1, 2), (9, -1), (3, 1)]
    assert_stores_at(target, paged(target, tokens, dtypes=dtypes), [20, 7, 9, 3, -1, -1, -1, 13])


def test_a_rotated_latent_cache_equals_one_written_by_slots(target):
    latent, k_pe, q = (target.guarded(shape, torch.float16) for shape in ([3, 32], [3, 16], [3, 2, 24]))
    results = []
    for slots in (paged(target, [(3, 4), (-1, 0), (0, 1)]), target.tensor([4, -1, 21])):
        cache = rd.MLACache(*torch.zeros(6, 4, 48, dtype=torch.float16, device=target.device).split((32, 16), 2))
        arguments = cache, slots, target.table(16), target.tensor([7, 8, 9])
        results += [(*rd.append_mla(latent, k_pe, *arguments, q=q, layout="thd", backend=target.backend), cache.rope)]
    assert all(map(torch.equal, *results)) and results[0][2].any()


@pytest.mark.parametrize(
    ("token", "lists"),
    [
        *[(token, {}) for token in [(0, 8), (1, 0), (2, -2), (4, 0), (0, 2**32), (2**32, 0), (2**63 - 1, 0)]],
        *[((3, position), {}) for position in (2**31 - 1, 2**63 - 1, -(2**63))],
        *[((2, 0), {"pages": [5, 2, page, 3, 1]}) for page in (-1, 6, 2**62)],
        *[((3, 4), {"starts": [0, 2, 2, *ends]}) for ends in ([4, 9], [-2, 5], [2**63 - 1, 2**63 - 1])],
    ],
    ids=str,
)
def test_a_token_without_a_page_is_a_bad_index(target, token, lists):
    cache = rd.KVCache(*target.guarded([2, 6, 4, 2, 16], torch.bfloat16))
    assert_stores_at(target, paged(target, [(0, 1), (0, 2)]), [21, 22], cache)  # so the bad call may be replayed
    slots = paged(target, [(0, 1), token], **lists)
    if target.defers_faults:
        assert_stores_at(target, slots, [21, -1], cache)
        with pytest.raises(IndexError, match="a slot past the cache"):
            rd.check_indices()
        return
    before = Snapshot(cache)
    with pytest.raises(IndexError, match=rf"positions\[1\] is {token[1]} for request {token[0]}, with no page"):
        assert_stores_at(target, slots, [21, -1], cache)
    before.assert_unchanged()


@pytest.mark.parametrize("lists", [{"pages": []}, {"starts": []}, {"starts": [0]}], ids=str)
def test_an_empty_page_table_serves_padding_alone(target, lists):
    assert_stores_at(target, paged(target, [(0, -1)], **lists), [-1])
    with pytest.raises(IndexError):
        assert_stores_at(target, paged(target, [(0, 0)], **lists), [-1])
        rd.check_indices()


@pytest.mark.backends("cpu", "cuda", "hip", "triton")
@pytest.mark.places("cpu", "emulated", "gpu")
@pytest.mark.compiled_launcher
def test_a_replay_takes_lists_of_any_length(target):
    cache, backend = rd.KVCache(*target.guarded([2, 6, 4, 2, 16], torch.bfloat16)), registry.load_backend(target.name)
    assert_stores_at(target, paged(target, [(0, 1), (0, 2)], [3], [0, 1]), [13, 14], cache)
    with mock.patch.object(backend, "run", side_effect=AssertionError("validated again")):
        assert_stores_at(target, paged(target, [(3, 7)]), [7], cache)
    with pytest.raises(IndexError):
        assert_stores_at(target, paged(target, [(0, 4)], [5], [0, 2]), [-1], cache)
        rd.check_indices()


def test_a_plain_tuple_is_no_page_table(target):
    slots, cache = paged(target, [(0, 1)]), rd.KVCache(*target.guarded([2, 6, 4, 2, 16], torch.bfloat16))
    assert_stores_at(target, slots, [21], cache)
    with pytest.raises(TypeError, match="slots"):
        assert_stores_at(target, tuple(slots), [21], cache)
