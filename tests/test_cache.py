import dataclasses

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
