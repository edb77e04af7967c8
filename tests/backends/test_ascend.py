"""Which vendor op serves what, on each chip and torch_npu release. Every result is held to the oracle."""

import textwrap

import pytest

from ..support.processes import run_forked

pytestmark = [pytest.mark.slow, pytest.mark.npu_model]
PRELUDE = """
import dataclasses, itertools, pytest, torch, rope_dispatch as rd
from unittest import mock
from rope_dispatch.backends.ascend import AscendBackend
from tests.support import npu
from tests.support.harness import Target
from tests.support.npu import device, vendor_ops
from tests.support.npu.vendor_ops import CURRENT, NNAL, RELEASE_2_9

target = Target("ascend", "npu", defers_faults=True)

def served_by(check, *arguments, **options):
    rd.available_backends("npu")  # start-up calls the ops too
    vendor_ops.calls.clear()
    check(*arguments, **options)
    return set(vendor_ops.calls)

def rotation(table, dtype=torch.bfloat16, heads=4, **options):
    q, k = (target.guarded([5, count, 1024], dtype) for count in (heads, 3))
    return served_by(target.check_rotary, q, k, table, target.tensor([3, -1, 0, 63, 9]), **options)

def store(dtype=torch.bfloat16, width=32, layout="nhd", table=None):
    k, v = target.guarded([4, 2, width], dtype), target.guarded([4, 2, 16], dtype)
    cache = rd.KVCache(*(target.guarded([3, 2, 2, it], dtype) for it in (width, 16)), layout=layout)
    rotating = () if table is None else (table, target.positions(4))
    return served_by(target.check_append, k, v, cache, target.tensor([5, -7, 0, 2]), *rotating)

APPLY, PAIR = {"npu_apply_rotary_pos_emb"}, {"npu_scatter_pa_kv_cache"}

def mla(dtype=torch.bfloat16, page_size=16, weight_dtype=None, style="interleaved_to_half", joined=False, **options):
    latent, k_pe = target.guarded([5, 576], dtype).split([512, 64], dim=1)
    parts = target.guarded([2, page_size, 576], dtype).split([512, 64], dim=2)
    cache = rd.MLACache(*(part if joined else part.contiguous() for part in parts))
    options |= {"q": target.guarded([5, 4, 192], dtype), "latent_norm": target.norm(512, weight_dtype or dtype)}
    indices = target.tensor([5, -3, 0, 2, 7]), target.table(64, style=style), target.tensor([3, 8, -1, 63, 9])
    return served_by(target.check_append_mla, latent, k_pe, cache, *indices, **options)

def int8_store(dtype=torch.float16, **options):
    k = target.guarded([6, 2, 32], dtype)
    k[0], k[1, 0, 3], k[2, 1, 0], k[3] = 0, torch.nan, -torch.inf, 1e-3 * k[3]
    scales = {name: rd.DynamicScales(target.guarded([3, 4, 2, 2]), **options) for name in ("k_scale", "v_scale")}
    cache = rd.KVCache(*(target.guarded([3, 4, 2, 32], torch.int8) for _ in "kv"), **scales)
    return served_by(target.check_append, k, k, cache, target.tensor([5, 1, 0, 2, -1, 11]))

def check_gradients(table, norm):
    "In fp32, against the reference's."
    found, q, upstream = [], target.guarded([5, 4, 1024]), target.guarded([5, 4, 1024])
    for backend in ("ascend", "torch"):
        leaves = [tensor.detach().float().requires_grad_() for tensor in (q, norm.weight) if tensor is not None]
        learned = dataclasses.replace(norm, weight=leaves[1]) if norm.weight is not None else norm
        result = rd.rotary_embedding(leaves[0], None, table, layout="thd", q_norm=learned, backend=backend)[0]
        found.append([gradient.cpu() for gradient in torch.autograd.grad(result, leaves, upstream)])
    torch.testing.assert_close(*found)

def reason(op, *arguments, **options):
    return rd.explain(op, *arguments, **options).rejected["ascend"]
"""


def run(program):
    run_forked(PRELUDE + textwrap.dedent(program))


