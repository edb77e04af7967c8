import pytest
import torch

import rope_dispatch as rd
from rope_dispatch.compat.flashinfer import (
    append_paged_kv_cache,
    apply_rope_with_cos_sin_cache,
    apply_rope_with_cos_sin_cache_inplace,
)

from ..support.harness import FP8_DTYPES, Snapshot, bits
from .helpers import assert_refused, assert_same_bits, cos_sin_cache, twice

PAGES = [[4, 1], [], [5], [0, 3]]  # of each request


@pytest.mark.parametrize("function", [apply_rope_with_cos_sin_cache, apply_rope_with_cos_sin_cache_inplace])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"key": None}, TypeError, "key must be a tensor"),
        ({"positions": None}, TypeError, "positions must be a tensor"),
        ({"head_size": 24}, ValueError, "query must be"),
        ({"head_size": 8}, ValueError, "query must have at least"),
    ],
)
def test_bad_rotary_arguments(target, function, change, error, message):
    tensors = {"positions": target.positions(3), "query": target.guarded([3, 32]), "key": target.guarded([3, 16])}
    arguments = tensors | {"head_size": 16, "cos_sin_cache": cos_sin_cache(target, 16)}
    assert_refused(error, message, function, arguments | change)


def append_arguments(target, tokens, cache, dtype=torch.bfloat16, index_dtype=torch.int32):
    """`tokens` are (request, position)."""
    key, value = target.guarded([len(tokens), 2, 2, 16], dtype).unbind(1)
    indices = {
        "batch_indices": [request for request, _ in tokens],
        "positions": [position for _, position in tokens],
        "kv_indices": [page for pages in PAGES for page in pages],
        "kv_indptr": [0, 2, 2, 3, 5],
        "kv_last_page_len": [1, 0, 1, 1],
    }
    tensors = {name: target.tensor(values, index_dtype) for name, values in indices.items()}
    return tensors | {"append_key": key, "append_value": value, "paged_kv_cache": cache}


