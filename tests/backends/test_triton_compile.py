"""The Triton kernel, compiled ahead of time for GPUs that this machine need not have."""

import re
from dataclasses import replace

import pytest
import torch

import rope_dispatch as rd
from rope_dispatch._base.options import PagedSlots
from rope_dispatch._dispatch import registry

pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget

from rope_dispatch.backends.triton.compiler import compile_kernel, variant
from rope_dispatch.backends.triton.tiling import describe

from ..support.covering import only_in_full
from ..support.processes import ROOT
from ..support.sample_kinds import store_and_shift
from ..support.tables import rotate_by_channel

GPUS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    **{name: GPUTarget("hip", name, 64) for name in ("gfx90a", "gfx942", "gfx950")},
}


@pytest.fixture
def jobs(monkeypatch, tmp_path):
    """The jobs of the calls that a test makes. None of them runs."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    jobs = []
    monkeypatch.setattr(registry.load_backend("torch"), "run", jobs.append)
    with rd.use_backend("torch"):
        yield jobs


@pytest.fixture
def launches(jobs):
    """Makes one call of each kind, and returns each one's tiling and arguments."""

    def make(
        dtype, style, width=128, layout="thd", tokens=(5,), first=0, capability=0, fp8_dtype=torch.float8_e4m3fnuz
    ):
        def heads(count, width):
            return torch.zeros(*tokens, count, width, dtype=dtype).transpose(1, 2 if layout == "bhsd" else 1)

        jobs.clear()
        table, indices = rd.RopeTable.build(width // 2, 2**12, style=style), torch.arange(2**13)[first:]
        indices = indices[: torch.Size(tokens).numel()].view(tokens) % 64
        q, k, v = heads(12, width).split([8, 2, 2], dim=layout.index("h"))
        cache = rd.KVCache(*torch.zeros(2, 4, 16, 2, width, dtype=dtype))
        rd.rotary_embedding(q, k, table, first, layout=layout, inplace=True)
        rd.apply_cos_sin(q, k, table.cos[indices].to(dtype), table.sin[indices].to(dtype), layout=layout, style=style)
        rd.append_kv(k, v, cache, indices.int(), table, indices, q=q, layout=layout)
        kv = heads(3, width).requires_grad_()
        outputs = rd.mla_rope(q, kv, heads(1, width // 2), table, indices, layout=layout)
        torch.autograd.grad(outputs[1:], kv, [torch.zeros_like(output) for output in outputs[1:]])
        norm, scale = rd.HeadNorm(torch.ones(width, dtype=dtype)), torch.ones(2)
        with_axes = rd.RopeTable(table.cos, table.sin, style=style, axes=[pair % 3 for pair in range(width // 4)])
        fp8 = rd.KVCache(*torch.zeros(2, 4, 16, 2, width, dtype=fp8_dtype), k_scale=scale)
        by_axis = indices.expand(3, *tokens)
        rd.append_kv(k, v, fp8, indices, with_axes, by_axis, q=q, layout=layout, q_norm=norm, k_norm=norm, inplace=True)
        rd.append_mla(
            heads(1, 2 * width),
            heads(1, width),
            rd.MLACache(torch.zeros(64, 2 * width, dtype=dtype), torch.zeros(64, width, dtype=dtype)),
            indices,
            layout=layout,
        )
        normed, _ = rd.rotary_embedding(kv, None, table, indices, layout=layout, q_norm=norm)
        torch.autograd.grad(normed, kv, torch.zeros_like(normed))
        angles = torch.zeros(2, 5, width, dtype=dtype)
        rotate_by_channel(torch.zeros(1, 5, 8, width, dtype=dtype), None, *angles, style, norms=(norm, None))
        assert len(jobs) == 10
        return [describe(job, torch.zeros(2, dtype=torch.int32), capability, interpreted=False) for job in jobs]

    return make


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("gpu", only_in_full(GPUS, but=["sm_90", "gfx90a", "gfx942", "gfx950"]))
@pytest.mark.parametrize(
    ("dtype", "style", "width"),
    [
        (torch.bfloat16, "half", 128),
        (torch.float16, "interleaved", 128),
        (torch.float32, "interleaved_to_half", 128),
        (torch.bfloat16, "interleaved", 12),
    ],
    ids=str,
)
def test_every_op_compiles_with_wide_accesses(launches, gpu, dtype, style, width):
    for tiling, arguments in launches(dtype, style, width, capability=GPUS[gpu].arch if gpu.startswith("sm") else 0):
        code = compile_kernel(tiling, arguments, GPUS[gpu]).asm
        assert tiling.aligned == (width == 128)
        if gpu.startswith("sm"):
            binary, text, wide = code["cubin"], code["ptx"], [r"ld\.global\.v4\.b32", r"st\.global\.v4\.b32"]
        else:
            binary, text, wide = code["hsaco"], code["amdgcn"], ["_load_dwordx4", "_store_dwordx4"]
        assert binary.startswith(b"\x7fELF")
        assert not tiling.aligned or all(re.search(access, text) for access in wide)
        assert ("griddepcontrol.wait" in text) == (gpu == "sm_90")


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 89, 90])
@pytest.mark.parametrize(
    ("fp8_dtype", "name", "width"), [(torch.float8_e4m3fn, "e4m3", 128), (torch.float8_e5m2, "e5m2", 12)], ids=str
)
@pytest.mark.ci
def test_fp8_is_rounded_by_the_chip_where_it_can_be(launches, capability, fp8_dtype, name, width):
    calls = launches(torch.bfloat16, "half", width, capability=capability, fp8_dtype=fp8_dtype)
    ((tiling, arguments),) = (call for call in calls if call[0].segments[-1].cache_format.is_quantized)
    ptx = compile_kernel(tiling, arguments, GPUTarget("cuda", capability, 32)).asm["ptx"]
    assert (f"cvt.rn.satfinite.{name}x2.f32" in ptx) == (capability >= 89)


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("gpu", only_in_full(["sm_90", "gfx942"], but=["gfx942"]))
def test_the_other_kinds_of_norm_and_of_angles_compile(jobs, gpu):
    q, k, v = (torch.zeros(3, 12, 64, dtype=torch.bfloat16) for _ in "qkv")
    weight, positions, computed = torch.ones(12, 64), torch.ones(2, 3), rd.RopeTable.axial([16, 32], 8, stored=False)
    layer_norm = rd.HeadNorm(weight[0], bias=weight, centered=True, across_heads=True)
    rd.append_mla(k[:, 0], v[:, 0, :48], None, None, computed, positions, q=q, q_nope=v, q_norm=rd.HeadNorm(None))
    rd.apply_cos_sin(q, k, v[..., :32], v[..., :32], layout="thd", k_norm=rd.HeadNorm(weight, after_rotation=True))
    inputs = q.requires_grad_(), k.requires_grad_()
    weight.requires_grad_()
    for q_norm, k_norm in ((layer_norm, rd.HeadNorm(None, after_rotation=True)), (rd.HeadNorm(weight), None)):
        outputs = rd.rotary_embedding(*inputs, computed, positions.long(), q_norm=q_norm, k_norm=k_norm)
        torch.autograd.grad(outputs, inputs, outputs)
    assert sum(job.is_norm_backward for job in jobs) == 2
    for job in jobs:
        tiling, arguments = describe(job, torch.zeros(2, dtype=torch.int32), 90 * (gpu == "sm_90"), interpreted=False)
        assert compile_kernel(tiling, arguments, GPUS[gpu]).kernel.startswith(b"\x7fELF")
        if tiling.summing_programs:
            assert compile_kernel(replace(tiling, adds_up=True), arguments, GPUS[gpu]).kernel.startswith(b"\x7fELF")


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("gpu", only_in_full(["sm_80", "sm_90", "gfx942"], but=["gfx942"]))
def test_the_cache_formats_and_a_page_table_compile(jobs, gpu):
    heads, table, indices = torch.zeros(2, 4, 128, dtype=torch.bfloat16), rd.RopeTable.build(64, 2), torch.arange(2)
    store_and_shift(heads, heads, table, indices)
    packed = rd.MLACache.from_packed(torch.zeros(2, 656, dtype=torch.uint8), "fp8_ds_mla")
    rd.append_mla(heads.flatten(1), None, rd.MLACache(packed.latent, None, scale=packed.scale), indices)
    packed.gather(indices, table=table, positions=indices)
    rd.move_tokens(packed, indices, indices)
    rd.append_kv(heads, heads, rd.KVCache(*torch.zeros(2, 2, 4, 128)), PagedSlots(*[indices.int() * 0] * 3, indices))
    for job in jobs:
        capability = GPUS[gpu].arch if gpu.startswith("sm") else 0
        tiling, arguments = describe(job, torch.zeros(2, dtype=torch.int32), capability, interpreted=False)
        assert compile_kernel(tiling, arguments, GPUS[gpu]).kernel.startswith(b"\x7fELF")


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("gpu", only_in_full(["sm_90", "gfx942"], but=["gfx942"]))
def test_hadamard_tables_factors_and_outputs_in_the_cache_formats_compile(jobs, gpu):
    """Two groups of 48 channels straddle the runs of the transform, and the end of the rotation."""
    q, k = torch.zeros(2, 2, 2, 96, dtype=torch.bfloat16)
    table, indices = rd.RopeTable.build(64, 2).with_hadamard(32), torch.arange(2)
    codes, scales = torch.zeros(2, 2, 96, dtype=torch.int8), rd.DynamicScales(torch.ones(2, 2, 2))
    options = {"q_norm": rd.HeadNorm(torch.ones(96)), "q_factor": torch.ones(2)}
    rd.rotary_embedding(q, k, table, indices, q_out=codes, q_scale=scales, **options)
    rd.move_tokens(
        rd.KVCache(codes, codes.clone(), k_scale=scales, v_scale=torch.ones(1)), indices, table=table, shift=1
    )
    for inverse in (False, True):
        rd.rotary_embedding(q.requires_grad_(), None, table, indices, inverse=inverse, **options)[0].sum().backward()
    assert sum(job.is_norm_backward for job in jobs) == 2
    for job in jobs:
        capability = GPUS[gpu].arch if gpu.startswith("sm") else 0
        tiling, arguments = describe(job, torch.zeros(2, dtype=torch.int32), capability, interpreted=False)
        assert compile_kernel(tiling, arguments, GPUS[gpu]).kernel.startswith(b"\x7fELF")


@pytest.mark.slow
def test_whole_heads_keep_the_layout_of_their_loads(jobs):
    """A change of layout goes through shared memory, and can make a kernel several times slower."""
    q, k = torch.zeros(2, 2, 8, 128, dtype=torch.bfloat16)
    table, indices, norm = rd.RopeTable.build(128, 2), torch.arange(2), rd.HeadNorm(q[0, 0])
    outputs = {"q_out": q.to(torch.float8_e4m3fn), "q_scale": rd.DynamicScales(torch.ones(2, 8, 1))}
    rd.rotary_embedding(q, None, table.with_hadamard(128), indices, q_norm=norm, **outputs)
    codes, by_32 = k.to(torch.float8_e4m3fn), rd.DynamicScales(torch.ones(2, 8, 4).to(torch.float8_e8m0fnu))
    for scale, own_table in ((None, table), (by_32, table), (None, rd.RopeTable.build(64, 2))):
        rd.move_tokens(rd.KVCache(codes, None, k_scale=scale), indices, table=own_table, shift=1)
    described = [describe(job, torch.zeros(2, dtype=torch.int32), 90, interpreted=False) for job in jobs]
    assert [compile_kernel(*call, GPUS["sm_90"]).metadata.shared for call in described] == [0] * 4


@pytest.mark.slow
def test_a_norm_beside_a_single_pair_compiles(jobs):
    q, k, v = torch.zeros(2, 3, 12, 6, dtype=torch.bfloat16).split(4, dim=2)
    cache, indices = (
        rd.KVCache(*torch.zeros(2, 4, 4, 4, 6, dtype=torch.bfloat16), layout="nhd"),
        torch.arange(6).view(2, 3).int(),
    )
    options = {"k_norm": rd.HeadNorm(torch.ones(6)), "rotary_offset": 2, "layout": "bshd"}
    rd.append_kv(k, v, cache, indices, rd.RopeTable.build(2, 8), indices, q=q, **options)
    tiling, arguments = describe(*jobs, torch.zeros(2, dtype=torch.int32), 90, interpreted=False)
    assert compile_kernel(tiling, arguments, GPUS["sm_90"]).asm["cubin"].startswith(b"\x7fELF")


@pytest.mark.parametrize("width", [128, 12])
@pytest.mark.parametrize("layout", ["thd", "bshd", "bhsd"])
def test_token_counts_and_positions_need_no_new_kernel(launches, layout, width):
    variants = set()
    for batch, sequence in [(1, 1), (1, 2), (2, 1), (3, 7), (2, 16), (1, 1025)]:
        tokens = (batch * sequence,) if layout == "thd" else (batch, sequence)
        calls = launches(torch.bfloat16, "half", width, layout, tokens, first=sequence % 17)
        variants.add(tuple(variant(*call) for call in calls))
    assert len(variants) == 1


@pytest.mark.slow
def test_a_damaged_file_in_the_cache_is_compiled_again(launches, tmp_path):
    tiling, arguments = launches(torch.bfloat16, "half", capability=90)[0]
    whole = compile_kernel(tiling, arguments, GPUS["sm_90"]).asm["cubin"]
    (cached,) = tmp_path.glob("*/*.cubin")
    cached.write_bytes(whole[: len(whole) // 2])
    assert compile_kernel(tiling, arguments, GPUS["sm_90"]).asm["cubin"] == whole


def test_tritons_private_names_are_in_one_module():
    private = re.compile(r"triton\.(compile|runtime|knobs|backends|JITFunction)|packed_metadata")
    sources = (ROOT / "backends").rglob("*.py")
    assert [path.name for path in sources if private.search(path.read_text(encoding="utf-8"))] == ["internals.py"]