@pytest.mark.parametrize("soc_version", [221, 253])
def test_a2_and_a3(soc_version):
    run(f"""
        npu.install({soc_version})
        assert rd.available_backends("npu") == ["ascend", "torch"]
        for style in ("half", "interleaved", "interleaved_to_half"):
            expected = {{"npu_mrope"}} if style == "interleaved" else APPLY
            assert rotation(target.table(128, style=style), inverse=True) == expected
            assert rotation(target.table(96, style=style), inverse=True) == {{"npu_mrope"}}
            assert rotation(target.table(48, style=style)) == {{"npu_rotary_mul"}}
        assert rotation(target.table(64, style="interleaved_to_half")) == {{"npu_interleave_rope"}}
        assert rotation(target.table(128), heads=72) == APPLY
        assert rotation(target.table(128), heads=73) == {{"npu_rotary_mul"}}
        assert rotation(target.table(256), heads=16) == {{"npu_mrope"}}
        assert rotation(target.table(256), heads=17) == {{"npu_rotary_mul"}}
        assert rotation(target.table(48), torch.float16) == {{"npu_rotary_mul"}}
        assert rotation(target.table(48), torch.float32) == {{"npu_mrope"}}
        assert rotation(rd.RopeTable.from_cos_sin_cache(target.guarded([64, 64], torch.bfloat16))) == APPLY
        assert rotation(rd.RopeTable.from_cos_sin_cache(3 * target.guarded([64, 48]))) == {{"npu_rotary_mul"}}
        assert rotation(target.table(900)) == rotation(target.table(48), heads=1000) == set()

        assert store(table=target.table(32)) == {{"npu_mrope", "npu_scatter_pa_kv_cache"}}
        assert store(torch.float32) == store(layout="hnd") == set()
        q, kv, k_pe = (target.guarded(shape, torch.float16) for shape in ([3, 4, 192], [3, 2, 256], [3, 64]))
        assert served_by(target.check_mla, q, kv, k_pe, target.table(64), layout="thd") == APPLY

        k, slots = target.guarded([1, 2, 8]), target.tensor([0])
        assert "float32 only on A5" in reason(rd.append_kv, k, k, rd.KVCache(*target.guarded([2, 4, 2, 8])), slots)
    """)


def test_the_fused_options_go_through_the_vendors_ops():
    run("""
        npu.install()
        both, table = {"npu_mrope", "npu_scatter_pa_kv_cache"}, target.table(32, axes=[0, 1, 2, 1] * 4)
        k, slots = target.guarded([4, 2, 32], torch.bfloat16), target.tensor([5, -1, 0, 2])
        positions = target.positions(3, 4)
        cache = rd.KVCache(*target.guarded([2, 2, 3, 2, 32], torch.float8_e4m3fn), k_scale=target.scale(2))
        assert served_by(target.check_append, k, k, cache, slots, table, positions, k_norm=target.norm(32)) == {
            *both, "npu_rms_norm"
        }

        latent, k_pe = target.guarded([4, 64], torch.bfloat16), k[:, 0]
        split = rd.MLACache(*(target.guarded([3, 2, width], torch.bfloat16) for width in (64, 32)))
        joined = rd.MLACache(*target.guarded([3, 2, 96], torch.bfloat16).split([64, 32], dim=2))
        assert served_by(target.check_append_mla, latent, k_pe, split, slots, table, positions) == both
        assert served_by(target.check_append_mla, latent, k_pe, joined, slots) == {"_npu_reshape_and_cache_siso"}
    """)


@pytest.mark.parametrize("soc_version", [221, 260, 202])
def test_the_op_that_overwrites_its_inputs_gets_only_what_it_may(soc_version):
    run(f"""
        npu.install({soc_version})
        table, positions, slots = target.table(64), target.tensor([3, -1, 0, 63]), target.tensor([5, -1, 0, 2])
        for tokens, inplace, is_fused, is_normed in itertools.product((1, 4), *[(False, True)] * 3):
            heads = target.guarded([tokens, 8, 64], torch.float16).split([4, 2, 2], dim=1)
            q, k, v = heads if is_fused else [part.contiguous() for part in heads]
            cache = rd.KVCache(*target.guarded([2, 3, 4, 2, 64], torch.float16))
            options = {{"inplace": inplace, "q_norm": target.norm(64, torch.float16) if is_normed else None}}
            assert served_by(target.check_rotary, q, k, table, positions[:tokens], **options) >= APPLY
            for return_k in (True, False):
                arguments = k, v, cache, slots[:tokens], table, positions[:tokens], q
                assert served_by(target.check_append, *arguments, return_k=return_k, **options) >= APPLY
    """)


