import pytest
import torch

import rope_dispatch as rd

from ..harness import DTYPES, LAYOUTS, STYLES, shape_in


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_dtype_and_style(target, layout, dtype, style, inplace):
    q, k = (target.guarded(shape_in(layout, 3, 7, heads, 48), dtype) for heads in (5, 2))
    cos, sin = (target.guarded([21, 16] if layout == "thd" else [3, 7, 16], dtype) for _ in range(2))
    target.check_cos_sin(q, k, cos, sin, layout, style=style, rotary_offset=8, inplace=inplace)


ANGLES = {
    "one row for the batch": lambda new: new([1, 7, 16]),
    "no batch axis": lambda new: new([7, 16]),
    "half of transformers' full width": lambda new: new([3, 7, 32])[..., :16],
    "expanded": lambda new: new([1, 7, 16]).expand(3, 7, 16),
    "sequence first": lambda new: new([7, 3, 16]).transpose(0, 1),
    "pairs outermost": lambda new: new([3, 16, 7]).transpose(1, 2),
    "odd batch stride": lambda new: new([3, 113])[:, :112].unflatten(1, (7, 16)),
}


@pytest.mark.parametrize("form", ANGLES)
def test_forms_of_cos_and_sin(target, form):
    cos, sin = (ANGLES[form](target.guarded) for _ in range(2))
    target.check_cos_sin(target.guarded([3, 2, 7, 32], torch.bfloat16), None, cos, sin, "bhsd")


def test_fewer_tokens_need_fewer_angles(target):
    q, angles = target.guarded([9, 2, 16]), target.guarded([9, 8])
    target.check_cos_sin(q, None, angles, angles, "thd")
    target.check_cos_sin(q[:5], None, angles[:5], angles[:5], "thd")
    for tokens, rows in ((5, 9), (9, 5)):
        with pytest.raises(ValueError, match=rf"cos must have shape \[{tokens}, rotary_dim / 2\]"):
            rd.apply_cos_sin(q[:tokens], None, angles[:rows], angles[:rows], layout="thd", backend=target.backend)


def test_zero_tokens(target):
    angles = target.guarded([0, 8])
    q, _ = rd.apply_cos_sin(target.guarded([0, 2, 16]), None, angles, angles, layout="thd", backend=target.backend)
    assert q.shape == (0, 2, 16)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda cos: {"layout": None}, TypeError, "layout must be 'thd'"),
        (lambda cos: {"style": "neox"}, ValueError, "style must be 'half'"),
        (lambda cos: {"cos": cos[:, :1]}, ValueError, r"cos must have shape \[2, 4, rotary_dim / 2\]"),
        (lambda cos: {"cos": cos[:, :, None]}, ValueError, "cos must have shape"),
        (lambda cos: {"sin": cos[:1]}, ValueError, "sin must have cos's shape"),
        (lambda cos: {"sin": cos.half()}, TypeError, "sin must have cos's dtype"),
        (lambda cos: dict.fromkeys(["cos", "sin"], cos.repeat(1, 1, 2)), ValueError, "one column for each pair"),
    ],
)
def test_malformed_calls(target, change, error, message):
    cos = target.guarded([2, 4, 8])
    arguments = {"q": target.guarded([2, 4, 3, 16]), "k": None, "cos": cos, "sin": cos, "layout": "bshd"}
    rd.apply_cos_sin(**arguments, backend=target.backend)
    with pytest.raises(error, match=message):
        rd.apply_cos_sin(**arguments | change(cos), backend=target.backend)
