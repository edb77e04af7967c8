"""Arguments that could mean two things are refused with the remedy, and the remedy gives the right result."""

import pytest
import torch

import rope_dispatch as rd
from rope_dispatch._base import doubled

from ..support.harness import FP4, Snapshot


@pytest.mark.parametrize("layout", ["nhd", "hnd"])
def test_a_cache_with_as_many_heads_as_rows_needs_a_layout(target, layout):
    keys, values = (target.guarded([3, 4, 4, 16]) for _ in "kv")
    with pytest.raises(ValueError, match=r"layout is needed.*layout='hnd'"):
        rd.KVCache(keys, values)
    k, v = (target.guarded([2, 4, 16]) for _ in "kv")
    target.check_append(k, v, rd.KVCache(keys, values, layout=layout), target.tensor([6, 1]))
    assert torch.equal((keys[1, 2] if layout == "nhd" else keys[1, :, 2]).cpu(), k[0].cpu())


@pytest.mark.parametrize("shape", [(3, 1, 1, 16), (4, 4, 16), (4, 4, 2, 16)], ids=str)
def test_any_other_cache_is_nhd(shape):
    assert rd.KVCache(torch.zeros(shape), None).layout == "nhd"


@pytest.mark.parametrize("dtype", [torch.int8, FP4], ids=str)
def test_int8_and_fp4_need_a_scale(dtype):
    codes, floats = torch.zeros(4, 2, 16, dtype=torch.uint8).view(dtype), torch.zeros(4, 2, 16)
    dynamic = rd.DynamicScales(torch.ones(4, 1))
    for name, make in [
        ("k", lambda: rd.KVCache(codes, floats)),
        ("v", lambda: rd.KVCache(floats, codes)),
        ("v", lambda: rd.KVCache(codes[:2], codes[2:], k_scale=torch.ones(1))),
        ("latent", lambda: rd.MLACache(codes[:, 0], floats[:, 0])),
        ("rope", lambda: rd.MLACache(floats[:, 0], codes[:, 0])),
        ("rope", lambda: rd.MLACache(codes[:, 0], codes[:, 1], scale=dynamic)),
    ]:
        with pytest.raises(ValueError, match=f"{name} has dtype {dtype} and no scale.*; pass "):
            make()


@pytest.mark.parametrize("length", [1, 3, 4, 9])
@pytest.mark.parametrize("op", ["rotary_embedding", "append_kv", "mla_rope"])
def test_a_transposed_view_needs_a_layout_at_every_length(target, op, length):
    q, k = (target.guarded([2, length, 4, 16]).transpose(1, 2) for _ in "qk")
    table, positions = target.table(8), target.positions(2, length)
    cache, slots = rd.KVCache(target.guarded([32, 4, 16]), None), target.slots(2, length, below=32)
    check, *arguments = {
        "rotary_embedding": (target.check_rotary, q, k, table, positions),
        "append_kv": (target.check_append, k, None, cache, slots, table, positions),
        "mla_rope": (target.check_mla, q, k, target.guarded([2, length, 8]), table, positions),
    }[op]
    check(*arguments, layout="bhsd")
    before = Snapshot(*arguments)
    with pytest.raises(ValueError, match="layout"):
        getattr(rd, op)(*arguments, inplace=True, backend=target.backend)
    before.assert_unchanged()


def test_a_transposed_view_is_refused_after_a_dense_tensor_of_its_shape_ran(target):
    q, table, positions = target.guarded([2, 4, 4, 16]), target.table(16), target.positions(2, 4)
    target.check_rotary(q, None, table, positions)
    with pytest.raises(ValueError, match="strides of a transposed view"):
        rd.rotary_embedding(q.transpose(1, 2), None, table, positions, backend=target.backend)


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize("batch", [2, 3])
def test_an_axial_table_refuses_positions_that_could_be_axes_or_sequences(target, stored, batch):
    q, positions = target.guarded([batch, 5, 2, 16]), target.positions(batch, 5)
    table = rd.RopeTable.axial([8, 8] if batch == 2 else [4, 6, 6], 64, stored=stored, device=target.device)
    with pytest.raises(ValueError, match=r"could be \[axes, sequence\].*positions\[:, None\]"):
        rd.rotary_embedding(q, None, table, positions, backend=target.backend)
    for clear in (positions[:, None], positions[:1], positions[:1].expand(batch, -1)):
        target.check_rotary(q, None, table, clear)


