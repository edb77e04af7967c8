"""An adapter that is one launch is replayed on the caller's own tensors, and makes no view."""

import contextlib
from unittest import mock

import pytest
import torch

import rope_dispatch as rd
from rope_dispatch._ops import run as running
from rope_dispatch.compat import flash_attn, flashinfer, sglang, vllm
from rope_dispatch.compat._shared import bridge

from ..api.test_replay import NATIVE
from ..support.harness import Snapshot
from .cases import PAGE_SIZE
from .helpers import assert_refused, assert_rotated, exact_rotation
from .table import ROWS, tensors_in
from .test_table import LEARNING, assert_outcomes, check_call, check_gradients

pytestmark = pytest.mark.targets(*NATIVE)

_FP8_APPEND = "flashinfer.rope_quantize_fp8_append_paged_kv_cache"
# These rows take a second launch or a copy, or have an empty tensor, which no signature holds.
NOT_REPLAYED = {
    "flash_attn.apply_rotary_emb-0",
    "flash_attn.apply_rotary_emb-1",
    "flash_attn.apply_rotary_emb_qkv_-0",
    f"{_FP8_APPEND}-3",
    "vllm.fused_qknorm_rope_cache-3",
    "vllm.fused_qknorm_rope_cache-4",
    "vllm.concat_and_cache_mla-3",
    "vllm.concat_and_cache_mla-4",
    "sglang.apply_rope_inplace-1",
    "sglang.apply_rope_inplace_with_kvcache-2",
    "sglang.store_cache-3",
    "sglang.set_mla_kv_buffer-3",
    "megatron.fused_apply_mla_rope_for_q-0",
    "megatron.fused_apply_mla_rope_for_q-2",
    "liger.liger_rotary_pos_emb-3",
}
# These join k_rope and k_nope in a view that lies within neither, so no plan can place it.
JOINED = {f"{_FP8_APPEND}-0", f"{_FP8_APPEND}-4"}
# Their tokens are not packed, so each count has its own plan.
UNPACKED = *LEARNING, *(name for name in ROWS if "fused_qk_rmsnorm_rope" in name)
PAGED = "flashinfer.append_paged_kv_cache-0", "flashinfer.append_paged_mla_kv_cache-0", f"{_FP8_APPEND}-1"
CALLS_TO_SETTLE = 3


@contextlib.contextmanager
def only_replays():
    with mock.patch.object(bridge, "execute", side_effect=AssertionError("the adapter ran")):
        yield


def settle(target, name):
    for _ in range(CALLS_TO_SETTLE):
        check_call(target, name, 6)


@pytest.mark.parametrize("name", [name for name, row in ROWS.items() if hasattr(row.adapter, "__wrapped__")])
def test_later_calls_are_right_and_skip_the_adapter(target, name):
    settle(target, name)
    with (
        mock.patch.object(bridge, "in_callers_names", wraps=bridge.in_callers_names) as adapter,
        mock.patch.object(running, "run_checked", wraps=running.run_checked) as validate,
    ):
        check_call(target, name, 6)
        check_call(target, name, 6 if name in UNPACKED else 4)
    assert adapter.called == (name in NOT_REPLAYED | JOINED)
    assert not validate.called or name in NOT_REPLAYED


@pytest.mark.parametrize("name", [name for name in LEARNING if name not in NOT_REPLAYED])
def test_a_call_that_needs_a_gradient_is_recorded_every_time(target, name):
    settle(target, name)
    for _ in range(CALLS_TO_SETTLE + 1):
        check_gradients(target, name)


def _with_more_requests(target, arguments, count):
    """Each further request owns two pages, and has no new token."""
    pages, bounds = arguments["kv_indices"].tolist(), arguments["kv_indptr"].tolist()
    lists = {
        "kv_indices": pages + [2] * 2 * count,
        "kv_indptr": bounds + [bounds[-1] + 2 + 2 * i for i in range(count)],
    }
    if "kv_last_page_len" in arguments:
        lists["kv_last_page_len"] = [1] * (len(bounds) - 1 + count)
    return arguments | {name: target.tensor(values, torch.int32) for name, values in lists.items()}


@pytest.mark.parametrize("name", PAGED)
def test_one_plan_serves_page_tables_of_every_length(target, name):
    settle(target, name)
    for tokens, requests in (6, 3), (4, 40), (6, 0):
        case = ROWS[name].build(target, tokens)
        arguments = _with_more_requests(target, case.arguments, requests)
        before = Snapshot(*tensors_in(arguments))
        with only_replays():
            result = ROWS[name].adapter(**arguments)
        assert_outcomes(target, case, before, result)


@pytest.mark.parametrize("name", PAGED)
@pytest.mark.parametrize("shortened", [["kv_indices"], ["kv_indptr", "kv_last_page_len"]], ids=str)
def test_a_replay_reads_no_further_than_its_own_page_table(target, name, shortened):
    settle(target, name)
    arguments = ROWS[name].build(target, 6).arguments
    arguments |= {it: arguments[it][:-1] for it in shortened if it in arguments}
    with pytest.raises(IndexError):
        ROWS[name].adapter(**arguments)
        rd.check_indices()


@pytest.mark.parametrize("name", PAGED[:2])
@pytest.mark.parametrize("changed", ["kv_indptr", "kv_last_page_len"])
def test_a_replay_still_counts_the_requests(target, name, changed):
    settle(target, name)
    arguments = ROWS[name].build(target, 6).arguments
    arguments[changed] = _with_more_requests(target, arguments, 1)[changed]
    assert_refused(ValueError, "kv_indptr must have . entries, one more than", ROWS[name].adapter, arguments)


