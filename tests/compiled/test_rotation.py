"""The differentiable ops under torch.compile."""

import threading

import pytest
import torch
from torch.autograd import forward_ad

import rope_dispatch as rd

from ..support.covering import only_in_full
from ..support.harness import Snapshot
from .helpers import compiled, inductor_in_full, on_cpu_and_gpu, outputs_and_gradients

pytestmark = on_cpu_and_gpu


def every_op(table, inplace):
    def step(qkv, kv, positions):
        fused = (qkv * 2).transpose(1, 2)
        options = {"layout": "bhsd", "inplace": inplace}
        q, k = rd.rotary_embedding(fused[:, :4], fused[:, 4:6], table, positions, rotary_offset=8, **options)
        q, _ = rd.apply_cos_sin(q, None, table.cos[positions], table.sin[positions], style="interleaved", **options)
        return k * 1, *rd.mla_rope(q, kv.transpose(1, 2), fused[:, 6, :, :16], table, **options)

    return step


def step_arguments(target, tokens):
    return (target.guarded([2, tokens, 7, 32]), target.guarded([2, tokens, 3, 40])), target.positions(2, tokens)


@pytest.mark.parametrize("inplace", [pytest.param(False, marks=pytest.mark.full), True])
@pytest.mark.ci
def test_one_graph_serves_every_token_count_forward_and_backward(target, inplace):
    step = every_op(target.table(16, style="interleaved_to_half"), inplace)
    fast = compiled(step)
    for tokens in (5, 9, 2, 33):
        arguments = step_arguments(target, tokens)
        torch.testing.assert_close(outputs_and_gradients(fast, *arguments), outputs_and_gradients(step, *arguments))
    assert fast.graphs.frame_count == 1


@pytest.mark.targets("cpu-cpu", "torch-cpu", "torch-gpu", "triton-gpu", "cuda-gpu", "hip-gpu")
@pytest.mark.full
def test_reduce_overhead(target):
    step = every_op(target.table(16), inplace=True)
    fast = torch.compile(step, fullgraph=True, dynamic=True, mode="reduce-overhead")
    torch._dynamo.utils.counters.clear()
    with rd.use_backend(target.backend):
        for tokens in (5, 5, 5, 9, 9, 9, 5):
            arguments = step_arguments(target, tokens)
            torch.compiler.cudagraph_mark_step_begin()
            torch.testing.assert_close(outputs_and_gradients(fast, *arguments), outputs_and_gradients(step, *arguments))
    assert target.device == "cpu" or not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_mlas_backward_is_one_op_and_v_stays_a_view(target):
    table = target.table(8)
    q, kv, k_pe = (target.guarded(shape).clone().requires_grad_() for shape in ([5, 4, 24], [5, 3, 32], [5, 8]))
    outputs = compiled(lambda *tensors: rd.mla_rope(*tensors, table, layout="thd"))(q, kv, k_pe)
    assert outputs[2].data_ptr() == kv[..., 16:].data_ptr()
    gradients = [torch.randn_like(output) for output in outputs]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results = torch.autograd.grad(outputs, (q, kv, k_pe), gradients)
    assert [it.name for it in profile.events() if "rope_dispatch" in it.name] == ["rope_dispatch::mla_rope_backward"]
    assert torch.equal(results[1], torch.cat([gradients[1][..., :16], gradients[2]], dim=-1))


VIEWS = {
    "split": lambda qkv: [part.unflatten(1, (-1, 128)) for part in qkv.split([4096, 1024, 1024], dim=1)[:2]],
    "unbind": lambda qkv: qkv.unflatten(1, (3, -1, 128)).unbind(1)[1:],
    "index": lambda qkv: [qkv.view(3, len(qkv), -1, 128)[i] for i in (2, 1)],
}


@pytest.mark.parametrize("views", only_in_full(VIEWS, but=["split"]))
def test_in_place_on_views_is_seen_through_their_parent(target, views):
    table = target.table(128)

    def step(qkv, positions):
        rd.rotary_embedding(*VIEWS[views](qkv), table, positions, inplace=True)

    # In torch 2.11, any write to an output of unbind fails under dynamic shapes.
    fast = compiled(step, dynamic=views != "unbind" or torch.__version__ >= "2.13")
    for tokens in (7, 9):
        qkv, positions = target.guarded([tokens, 6144], torch.bfloat16).clone(), target.positions(tokens)
        expected = qkv.clone()
        step(expected, positions)
        fast(qkv, positions)
        assert torch.equal(qkv, expected)


