"""`packed_positions`, `cache.slots` and the dropping of repeated slots, against loops in Python."""

import collections
import contextlib
import itertools
import random
from unittest import mock

import pytest
import torch

import rope_dispatch as rd
from rope_dispatch._paging.slots import without_repeats
from rope_dispatch.backends._reference import index_jobs as reference
from rope_dispatch.backends.index_jobs import BAD_POSITION
from rope_dispatch.compat import flashinfer

from ..support.harness import Snapshot

DTYPES = torch.int32, torch.int64


@pytest.fixture(autouse=True)
def _on_the_target(target):
    with rd.use_backend(target.backend):
        yield


def by_kernel(target, function):
    """Within the block, a backend that has kernels may not use this function's tensor ops."""
    if target.name in ("torch", "ascend"):
        return contextlib.nullcontext()
    return mock.patch.object(reference, function, side_effect=AssertionError("no kernel took the job"))


def scattered(target, values, draw):
    """The values in any dtype that holds them, with any strides."""
    plain = torch.tensor(values, dtype=torch.int64)
    dtype = draw.choice(DTYPES) if torch.equal(plain, plain.int().long()) else torch.int64
    step = draw.randint(1, 3)
    if plain.ndim == 2 and draw.random() < 0.5:
        return plain.T.repeat_interleave(step, -1).to(target.device, dtype)[:, ::step].T
    return plain.repeat_interleave(step, -1).to(target.device, dtype)[..., ::step]


def unpacked(bounds, total, offsets):
    positions, rows = [-1] * total, [-1] * total
    for row, (start, end) in enumerate(itertools.pairwise(bounds)):
        positions[start:end], rows[start:end] = range(offsets[row], offsets[row] + end - start), [row] * (end - start)
    return positions, rows


@pytest.mark.parametrize(("sequences", "longest"), [(0, 0), (3, 0), (1, 5), (7, 60), (128, 2), (129, 2), (1500, 3)])
def test_packed_positions(target, sequences, longest):
    draw = random.Random(sequences)
    for padding, first_positions in ((0, None), (3, 50), (130, 2**40)):
        bounds = [0, *itertools.accumulate(draw.randint(0, longest) for _ in range(sequences))]
        offsets, total = [draw.randrange(first_positions or 1) for _ in range(sequences)], bounds[-1] + padding
        tensors = scattered(target, bounds, draw), first_positions and scattered(target, offsets, draw)
        with by_kernel(target, "unpack"):
            results = rd.packed_positions(tensors[0], total, tensors[1])
        assert tuple(result.tolist() for result in results) == unpacked(bounds, total, offsets)


@pytest.mark.parametrize(
    ("bounds", "is_bad"),
    [
        ([*range(1100), 7, 1200], True),
        ([*range(1100), 2001], True),
        ([1] * 2000, True),
        ([1] * 2001, False),
        ([0, 2**32 + 5, 9], True),
    ],
    ids=["a late fall", "past the tokens", "lengths", "too many for lengths", "past 32 bits"],
)
def test_every_token_depends_on_every_bound(target, bounds, is_bad):
    if is_bad and not target.defers_faults:
        with pytest.raises(ValueError, match="cu_seqlens must rise"):
            rd.packed_positions(target.tensor(bounds), 2000)
        return
    with by_kernel(target, "unpack"):
        positions, _ = rd.packed_positions(target.tensor(bounds), 2000)
    assert positions.tolist() == [BAD_POSITION if is_bad else -1] * 2000
    with pytest.raises(IndexError, match="cu_seqlens") if is_bad else contextlib.nullcontext():
        rd.check_indices()


@pytest.mark.parametrize("given", [(), ("positions",), ("batch_indices",), ("batch_indices", "positions")], ids=str)
def test_flashinfers_requests_and_positions(target, given):
    draw, bounds, lengths = random.Random(0), [0, 2, 2, 140], [7, 3, 138, 99]
    buffer = torch.full((2, 2 * 143), 77, dtype=torch.int32, device=target.device)
    outputs = dict(zip(given, buffer[:, ::2], strict=False))
    with by_kernel(target, "unpack"):
        tensors = scattered(target, bounds, draw), scattered(target, lengths, draw)
        rows, positions = flashinfer.get_batch_indices_positions(*tensors, 143, **outputs)
    assert rows.tolist() == [0, 0, *[2] * 138, -1, -1, -1]
    assert positions.tolist() == [5, 6, *range(138), *[77 if "positions" in given else 0] * 3]
    assert (rows.dtype, positions.dtype, buffer._version > 0) == (torch.int32, torch.int32, bool(given))
    assert outputs.get("positions", positions) is positions and outputs.get("batch_indices", rows) is rows
    assert buffer[:, 1::2].eq(77).all()


