"""M-RoPE: each pair reads the position of its own axis."""

import pytest
import torch

import rope_dispatch as rd

from ..support.harness import DTYPES, LAYOUTS, STYLES, shape_in
from .test_append_mla import make_cache
from .test_bad_indices import append_arguments, expect_fault
from .test_gradients import check_mla, check_rotation, leaves, like
from .test_norm import check_gradients, learned_norm

AXES = {
    "chunked": [0] * 4 + [1] * 6 + [2] * 6,
    "interleaved": [0, 1, 2] * 5 + [0],
    "two": [1, 0] * 8,
    "one": [0] * 16,
    "seven, some unread": [6, 0, 3, 3] * 4,
    "odd": [2, 1, 0, 0, 1],
}


def table_and_positions(target, kind, *tokens, style="half", dtype=torch.int64):
    axes = AXES[kind]
    return target.table(2 * len(axes), style=style, axes=axes), target.positions(max(axes) + 1, *tokens, dtype=dtype)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", AXES)
def test_every_assignment_dtype_and_style(target, kind, dtype, style):
    q, k = target.guarded([7, 5, 48], dtype).split([3, 2], dim=1)
    table, positions = table_and_positions(target, kind, 7, style=style)
    positions[0, 1] = positions[-1, 2] = -1
    target.check_rotary(q, k, table, positions, rotary_offset=8, inplace=True)
    rounded = rd.RopeTable(table.cos.to(dtype), table.sin.to(dtype), style=style, axes=table.axes)
    target.check_rotary(q, k, rounded, positions.int(), inverse=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_shape_of_positions(target, layout):
    q, table = target.guarded(shape_in(layout, 3, 3, 2, 32)), target.table(32, axes=AXES["chunked"])
    shapes = [(3, 9), (9,)] if layout == "thd" else [(3, 3, 3), (3, 1, 3), (3, 3), (1, 3), (3,)]
    for shape in shapes:
        target.check_rotary(q, None, table, target.positions(*shape), layout=layout)
    for positions in (
        None,
        5,
        target.positions(*shapes[0][1:], 3).movedim(-1, 0),
        target.positions(*shapes[0][1:]).expand(shapes[0]),
    ):
        target.check_rotary(q, None, table, positions, layout=layout)


def test_a_known_value(target):
    """The first pair is at position 1, and the second at position 2."""
    table, q = target.table(4, axes=[0, 1]), target.tensor([[[1.0, 2, 3, 4]]])
    rotated, _ = target.check_rotary(q, None, table, target.tensor([[1], [2]]))
    torch.testing.assert_close(
        rotated.cpu().flatten(), torch.tensor([-1.9841, 1.9196, 2.4624, 4.0392]), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("kind", ["interleaved", "odd"])
@pytest.mark.parametrize("style", STYLES)
def test_the_other_ops_and_every_gradient(target, style, kind):
    table, positions = table_and_positions(target, kind, 2, 4, style=style)
    rope, backend = table.rotary_dim, {"backend": target.backend}
    q, kv, k_pe = inputs = leaves(target, [2, 4, 3, 16 + rope], [2, 4, 2, 40], [2, 4, rope], dtype=torch.bfloat16)
    outputs = rd.rotary_embedding(q, kv, table, positions, **backend)
    check_rotation(target, outputs, (q, kv), like(target, outputs), "bshd", table, positions)
    outputs = rd.mla_rope(*inputs, table, positions, **backend)
    check_mla(target, outputs, inputs, like(target, outputs), "bshd", table, positions)
    norms = [learned_norm(target, it.shape[-1]) for it in (q, kv)]
    outputs = rd.rotary_embedding(q, kv, table, positions, q_norm=norms[0], k_norm=norms[1], **backend)
    check_gradients(target, outputs, (q, kv), norms, like(target, outputs), "bshd", table, positions)

    q, kv, k_pe = (tensor.detach() for tensor in inputs)
    target.check_mla(q, kv, k_pe, table, positions)
    cache = make_cache(target, torch.bfloat16, 40, rope)
    target.check_append_mla(kv[:, :, 0], k_pe, cache, target.slots(2, 4, below=24), table, positions, q=q)


@pytest.mark.parametrize("bad", [64, -2, 2**32])
@pytest.mark.parametrize("axis", [0, 1, 6])
def test_a_bad_position_on_any_axis_is_a_bad_token(target, axis, bad):
    table, positions = table_and_positions(target, "seven, some unread", 3)
    positions[axis, 1] = bad
    arguments = *append_arguments(target, 48), target.tensor([1, 2, 3]), table, positions
    expect_fault(target, target.check_append, "position", *arguments)


def test_the_count_of_axes_must_match(target):
    q, table = target.guarded([5, 2, 32]), target.table(32, axes=AXES["chunked"])
    target.check_rotary(q, None, table, target.positions(3, 5))
    for count in (1, 2, 4):
        with pytest.raises(ValueError, match=rf"positions must have shape \[5\] or \[3, 5\].*got \[{count}, 5\]"):
            rd.rotary_embedding(q, None, table, target.positions(count, 5), backend=target.backend)
    table.axes = None
    with pytest.raises(ValueError, match=r"positions must have shape \[5\] to match"):
        rd.rotary_embedding(q, None, table, target.positions(3, 5), backend=target.backend)
