"""Compiled, exported and captured, each call does what it does in eager mode."""

import pytest
import torch

import rope_dispatch as rd
from rope_dispatch._base.options import named
from rope_dispatch.backends._torch.devices import has_values
from rope_dispatch.compat import flash_attn, flashinfer, sglang, vllm
from rope_dispatch.compat._shared import bridge

from ..compiled.conftest import _fresh_compiler  # noqa: F401
from ..compiled.helpers import compiled, inductor_in_full, on_cpu_and_gpu, outputs_and_gradients
from ..support.covering import only_in_full
from ..support.harness import Snapshot, whole_buffer
from .helpers import cos_sin_cache

pytestmark = on_cpu_and_gpu[:1]
on_each_device = on_cpu_and_gpu[1]
on_gpus = pytest.mark.targets("torch-gpu", "triton-gpu", "cuda-gpu", "hip-gpu")
LAYERS, PAGES, PAGE = 3, 6, (4, 2, 16)


def flat(qkv):
    return qkv.split([64, 32, 32], -1)


def heads(qkv):
    return [it.unflatten(-1, (-1, 16)) for it in flat(qkv)]


def vllm_step(qkv, positions, slots, table, scale, key_cache, value_cache):
    vllm.rotary_embedding(positions, *flat(qkv)[:2], 16, table, True, 8, True)
    kv_cache_dtype = "fp8" if key_cache.dtype is torch.uint8 else "auto"
    vllm.reshape_and_cache_flash(*heads(qkv)[1:], key_cache, value_cache, slots[1:], kv_cache_dtype, scale, scale)


def vllm_fused_step(qkv, positions, slots, table, scale, *caches):
    weights = qkv[0, :16], qkv[1, :16]
    q, k, v = vllm.fused_qknorm_rope_cache(qkv, *weights, table, positions, slots[1:], *caches, 4, 2, 16, 8, 1e-6)
    vllm.rotary_embedding_out(positions, q, k, *flat(qkv)[:2], 16, table, False)
    return v


def vllm_mla_step(qkv, positions, slots, table, scale, cache):
    vllm.concat_and_cache_mla(qkv[:, :32], qkv[:, 40:48], cache, slots, "fp8", scale)


def sglang_step(qkv, positions, slots, table, scale, k_cache, v_cache):
    q, k, v = heads(qkv)
    half = q.half()
    sglang.apply_rope_inplace(q, k, table, positions, is_neox=False)
    sglang.apply_rope_inplace_with_kvcache(half, k, v, k_cache, v_cache, table, positions, slots, is_neox=True)
    sglang.apply_rope_inplace_with_kvcache(q, k, v, k_cache, v_cache, table, positions, slots, is_neox=True)
    return half


