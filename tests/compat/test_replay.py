"""An adapter that is one launch is replayed on the caller's own tensors, and makes no view."""

from unittest import mock

import pytest
import torch

import rope_dispatch as rd
from rope_dispatch._ops import run as running
from rope_dispatch.compat import flashinfer, sglang, vllm
from rope_dispatch.compat._shared import bridge

from ..api.test_replay import NATIVE
from .table import ROWS
from .test_table import check_call

pytestmark = pytest.mark.targets(*NATIVE)

# These rows take a second launch or a copy, or have an empty tensor, which no signature holds.
NOT_ONE_LAUNCH = {
    "vllm.concat_and_cache_mla-3",
    "vllm.concat_and_cache_mla-4",
    "sglang.apply_rope_inplace-1",
    "sglang.apply_rope_inplace_with_kvcache-2",
    *(f"sglang.{name}-{row}" for name in ("store_cache", "set_mla_kv_buffer") for row in (0, 2, 3)),
}


@pytest.mark.parametrize("name", [name for name, row in ROWS.items() if hasattr(row.adapter, "__wrapped__")])
def test_later_calls_are_right_and_skip_the_adapter(target, name):
    for _ in range(3):
        check_call(target, name, 6)
    with (
        mock.patch.object(bridge, "in_callers_names", wraps=bridge.in_callers_names) as adapter,
        mock.patch.object(running, "run_checked", wraps=running.run_checked) as validate,
    ):
        check_call(target, name, 6)
        check_call(target, name, 4)
    assert adapter.called == (name in NOT_ONE_LAUNCH)
    assert not validate.called or name in NOT_ONE_LAUNCH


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


def test_each_argument_and_each_spelling_has_its_own_plan(target):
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


def test_what_cannot_be_replayed_is_not_validated_again(target):
    positions, query, key, size, cache = _rotation(target, 6)

    def rotate():  # a batch of sequences looks like packed tokens to a signature
        vllm.rotary_embedding(positions.view(2, 3), query.view(2, 3, 48), key.view(2, 3, 48), size, cache, True)

    for _ in range(3):
        rotate()
    with mock.patch.object(running, "run_checked", side_effect=AssertionError("it was validated again")):
        rotate()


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
