import pytest
import torch

import rope_dispatch as rd

from ..support.harness import DTYPES, LAYOUTS, STYLES, as_table, shape_in
from .test_norm import check_gradients, learned_norm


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


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_norms_and_their_gradients(target, layout, dtype, style, inplace):
    sources = [target.guarded(shape_in(layout, 3, 7, heads, 48), dtype) for heads in (5, 2)]
    cos, sin = (target.guarded([21, 32] if layout == "thd" else [3, 7, 32], dtype)[..., :16] for _ in range(2))
    norms = learned_norm(target, 48, dtype), learned_norm(target, 48, eps=0.1, weight_offset=1.0)
    options = {"style": style, "rotary_offset": 8, "inplace": inplace, "q_norm": norms[0], "k_norm": norms[1]}
    with torch.no_grad():
        target.check_cos_sin(*sources, cos, sin, layout, **options)
    copies = [source.requires_grad_().clone() for source in sources]
    outputs = rd.apply_cos_sin(*copies, cos, sin, layout=layout, backend=target.backend, **options)
    table, positions = as_table(cos, sin, style)
    check_gradients(target, outputs, sources, norms, list(map(torch.randn_like, outputs)), layout, table, positions, 8)


def test_a_weight_is_not_taken_to_have_an_axis_of_tokens(target):
    q, angles, weight = target.guarded([10, 2, 128]), target.guarded([10, 8]), target.guarded([128])
    target.check_cos_sin(q, None, angles, angles, "thd", q_norm=rd.HeadNorm(weight))
    options = {"layout": "thd", "q_norm": rd.HeadNorm(weight[:127]), "backend": target.backend}
    with pytest.raises(ValueError, match=r"q_norm.weight must have shape \[128\]"):
        rd.apply_cos_sin(q[:9], None, angles[:9], angles[:9], **options)


def test_zero_tokens(target):
    angles = target.guarded([0, 8])
    q, _ = rd.apply_cos_sin(target.guarded([0, 2, 16]), None, angles, angles, layout="thd", backend=target.backend)
    assert q.shape == (0, 2, 16)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda cos: {"layout": None}, TypeError, "layout must be 'thd'"),
        (lambda cos: {"style": "neox"}, ValueError, "style must be 'half' for .* call 'neox'"),
        (lambda cos: {"cos": cos[:, :1]}, ValueError, r"cos must have shape \[2, 4, rotary_dim / 2\]"),
        (lambda cos: {"cos": cos[:, None]}, ValueError, r"or \[2 or 1, 4, heads or 1, rotary_dim / 2\]"),
        (lambda cos: dict.fromkeys(["cos", "sin"], cos.view(2, 4, 2, 4)), ValueError, "1 head, or the 3 heads of q"),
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
