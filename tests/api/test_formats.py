"""The front end of the cache formats, `gather` and `move_tokens`: their errors, and saving them."""

import copy
import dataclasses
import io
import pickle

import pytest
import torch

import rope_dispatch as rd
from rope_dispatch.backends._reference import codes

from ..support.formats import E4M3, FORMATS, SLOTS, append_of, make_cache, new_tokens
from ..support.harness import FP4, Snapshot, Target, bits, parts_of

CPU = Target("torch", "cpu", defers_faults=False)
TABLE, SOME = rd.RopeTable.build(64, 16), torch.tensor([0, 1])


def zeros(*shape, dtype=torch.int8):
    return torch.zeros(shape, dtype=torch.uint8 if dtype.itemsize == 1 else dtype).view(dtype)


def scales(*shape, dtype=torch.float32, **options):
    return rd.DynamicScales(zeros(*shape, dtype=dtype), **options)


def append(cache, v=True, **options):
    k = torch.ones(2, 2, 64)
    rd.append_kv(k, k if v else None, cache, SOME, **options)


def fp8_q(cache, heads=4, dtype=E4M3, **options):
    append(cache, q=torch.ones(2, 4, 64), q_out=zeros(2, heads, 64, dtype=dtype), **options)


def other(name):
    return make_cache(CPU, name)


# Each takes a valid cache.
ERRORS = [
    (TypeError, "scales must have dtype", lambda _: scales(4, 2, 1, dtype=torch.float16)),
    (ValueError, "min_scale must be positive", lambda _: scales(4, 2, 1, min_scale=0)),
    (TypeError, "power_of_two", lambda _: scales(4, 2, 1, power_of_two=1)),
    (ValueError, "global_scale is for float8_e4m3fn", lambda _: scales(4, 2, 1, global_scale=torch.ones(1))),
    (ValueError, "global_scale must have shape", lambda _: scales(4, 2, 1, dtype=E4M3, global_scale=torch.ones(2))),
    (ValueError, r"shape \[4, 2, groups\]", lambda _: rd.KVCache(zeros(4, 2, 8), None, k_scale=scales(4, 2))),
    (ValueError, "divides the 8", lambda _: rd.KVCache(zeros(4, 2, 8), None, k_scale=scales(4, 2, 3))),
    (ValueError, "divides the 3", lambda _: rd.KVCache(zeros(4, 2, 3, dtype=FP4), None, k_scale=scales(4, 2, 2))),
    (ValueError, "k_scale is for", lambda _: rd.KVCache(torch.zeros(4, 2, 8), None, k_scale=scales(4, 2, 1))),
    (ValueError, "v_scale is given", lambda _: rd.KVCache(zeros(4, 2, 8), None, v_scale=torch.ones(1))),
    (ValueError, "scale is for", lambda _: rd.MLACache(torch.zeros(4, 8), zeros(4, 8), scale=scales(4, 1))),
    (ValueError, "layout 'nhd'", lambda _: rd.KVCache(zeros(4, 2, 2, 4, 8), None)),
    (ValueError, "but for its width", lambda _: rd.KVCache(zeros(4, 2, 2, 4, 8), zeros(4, 2, 2, 16), layout="hnd")),
    (ValueError, "'fp8_ds_mla'", lambda _: rd.MLACache.from_packed(zeros(2, 656, dtype=torch.uint8), "fp8")),
    (ValueError, "656", lambda _: rd.MLACache.from_packed(zeros(2, 4, 576, dtype=torch.uint8), "fp8_ds_mla")),
    (
        ValueError,
        "multiples of 4",
        lambda _: rd.MLACache.from_packed(zeros(2, 657, dtype=torch.uint8)[:, 1:], "fp8_ds_mla"),
    ),
    (TypeError, "v must be a tensor, unless cache.v is None", lambda cache: append(cache, v=False)),
    (ValueError, "v is given, but cache.v is None", lambda _: append(other("keys alone"))),
    (
        ValueError,
        "2 heads of 128",
        lambda _: append(rd.KVCache(zeros(4, 2, 64, dtype=FP4), None, k_scale=torch.ones(1)), v=False),
    ),
    (
        ValueError,
        "overlaps cache.v_scale.scales",
        lambda cache: append(dataclasses.replace(cache, v_scale=cache.k_scale)),
    ),
    (ValueError, "q_scale is for an fp8 q_out", lambda cache: append(cache, q_scale=torch.ones(1))),
    (ValueError, "q_scale is for", lambda cache: fp8_q(cache, dtype=torch.float32, q_scale=torch.ones(1))),
    (ValueError, "n divides q's 4 heads", lambda cache: fp8_q(cache, q_scale=torch.ones(3))),
    (ValueError, "q_out must have the shape", lambda cache: fp8_q(cache, heads=2)),
    (ValueError, "q_out has dtype torch.int8 and no scale", lambda cache: fp8_q(cache, dtype=torch.int8)),
    (TypeError, "slots must have dtype", lambda cache: cache.gather(SOME.float())),
    (TypeError, "slots must be a tensor", lambda cache: cache.gather([0, 1])),
    (TypeError, "dtype must be", lambda cache: cache.gather(SOME, dtype=torch.int8)),
    (TypeError, "positions must be a tensor", lambda cache: cache.gather(SOME, table=TABLE)),
    (ValueError, "need a table", lambda cache: cache.gather(SOME, positions=SOME)),
    (ValueError, "positions must have", lambda cache: cache.gather(SOME[None, None], table=TABLE, positions=SOME)),
    (ValueError, "rope", lambda _: rd.MLACache(torch.ones(4, 64), None).gather(SOME, table=TABLE, positions=SOME)),
    (ValueError, "at least one cache", lambda _: rd.move_tokens([], SOME)),
    (TypeError, "caches must be", lambda cache: rd.move_tokens([cache, cache.k], SOME)),
    (ValueError, r"alike.*caches\[1\]", lambda cache: rd.move_tokens([cache, other("nvfp4")], SOME, SOME + 1)),
    (
        ValueError,
        r"caches\[0\].k is written, but overlaps",
        lambda cache: rd.move_tokens([cache, cache], SOME, SOME + 1),
    ),
    (ValueError, "one dimension", lambda cache: rd.move_tokens(cache, SOME[None], SOME[None])),
    (ValueError, "destination must have", lambda cache: rd.move_tokens(cache, SOME, SOME[:1])),
    (ValueError, "need each other", lambda cache: rd.move_tokens(cache, SOME, shift=1)),
    (ValueError, "need each other", lambda cache: rd.move_tokens(cache, SOME, SOME + 1, table=TABLE)),
    (TypeError, "shift must be", lambda cache: rd.move_tokens(cache, SOME, table=TABLE, shift=1.0)),
    (TypeError, "shift must have dtype", lambda cache: rd.move_tokens(cache, SOME, table=TABLE, shift=SOME.float())),
    (ValueError, "source's shape", lambda cache: rd.move_tokens(cache, SOME, table=TABLE, shift=SOME[:1])),
    (IndexError, "shift is -16", lambda cache: rd.move_tokens(cache, SOME, table=TABLE, shift=-16)),
    (IndexError, r"destination\[1\] is 24", lambda cache: rd.move_tokens(cache, SOME, SOME + 23)),
    (ValueError, "rotary_offset", lambda cache: rd.move_tokens(cache, SOME, table=TABLE, shift=1, rotary_offset=2)),
    (ValueError, "backend must be", lambda cache: rd.move_tokens(cache, SOME, backend="fast")),
    (RuntimeError, "inference", lambda _: rd.move_tokens(rd.KVCache(torch.ones(4, 1, 2).requires_grad_(), None), SOME)),
]