def check_append(arguments, views, stored):
    """`views` are K and V as [page, row, head, channel]. `stored` is (token, request, position)."""
    expected, page_size = [bits(it).clone() for it in views], views[0].shape[1]
    for token, request, position in stored:
        for wanted, name in zip(expected, ("append_key", "append_value"), strict=True):
            wanted[PAGES[request][position // page_size], position % page_size] = bits(arguments[name])[token]
    before, result = twice(lambda: append_paged_kv_cache(**arguments), *views, *arguments.values())
    assert result is None
    for view, wanted in zip(views, expected, strict=True):
        assert_same_bits(bits(view), wanted)
    before.assert_unchanged(but=views)


@pytest.mark.parametrize("kv_layout", ["NHD", "HND"])
@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("page_size", [4, 3, 1, None])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_append(target, kv_layout, paired, page_size, index_dtype):
    rows, row_dim = page_size or 1, 2 if kv_layout == "NHD" else 3
    whole = target.guarded([6, 2, rows, 2, 16] if kv_layout == "NHD" else [6, 2, 2, rows, 16], torch.bfloat16)
    cache = whole if page_size else whole.squeeze(row_dim)
    tokens = [(3, 2 * rows - 1), (0, rows), (2, 0), (0, rows - 1), (3, 0), (0, -1), (-1, -1)]
    arguments = append_arguments(target, tokens, cache.unbind(1) if paired else cache, index_dtype=index_dtype)
    stored = [(token, *place) for token, place in enumerate(tokens[:5])]
    check_append(arguments | {"kv_layout": kv_layout}, whole.movedim(row_dim, 2).unbind(1), stored)


@pytest.mark.parametrize(("dtype", "misalign"), list(zip(FP8_DTYPES, (0, 1, 0), strict=True)), ids=str)
def test_every_fp8_code_is_copied(target, dtype, misalign):
    """Aligned codes move as fp32, where the first two words here are a signalling NaN and a quiet one."""
    codes = torch.arange(256, dtype=torch.uint8)
    codes[[2, 3, 6, 7]], codes[[130, 127, 254, 255]] = codes[[130, 127, 254, 255]], codes[[2, 3, 6, 7]]
    codes = codes.to(target.device).view(dtype).view(8, 2, 16)
    cache = target.guarded([6, 2, 4, 2, 16], dtype, misalign)
    arguments = append_arguments(target, [(0, position) for position in range(8)], cache, dtype) | {"append_key": codes}
    check_append(arguments, cache.unbind(1), [(position, 0, position) for position in range(8)])


@pytest.mark.parametrize(
    ("request_index", "position", "index_dtype"),
    [
        *[(*place, torch.int32) for place in [(0, 8), (1, 0), (2, 4), (3, 8), (2, -2), (4, 0), (3, 2**31 - 1)]],
        *[(*place, torch.int64) for place in [(0, 2**32), (2**32, 0), (3, 2**63 - 1), (3, -(2**63))]],
    ],
    ids=str,
)
def test_a_position_with_no_page_never_reaches_another_request(target, request_index, position, index_dtype):
    cache = target.guarded([6, 2, 4, 2, 16], torch.bfloat16)
    arguments = append_arguments(target, [(0, 1), (request_index, position), (3, 6)], cache, index_dtype=index_dtype)
    if not target.defers_faults:
        message = rf"positions\[1\] is {position} for request {request_index}, with no page"
        assert_refused(IndexError, message, append_paged_kv_cache, arguments)
        return
    check_append(arguments, cache.unbind(1), [(0, 0, 1), (2, 3, 6)])
    with pytest.raises(IndexError):
        rd.check_indices()


@pytest.mark.parametrize(
    "tables",
    [
        {"kv_indices": [-1]},
        {"kv_indices": [6]},
        {"kv_indices": [2**62]},
        {"kv_indices": []},
        {"kv_indices": [2], "kv_indptr": [1, 2], "kv_last_page_len": [1]},
        {"kv_indptr": [0], "kv_last_page_len": []},
    ],
    ids=str,
)
def test_a_page_table_that_leads_nowhere(target, tables):
    arguments = append_arguments(target, [(0, 1)], target.guarded([6, 2, 4, 2, 16], torch.bfloat16))
    arguments |= {name: target.tensor(values, torch.int64) for name, values in tables.items()}
    before = Snapshot(*arguments.values())
    with pytest.raises(IndexError):
        append_paged_kv_cache(**arguments)
        rd.check_indices()
    before.assert_unchanged()


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("kv_layout", lambda it: "nhd", ValueError, "kv_layout must be 'NHD' or 'HND'"),
        ("kv_layout", lambda it: "HND", ValueError, "append_key must have 4 heads of 16 to fit paged_kv_cache"),
        ("paged_kv_cache", lambda it: it.transpose(0, 1), ValueError, "K and V on axis 1"),
        ("paged_kv_cache", lambda it: (it[:, 0], None), TypeError, "paged_kv_cache must be a tensor or a pair"),
        ("paged_kv_cache", lambda it: (it[:, 0], it[:, 0]), ValueError, "paged_kv_cache's K is written, but overlaps"),
        ("paged_kv_cache", lambda it: it[:0], ValueError, "not be empty"),
        ("append_value", lambda it: it.flatten(1), ValueError, "append_value must have shape"),
        ("batch_indices", lambda it: it[:1], ValueError, r"batch_indices must have shape \[2\]"),
        ("positions", lambda it: it.float(), TypeError, "positions must have dtype"),
        ("kv_indices", lambda it: it[None], ValueError, "kv_indices must have one dimension"),
        ("kv_indptr", lambda it: it[1:], ValueError, "kv_indptr must have 5 entries"),
        ("kv_indptr", lambda it: it.to("meta"), ValueError, "kv_indptr is on meta"),
    ],
)
def test_bad_append_arguments(target, name, change, error, message):
    arguments = append_arguments(target, [(0, 1), (3, 2)], target.guarded([6, 2, 4, 2, 16], torch.bfloat16))
    assert_refused(error, message, append_paged_kv_cache, arguments | {name: change(arguments.get(name))})