def paged(positions, sequences, page_table, page_count, page_size, window, sinks):
    """A token with no page has None."""

    def slot_of(position, sequence):
        place = position if window is None or position < sinks else sinks + (position - sinks) % (window - sinks)
        pages = page_table[sequence] if 0 <= sequence < len(page_table) and position >= 0 else []
        page = pages[place // page_size] if 0 <= place // page_size < len(pages) else -1
        return page * page_size + place % page_size if 0 <= page < page_count else -1 if position == -1 else None

    slots, latest = list(map(slot_of, positions, sequences)), collections.defaultdict(int)
    for slot, position in zip(slots, positions, strict=True):
        latest[slot] = max(latest[slot], position)
    return [
        -1 if window is not None and slot is not None and position < latest[slot] else slot
        for slot, position in zip(slots, positions, strict=True)
    ]


@pytest.mark.parametrize("form", ["[B, S]", "[B, S] with rows", "[T] with rows", "[S]"])
@pytest.mark.parametrize("length", [0, 5, 32, 300])
def test_slots(target, form, length):
    """The page tables repeat pages, so that tokens of different sequences meet in a ring's slots too."""
    draw, page_count, page_size = random.Random(f"{form}{length}"), 9, 3
    cache = rd.KVCache(torch.zeros(page_count, page_size, 1, 2, device=target.device), None)
    for has_table, has_ring, has_faults in itertools.product((True, False), repeat=3):
        table = [[draw.randrange(page_count) for _ in range(4)] for _ in range(5)]
        table = table if has_table else [[page] for page in range(page_count)]
        room = page_size * len(table[0])
        window = draw.randint(1, room) if has_ring else None
        options = {"window": window, "sinks": draw.randrange(window or 1)}
        wanted = [-1, *range(3 * room if has_ring else room), *([2**31 - 1, 2**62] if has_ring and length > 5 else [])]
        owners = list(range(len(table)))
        if has_faults:
            wanted, owners = [*wanted, -2, room, 2**40], [*owners, -1, len(table)]
            table[1][0], table[2][0] = (-1, page_count) if has_table else (1, 2)
        batch = len(table) if form == "[S]" else 4
        grid = [draw.choices(wanted, k=length) for _ in range(batch)] if form != "[S]" else None
        grid = grid or [draw.choices(wanted, k=length)] * batch
        rows = draw.choices(owners, k=batch) if "rows" in form else list(range(batch))
        positions, sequences = list(itertools.chain(*grid)), [row for row in rows for _ in range(length)]
        given = {"[S]": grid[0], "[T] with rows": positions}.get(form, grid)
        if "rows" in form:
            options["rows"] = scattered(target, sequences if "[T]" in form else rows, draw)
        if has_table:
            options["page_table"] = scattered(target, table, draw)

        expected = paged(positions, sequences, table, page_count, page_size, window, options["sinks"])
        if None in expected and not target.defers_faults:
            with pytest.raises(IndexError, match=f"positions has {positions[expected.index(None)]} for"):
                cache.slots(scattered(target, given, draw), **options)
            continue
        with by_kernel(target, "slots_of"):
            slots = cache.slots(scattered(target, given, draw), **options)
        assert slots.shape == ((len(positions),) if "[T]" in form else (batch, length))
        assert slots.flatten().tolist() == [page_count * page_size if slot is None else slot for slot in expected]
        with pytest.raises(IndexError, match="no page") if None in expected else contextlib.nullcontext():
            rd.check_indices()


@pytest.mark.parametrize("garbage", [0, 5, -1, 2**30])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_what_scratch_memory_held_makes_no_difference(target, garbage, dtype, monkeypatch):
    new_empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *a, **k: new_empty(*a, **k).fill_(garbage))
    cache = rd.KVCache(torch.zeros(1, 4, 1, 2, device=target.device), None)
    assert cache.slots(target.tensor([[0, 1, 2, 3, 4, 5]], dtype), window=4).tolist() == [[-1, -1, 2, 3, 0, 1]]
    slots = target.positions(600, below=200, dtype=dtype)[::2] - 1
    with contextlib.nullcontext() if target.name == "cpu" else by_kernel(target, "without_repeats"):
        kept = without_repeats(slots, 199, target.backend)
    assert ((kept == slots) | (kept == -1)).all()
    assert sorted(kept[kept >= 0].tolist()) == sorted(set(slots.tolist()) - {-1})


def test_a_refusal_writes_no_given_output(target):
    outputs = torch.zeros(2, 4, dtype=torch.int32, device=target.device)
    before, bounds = Snapshot(outputs), target.tensor([0, 3, 2])
    with pytest.raises(ValueError, match="batch_indices is written, but overlaps positions"):
        flashinfer.get_batch_indices_positions(bounds.sort().values, bounds, 4, outputs[0], outputs[0])
    if not target.defers_faults:
        with pytest.raises(ValueError, match="append_indptr must rise from 0 to at most nnz = 4"):
            flashinfer.get_batch_indices_positions(bounds, bounds, 4, *outputs)
    before.assert_unchanged()