@pytest.mark.parametrize(("error", "words", "call"), ERRORS, ids=[words for _, words, _ in ERRORS])
def test_a_bad_argument_is_named_and_nothing_is_written(error, words, call):
    cache = other("fp8 by head")
    before = Snapshot(cache)
    with pytest.raises(error, match=words):
        call(cache)
    before.assert_unchanged()


def saved_and_loaded(cache):
    torch.save(cache, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_saved_and_copied_whole(name):
    for copied in (saved_and_loaded, copy.deepcopy, copy.copy):
        cache = other(name)
        twin, new = copied(cache), new_tokens(CPU, cache, 2)
        assert repr(twin) == repr(cache)
        for it in (cache, twin):
            append_of(cache)(*new, it, SOME)
        for part, own in zip(parts_of(cache).values(), parts_of(twin).values(), strict=True):
            assert all(torch.equal(bits(a), bits(b)) for a, b in zip(part.tensors(), own.tensors(), strict=True))


def test_a_cache_keeps_the_scales_that_it_was_given():
    own = scales(SLOTS, 2, 1)
    assert rd.KVCache(zeros(SLOTS, 2, 8), None, k_scale=own).k_scale is own
    assert pickle.loads(pickle.dumps(own)).min_scale == own.min_scale


def test_explain_moves_nothing():
    cache = other("bf16")
    before = Snapshot(cache)
    assert rd.explain(rd.move_tokens, cache, SOME, SOME + 1).backend == "cpu"
    before.assert_unchanged()


@pytest.mark.parametrize("dtype", codes.FP8_FORMATS, ids=str)
def test_codes_are_read_alike_on_devices_without_a_cast(dtype):
    every_code = torch.arange(256, dtype=torch.uint8)
    values = codes.values_without_a_cast(every_code.int(), codes.FP8_FORMATS[dtype])
    torch.testing.assert_close(values, every_code.view(dtype).float(), rtol=0, atol=0, equal_nan=True)
