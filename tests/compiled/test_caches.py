"""`append_kv` under torch.compile writes the caller's own memory, in the right place, and copies no cache."""

import copy
import pickle

import pytest
import torch

import rope_dispatch as rd
from rope_dispatch._base.options import named
from rope_dispatch._ops import run as running
from rope_dispatch.backends import faults
from rope_dispatch.backends._torch.internals import mark_static, mark_static_address

from ..support.covering import only_in_full
from ..support.harness import Snapshot, whole_buffer
from .helpers import compiled, on_cpu_and_gpu

pytestmark = on_cpu_and_gpu
LAYERS, PAGES, PAGE_SIZE, HEADS, WIDTH = 3, 6, 4, 2, 16
PAGE = PAGE_SIZE, HEADS, WIDTH

# Each makes (k, v) for every layer, from a function that makes a tensor.
STORAGE = {
    "separate": lambda new: [(new(PAGES, *PAGE), new(PAGES, *PAGE)) for _ in range(LAYERS)],
    "halves": lambda new: [new(2, PAGES, *PAGE).unbind() for _ in range(LAYERS)],
    "joined channels": lambda new: [new(PAGES, PAGE_SIZE, HEADS, 2 * WIDTH).chunk(2, -1) for _ in range(LAYERS)],
    "one pool": lambda new: [layer.unbind() for layer in new(LAYERS, 2, PAGES, *PAGE)],
    "one pool, pages outermost": lambda new: [it.unbind(1) for it in new(PAGES, LAYERS, 2, *PAGE).unbind(1)],
    "two pools": lambda new: list(zip(new(LAYERS, PAGES, *PAGE), new(LAYERS, PAGES, *PAGE), strict=True)),
    "two pools, pages outermost": lambda new: list(
        zip(*(new(PAGES, LAYERS, *PAGE).unbind(1) for _ in "kv"), strict=True)
    ),
    "bytes": lambda new: [
        it.unbind() for it in new(LAYERS, 2, PAGES, *PAGE).view(torch.uint8).clone().view(torch.bfloat16)
    ],
}


@pytest.fixture
def written(monkeypatch):
    """The address of each K and V cache that reaches a backend. The profiler misses Inductor's copies."""
    addresses, run = [], running.run

    def spy(*call):
        addresses.extend(cache.data_ptr() for cache in named(call[-1]).cache[:2])
        return run(*call)

    monkeypatch.setattr(running, "run", spy)
    return addresses


def twin_caches(target, storage):
    def make():
        torch.manual_seed(1)
        return STORAGE[storage](lambda *shape: torch.randn(shape, device=target.device, dtype=torch.bfloat16))

    return make(), make()


def assert_same_memory(layers, twins):
    for tensors, others in zip(layers, twins, strict=True):
        assert all(torch.equal(whole_buffer(a), whole_buffer(b)) for a, b in zip(tensors, others, strict=True))


def addresses(layers):
    return [tensor.data_ptr() for layer in layers for tensor in layer]


def step_inputs(target, tokens):
    qkv = torch.randn(tokens, 4, HEADS, WIDTH, device=target.device, dtype=torch.bfloat16)
    return qkv, target.slots(tokens, below=PAGES * PAGE_SIZE), target.positions(tokens)


