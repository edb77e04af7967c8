"""On the CPU a bad index is refused before any write. Elsewhere it is survived and reported."""

import pytest
import torch

import rope_dispatch as rd

from ..support.harness import STYLES, Snapshot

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
    rotation = (target.table(16), target.positions(3), target.guarded([3, 4, 32], torch.bfloat16)) if rotates else ()
    slots = target.tensor([7, bad, 0], dtype)
    expect_fault(target, target.check_append, "slot", *append_arguments(target), slots, *rotation)


@pytest.mark.parametrize("is_mla", [False, True])
def test_a_bad_slot_shows_in_the_rotated_channels_of_q(target, is_mla):
    q, table, positions = target.guarded([3, 4, 48], torch.bfloat16), target.table(32), target.positions(3)
    k, v, cache = append_arguments(target)
    op, rotating = rd.append_kv, slice(0, 32)
    if is_mla:
        k, v, cache = k[:, 0], v[:, 0], rd.MLACache(cache.k[:, :, 0], cache.v[:, :, 0])
        op, rotating = rd.append_mla, slice(16, 48)
    else:
        q = q[..., :32]
    with pytest.raises(IndexError, match="slot"):
        slots = target.tensor([-1, 8, 7])
        result = op(k, v, cache, slots, table, positions, q=q, return_k=False, backend=target.backend)[0]
        expected = torch.zeros(q.shape, dtype=torch.bool)
        expected[1, :, rotating] = True
        assert torch.equal(result.isnan().cpu(), expected)
        rd.check_indices()


@pytest.mark.parametrize("lengths", [[5, 3, 4], [4, 4, 4], [1, 2, 3], [12], [0, 5, 13], [-1, 3]], ids=str)
def test_lengths_for_cu_seqlens_give_only_bad_positions(target, lengths):
    if not target.defers_faults:
        with pytest.raises(ValueError, match=r"cu_seqlens must rise from 0 .*lengths.cumsum"):
            rd.packed_positions(target.tensor(lengths), 12)
        return
    positions, _ = rd.packed_positions(target.tensor(lengths), 12)
    with pytest.raises(IndexError, match="cu_seqlens"):
        rd.check_indices()
    assert all(position < -1 for position in positions.tolist())


def test_bounds_that_cannot_be_lengths_may_start_past_0(target):
    assert rd.packed_positions(target.tensor([1, 3, 4]), 5)[0].tolist() == [-1, 0, 1, 0, -1]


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


@pytest.mark.places("deferred", "emulated", "python", "interpreted", "gpu", "general")
@pytest.mark.parametrize("later", ["append", "rotation", "move", "gather"])
@pytest.mark.parametrize(("position", "slot", "cause"), [(8, 2, "position"), (0, 8, "slot")])
def test_a_later_call_raises_a_recorded_fault_and_writes_nothing(target, later, position, slot, cause):
    (k, v, cache), table, good = append_arguments(target), target.table(16, 8), target.tensor([3, 4, 5])
    call = {
        "append": lambda: rd.append_kv(k, v, cache, good, table, good),
        "rotation": lambda: rd.rotary_embedding(k, None, table, good, inplace=True),
        "move": lambda: rd.move_tokens(cache, good, good + 1),
        "gather": lambda: cache.gather(good),
    }[later]
    with rd.use_backend(target.backend):
        call()  # so that it could be replayed
        for _ in range(2):
            rd.append_kv(k, v, cache, target.tensor([0, 1, slot]), table, target.tensor([0, 1, position]))[1].cpu()
            before = Snapshot(k, cache)
            with pytest.raises(IndexError, match=f"{cause}.* in an earlier call"):
                call()
            before.assert_unchanged()
            call()
            rd.check_indices()
