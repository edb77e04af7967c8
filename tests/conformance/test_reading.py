"""`gather` and `move_tokens`."""

import pytest
import torch

import rope_dispatch as rd

from ..support.formats import FORMATS, SLOTS, make_cache
from ..support.harness import CODE_DTYPES, E8M0, FP4, STYLES, Snapshot, as_if_many_tokens, bits, parts_of
from ..support.reading import check_gather, check_move

every_format = pytest.mark.parametrize("name", FORMATS)
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16}


@every_format
def test_gather_each_format(target, name):
    cache, slots = make_cache(target, name), target.tensor([[5, -1, 23], [0, 5, 17]], torch.int32)
    check_gather(target, cache, slots)
    with as_if_many_tokens():
        check_gather(target, cache, slots[1], torch.float32, target.table(32), target.positions(3), rotary_offset=16)


@pytest.mark.parametrize("dtype", [*CODE_DTYPES, E8M0], ids=str)
def test_every_code_is_read_as_its_value(target, dtype):
    codes = torch.arange(256, dtype=torch.uint8).to(target.device).view(dtype).view(1, 2, 128)
    ones = torch.ones(1, 2, 128, dtype=torch.int8).to(target.device)
    scale = rd.DynamicScales(codes) if dtype == E8M0 else target.tensor(1.0)
    cache = rd.KVCache(ones if dtype == E8M0 else codes, None, k_scale=scale)
    check_gather(target, cache, target.tensor([0]), torch.float32)


@pytest.mark.parametrize("shape", [(), (0,), (2, 3, 2)], ids=str)
def test_gather_takes_slots_of_any_shape(target, shape):
    cache, slots, table = (
        make_cache(target, "bf16"),
        target.slots(*shape, below=SLOTS),
        target.table(64, axes=[0, 1] * 16),
    )
    positions = target.positions(2, *shape)
    with rd.use_backend(target.name):
        k, v = cache.gather(slots, table=table, positions=positions)
        flat, _ = cache.gather(slots.flatten(), table=table, positions=positions.reshape(2, slots.numel()))
    assert k.shape == v.shape == (*shape, 2, 64)
    assert torch.equal(k.view(flat.shape), flat)
    assert torch.equal(v.cpu(), cache.v.cpu().flatten(0, 1)[slots.cpu()])


def test_gather_reads_a_bad_slot_as_nan(target):
    with pytest.raises(IndexError, match="slot"):
        k, v = check_gather(target, make_cache(target, "nvfp4"), target.tensor([1, SLOTS, 2**40]))
        assert k[1:].isnan().all() and v[1:].isnan().all()
        rd.check_indices()


@every_format
def test_a_move_onto_its_own_source_in_every_layer(target, name):
    caches = [make_cache(target, name) for _ in range(3)]
    source, destination = target.tensor([4, 5, 6, 7, -1, 9, 4]), target.tensor([5, 6, 7, 4, 0, -1, 20], torch.int32)
    check_move(target, caches, source, destination)
    check_move(target, caches[:2], source, destination, target.table(32), target.tensor([3, -1, 0, -63, 5, 5, 63]))


@every_format
def test_a_shift_in_place(target, name):
    caches = [make_cache(target, name) for _ in range(2)]
    with as_if_many_tokens():
        check_move(target, caches, target.tensor([3, -1, 22, 8]), None, target.table(48), -7, rotary_offset=16)


@pytest.mark.parametrize(
    ("dtype", "rotary_dim"), [(torch.bfloat16, 24), (torch.float8_e4m3fnuz, 32), (FP4, 32), (FP4, 6)], ids=str
)
def test_a_shift_in_place_of_the_first_channels(target, dtype, rotary_dim):
    keys = target.guarded([6, 4, 8, 32 if dtype == FP4 else 64], dtype)
    cache = rd.KVCache(keys, None, k_scale=None if dtype == torch.bfloat16 else target.tensor(0.3))
    with as_if_many_tokens():
        check_move(target, [cache], target.tensor([3, -1, 22, 8]), None, target.table(rotary_dim), -7)


@pytest.mark.parametrize("name", ["fp8 by head", "nvfp4"])
def test_a_slot_that_was_never_written_is_still_zero_after_a_shift(target, name):
    cache, slots = make_cache(target, name), target.tensor([3, 8])
    for tensor in parts_of(cache)["k"].tensors():
        bits(tensor).zero_()
    rd.move_tokens(cache, slots, table=target.table(48), shift=5, backend=target.backend)
    assert not cache.gather(slots, dtype=torch.float32)[0].any()