def layer_step(table):
    def step(cache, qkv, slots, positions, read=None):
        q, k, v = (qkv * 2).flatten(1, 2).split([2 * HEADS, HEADS, HEADS], dim=1)
        before = (read or cache).v[1] * 2
        q, k = rd.append_kv(k, v, cache, slots, table, positions, q=q, inplace=True)
        return q, k, before, (read or cache).k[slots // PAGE_SIZE]

    return step


@pytest.mark.parametrize("storage", only_in_full(STORAGE, but=["one pool, pages outermost"]))
@pytest.mark.parametrize("mode", only_in_full([torch.no_grad, torch.inference_mode], but=[torch.inference_mode]))
@pytest.mark.ci
def test_a_whole_model_in_one_graph(target, written, storage, mode):
    step = layer_step(target.table(WIDTH))

    def model(caches, *inputs):
        return [step(cache, *inputs) for cache in caches]

    with mode():
        layers, twins = twin_caches(target, storage)
        caches, twin = ([rd.KVCache(*layer) for layer in it] for it in (layers, twins))
        fast = compiled(model)
        for tokens in (5, 7, 11):
            inputs = step_inputs(target, tokens)
            expected = model(twin, *inputs)
            written.clear()
            torch.testing.assert_close(fast(caches, *inputs), expected, atol=0, rtol=0)
            assert written == addresses(layers)
            assert_same_memory(layers, twins)
    assert fast.graphs.frame_count == 1


class OwnViews:
    def __init__(self, k, v):
        self.k, self.v = k, v


@pytest.mark.parametrize("storage", only_in_full(STORAGE, but=["two pools", "joined channels"]))
@pytest.mark.parametrize("reads_own_views", [False, True])
def test_one_compiled_layer_for_all_layers(target, written, storage, reads_own_views):
    layers, twins = twin_caches(target, storage)
    step = layer_step(target.table(WIDTH))
    fast = compiled(step)
    for tokens in (5, 7):
        for layer, twin in zip(layers, twins, strict=True):
            inputs = step_inputs(target, tokens)
            expected = step(rd.KVCache(*twin), *inputs)
            written.clear()
            outputs = fast(rd.KVCache(*layer), *inputs, OwnViews(*layer) if reads_own_views else None)
            torch.testing.assert_close(outputs, expected, atol=0, rtol=0)
            assert written == addresses([layer])
            assert_same_memory(layers, twins)
    assert fast.graphs.frame_count <= (LAYERS if "pool" in storage or storage == "bytes" else 1)
    assert fast.graphs.frame_count == 1 or storage != "two pools" or reads_own_views


@pytest.mark.parametrize("storage", ["one pool", "two pools", "two pools, pages outermost"])
@pytest.mark.full
def test_one_compiled_block_of_two_layers_for_all_blocks(target, written, storage):
    layers, twins = twin_caches(target, storage)
    step = layer_step(target.table(WIDTH))

    def block(caches, *inputs):
        return [step(cache, *inputs) for cache in caches]

    fast = compiled(block)
    for numbers in ((1, 2), (0, 1), (2, 0)):
        inputs = step_inputs(target, 5)
        expected = block([rd.KVCache(*twins[it]) for it in numbers], *inputs)
        written.clear()
        outputs = fast([rd.KVCache(*layers[it]) for it in numbers], *inputs)
        torch.testing.assert_close(outputs, expected, atol=0, rtol=0)
        assert written == addresses(layers[it] for it in numbers)
        assert_same_memory(layers, twins)


@pytest.mark.parametrize("split", [torch.unbind, lambda pool: (pool[0], pool[1]), lambda pool: pool[0].chunk(2, -1)])
def test_a_cache_wrapped_inside_the_compiled_code(target, written, split):
    def step(pool, new, slots):
        k, v = split(pool)
        rd.append_kv(new[..., : k.shape[-1]], -new[..., : k.shape[-1]], rd.KVCache(k, v), slots)

    pool = torch.zeros(2, PAGES, *PAGE, device=target.device, dtype=torch.bfloat16)
    twin, fast = pool.clone(), compiled(step)
    for tokens in (5, 7):
        qkv, slots, _ = step_inputs(target, tokens)
        step(twin, qkv[:, 0], slots)
        written.clear()
        fast(pool, qkv[:, 0], slots)
        assert torch.equal(pool, twin)
        assert written == addresses([split(pool)])


@pytest.mark.parametrize("layers", only_in_full([(0, 1, 2), (1, 2, 0)], but=[(0, 1, 2)]), ids=str)
@pytest.mark.parametrize("passed", only_in_full(["the layer", "k and v", "the pool"], but=["the layer"]))
def test_a_layer_of_a_pool_wrapped_inside_the_compiled_code_never_reaches_another(target, passed, layers):
    def step(source, layer, new, slots):
        k, v = source[layer] if passed == "the pool" else source
        rd.append_kv(new, -new, rd.KVCache(k, v), slots)

    def source(pool, layer):
        return {"the layer": (pool[layer], None), "k and v": (pool[layer].unbind(), None), "the pool": (pool, layer)}[
            passed
        ]

    pool = torch.zeros(LAYERS, 2, PAGES, *PAGE, device=target.device, dtype=torch.bfloat16)
    twin, fast = pool.clone(), compiled(step, fullgraph=False)
    for layer in layers:
        qkv, slots, _ = step_inputs(target, 5 + layer)
        step(*source(twin, layer), qkv[:, 0], slots)
        fast(*source(pool, layer), qkv[:, 0], slots)
        assert torch.equal(pool, twin)
    torch.compiler.reset()
    with pytest.raises(Exception, match="wrap it outside the compiled code"):
        compiled(step)(*source(pool, 2), qkv[:, 0], slots)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.uint8], ids=str)
