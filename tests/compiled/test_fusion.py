"""Norms, fp8 caches, MLA caches and M-RoPE under torch.compile and torch.export."""

import pytest
import torch

import rope_dispatch as rd

from ..support.harness import whole_buffer
from .helpers import compiled, inductor_in_full, on_cpu_and_gpu, outputs_and_gradients
from .test_caches import written  # noqa: F401
from .test_export import TOKENS, forms, strict_in_full

pytestmark = on_cpu_and_gpu
AXES = [0, 1, 2, 1] * 2


class Normed(torch.nn.Module):
    def __init__(self, inplace=False):
        super().__init__()
        self.table, self.inplace = rd.RopeTable.build(16, 64, axes=AXES), inplace

    def forward(self, qkv, q_weight, k_weight, positions):
        fused = qkv * 2
        norms = {"q_norm": rd.HeadNorm(q_weight), "k_norm": rd.HeadNorm(k_weight, 0.1, 1)}
        q, k = rd.rotary_embedding(
            fused[:, :, :4], fused[:, :, 4:6], self.table, positions, inplace=self.inplace, **norms
        )
        _, k = rd.rotary_embedding(k, k * 2, self.table, layout="bshd", k_norm=norms["q_norm"])
        cos, sin = self.table.cos[positions[0]], self.table.sin[positions[0]]
        q, k = rd.apply_cos_sin(q, k, cos, sin, layout="bshd", **norms)
        return k, *rd.mla_rope(q, k, fused[:, :, 6, :16], self.table, positions)


def normed_arguments(target, tokens):
    tensors = [target.guarded(shape).clone() for shape in ([2, tokens, 7, 24], [24], [24])]
    return tensors, target.positions(3, 2, tokens)


@pytest.mark.parametrize("inplace", [False, pytest.param(True, marks=pytest.mark.full)])
def test_one_graph_trains_through_norms_at_every_token_count(target, inplace, request):
    model = Normed(inplace).to(target.device)
    fast = compiled(model, inductor_in_full(request))
    for tokens in (5, 9, 2, 33):
        arguments = normed_arguments(target, tokens)
        # Graphs are not counted, since a float such as eps can make the first trace start again.
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            results = outputs_and_gradients(fast, *arguments)
        torch.testing.assert_close(results, outputs_and_gradients(model, *arguments))


@pytest.mark.parametrize("learned", ["norm", pytest.param("table", marks=pytest.mark.full)])
def test_in_place_on_an_input_of_the_graph_that_the_backward_needs(target, learned):
    table = target.table(16, 5)

    def step(q, weight):
        if learned == "table":
            return rd.apply_cos_sin(q, None, table.cos * weight[:8], table.sin, layout="thd", inplace=True)[0] * 2
        return rd.rotary_embedding(q, None, table, layout="thd", q_norm=rd.HeadNorm(weight), inplace=True)[0] * 2

    fast, tensors = compiled(step), (target.guarded([5, 2, 16]), target.guarded([16]))
    results = [outputs_and_gradients(lambda q, w, it=it: [it(q * 1, w)], tensors) for it in (fast, step)]
    torch.testing.assert_close(*results)


@strict_in_full
def test_exported_norms_have_gradients_of_two_orders(target, strict):
    model, (tensors, positions) = Normed().to(target.device), normed_arguments(target, 5)
    shapes = [{1: TOKENS}, None, None, {2: TOKENS}]
    program = torch.export.export(model, (*tensors, positions), dynamic_shapes=shapes, strict=strict)
    inputs = normed_arguments(target, 9)

    def penalty(module):
        def function(qkv, *others):
            (gradient,) = torch.autograd.grad(module(qkv, *others)[0].sin().sum(), qkv, create_graph=True)
            return [gradient]

        return function

    for module in forms(program):
        torch.testing.assert_close(outputs_and_gradients(module, *inputs), outputs_and_gradients(model, *inputs))
    torch.testing.assert_close(*(outputs_and_gradients(penalty(it), *inputs) for it in (program.module(), model)))


class Serving(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = rd.RopeTable.build(16, 64, axes=AXES)

    def forward(self, qkv, slots, positions, kv_cache, mla_cache, norm):
        q, k, v = (qkv * 2).split([4, 2, 2], dim=1)
        q, k = rd.append_kv(k, v, kv_cache, slots, self.table, positions, q=q, q_norm=norm, k_norm=norm, inplace=True)
        _, k = rd.append_kv(k, v, kv_cache, slots, q=q, k_norm=norm)
        q, k_pe = rd.append_mla(k[:, 0], v[:, 1, :16], mla_cache, slots, self.table, positions, q=q, inplace=True)
        return q, k_pe * 1


def serving_state(target, separate=False):
    """The caches are fp8 views of one pool of bytes, unless `separate`."""
    torch.manual_seed(1)
    pool = torch.zeros(2, 4, 4, 2 * 32 + 48, dtype=torch.uint8, device=target.device).view(torch.float8_e4m3fn)
    parts = *pool[..., :64].unflatten(3, (2, 32)), pool[1, ..., 64:96], pool[1, ..., 96:]
    parts = [part.contiguous() for part in parts] if separate else parts
    kv_cache, mla_cache = rd.KVCache(*parts[:2], k_scale=target.scale(2)), rd.MLACache(*parts[2:], scale=target.scale())
    return parts, (kv_cache, mla_cache, rd.HeadNorm(target.guarded([32]).clone(), 1e-5))


def serving_inputs(target, tokens):
    return (
        target.guarded([tokens, 8, 32], torch.bfloat16).clone(),
        target.slots(tokens, below=16),
        target.positions(3, tokens),
    )


def assert_same_bytes(parts, twins):
    assert all(
        whole_buffer(a).any() and torch.equal(whole_buffer(a), whole_buffer(b))
        for a, b in zip(parts, twins, strict=True)
    )


@pytest.mark.parametrize("separate", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_compiled_step_writes_the_callers_fp8_caches(target, written, separate):  # noqa: F811
    (parts, state), (twins, twin_state) = (serving_state(target, separate) for _ in range(2))
    model = Serving().to(target.device)
    fast = compiled(model)
    for tokens in (5, 7, 11):
        inputs = serving_inputs(target, tokens)
        expected = model(*inputs, *twin_state)
        written.clear()
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            torch.testing.assert_close(fast(*inputs, *state), expected, atol=0, rtol=0)
        assert written == [part.data_ptr() for part in (*parts[:2], *parts)]
        assert_same_bytes(parts, twins)


@strict_in_full
@pytest.mark.ci
def test_caches_with_scales_and_norms_are_inputs_of_an_exported_step(target, strict):
    model = Serving().to(target.device)
    shapes = [{0: TOKENS}, {0: TOKENS}, {1: TOKENS}, [None] * 4, [None] * 3, [None] * 3]
    arguments = *serving_inputs(target, 5), *serving_state(target, separate=True)[1]
    for module in forms(torch.export.export(model, arguments, dynamic_shapes=shapes, strict=strict)):
        (parts, state), (twins, twin_state) = (serving_state(target, separate=True) for _ in range(2))
        inputs = serving_inputs(target, 9)
        torch.testing.assert_close(module(*inputs, *state), model(*inputs, *twin_state), atol=0, rtol=0)
        assert_same_bytes(parts, twins)