def flashinfer_step(qkv, positions, slots, table, scale, *caches):
    flashinfer.apply_rope_with_cos_sin_cache_inplace(positions, *flat(qkv)[:2], 16, table)
    pages = torch.arange(PAGES, device=qkv.device)
    page_table = pages.flip(0), pages[:3] * 3, pages[:2]
    cache = caches[0] if len(caches) == 1 else caches
    flashinfer.append_paged_kv_cache(*heads(qkv)[1:], slots // 12, slots % 12, cache, *page_table)
    return flashinfer.apply_rope_with_cos_sin_cache(positions, *flat(qkv)[:2], 16, table, False)


def flash_attn_step(qkv, positions, slots, table, scale):
    q, k, v = heads(qkv)
    planes, bounds = table.chunk(2, 1), torch.arange(3, device=qkv.device) * 2
    flash_attn.apply_rotary_emb(q[None], *planes, inplace=True, seqlen_offsets=positions[:1] // 2)
    packed = flash_attn.apply_rotary_emb(k, *planes, seqlen_offsets=3, cu_seqlens=bounds, max_seqlen=2)
    return packed, flash_attn.apply_rotary_emb(v[None], *planes, True, seqlen_offsets=3)


def two_pools(new, *shape, dtype=torch.bfloat16):
    return list(zip(*(new(LAYERS, *shape, dtype=dtype) for _ in "kv"), strict=True))


# A step, and its caches for each layer. Most do not start their buffers, which is what Inductor gets wrong.
STEPS = {
    "vllm": (vllm_step, lambda new: two_pools(new, PAGES, *PAGE)),
    "vllm, bytes": (vllm_step, lambda new: two_pools(new, PAGES, *PAGE, dtype=torch.uint8)),
    "vllm, joined": (vllm_step, lambda new: [new(PAGES, 2, 4, 32).transpose(1, 2).chunk(2, -1) for _ in range(LAYERS)]),
    "vllm, fused": (vllm_fused_step, lambda new: two_pools(new, PAGES, *PAGE)),
    "vllm, mla": (vllm_mla_step, lambda new: [(it,) for it in new(LAYERS, PAGES, 4, 40, dtype=torch.uint8)]),
    "sglang": (sglang_step, lambda new: two_pools(new, PAGES * 4, 32)),
    "flashinfer": (flashinfer_step, lambda new: [(it,) for it in new(LAYERS, PAGES, 2, *PAGE)]),
    "flashinfer, pairs": (flashinfer_step, lambda new: [new(PAGES, 2, *PAGE).unbind(1) for _ in range(LAYERS)]),
    "flash_attn": (flash_attn_step, lambda new: [()]),
}
each_step = pytest.mark.parametrize("name", STEPS)


def with_twin_layers(target, name):
    def new(*shape, dtype=torch.bfloat16):
        return torch.zeros(shape, dtype=dtype, device=target.device)

    step, make = STEPS[name]
    return step, list(zip(make(new), make(new), strict=True))[::-1]


def inputs(target, tokens):
    qkv = torch.randn(tokens, 128, dtype=torch.bfloat16, device=target.device)
    return qkv, target.positions(tokens), target.slots(tokens, below=24), cos_sin_cache(target, 8), target.scale(1)


def assert_like_eager(step, outputs, original, arguments, caches, twins):
    torch.testing.assert_close(outputs, step(original, *arguments[1:], *twins), atol=0, rtol=0)
    for tensor, twin in zip([arguments[0], *caches], [original, *twins], strict=True):
        assert torch.equal(whole_buffer(tensor), whole_buffer(twin))
    assert all(cache.any() for cache in caches)


@on_each_device
@pytest.mark.parametrize("name", only_in_full(STEPS, but=["vllm, bytes", "sglang", "flashinfer", "flash_attn"]))
@pytest.mark.parametrize("dynamic", only_in_full([True, None], but=[True]))
@pytest.mark.ci
def test_one_compiled_step_serves_every_layer_without_copying_a_cache(target, name, dynamic, monkeypatch):
    step, layers = with_twin_layers(target, name)
    fast, written, execute = compiled(step, dynamic=dynamic), set(), bridge.execute

    def spy(op, backend, activations, positions, slots, options):
        if not torch.compiler.is_compiling() and slots is not None and has_values(activations[0]):
            written.add(named(options).cache.k.data_ptr())
        return execute(op, backend, activations, positions, slots, options)

    monkeypatch.setattr(bridge, "execute", spy)
    for tokens in (5, 7, 11):
        for caches, twins in layers:
            arguments = inputs(target, tokens)
            original = arguments[0].clone()
            written.clear()
            outputs = fast(*arguments, *caches)
            assert written == {cache.data_ptr() for cache in caches[:1]}
            assert_like_eager(step, outputs, original, arguments, caches, twins)
    assert fast.graphs.frame_count <= 3


@on_each_device
def test_layers_that_share_one_buffer_are_refused_in_a_full_graph(target):
    pool = torch.zeros(LAYERS, 2, PAGES, *PAGE, dtype=torch.bfloat16, device=target.device)
    arguments = inputs(target, 5)
    before = Snapshot(pool, *arguments)
    with pytest.raises(RuntimeError, match="wrap them in a KVCache outside the compiled code"):
        compiled(vllm_step)(*arguments, *pool[1].unbind())
    before.assert_unchanged()


@on_each_device
@pytest.mark.parametrize("dynamic", only_in_full([True, None], but=[None]))
def test_layers_that_share_one_buffer_are_written_outside_the_graph(target, dynamic):
    pool, twin = (torch.zeros(LAYERS, 2, PAGES, *PAGE, dtype=torch.bfloat16, device=target.device) for _ in range(2))
    fast = torch.compile(vllm_step, dynamic=dynamic)
    for layer in (0, 2, 1):
        arguments, caches = inputs(target, 5), pool[layer].unbind()
        original = arguments[0].clone()
        assert_like_eager(vllm_step, fast(*arguments, *caches), original, arguments, caches, twin[layer].unbind())


@pytest.mark.targets("torch-cpu")
def test_a_backend_chosen_in_compiled_code(target):
    def step(*arguments):
        with rd.use_backend("ascend"):
            vllm_mla_step(*arguments)

    with pytest.raises(rd.BackendUnavailableError):
        compiled(step)(*inputs(target, 5), torch.zeros(PAGES, 4, 40, dtype=torch.uint8))


@on_each_device
def test_compiled_gradients(target):
    def step(qkv, positions, slots, table, scale):
        q, k, _ = heads(qkv)
        planes, bounds = table.chunk(2, 1), torch.arange(3, device=qkv.device) * 2
        packed = flash_attn.apply_rotary_emb(k, *planes, True, False, positions[:2] // 2, bounds, 2)
        return packed, flash_attn.apply_rotary_emb(q[None] * 2, *planes, inplace=True, seqlen_offsets=3)

    qkv, *others = inputs(target, 5)
    results = [outputs_and_gradients(it, [qkv], *others) for it in (compiled(step), step)]
    torch.testing.assert_close(*results, atol=0, rtol=0)


@on_each_device
@pytest.mark.parametrize("name", ["vllm, bytes", "vllm, mla", "sglang", "flashinfer", "flash_attn"])
def test_export(target, name):
    step, layers = with_twin_layers(target, name)

    class Model(torch.nn.Module):
        def forward(self, *arguments):
            return step(*arguments), arguments[0] * 2

    (caches, twins), arguments = layers[0], inputs(target, 5)
    program, original = torch.export.export(Model(), (*inputs(target, 5), *caches)), arguments[0].clone()
    assert_like_eager(step, program.module()(*arguments, *caches)[0], original, arguments, caches, twins)


@on_gpus
@each_step
def test_a_cuda_graph_follows_new_inputs(target, name):
    step, layers = with_twin_layers(target, name)
    (caches, twins), arguments = layers[0], inputs(target, 5)
    for layer in (caches, twins):
        step(arguments[0].clone(), *arguments[1:], *layer)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = step(*arguments, *caches)
    for _ in range(2):
        for argument, new in zip(arguments, inputs(target, 5), strict=True):
            argument.copy_(new)
        original = arguments[0].clone()
        graph.replay()
        assert_like_eager(step, outputs, original, arguments, caches, twins)


@on_each_device
def test_scales_that_only_look_like_a_rows_own_are_written_where_they_lie(target):
    def step(new, slots, layers):
        for rows, scales in layers:
            flashinfer.fp8_token_head_quantize_append_paged_kv_cache_with_slot_mapping(new, -new, slots, rows, scales)

    def two_layers():
        """The first has its scales in its rows. The second has them in the same place of other rows."""
        shapes = [(pages, 4, 2, 32) for pages in (2, 2, 3)]
        pairs = [[torch.zeros(shape, dtype=torch.uint8, device=target.device) for _ in "kv"] for shape in shapes]
        scales = [scales_in(rows[:2] for rows in pair) for pair in pairs]
        return pairs, [(pairs[0], scales[0]), (pairs[1], scales[2])]

    new, slots = torch.randn(3, 2, 16, device=target.device), target.slots(3, below=8)
    (buffers, layers), (expected, twins) = two_layers(), two_layers()
    compiled(step, dynamic=False)(new, slots, layers)
    step(new, slots, twins)
    assert all(rows.any() for rows in buffers[2])
    torch.testing.assert_close(buffers, expected, atol=0, rtol=0)


def scales_in(rows):
    return tuple(it[..., 16:20].view(torch.float32)[..., 0] for it in rows)


class AppendWithScales(torch.nn.Module):
    def forward(self, new, slots, scales, rows):
        scales = scales or scales_in(rows)
        flashinfer.fp8_token_head_quantize_append_paged_kv_cache_with_slot_mapping(new, -new, slots, rows, scales)


def fp8_rows(target):
    return [torch.zeros(2, 4, 2, 32, dtype=torch.uint8, device=target.device) for _ in "kv"]


@on_each_device
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("owners", [(0, 1, 0, 1), (1, 0, 1, 0)], ids=["in the rows first", "elsewhere first"])
def test_a_graph_is_not_reused_for_scales_that_lie_elsewhere(target, owners, dynamic, request):
    """The cache is always the first of two layers, and the scales lie in the rows of each owner in turn."""
    new, slots = torch.randn(3, 2, 16, device=target.device), target.slots(3, below=8)
    fast = compiled(AppendWithScales(), inductor_in_full(request), dynamic=dynamic)
    for owner in owners:
        layers, twins = ([fp8_rows(target), fp8_rows(target)] for _ in range(2))
        fast(new, slots, scales_in(layers[owner]), layers[0])
        AppendWithScales()(new, slots, scales_in(twins[owner]), twins[0])
        torch.testing.assert_close(layers, twins, atol=0, rtol=0)
    assert fast.graphs.frame_count == 2


@on_each_device
def test_an_exported_program_cannot_take_scales_that_lie_in_its_cache(target):
    new, slots = torch.randn(3, 2, 16, device=target.device), target.slots(3, below=8)
    rows, twin = fp8_rows(target), fp8_rows(target)
    with pytest.raises(NotImplementedError, match="take those views inside the exported code"):
        torch.export.export(AppendWithScales(), (new, slots, scales_in(rows), rows))
    program = torch.export.export(AppendWithScales(), (new, slots, None, fp8_rows(target)))
    program.module()(new, slots, None, rows)
    AppendWithScales()(new, slots, None, twin)
    torch.testing.assert_close(rows, twin, atol=0, rtol=0)
