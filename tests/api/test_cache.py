import copy
import dataclasses
import io

import pytest
import torch

import rope_dispatch as rd


def test_a_cache_is_a_read_only_dataclass():
    k, v, other = torch.zeros(3, 4, 2, 2, 8)
    cache = rd.KVCache(k, v, layout="hnd")
    assert [field.name for field in dataclasses.fields(cache)] == ["k", "v", "layout", "k_scale", "v_scale"]
    match dataclasses.replace(cache, v=other):
        case rd.KVCache(keys, values, layout="hnd"):
            assert keys is k and values is other
        case unmatched:
            pytest.fail(f"{unmatched} did not match")
    with pytest.raises(AttributeError):
        cache.v = other


def saved_and_loaded(cache):
    file = io.BytesIO()
    torch.save(cache, file)
    file.seek(0)
    return torch.load(file)


def fp8(*shape):
    return torch.zeros(shape, dtype=torch.float8_e4m3fn)


@pytest.mark.parametrize("duplicate", [dataclasses.replace, copy.deepcopy, saved_and_loaded])
def test_caches_keep_their_arguments_through_copies(duplicate):
    kv = duplicate(rd.KVCache(fp8(4, 2, 8), fp8(4, 2, 6), v_scale=torch.tensor([2.0, 3.0])))
    assert (kv.k.shape, kv.v.shape, kv.k_scale, kv.v_scale.tolist()) == ((4, 2, 8), (4, 2, 6), None, [2, 3])
    mla = duplicate(rd.MLACache(*fp8(3, 4, 24).split([16, 8], dim=2), scale=torch.tensor(5.0)))
    assert (mla.latent.shape, mla.rope.shape, mla.scale.item()) == ((3, 4, 16), (3, 4, 8), 5)


def test_a_cache_pickled_without_scales_loads():
    cache = rd.KVCache.__new__(rd.KVCache)
    cache.__setstate__({"k": torch.zeros(2, 3, 4, 8), "v": torch.zeros(2, 3, 4, 8), "layout": "hnd"})
    assert (cache.layout, cache.k_scale) == ("hnd", None)


def test_an_mla_cache_makes_slots():
    positions, page_table = torch.tensor([[0, 5, -1]]), torch.tensor([[2, 1]])
    paged, flat = rd.MLACache(torch.zeros(3, 4, 16), torch.zeros(3, 4, 8)), rd.MLACache(*torch.zeros(2, 12, 8))
    assert paged.slots(positions, page_table=page_table).tolist() == [[8, 5, -1]]
    assert flat.slots(positions, page_table=page_table, page_size=4).tolist() == [[8, 5, -1]]


K = fp8(4, 2, 8)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (
            lambda: rd.KVCache(K.view(torch.uint8), K),
            TypeError,
            "cache.k must have dtype .*float8_e4m3fn.*got torch.uint8",
        ),
        (lambda: rd.KVCache(K, K, k_scale=0.5), TypeError, "k_scale must be a tensor, got float"),
        (lambda: rd.KVCache(K, K, v_scale=torch.ones(1).half()), TypeError, "v_scale must have dtype torch.float32"),
        (lambda: rd.KVCache(K, K, v_scale=torch.ones(3)), ValueError, r"\[\] or \[1\], or \[2\] with one entry a head"),
        (lambda: rd.KVCache(K, K, k_scale=torch.ones(2, 1)), ValueError, "k_scale must have shape"),
        (lambda: rd.KVCache(K, K, k_scale=torch.ones(1, device="meta")), ValueError, "k_scale is on meta"),
        (lambda: rd.MLACache(K, K, scale=torch.ones(2)), ValueError, r"scale must have shape \[\] or \[1\], got \[2\]"),
        (lambda: rd.MLACache(K.half(), K.half(), scale=torch.ones(1)), ValueError, "scale is for fp8 caches"),
        (lambda: rd.MLACache(K[None], K[None]), ValueError, r"cache.latent must be \[pages, page_size, width\] or"),
        (lambda: rd.MLACache(K, K[:3]), ValueError, "cache.rope must have cache.latent's shape"),
    ],
)
def test_malformed_caches(make, error, message):
    with pytest.raises(error, match=message):
        make()
