"""The other kinds of norm, computed angles and given outputs, under torch.compile and torch.export."""

import pytest
import torch

import rope_dispatch as rd

from .helpers import compiled, on_cpu_and_gpu, outputs_and_gradients
from .test_export import TOKENS, forms, strict_in_full

pytestmark = on_cpu_and_gpu


class Training(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = rd.RopeTable.axial([8, 8], 64, stored=False)

    def forward(self, qk, weight, bias, positions):
        q_norm = rd.HeadNorm(weight, bias=bias, centered=True, across_heads=True)
        k_norm = rd.HeadNorm(None, after_rotation=True)
        q, k = rd.rotary_embedding(qk[:, :, :3], qk[:, :, 3:], self.table, positions, q_norm=q_norm, k_norm=k_norm)
        angles = positions[0, :, :, None, None] * torch.arange(12, device=q.device).view(3, 4)
        by_head = rd.HeadNorm(weight.view(3, 24))
        q, k = rd.apply_cos_sin(q, k, angles.cos(), angles.sin(), layout="bshd", k_norm=by_head)
        return rd.mla_rope(q, k, qk[:, :, 0, :16], self.table, 3, layout="bshd")


def training_arguments(target, tokens):
    *tensors, positions = (target.guarded(shape).clone() for shape in ([2, tokens, 6, 24], [72], [24], [2, 2, tokens]))
    return tensors, positions


@pytest.mark.ci
def test_one_graph_trains_at_every_token_count(target):
    model = Training().to(target.device)
    fast = compiled(model)
    for tokens in (5, 9, 33):
        arguments = training_arguments(target, tokens)
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            results = outputs_and_gradients(fast, *arguments)
        torch.testing.assert_close(results, outputs_and_gradients(model, *arguments), atol=1e-4, rtol=1e-5)


@strict_in_full
def test_an_exported_program_trains(target, strict):
    model, (tensors, positions) = Training().to(target.device), training_arguments(target, 5)
    shapes = [{1: TOKENS}, None, None, {2: TOKENS}]
    program = torch.export.export(model, (*tensors, positions), dynamic_shapes=shapes, strict=strict)
    inputs = training_arguments(target, 9)
    for module in forms(program):
        torch.testing.assert_close(outputs_and_gradients(module, *inputs), outputs_and_gradients(model, *inputs))


class Serving(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = rd.RopeTable.build(16, 2**30, stored=False)

    def forward(self, qkv, slots, out, kv_cache, mla_cache, norm):
        q, k, v = qkv.split([4, 2, 2], dim=1)
        rotation = self.table, slots * 100_000
        rd.rotary_embedding(k, v, *rotation, q_out=out[:, :2, :16], k_out=out[:, 2:, :16])
        q, no_k = rd.append_kv(k, v, kv_cache, slots, *rotation, q=q, v_norm=norm, return_k=False, q_out=out[..., 16:])
        assert no_k is None
        _, k = rd.append_kv(k, v, None, None, *rotation, k_norm=norm)
        options = {"q": q, "q_nope": qkv[:, 4:], "latent_norm": norm, "q_norm": rd.HeadNorm(None)}
        joined, k_pe = rd.append_mla(k[:, 0], v[:, 1], mla_cache, slots, *rotation, **options)
        return joined, rd.append_mla(k[:, 0], k_pe, None, None, q=q, q_nope=q, layout="thd", return_k=False)[0]


def served(target, module, tokens):
    """The results, and everything that was written."""
    torch.manual_seed(tokens)
    qkv, out = (target.guarded([tokens, *head]).clone() for head in ([8, 16], [4, 32]))
    parts = [target.guarded([16, *head]).clone() for head in ([2, 16], [2, 16], [16], [16])]
    norm = rd.HeadNorm(None, bias=target.guarded([16]).clone(), centered=True)
    return (
        module(qkv, target.slots(tokens, below=16), out, rd.KVCache(*parts[:2]), rd.MLACache(*parts[2:]), norm),
        out,
        parts,
    )


@pytest.mark.ci
def test_a_compiled_step_writes_its_outputs_and_caches(target):
    model = Serving().to(target.device)
    fast = compiled(model)
    for tokens in (5, 7):
        torch.testing.assert_close(served(target, fast, tokens), served(target, model, tokens), atol=0, rtol=0)


@strict_in_full
def test_an_exported_step_does_too(target, strict):
    model = Serving().to(target.device)
    program, _, _ = served(target, lambda *arguments: torch.export.export(model, arguments, strict=strict), 5)
    for module in forms(program):
        torch.testing.assert_close(served(target, module, 5), served(target, model, 5), atol=0, rtol=0)


@pytest.mark.parametrize(("has_gradient", "message"), [(False, "overlaps q"), (True, "cannot record a gradient")])
def test_compiled_code_refuses_an_output_as_eager_code_does(target, has_gradient, message):
    q, table = target.guarded([4, 2, 16]).clone().requires_grad_(has_gradient), target.table(16)

    def step(q):
        return rd.rotary_embedding(q, None, table, layout="thd", q_out=torch.empty_like(q) if has_gradient else q)

    with pytest.raises((ValueError, RuntimeError), match=message):
        torch.compile(step, backend="aot_eager")(q)