@pytest.mark.parametrize("soc_version", [221, 260, 202])
def test_norms(soc_version):
    run(f"""
        npu.install({soc_version})
        table, weight = target.table(128), target.guarded([1024], torch.float16)
        for norm in (
            rd.HeadNorm(weight),
            rd.HeadNorm(weight.float(), weight_offset=1.0),
            rd.HeadNorm(None, after_rotation=True),
            rd.HeadNorm(weight, across_heads=True),
            rd.HeadNorm(target.guarded([4 * 1024]), across_heads=True),
        ):
            assert rotation(table, torch.float16, q_norm=norm) == APPLY | {{"npu_rms_norm"}}
            assert "npu_rms_norm_backward" in served_by(check_gradients, table, norm)
        for norm, is_fused in (
            (rd.HeadNorm(weight, centered=True, bias=weight), True),
            (rd.HeadNorm(None, centered=True, bias=target.guarded([4, 1024]), across_heads=True), True),
            (rd.HeadNorm(weight, bias=weight), False),
            (rd.HeadNorm(target.guarded([4, 1024])), False),
        ):
            with mock.patch.object(torch, "layer_norm", wraps=torch.layer_norm) as layer_norm:
                assert rotation(table, torch.float16, q_norm=norm) == APPLY
            assert layer_norm.called == is_fused
    """)


@pytest.mark.parametrize("soc_version", [221, 202, 101])
def test_a_bad_index_shows_as_nan_though_the_chip_may_saturate(soc_version):
    run(f"""
        npu.install({soc_version})
        q, k, v = target.guarded([3, 8, 128], torch.float16).split([4, 2, 2], dim=1)
        cache, table = rd.KVCache(*target.guarded([2, 2, 4, 2, 128], torch.float16)), target.table(128)
        for heads in (q, q.clone()):
            indices = target.tensor([0, 8, 1]), table, target.tensor([64, 1, 2])
            assert served_by(target.check_append, k, v, cache, *indices, heads, inplace=True)
            with pytest.raises(IndexError, match="position.*slot"):
                rd.check_indices()
    """)


@pytest.mark.parametrize("soc_version", [221, 202])
def test_angles_that_lie_as_complex_numbers_are_multiplied_as_such(soc_version):
    run(f"""
        npu.install({soc_version})

        def is_complex_product(check, *arguments, **options):
            with mock.patch.object(torch, "view_as_complex", wraps=torch.view_as_complex) as as_complex:
                check(*arguments, **options)
            return as_complex.called

        def rotate(cos, sin, dtype=torch.float16, style="interleaved", **options):
            q, k = (target.guarded([2, heads, 5, 48], dtype) for heads in (4, 1))
            return is_complex_product(target.check_cos_sin, q, k, cos, sin, "bhsd", style=style, **options)

        def parts(*shape, **options):
            return target.guarded([*shape, 2], **options).unbind(-1)

        for shape, dtype in itertools.product([(2, 5, 16), (5, 24)], (torch.float16, torch.float32)):
            assert rotate(*parts(*shape), dtype)
            with mock.patch.object(AscendBackend, "_compute", side_effect=AssertionError("no tape ran")):
                rotate(*parts(*shape), dtype)
        assert rotate(*parts(5, 16), rotary_offset=7, inplace=True, q_norm=target.norm(48, torch.float16))
        assert not rotate(*parts(5, 16)[::-1])
        assert not rotate(parts(5, 16)[0], parts(5, 16)[1])
        assert not rotate(*parts(5, 16, misalign=1))
        assert not rotate(*parts(5, 16, dtype=torch.float16))
        assert not rotate(*parts(5, 16), style="half")

        k, table = target.guarded([3, 2, 32], torch.float16), rd.RopeTable(*parts(64, 16), style="interleaved")
        assert not is_complex_product(target.check_rotary, k, None, table, target.positions(3))
        assert not is_complex_product(target.check_rotary, k, None, table, 7, layout="thd", inverse=True)
        assert is_complex_product(target.check_rotary, k, None, table, 7, layout="thd")
    """)


