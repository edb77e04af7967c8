import itertools

import pytest
import torch

import rope_dispatch as rd

from ..support.harness import DTYPES, LAYOUTS, STYLES, bits, shape_in

both_ways = pytest.mark.parametrize("inplace", [False, True])
every_style = pytest.mark.parametrize("style", STYLES)


@both_ways
@every_style
@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_dtype_and_style(target, layout, dtype, inverse, style, inplace):
    q, k = (target.guarded(shape_in(layout, 3, 7, heads, 64), dtype) for heads in (5, 2))
    positions = target.positions(21) if layout == "thd" else target.positions(3, 7)
    target.check_rotary(q, k, target.table(64, style=style), positions, layout=layout, inverse=inverse, inplace=inplace)


@both_ways
@every_style
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("width", "rotary_dim", "offset"),
    [
        (2, 2, 0),
        (6, 6, 0),
        (7, 4, 3),
        (80, 80, 0),
        (80, 20, 0),
        (96, 96, 0),
        (96, 24, 0),
        (128, 128, 0),
        (128, 32, 0),
        (72, 16, 8),
        (192, 64, 128),
        (256, 64, 3),
        (256, 256, 0),
        (301, 256, 1),
        (301, 258, 1),
        (4400, 2112, 8),
    ],
)
def test_head_sizes_and_partial_rotation(target, width, rotary_dim, offset, dtype, style, inplace):
    q, k = target.guarded([3, 3, width], dtype), target.guarded([3, 1, width], dtype)
    table, positions = target.table(rotary_dim, style=style), target.positions(3)
    target.check_rotary(q, k, table, positions, rotary_offset=offset, inplace=inplace)
    target.check_rotary(q, k, table, positions, rotary_offset=offset, inplace=inplace, inverse=True)


@pytest.mark.parametrize("layout", ["bshd", "bhsd", "sbhd"])
@pytest.mark.parametrize(
    ("form", "index_dtype"),
    [(None, None), (0, None), (59, None), *itertools.product([(3, 5), (1, 5), (5,)], [torch.int32, torch.int64])],
    ids=str,
)
def test_forms_of_positions(target, layout, form, index_dtype):
    q = target.guarded(shape_in(layout, 3, 5, 2, 16))
    positions = target.positions(*form, dtype=index_dtype) if isinstance(form, tuple) else form
    target.check_rotary(q, None, target.table(16), positions, layout=layout)


def test_strided_and_expanded_positions(target):
    q, table = target.guarded([4, 3, 2, 16]), target.table(16)
    target.check_rotary(q, None, table, target.positions(3, 8)[:, ::2].T)
    target.check_rotary(q, None, table, target.positions(4, 1).expand(4, 3))


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_padding_rotates_as_position_zero(target, index_dtype):
    table = rd.RopeTable(target.guarded([8, 8]), target.guarded([8, 8]))
    target.check_rotary(target.guarded([3, 2, 16]), None, table, target.tensor([-1, 7, -1], index_dtype))


@pytest.mark.parametrize("tokens", [1, 15, 16, 17, 33, 130])
@pytest.mark.parametrize(("q_heads", "k_heads"), [(1, 1), (9, 3), (32, 8), (71, 1)])
def test_slices_of_fused_qkv(target, tokens, q_heads, k_heads):
    qkv = target.guarded([tokens, q_heads + 2 * k_heads, 64], torch.bfloat16)
    q, k, _ = qkv.split([q_heads, k_heads, k_heads], dim=1)
    target.check_rotary(q, k, target.table(64), target.positions(tokens), inplace=True)


VIEWS = {
    "heads interleave q, k and v": lambda new: new([5, 4, 3, 32]).unbind(2)[:2],
    "transposed": lambda new: (new([4, 5, 32]).transpose(0, 1), new([5, 2, 32])),
    "every other channel": lambda new: (new([5, 4, 64])[..., ::2], new([5, 2, 32])),
    "channels outermost": lambda new: (new([32, 5, 4]).permute(1, 2, 0), new([5, 2, 32])),
    "odd token stride": lambda new: (new([5, 129])[:, :128].view(5, 4, 32), new([5, 2, 32])),
    "odd head stride": lambda new: (new([5, 4, 32]), new([5, 8, 33])[:, :2, :32]),
    "q misaligned": lambda new: (new([5, 4, 32], misalign=1), new([5, 2, 32])),
    "k misaligned": lambda new: (new([5, 4, 32]), new([5, 2, 32], misalign=2)),
    "different widths": lambda new: (new([5, 4, 48]), new([5, 2, 32])),
}