def test_halves_of_a_64_mib_cache_taken_inside_are_not_copied(target, written, stored):
    def step(pool, new, slots):
        pool = pool.view(torch.float8_e4m3fn) if stored == torch.uint8 else pool
        rd.append_kv(new, -new, rd.KVCache(pool[0], pool[1]), slots)

    pool = torch.zeros(2, 1024, 16, 8, 128, dtype=stored, device=target.device)
    twin, arguments = pool.clone(), (target.guarded([1, 8, 128], torch.bfloat16).clone(), target.tensor([77]))
    step(twin, *arguments)
    written.clear()
    if stored == torch.uint8 and torch.__version__ < "2.10":  # its Inductor loses the view's dtype
        with pytest.raises(Exception, match=r"cache\.k must have dtype"):
            compiled(step)(pool, *arguments)
        return
    compiled(step)(pool, *arguments)
    assert torch.equal(pool, twin) and pool.any()
    # Before torch 2.13, Inductor copies a buffer whose dtype the graph changes. The docs say so.
    is_copied = stored == torch.uint8 and torch.__version__ < "2.13"
    assert (written != addresses([pool])) == is_copied


def test_a_whole_pool_wrapped_layer_by_layer_inside_one_graph(target):
    def model(pool, new, slots):
        for layer in range(LAYERS):
            rd.append_kv(new + layer, -new, rd.KVCache(pool[layer, 0], pool[layer, 1]), slots)

    pool = torch.zeros(LAYERS, 2, PAGES, *PAGE, device=target.device, dtype=torch.bfloat16)
    twin, (qkv, slots, _) = pool.clone(), step_inputs(target, 5)
    model(twin, qkv[:, 0], slots)
    compiled(model)(pool, qkv[:, 0], slots)
    assert torch.equal(pool, twin)


@pytest.mark.targets("cpu-cpu", "torch-gpu", "triton-gpu", "cuda-gpu", "hip-gpu")
@pytest.mark.parametrize("storage", only_in_full(["separate", "one pool"], but=["one pool"]))
def test_a_serving_step_with_reduce_overhead(target, written, storage, monkeypatch):
    layers, twins = twin_caches(target, storage)
    caches, twin = ([rd.KVCache(*layer) for layer in it] for it in (layers, twins))
    step, page_table = layer_step(target.table(WIDTH)), target.tensor([[4, 1, 3], [0, 5, 2]])

    def serve(caches, qkv, bounds, offsets):
        positions, rows = rd.packed_positions(bounds, len(qkv), offsets)
        slots = caches[0].slots(positions, page_table=page_table, rows=rows)
        return [step(cache, qkv, slots, positions)[0] for cache in caches]

    fast = torch.compile(serve, fullgraph=True, dynamic=True, mode="reduce-overhead")
    torch._dynamo.utils.counters.clear()
    with rd.use_backend(target.backend):
        for count, tokens in enumerate((5, 5, 5, 7, 7, 7, 5)):
            inputs = step_inputs(target, tokens)[0], target.tensor([0, 1, 4]), target.tensor([count, 8 - count])
            expected = serve(twin, *inputs)
            if count == 0:
                monkeypatch.setattr(faults, "_flags", {})  # so that compiled code is the first to need them
            written.clear()
            torch.testing.assert_close(fast(caches, *inputs), expected, atol=0, rtol=0)
            assert set(written) <= set(addresses(layers))
            assert_same_memory(layers, twins)
    if target.device == "cuda":
        assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
        assert not written, "the last step was not a graph replay"


def test_our_marks_are_dynamos_own():
    ours, theirs = torch.zeros(2, 3), torch.zeros(2, 3)
    mark_static(mark_static_address(ours))
    torch._dynamo.mark_static(theirs)
    torch._dynamo.mark_static_address(theirs, guard=False)
    assert vars(theirs).items() <= vars(ours).items()


@pytest.mark.targets("cpu-cpu")
def test_a_bad_slot_leaves_the_cache_untouched(target):
    cache, new = rd.KVCache(*torch.zeros(2, PAGES, *PAGE)), torch.ones(2, HEADS, WIDTH)
    before = Snapshot(cache)
    with pytest.raises(IndexError, match=r"slots\[1\] is 24"):
        compiled(lambda slots: rd.append_kv(new, new, cache, slots)[1])(torch.tensor([0, 24]))
    before.assert_unchanged()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_a_duplicated_cache_has_its_own_pool(target, duplicate):
    original = rd.KVCache(*torch.zeros(2, PAGES, *PAGE, device=target.device))
    cache, new = duplicate(original), torch.ones(1, HEADS, WIDTH, device=target.device)
    compiled(lambda slots: rd.append_kv(new, 2 * new, cache, slots)[1])(target.tensor([5]))
    assert (cache.k[1, 1, 0, 0], cache.v[1, 1, 0, 0], original.k.any(), original.v.any()) == (1, 2, False, False)