def test_the_one_op_for_mla():
    run("""
        npu.install()
        fused, apart = {"npu_kv_rmsnorm_rope_cache", "npu_interleave_rope"}, {"npu_rms_norm", "npu_interleave_rope"}
        assert mla() == mla(torch.float16, inplace=True) == mla(return_k=False) == fused
        assert mla(page_size=8) == mla(weight_dtype=torch.float32) == apart | PAIR
        assert mla(joined=True) == apart | {"_npu_reshape_and_cache_siso"}
        assert mla(style="half") == {"npu_rms_norm"} | APPLY | PAIR
    """)


def test_without_an_op_for_the_cache_the_rotation_is_still_fused():
    run("""
        npu.install(ops=[schema for schema in CURRENT if schema not in NNAL])
        assert mla(joined=True) == {"npu_rms_norm", "npu_interleave_rope"}
        assert store(layout="hnd", table=target.table(32)) == {"npu_mrope"}
        assert device.copied_whole == []
    """)


def test_dynamic_int8_scales_keep_our_rules_for_zeros_nan_infinity_and_min_scale():
    run("""
        npu.install()
        assert int8_store() == int8_store(torch.bfloat16, min_scale=1e-3) == {"npu_dynamic_quant"} | PAIR
        assert int8_store(power_of_two=True) == int8_store(torch.float32) == PAIR
    """)


def test_a_tape_follows_new_tensors_and_moves_the_versions_that_the_ops_do_not():
    run("""
        npu.install()
        table = target.table(64)

        def in_place():
            q, k = target.guarded([1, 6, 64], torch.float16).split([4, 2], dim=1)
            version = q._version
            rd.rotary_embedding(q, k, table, target.tensor([3]), inplace=True)
            assert q._version > version
            return served_by(target.check_rotary, q, k, table, target.tensor([5]), inplace=True)

        for step in (in_place, mla, int8_store, lambda: store(table=target.table(32))):
            step()
            expected = step()
            with mock.patch.object(AscendBackend, "_compute", side_effect=AssertionError("no tape ran")):
                assert step() == expected != set()
    """)


def test_a_change_to_the_table_is_seen_though_its_version_stays():
    run("""
        npu.install()
        for table in (target.table(128), target.table(96), target.table(48)):
            rotation(table)
            table.sin.data.neg_()
            rotation(table)
    """)


def test_a_tiled_tensor_is_never_handed_to_an_op_that_writes_it():
    run("""
        npu.install()
        k, slots, table = target.guarded([1, 2, 64], torch.float16), target.tensor([0]), target.table(64)
        cache = rd.KVCache(*(target.guarded([2, 16, 2, 64], torch.float16) for _ in "kv"))
        for _ in range(3):  # its tape must look too
            rd.append_kv(k, k, cache, slots)
        vendor_ops.tiled.update(tensor.untyped_storage().data_ptr() for tensor in (cache.v, k))
        assert served_by(rd.append_kv, k, k, cache, slots) == set()
        assert "untiled" in reason(rd.rotary_embedding, k, None, table, slots, inplace=True)
    """)


def test_a_strided_cache_is_never_copied():
    run("""
        npu.install()
        k, slots, table = target.guarded([4, 2, 32], torch.bfloat16), target.tensor([5, -1, 0, 2]), target.table(16)
        for cache in (
            rd.KVCache(*target.guarded([3, 2, 2, 2, 32], torch.bfloat16).unbind(1), layout="nhd"),  # FlashInfer's
            rd.KVCache(*target.guarded([2, 3, 2, 2, 32], torch.float8_e4m3fn), layout="hnd"),
            rd.KVCache(*target.guarded([3, 2, 2, 32, 2]).unbind(4), layout="nhd"),
        ):
            target.check_append(k, k, cache, slots, table, target.positions(4))
        assert device.copied_whole == []
        cache.k[slots[:2] // 4] = cache.k[:2].clone()
        assert device.copied_whole == [cache.k.numel()], "the model of the device sees no copy"
    """)