@pytest.mark.parametrize("name", ["bf16", "nvfp4"])
def test_a_move_copies_every_bit(target, name):
    cache = make_cache(target, name)
    tensors = [bits(it) for part in parts_of(cache).values() for it in part.tensors()]
    for tensor in tensors:  # NaNs of every payload among them
        tensor.copy_(torch.randint(-(2**15), 2**15, tensor.shape).to(tensor.dtype) | -128)
    expected = [it.cpu().flatten(0, 1).flip(0) for it in tensors]
    slots = torch.arange(SLOTS).to(target.device)
    rd.move_tokens(cache, slots, slots.flip(0), backend=target.name)
    assert all(torch.equal(it.cpu().flatten(0, 1), wanted) for it, wanted in zip(tensors, expected, strict=True))


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("kind", ["stored", "computed", "wrapped", "axes"])
def test_shifted_keys_are_those_of_the_new_position(target, kind, style):
    """YaRN's factor must not be applied again, nor the channels reordered again, and -1 is no padding."""
    axes = [0, 1, 2, 1] * 2 if kind == "axes" else None
    options = {"scaling": YARN, "style": style, "axes": axes, "stored": kind != "computed", "device": target.device}
    table = rd.RopeTable.build(16, 128, **options)
    assert table.attention_factor > 1.1
    table = rd.RopeTable(table.cos, table.sin, style=style) if kind == "wrapped" else table
    k, slots, shifts = target.guarded([4, 2, 24]), target.tensor([0, 1, 2, 3]), target.tensor([-1, 40, 0, -30])
    positions = 30 + target.positions(*[3] * (kind == "axes"), 4, below=50)
    moved, fresh = (rd.KVCache(target.guarded([4, 2, 24]), None) for _ in range(2))
    for cache, places in ((moved, positions), (fresh, positions + shifts)):
        rd.append_kv(k, None, cache, slots, table, places, rotary_offset=8, backend=target.backend)
    check_move(target, moved, slots, None, table, shifts, rotary_offset=8)
    torch.testing.assert_close(moved.k.cpu(), fresh.k.cpu(), rtol=0, atol=4e-6)


def test_a_slot_that_is_named_twice_is_shifted_once(target):
    check_move(target, make_cache(target, "fp8 by head"), target.tensor([3, 4] * 20), None, target.table(64), 9)


@pytest.mark.parametrize("dtype", [FP4, torch.float8_e4m3fn], ids=str)
def test_layers_with_other_strides_alignments_and_scales(target, dtype):
    def layer(misalign=0, transposed=False, scale=None):
        k = (
            target.guarded([6, 2, 4, 16], dtype, misalign).transpose(1, 2)
            if transposed
            else target.guarded([6, 4, 2, 16], dtype, misalign)
        )
        return rd.KVCache(k, None, k_scale=scale)

    caches = [layer(scale=target.scale(2)), layer(1, scale=target.scale(2)), layer(0, True, target.scale())]
    caches.append(layer(scale=target.scale() if dtype == FP4 else None))
    check_move(target, caches, target.tensor([1, 2]), target.tensor([2, 3]), target.table(16), 5)


@pytest.mark.parametrize(
    ("source", "destination", "shift"),
    [
        ([1, SLOTS], [2, 3], [1, 1]),
        ([1, 2], [3, SLOTS], [1, 1]),
        ([1, 2], [3, 4], [1, -64]),
        ([1, 2], None, [-(2**63), 1]),
        ([1, SLOTS], None, None),
    ],
    ids=str,
)
def test_a_bad_index_leaves_its_destination_alone(target, source, destination, shift):
    caches = [make_cache(target, "inline int8") for _ in range(2)]
    source, destination, shift = (it and target.tensor(it) for it in (source, destination, shift))
    before = Snapshot(*caches)
    with pytest.raises(IndexError):
        check_move(target, caches, source, destination, None if shift is None else target.table(64), shift)
        rd.check_indices()
    if not target.defers_faults:
        before.assert_unchanged()


def test_a_move_tells_autograd_of_each_layer(target):
    caches = [make_cache(target, "fp8 by head") for _ in range(2)]
    tensors = [it for cache in caches for part in parts_of(cache).values() for it in part.tensors()]
    versions = [it._version for it in tensors]
    rd.move_tokens(caches, target.tensor([0]), target.tensor([1]), backend=target.name)
    assert all(it._version > version for it, version in zip(tensors, versions, strict=True))
