"""On the CPU a bad index is refused before any write. Elsewhere it is survived and reported."""

import warnings

import pytest
import torch

import rope_dispatch as rd

from ..harness import STYLES, Snapshot

BAD_POSITIONS = [(8, torch.int32), (-2, torch.int32), (2**31 - 1, torch.int32), (-(2**31), torch.int32)] + [
    (position, torch.int64) for position in (8, -2, 2**32 + 1, 2**32 - 1, 2**63 - 1, -(2**63), -(2**32))
]


def expect_fault(target, check, cause, *args, **kwargs):
    if target.defers_faults:
        check(*args, **kwargs)
        with pytest.raises(IndexError, match=cause):
            rd.check_indices()
        rd.check_indices()
    else:
        before = Snapshot(*args, *kwargs.values())
        with pytest.raises(IndexError, match=cause):
            check(*args, **kwargs)
        before.assert_unchanged()


def append_arguments(target, width=32):
    k, v = (target.guarded([3, 2, width], torch.bfloat16) for _ in "kv")
    return k, v, rd.KVCache(*(target.guarded([2, 4, 2, width], torch.bfloat16) for _ in "kv"))


@pytest.mark.parametrize(("bad", "dtype"), BAD_POSITIONS, ids=str)
@pytest.mark.parametrize("style", STYLES)
def test_rotary_embedding_with_a_bad_position(target, style, bad, dtype):
    q, k = target.guarded([3, 4, 24]), target.guarded([3, 1, 24])
    positions = target.tensor([7, bad, 0], dtype)
    expect_fault(target, target.check_rotary, "position", q, k, target.table(16, 8, style), positions, inplace=True)


@pytest.mark.parametrize(("bad", "dtype"), BAD_POSITIONS, ids=str)
@pytest.mark.parametrize("width", [32, 33])
def test_a_bad_position_stores_neither_k_nor_v(target, width, bad, dtype):
    arguments = *append_arguments(target, width), target.tensor([1, 2, 3]), target.table(16, 8)
    expect_fault(target, target.check_append, "position", *arguments, target.tensor([bad, 7, 0], dtype))


@pytest.mark.parametrize(
    ("bad", "dtype"),
    [(8, torch.int32), (2**31 - 1, torch.int32), (8, torch.int64), (2**32 + 1, torch.int64), (2**63 - 1, torch.int64)],
    ids=str,
)
@pytest.mark.parametrize("rotates", [False, True])
def test_a_bad_slot_stores_nothing(target, rotates, bad, dtype):
    rotation = (target.table(32), target.positions(3)) if rotates else ()
    slots = target.tensor([7, bad, 0], dtype)
    expect_fault(target, target.check_append, "slot", *append_arguments(target), slots, *rotation)


def test_mla_rope_with_a_bad_position(target):
    q, kv, k_pe = target.guarded([2, 4, 24]), target.guarded([2, 2, 32]), target.guarded([2, 8])
    expect_fault(target, target.check_mla, "position", q, kv, k_pe, target.table(8, 8), target.tensor([8, 7]))


@pytest.mark.parametrize("start", [-1, 6, 2**32, 2**70])
def test_int_positions_are_refused_at_once_everywhere(target, start):
    q, table = target.guarded([3, 2, 16]), target.table(16, 8)
    target.check_rotary(q, None, table, 5, layout="thd", inplace=True)
    before = Snapshot(q)
    with pytest.raises(IndexError, match="max_positions is 8"):
        rd.rotary_embedding(q, None, table, start, layout="thd", inplace=True, backend=target.backend)
    before.assert_unchanged()


def test_a_sequence_longer_than_the_table(target):
    with pytest.raises(IndexError, match="0 to 8, but the table holds 0 to 7"):
        rd.rotary_embedding(target.guarded([9, 2, 16]), None, target.table(16, 8), layout="thd", backend=target.backend)


@pytest.mark.parametrize(
    ("position", "row"),
    [(4, 0), (8, 1), (-2, 0), (0, 3), (0, -1), (4, 2), (2**62, 1)],
    ids=["unused entry", "past the row", "negative", "no such row", "padding row", "no such page", "huge"],
)
def test_a_position_with_no_page_never_reaches_another_sequence(target, position, row):
    k, v, cache = append_arguments(target)
    positions, rows = target.tensor([0, position, 5]), target.tensor([0, row, 1])
    page_table = target.tensor([[0, -1], [1, 1], [0, 2]])
    if not target.defers_faults:
        with pytest.raises(IndexError, match=f"{position} for sequence {row}, with no page"):
            cache.slots(positions, page_table=page_table, rows=rows)
        return
    slots = cache.slots(positions, page_table=page_table, rows=rows)
    assert slots.tolist() == [0, 8, 5]
    with pytest.raises(IndexError, match="no page"):
        rd.check_indices()
    expect_fault(target, target.check_append, "slot", k, v, cache, slots)


@pytest.mark.backends("cuda", "hip", "triton")
def test_native_backends_warn_once_at_a_later_call(target):
    q, table = target.guarded([1, 2, 16]), target.table(16, 8)

    def warnings_from(position):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            rd.rotary_embedding(q, None, table, target.tensor([position]), backend=target.backend)[0].cpu()
        return caught

    for _ in range(2):
        assert not warnings_from(8)
        (warning,) = warnings_from(0)
        assert "position" in str(warning.message)
        assert warning.filename == __file__
        assert not warnings_from(0)
        with pytest.raises(IndexError):
            rd.check_indices()
