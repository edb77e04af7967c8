"""On the CPU, the `torch` backend takes a long call in blocks of tokens."""

import random
import sys

import pytest
import torch

import rope_dispatch as rd
from rope_dispatch.backends.pytorch import blocks

from ..conformance import test_gradients as gradients
from ..conformance.test_generated import Caller, Format, Model, NormKind
from ..conformance.test_norm import check_gradients, learned_norm
from ..support.harness import LAYOUTS, shape_in
from ..support.processes import run_python

on_the_cpu = pytest.mark.targets("torch-cpu")
every_layout = pytest.mark.parametrize("layout", LAYOUTS)


@pytest.fixture(params=[100, 1000])
def small_blocks(request, monkeypatch):
    monkeypatch.setattr(blocks, "_BLOCK_ELEMENTS", request.param)


@on_the_cpu
@pytest.mark.parametrize("tokens", [(2, 700), (500, 3)], ids=str)
@pytest.mark.parametrize("shared", [False, True])
def test_more_tokens_than_one_block(target, tokens, shared):
    q, positions = target.guarded([*tokens, 8, 128]), target.positions(*tokens[shared:], below=64)
    target.check_rotary(q, None, target.table(64), positions, inplace=True, q_norm=target.norm(128))


@on_the_cpu
@every_layout
@pytest.mark.parametrize("op", ["append_kv", "rotary_embedding", "append_mla", "mla_rope", "apply_cos_sin"])
def test_every_op(target, small_blocks, op, layout):
    dtypes = torch.float32, (Format(torch.float8_e4m3fn, "one"), Format(torch.int8, torch.float32)), torch.int64
    for seed in range(6):
        options = (2, 1), 8, 8, 0, 8, seed % 2 == 0, False, *dtypes, (0, 1) * 4 if seed % 3 else None
        angles, q_norm = ["stored", "computed", "float"][seed // 2], NormKind(torch.float32, across_heads=seed > 3)
        extras = frozenset([[], ["q_out", "q_nope"], ["q_factor"]][seed % 3])
        outputs, hadamard = (dtypes[1][1] if seed in (2, 3) else None,) * 2, 8 if seed in (2, 4) else 1
        stages = angles, (q_norm, None, None), extras, outputs, hadamard
        model = Model(op, layout, torch.bfloat16, "half", *options, *stages, 8)
        Caller(target, model, random.Random(seed)).check()


@on_the_cpu
@every_layout
def test_the_gradients_that_are_sums(target, small_blocks, layout):
    def leaf(heads, width):
        return target.guarded(shape_in(layout, 3, 7, heads, width)).requires_grad_()

    table, norm, q = target.table(16), learned_norm(target, 32), leaf(3, 32)
    outputs = rd.rotary_embedding(q, None, table, 5, layout=layout, q_norm=norm)[:1]
    check_gradients(target, outputs, [q], [norm], [torch.randn_like(q)], layout, table, 5)

    inputs = leaf(3, 24), leaf(2, 16), leaf(1, 16)
    outputs = rd.mla_rope(*inputs, table, 5, layout=layout)
    gradients.check_mla(target, outputs, inputs, gradients.like(target, outputs), layout, table, 5)


def _gathered(table, by_axis=False):
    def read(caches, slots, others):
        positions = others.view(4, -1).abs() % 64
        positions = torch.stack([positions, positions.flip(0)]) if by_axis else positions
        rotation = {} if table is None else {"table": table, "positions": positions}
        return caches[0].gather(slots.view(4, -1), **rotation), caches[1].gather(slots, dtype=torch.float32)

    return read


_STORED, _COMPUTED = (rd.RopeTable.build(16, 64, stored=stored) for stored in (True, False))
READS = {
    "gather": _gathered(None),
    "gather and rotate": _gathered(_STORED),
    "gather by axis": _gathered(rd.RopeTable.axial([8, 8], 64), by_axis=True),
    "move": rd.move_tokens,
    "move and shift": lambda *move: rd.move_tokens(*move, table=_COMPUTED, shift=-3),
    "shift": lambda caches, slots, _: rd.move_tokens(caches, slots.repeat(2), table=_STORED, shift=5),
    "shift each": lambda caches, slots, others: rd.move_tokens(caches, slots, table=_STORED, shift=others - 30),
}


@on_the_cpu
@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("elements", [64, 1500])
def test_reading_a_cache_in_blocks_gives_the_same_bits(target, monkeypatch, read, elements):
    def run():
        torch.manual_seed(0)
        k, scales = torch.randint(-127, 128, (3, 8, 8, 2, 32), dtype=torch.int8), torch.rand(3, 8, 8, 2, 2)
        v = torch.randn(3, 8, 8, 2, 16, dtype=torch.bfloat16)
        caches = [rd.KVCache(k[layer], v[layer], k_scale=rd.DynamicScales(scales[layer])) for layer in range(3)]
        slots, others = torch.randperm(64)[:44] - 2, torch.randperm(64)[:44] - 2  # they overlap, and some are padding
        with rd.use_backend(target.backend):
            return READS[read](caches, slots, others), k, v, scales

    at_once = run()
    monkeypatch.setattr(blocks, "_BLOCK_ELEMENTS", elements)
    torch.testing.assert_close(run(), at_once, atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak memory from /proc")
@pytest.mark.parametrize("backend", ["torch", pytest.param("cpu", marks=pytest.mark.full)])
@pytest.mark.ci
def test_scratch_memory_does_not_grow_with_the_tokens(backend):
    program = r"""
        import re

        def peak_mib():
            return int(re.search(r"VmHWM:\s+(\d+)", open("/proc/self/status").read())[1]) / 1024

        def scratch_mib(call, result_mib=0):
            with open("/proc/self/clear_refs", "w") as file:
                file.write("5")  # resets the peak
            before = peak_mib()
            call()
            print(peak_mib() - before - result_mib)

        tokens = 50_000
        q, k, v = (torch.ones(tokens, heads, 128, dtype=torch.bfloat16) for heads in (8, 2, 2))
        table, indices = rd.RopeTable.build(128, tokens), torch.arange(tokens)
        norm, cache = rd.HeadNorm(torch.ones(128)), rd.KVCache(torch.ones_like(k), torch.ones_like(v))
        latents = rd.MLACache(torch.ones_like(k[:, 0]), torch.ones_like(k[:, 0]))
        scratch_mib(lambda: rd.rotary_embedding(q, k, table, indices, inplace=True))
        scratch_mib(lambda: rd.append_kv(k, v, cache, indices, table, indices, q=q, q_norm=norm, inplace=True))
        scratch_mib(lambda: rd.append_mla(v[:, 0], k[:, 0], latents, indices, table, indices, q=q, inplace=True))
        codes = torch.ones_like(q, dtype=torch.int8)
        quantised = rd.KVCache(codes, None, k_scale=rd.DynamicScales(torch.ones(tokens, 8, 4)))
        scratch_mib(lambda: rd.append_kv(q, None, quantised, indices, table, indices, inplace=True))
        scratch_mib(lambda: quantised.gather(indices), result_mib=q.nbytes / 2**20)
        scratch_mib(lambda: quantised.gather(indices[None], table=table, positions=indices[None]), q.nbytes / 2**20)
        scratch_mib(lambda: rd.move_tokens(quantised, indices, table=table, shift=-1))
        scratch_mib(lambda: rd.move_tokens(quantised, indices, indices.flip(0)), result_mib=codes.nbytes / 2**20)
        output, _ = rd.rotary_embedding(q.requires_grad_(), None, table, indices, q_norm=norm)
        torch.autograd.grad(2 * q[:1], q, q[:1].detach())  # autograd's first use imports more of torch
        scratch_mib(lambda: torch.autograd.grad(output, q, q.detach()), result_mib=q.nbytes / 2**20)
    """
    scratch = list(map(float, run_python(program, {"ROPE_DISPATCH_BACKEND": backend}).stdout.split()))
    assert len(scratch) == 9
    assert max(scratch) < 59, f"{scratch} MiB beside a q of 98"
