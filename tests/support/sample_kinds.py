"""Kinds of job that between them reach every part of the device source, for the tests that only compile it."""

import contextlib
from unittest import mock

import torch

import rope_dispatch as rd
from rope_dispatch._base.options import PagedSlots
from rope_dispatch.backends._abi.describe import kind_of
from rope_dispatch.backends._gpu.tiling import tilings_for
from rope_dispatch.backends.pytorch import backend

from .tables import rotate_by_channel


@contextlib.contextmanager
def recorded_tilings():
    """Gives a list that has, after the block, the tilings of each job that ran in it."""
    tilings = []
    with mock.patch.object(backend, "run", wraps=backend.run) as run, rd.use_backend("torch"):
        yield tilings
    tilings += [tilings_for(kind_of(call.args[0])) for call in run.call_args_list]


def sample_tilings():
    """The tilings of a serving step, of a norm and of MLA in both directions, of an in-place reordering,
    of the other kinds of norm and of angles, of a page table, of storing and shifting with scales, and of both kinds of
    Hadamard transform."""
    q, k, v, k_pe, weight = (torch.ones(shape).bfloat16() for shape in [(2, 4, 128)] * 3 + [(2, 64), (128,)])
    table, indices = rd.RopeTable.build(64, 2, style="interleaved_to_half"), torch.arange(2)
    with_axes = rd.RopeTable(table.cos, table.sin, style="interleaved", axes=[0, 1] * 16)
    cache = rd.KVCache(*torch.zeros(2, 2, 4, 128, dtype=torch.float8_e4m3fn), k_scale=torch.ones(4))
    wide = rd.HeadNorm(None, across_heads=True)
    with recorded_tilings() as tilings:
        rd.append_kv(k, v, cache, indices, with_axes, indices.repeat(2, 1), q=q, k_norm=rd.HeadNorm(weight))
        rd.rotary_embedding(q.half(), None, table, indices, inplace=True)
        inputs = [it.requires_grad_() for it in (q, k, k_pe)]
        normed, _ = rd.rotary_embedding(q, None, table, indices, q_norm=rd.HeadNorm(weight))
        outputs = [normed, *rd.mla_rope(*inputs, table, indices)]
        torch.autograd.backward(outputs, [torch.ones_like(it) for it in outputs])
        computed = rd.RopeTable.axial([32, 32], 2, stored=False)
        layer_norm = rd.HeadNorm(weight, bias=weight.repeat(4), centered=True, across_heads=True)
        norms = {"q_norm": layer_norm, "k_norm": rd.HeadNorm(None, after_rotation=True)}
        outputs = rd.rotary_embedding(q, k, computed, torch.ones(2, 2), **norms)
        torch.autograd.backward(outputs, [torch.ones_like(it) for it in outputs])
        rotate_by_channel(q[None], None, *v[:, :2], norms=(wide, None))[0].sum().backward()
        rd.append_kv(
            v, v, rd.KVCache(v.clone(), v.clone()), PagedSlots(indices, indices.int() * 0, indices.int(), indices)
        )
        rd.append_mla(k_pe.detach(), k_pe.detach(), None, None, table, indices, q=v, q_nope=v, q_norm=wide)
        store_and_shift(q.detach(), k.detach(), table, indices)
        rd.move_tokens(cache, indices, table=table, shift=-1)
        quantised = {"q_out": v.to(torch.int8), "q_scale": rd.DynamicScales(torch.ones(2, 4, 1))}
        spread = table.with_hadamard(128)
        rd.rotary_embedding(v, None, spread, indices, q_factor=torch.ones(2), **quantised)
        rd.move_tokens(cache, indices, table=spread, shift=-1, rotary_offset=64)
        rd.rotary_embedding(q, None, spread, indices, inverse=True, q_norm=wide)[0].backward(v)
    return tilings


def store_and_shift(q, k, table, indices):
    """Two jobs, on 5-D NVFP4 keys and int8 values with e8m0 scales, with q in fp8."""

    def zeros(dtype, *shape):
        return torch.zeros(2, 4, *shape, dtype=torch.uint8).view(dtype)

    k_scale = rd.DynamicScales(zeros(torch.float8_e4m3fn, 1, 8), global_scale=torch.ones(1))
    tensors = zeros(torch.float4_e2m1fn_x2, 4, 1, 16), zeros(torch.int8, 1, 128)
    cache = rd.KVCache(
        *tensors, layout="hnd", k_scale=k_scale, v_scale=rd.DynamicScales(zeros(torch.float8_e8m0fnu, 1, 1))
    )
    rd.append_kv(k, k, cache, indices, table, indices, q=q, q_out=q.to(torch.float8_e5m2), q_scale=torch.ones(2))
    rd.move_tokens(cache, indices, table=table, shift=-1)
