import pytest
import torch

from ..support.harness import DTYPES, LAYOUTS, STYLES, shape_in


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_dtype_and_style(target, layout, dtype, style, inplace):
    q = target.guarded(shape_in(layout, 2, 9, 5, 48), dtype)
    kv = target.guarded(shape_in(layout, 2, 9, 3, 56), dtype)
    k_pe = target.guarded(shape_in(layout.replace("h", ""), 2, 9, 1, 16), dtype)
    positions = target.positions(18) if layout == "thd" else target.positions(2, 9)
    target.check_mla(q, kv, k_pe, target.table(16, style=style), positions, layout=layout, inplace=inplace)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("positions", [None, 7])
def test_k_pe_with_a_head_axis(target, layout, positions):
    q, kv, k_pe = (target.guarded(shape_in(layout, 2, 3, *head)) for head in ((4, 24), (2, 32), (1, 8)))
    target.check_mla(q, kv, k_pe, target.table(8), positions, layout=layout)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(("nope", "rope", "v_width"), [(0, 16, 8), (16, 16, 0), (5, 6, 3), (8, 300, 8)])
def test_unusual_widths(target, nope, rope, v_width, inplace):
    q, kv = target.guarded([4, 3, nope + rope]), target.guarded([4, 2, nope + v_width])
    table = target.table(rope, style="interleaved_to_half")
    target.check_mla(q, kv, target.guarded([4, rope]), table, target.positions(4), inplace=inplace)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(("q_heads", "kv_heads"), [(3, 3), (12, 12), (80, 16)])
def test_deepseek_shapes_with_k_pe_sliced_from_the_latent(target, q_heads, kv_heads, inplace):
    q = target.guarded([2, 9, q_heads, 192], torch.bfloat16).transpose(1, 2)
    kv = target.guarded([2, 9, kv_heads, 256], torch.bfloat16).transpose(1, 2)
    k_pe = target.guarded([2, 9, 576], torch.bfloat16)[..., 512:]
    table = target.table(64, style="interleaved_to_half")
    _, k, _ = target.check_mla(q, kv, k_pe, table, layout="bhsd", inplace=inplace)
    assert k.transpose(1, 2).is_contiguous()


def test_zero_tokens(target):
    q, kv, k_pe = target.guarded([0, 4, 24]), target.guarded([0, 2, 32]), target.guarded([0, 8])
    target.check_mla(q, kv, k_pe, target.table(8), target.positions(0))