def test_mrope_takes_the_positions_of_three_texts(target):
    table = target.table(12, axes=[0, 0, 1, 1, 2, 2])
    target.check_rotary(target.guarded([3, 5, 2, 16]), None, table, target.positions(3, 5))


DOUBLINGS = {"half": lambda plane: plane.repeat(1, 2), "interleaved": lambda plane: plane.repeat_interleave(2, 1)}


@pytest.mark.parametrize("style", DOUBLINGS)
def test_doubled_columns_are_refused(target, style, monkeypatch):
    monkeypatch.setattr(doubled, "_passed", set())
    q, table = target.guarded([20, 2, 32]), target.table(8)
    cos, sin = (DOUBLINGS[style](plane[:20]) for plane in (table.cos, table.sin))
    options = {"layout": "thd", "style": style, "backend": target.backend}
    for count in (1, 2):  # too few tokens turn to tell, and that must not settle it
        rd.apply_cos_sin(q[:count], None, cos[:count], sin[:count], **options)
    before = Snapshot(q)
    with pytest.raises(ValueError, match=r"each angle twice.*rotary_dim=16"):
        rd.apply_cos_sin(q, None, cos, sin, inplace=True, **options)
    with pytest.raises(ValueError, match="each angle twice"):
        rd.apply_cos_sin(q.clone().requires_grad_(), None, cos, sin, **options)
    with pytest.raises(ValueError, match="each angle twice"):
        rd.RopeTable(cos, sin, style=style)
    before.assert_unchanged()

    target.check_cos_sin(q, None, cos, sin, "thd", style=style, rotary_dim=16)
    assert rd.RopeTable(cos, sin, rotary_dim=16).rotary_dim == rd.RopeTable(cos, sin, axes=[0, 1] * 4).rotary_dim == 16
    with pytest.raises(ValueError, match="rotary_dim must be twice the 8 columns"):
        rd.apply_cos_sin(q, None, cos, sin, rotary_dim=8, **options)


def test_columns_are_read_once_for_each_kind_of_call(target, monkeypatch):
    monkeypatch.setattr(doubled, "_passed", set())
    reads, measure = [], doubled._measure
    monkeypatch.setattr(doubled, "_measure", lambda *planes: reads.append(planes) or measure(*planes))
    table = target.table(24)
    for count in (5, 5, 9, 40):
        target.check_cos_sin(target.guarded([count, 3, 24]), None, table.cos[:count], table.sin[:count], "thd")
    assert len(reads) == 1


def test_a_table_rotates_the_end_of_a_head_where_its_model_does(target):
    config = {"model_type": "deepseek_v3", "qk_rope_head_dim": 16, "qk_nope_head_dim": 32}
    table = rd.RopeTable.from_config(config, max_positions=64, device=target.device)
    k, positions, slots = target.guarded([3, 2, 48]), target.positions(3, below=32), target.tensor([2, 0, 1])
    expected, _ = target.check_rotary(k, None, table, positions, rotary_offset=32)
    turned, plain = (rd.KVCache(target.guarded([3, 2, 48]), None) for _ in range(2))
    with rd.use_backend(target.backend):
        rd.append_kv(k, None, plain, slots)
        results = [
            rd.rotary_embedding(k, None, table, positions)[0],
            rd.append_kv(k, None, turned, slots, table, positions)[1],
            plain.gather(slots, table=table, positions=positions)[0],
        ]
        rd.move_tokens(turned, slots, table=table, shift=3)
    for result in results:
        torch.testing.assert_close(result.cpu(), expected.cpu())
    assert torch.equal(turned.k[slots][..., :32].cpu(), k[..., :32].cpu())