def test_an_int_position_is_dynamic_and_is_checked(target):
    table, q = target.table(16), target.guarded([3, 2, 16])

    def step(q, first):
        return rd.rotary_embedding(q, None, table, first, layout="thd")[0]

    fast = compiled(step)
    for first in (5, 6, 61):
        assert torch.equal(fast(q, first), step(q, first))
    assert fast.graphs.frame_count == 1
    for first in (62, -1):
        with pytest.raises(IndexError, match="max_positions is 64"):
            fast(q, first)


@pytest.mark.parametrize("inplace", [pytest.param(False, marks=pytest.mark.full), True])
@pytest.mark.ci
def test_a_learned_table(target, inplace, request):
    def step(qkv, kv, cos, sin, positions):
        return every_op(rd.RopeTable(cos, sin), inplace)(qkv, kv, positions)

    is_full = request.config.getoption("--full")  # these are ordinary PyTorch ops, and slow for Inductor to build
    fast = compiled(step) if is_full else torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (5, 9):
        tensors, positions = step_arguments(target, tokens)
        arguments = [it.double() for it in (*tensors, target.guarded([64, 8]), target.guarded([64, 8]))], positions
        torch.testing.assert_close(outputs_and_gradients(fast, *arguments), outputs_and_gradients(step, *arguments))


def test_a_learned_tables_positions_are_checked(target):
    table = rd.RopeTable.from_cos_sin_cache(target.guarded([8, 16]).clone().requires_grad_())
    fast = compiled(lambda q, positions: rd.rotary_embedding(q, None, table, positions))
    with pytest.raises(IndexError, match="position"):
        fast(target.guarded([2, 2, 16]), target.tensor([7, 8]))
        rd.check_indices()


@pytest.mark.parametrize("transform", ["grad", "jvp", "vmap", "dual"])
def test_transforms_inside_compiled_code(target, transform, request):
    table, q, tangent = target.table(16), target.guarded([3, 2, 16]).clone(), target.guarded([3, 2, 16]).clone()

    def rotate(q):
        return rd.rotary_embedding(q, None, table, layout="thd")[0]

    def step(q, tangent):
        if transform == "grad":
            return torch.func.grad(lambda q: (rotate(q) * tangent).sum())(q)
        if transform == "jvp":
            return torch.func.jvp(rotate, (q,), (tangent,))[1]
        if transform == "vmap":
            return torch.vmap(rotate)(torch.stack([q, tangent]))
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(rotate(forward_ad.make_dual(q, tangent))).tangent

    torch.testing.assert_close(compiled(step, inductor_in_full(request), dynamic=False)(q, tangent), step(q, tangent))


def test_the_choice_of_backend_is_compiled_in_for_each_thread(target):
    table, q = target.table(16), target.guarded([3, 2, 16])
    fast = compiled(lambda q: rd.rotary_embedding(q, None, table, layout="thd")[0])
    expected, results = fast(q), []
    with rd.use_backend("ascend"):
        with pytest.raises(rd.BackendUnavailableError):
            fast(q)
        thread = threading.Thread(target=lambda: results.append(fast(q)))
        thread.start()
        thread.join()
    assert torch.equal(results[0], expected)

    @compiled
    def choosing_inside(q):
        with rd.use_backend("ascend"):
            return rd.rotary_embedding(q, None, table, layout="thd")

    with pytest.raises(rd.BackendUnavailableError):
        choosing_inside(q)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_malformed_call_keeps_its_message(target, fullgraph):
    table, q = target.table(16), target.guarded([3, 2, 8])
    fast = compiled(lambda q: rd.rotary_embedding(q, None, table, layout="thd", inplace=True), fullgraph=fullgraph)
    before = Snapshot(q)
    with pytest.raises(RuntimeError if fullgraph else ValueError, match="q must have at least rotary_offset"):
        fast(q)
    before.assert_unchanged()