def test_a5():
    run("""
        npu.install(260)
        assert rotation(target.table(128), heads=200) == rotation(target.table(48, style="interleaved")) == APPLY
        assert store(torch.float32) == PAIR
        assert mla(joined=True) == {"npu_rms_norm", "npu_scatter_pa_cache"} | APPLY
        k, keys = target.guarded([2, 1, 24]), rd.KVCache(target.guarded([4, 1, 24]), None)
        assert served_by(target.check_append, k, None, keys, target.tensor([3, -1])) == {"npu_scatter_pa_cache"}
    """)


def test_the_310p():
    run("""
        npu.install(202)
        assert rotation(target.table(128), torch.float16) == rotation(target.table(64), torch.float32) == APPLY
        assert rotation(target.table(128), torch.float16, heads=200) == {"npu_rotary_mul"}
        assert rotation(target.table(128, style="interleaved"), torch.float16) == set()
        assert rotation(target.table(128)) == store(torch.float16) == set()
        assert int8_store() == {"npu_dynamic_quant"}
    """)


@pytest.mark.parametrize("soc_version", [101, 240])
def test_older_chips(soc_version):
    run(f"""
        npu.install({soc_version})
        assert rotation(target.table(128), torch.float16, q_norm=rd.HeadNorm(None)) == {{"npu_rotary_mul"}}
        assert rotation(target.table(128, style="interleaved"), torch.float16) == set()
        assert rotation(target.table(64), torch.float16) == rotation(target.table(128)) == store(torch.float16) == set()
    """)


@pytest.mark.parametrize(
    ("ops", "writers"), [("RELEASE_2_9 + NNAL", {"_npu_reshape_and_cache"}), ("RELEASE_2_9", set())]
)
def test_a_release_whose_scatter_writes_only_tiles(ops, writers):
    run(f"""
        npu.install(ops={ops})
        assert rotation(target.table(128, style="interleaved")) == rotation(target.table(64)) == {{"npu_mrope"}}
        assert store() == {writers!r}
        assert store(width=12) == set()
    """)


def test_the_private_rotation_op_never_gets_a_second_table():
    run("""
        npu.install(ops=NNAL)
        first, other = target.table(64), rd.RopeTable.build(64, 64, theta=5e5, device="npu")
        assert rotation(first, torch.float32) == set()
        assert rotation(first) == rotation(first, rotary_offset=3) == {"_npu_rotary_embedding"}
        assert rotation(rd.RopeTable(first.cos, first.sin, style="interleaved")) == {"_npu_rotary_embedding"}
        assert rotation(other) == rotation(first, torch.float16) == rotation(first, inverse=True) == set()
        first.sin.neg_()
        assert rotation(first) == set()
    """)


@pytest.mark.parametrize("width", [64, 32])
def test_the_private_rotation_op_is_left_to_a_library_that_used_it_first(width):
    run(f"""
        npu.install(ops=NNAL).first_table = torch.ones(64, {width}, dtype=torch.bfloat16)
        table = target.table(64)
        q = target.guarded([1, 1, 64], torch.bfloat16)
        assert "already holds another table" in reason(rd.rotary_embedding, q, None, table, layout="thd")
        assert rotation(table) == set()
    """)


def test_nothing_waits_for_the_device():
    run("""
        npu.install()
        k, cache = target.guarded([3, 2, 48], torch.float16), rd.KVCache(*target.guarded([2, 8, 2, 48], torch.float16))
        tables, indices = (target.table(32), target.table(48)), target.tensor([1, 99, 1])
        rd.available_backends("npu")  # start-up waits for its trial launch
        device.waits.clear()
        for backend in ("ascend", "torch"):
            for table in tables:
                rd.append_kv(k, k, cache, indices, table, indices, backend=backend)
        assert device.waits == []
        with pytest.raises(IndexError, match="position.*slot"):
            rd.check_indices()
    """)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("npu.install(); sys.modules['torch_npu'] = None", "torch_npu is not usable"),
        ("npu.install(999)", "version 999"),
        ("npu.install(); sys.modules['torch_npu'].npu_mrope = vendor_ops.without_kernel", "not in libopapi"),
    ],
)
def test_without_a_usable_torch_npu_auto_warns_and_uses_torch(damage, cause):
    run(f"""
        import sys
        {damage}
        with pytest.warns(RuntimeWarning, match={cause!r}):
            rd.rotary_embedding(target.guarded([1, 1, 32]), None, target.table(32), layout="thd")
        assert rd.available_backends("npu") == ["torch"]
    """)