def test_lists_that_were_one_tensor_may_later_differ_in_length(target):
    counting, cache = target.tensor(range(5), torch.int32), target.guarded([4, 2, 1, 1, 16])

    def append(request, kv_indices, kv_indptr):
        key, value = target.guarded([2, 1, 1, 16])
        token = target.tensor([request], torch.int32), target.tensor([0], torch.int32)
        lengths = torch.ones_like(kv_indptr[1:])
        flashinfer.append_paged_kv_cache(key, value, *token, cache, kv_indices, kv_indptr, lengths)
        assert torch.equal(cache[request, 0], key)

    for _ in range(CALLS_TO_SETTLE):
        append(0, counting, counting)
    append(3, counting[:4], counting)


def _decoding(target):
    table = target.table(16)
    return target.guarded([2, 1, 2, 3, 16]), table.cos, table.sin


def _check_decoding(target, offsets, positions):
    kv, cos, sin = _decoding(target)
    exact = exact_rotation(kv[:, :, 0], target.tensor(positions)[:, None], 16, torch.cat([cos, sin], 1), True)
    assert flash_attn.apply_rotary_emb_kv_(kv, cos, sin, seqlen_offsets=offsets) is kv
    assert_rotated(target, kv[:, :, 0], exact)


def test_one_plan_serves_every_int_offset_within_the_table(target):
    for _ in range(CALLS_TO_SETTLE):
        _check_decoding(target, 5, [5, 5])
    with only_replays():
        for offset in 0, 6, 63:
            _check_decoding(target, offset, [offset] * 2)
    arguments = dict(zip(("kv", "cos", "sin"), _decoding(target), strict=True))
    for offset in -1, 64:
        assert_refused(IndexError, str(offset), flash_attn.apply_rotary_emb_kv_, arguments | {"seqlen_offsets": offset})


def test_a_replay_reads_each_calls_own_offsets(target):
    for _ in range(CALLS_TO_SETTLE):
        _check_decoding(target, target.tensor([5, 9]), [5, 9])
    with only_replays():
        _check_decoding(target, target.tensor([40, 1]), [40, 1])


def _rotation(target, tokens):
    table = target.table(16)
    return target.positions(tokens), *target.guarded([2, tokens, 48]), 16, torch.cat([table.cos, table.sin], 1)


def test_a_replay_returns_its_own_arguments_and_marks_them_written(target):
    for _ in range(4):
        positions, query, key, *rest = _rotation(target, 5)
        version = query._version
        results = sglang.rotary_embedding(positions, query, key, *rest)
        assert results[0] is query
        assert results[1] is key
        assert query._version > version


def test_each_value_has_its_own_plan_however_it_is_passed(target):
    positions, query, key, size, cache = _rotation(target, 5)
    with rd.use_backend("torch"):
        expected = [flashinfer.apply_rope_with_cos_sin_cache(positions, query, key, size, cache, it) for it in (0, 1)]
    calls = [
        (0, lambda: flashinfer.apply_rope_with_cos_sin_cache(positions, query, key, size, cache, False)),
        (1, lambda: flashinfer.apply_rope_with_cos_sin_cache(positions, query, key, size, cache, True)),
        (1, lambda: flashinfer.apply_rope_with_cos_sin_cache(positions, query, key, size, cache)),
        (
            1,
            lambda: flashinfer.apply_rope_with_cos_sin_cache(
                positions, key=key, query=query, head_size=size, cos_sin_cache=cache
            ),
        ),
    ]
    for is_neox, call in calls * 4:
        torch.testing.assert_close(call(), expected[is_neox])


def test_a_batch_of_sequences_is_replayed(target):
    def check(batch):
        positions, query, key, size, cache = _rotation(target, 6)
        positions, query, key = (it.unflatten(0, (batch, -1)) for it in (positions, query, key))
        exact = exact_rotation(query, positions, size, cache, True)
        vllm.rotary_embedding(positions, query, key, size, cache, True)
        assert_rotated(target, query, exact)

    for batch in [3, 2] * CALLS_TO_SETTLE:
        check(batch)
    with only_replays():
        check(3)
        check(2)


@pytest.mark.targets("cpu-cpu")
def test_a_replay_still_refuses_in_the_callers_names(target):
    positions, query, key, size, cache = _rotation(target, 5)
    for _ in range(3):
        vllm.rotary_embedding(positions, query, key, size, cache, True)
    before = query.clone()
    with pytest.raises(IndexError, match=r"positions\[0\] is 64, but the cos_sin_cache"):
        vllm.rotary_embedding(torch.full_like(positions, 64), query, key, size, cache, True)
    with pytest.raises(ValueError, match="query is written, but overlaps key"):
        vllm.rotary_embedding(positions, query, query, size, cache, True)
    assert torch.equal(query, before)


@pytest.mark.parametrize(
    ("name", "parameter", "valid"),
    [(f"{_FP8_APPEND}-1", "page_size", PAGE_SIZE), ("sglang.store_cache-1", "row_bytes", 0)],
)
def test_a_tensor_in_place_of_a_number_is_read_at_every_call(target, name, parameter, valid):
    arguments = ROWS[name].build(target, 6).arguments | {parameter: target.tensor(valid)}
    for _ in range(CALLS_TO_SETTLE):
        ROWS[name].adapter(**arguments)
    arguments[parameter] += 1
    assert_refused(ValueError, f"{parameter} must be", ROWS[name].adapter, arguments)