@both_ways
@every_style
@pytest.mark.parametrize("views", VIEWS)
def test_strided_views(target, views, style, inplace):
    q, k = VIEWS[views](lambda shape, misalign=0: target.guarded(shape, torch.float16, misalign))
    target.check_rotary(q, k, target.table(32, style=style), target.positions(5), inplace=inplace)


def test_inputs_may_alias_when_nothing_is_overwritten(target):
    q = target.guarded([5, 1, 32]).expand(5, 4, 32)
    target.check_rotary(q, q, target.table(32), target.positions(5))


@every_style
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("table_dtype", DTYPES, ids=str)
@pytest.mark.parametrize("storage", ["joined", "misaligned", "strided", "unequal"])
def test_wrapped_tables(target, storage, table_dtype, dtype, style):
    if storage == "strided":
        planes = target.guarded([64, 16, 2], table_dtype).unbind(2)
    elif storage == "unequal":
        planes = target.guarded([64, 16], table_dtype), target.guarded([64, 40], table_dtype)[:, 8:24]
    else:
        planes = target.guarded([64, 32], table_dtype, misalign=storage == "misaligned").chunk(2, dim=1)
    table = rd.RopeTable(*planes, style=style)
    target.check_rotary(target.guarded([5, 3, 32], dtype), None, table, target.positions(5))


@both_ways
@pytest.mark.parametrize("shape", [(0, 3, 2, 8), (2, 0, 2, 8), (2, 3, 0, 8)], ids=str)
def test_empty_tensors(target, shape, inplace):
    q, k = target.guarded(shape), target.guarded([*shape[:2], 1, 8])
    target.check_rotary(q, k, target.table(8), target.positions(*shape[:2]), inplace=inplace)


@every_style
def test_inverse_undoes_the_rotation(target, style):
    q, table, positions = target.guarded([5, 3, 32]), target.table(32, style=style), target.positions(5)
    rotated, _ = target.call(rd.rotary_embedding, q, None, table, positions)
    restored, _ = target.call(rd.rotary_embedding, rotated, None, table, positions, inverse=True)
    torch.testing.assert_close(restored, q)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [48, 49])
def test_other_channels_keep_their_bits(target, dtype, width):
    q = target.guarded([4, 2, width], dtype)
    bits(q)[..., 16:] = target.tensor([-1, -2, 1, -32768]).view(4, 1, 1)  # NaN payloads, a subnormal, -0
    rotated, _ = target.call(rd.rotary_embedding, q, None, target.table(16), target.positions(4))
    assert torch.equal(bits(rotated)[..., 16:], bits(q)[..., 16:])


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float16, 1e-6), (torch.float16, 8e3), (torch.bfloat16, 1e30)])
def test_extreme_magnitudes(target, dtype, scale):
    q = (target.guarded([9, 2, 32]) * scale).to(dtype)
    target.check_rotary(q, None, target.table(32), target.positions(9))


def test_autocast_changes_nothing(target):
    with torch.autocast(target.device, torch.bfloat16):
        target.check_rotary(target.guarded([5, 2, 32]), None, target.table(32), target.positions(5))


def test_inference_mode(target):
    with torch.inference_mode():
        target.check_rotary(target.guarded([5, 2, 32]), None, target.table(32), target.positions(5), inplace=True)


def test_outputs_keep_the_memory_order(target):
    q = target.guarded([2, 5, 3, 16]).transpose(1, 2)
    rotated, _ = target.check_rotary(q, None, target.table(16), layout="bhsd")
    assert rotated.stride() == q.stride()


@both_ways
def test_version_counters_move_with_writes(target, inplace):
    q, k, table = target.guarded([5, 2, 16]), target.guarded([5, 1, 16]), target.table(16)
    for _ in range(2):
        before = q._version, k._version
        rd.rotary_embedding(q, k, table, layout="thd", inplace=inplace, backend=target.backend)
        assert (q._version > before[0], k._version > before[1]) == (inplace, inplace)


@pytest.mark.parametrize("part", ["activations", "table"])
def test_float64_is_exact_or_declined(target, part):
    dtype = torch.float64 if part == "activations" else torch.float32
    table = rd.RopeTable.from_cos_sin_cache(target.guarded([64, 16], torch.float64))
    arguments = target.guarded([5, 2, 16], dtype), None, table, target.positions(5)
    if target.name == "torch":
        target.check_rotary(*arguments)
    else:
        assert "float64" in rd.explain(rd.rotary_embedding, *arguments, backend=target.name).rejected[target.name]
        assert rd.rotary_embedding(*arguments, backend=f"{target.name},torch")[0].dtype == dtype
