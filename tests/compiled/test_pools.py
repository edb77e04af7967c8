"""One compiled layer serves every layer of a pool as eager code does, whatever else of the pool it is given."""

import copy
import random
from typing import NamedTuple

import pytest
import torch

import rope_dispatch as rd
from rope_dispatch._compile import registered_move
from rope_dispatch._compile.pool import unpooled
from rope_dispatch.compat import vllm

from ..support.harness import whole_buffer
from .helpers import compiled, inductor_in_full, on_cpu_and_gpu

pytestmark = on_cpu_and_gpu
LAYERS, SLOTS, HEADS, WIDTH = 4, 8, 2, 16
LAYER = 2, SLOTS // 2, HEADS, WIDTH


def zipped(keys, values):
    return list(zip(keys, values, strict=True))


# Each makes (k, v) for every layer, from a function that makes a tensor.
POOLS = {
    "two pools": lambda new: zipped(new(LAYERS, *LAYER), new(LAYERS, *LAYER)),
    "slices of two flat pools": lambda new: zipped(*(new(LAYERS * 2 + 1, *LAYER[1:])[1:].split(2) for _ in "kv")),
    "two pools, pages outermost": lambda new: zipped(*(new(2, LAYERS, *LAYER[1:]).unbind(1) for _ in "kv")),
    "only v pooled": lambda new: zipped([new(*LAYER) for _ in range(LAYERS)], new(LAYERS, *LAYER)),
    "one pool": lambda new: [layer.unbind() for layer in new(LAYERS, 2, *LAYER)],
    "one pool, all keys first": lambda new: zipped(*new(2, LAYERS, *LAYER)),
    "no pool": lambda new: [(new(*LAYER), new(*LAYER)) for _ in range(LAYERS)],
}
# Each gives what the compiled code reads beside its cache, from all layers and the current one's number.
ALIASES = {
    "nothing": lambda layers, at: None,
    "v": lambda layers, at: layers[at][1],
    "k": lambda layers, at: layers[at][0],
    "another view of v": lambda layers, at: layers[at][1][...],
    "v flattened": lambda layers, at: layers[at][1].flatten(2),
    "a page of v": lambda layers, at: layers[at][1][1],
    "v transposed": lambda layers, at: layers[at][1].transpose(1, 2),
    "the previous layer's v": lambda layers, at: layers[at - 1][1],
    "the first layer's v": lambda layers, at: layers[0][1][...],
    "v's pool": lambda layers, at: layers[at][1]._base,
    "a second cache": lambda layers, at: rd.KVCache(*(it[...] for it in layers[at])),
}


class Case(NamedTuple):
    pool: str
    alias: str
    writer: str = "a cache"  # or "a cache wrapped inside", or "vllm", which takes bare tensors
    dynamic: bool | None = None
    reads_first: bool = False
    order: tuple[int, ...] = (0, 1, 2, 3)


def draw_case(seed):
    draw = random.Random(seed)
    return Case(
        draw.choice(list(POOLS)),
        list(ALIASES)[seed % len(ALIASES)],
        draw.choice(["a cache", "a cache", "a cache wrapped inside", "vllm"]),
        draw.choice([False, None, True]),
        draw.random() < 0.5,
        tuple(draw.sample(range(LAYERS), LAYERS)),
    )


def check_against_eager(target, case, compiler):
    def read(alias):
        return None if alias is None else 2 * (alias.v if isinstance(alias, rd.KVCache) else alias)

    def step(cache, alias, new, slots, scale):
        before = read(alias) if case.reads_first else None
        if case.writer == "vllm":
            vllm.reshape_and_cache_flash(new, -new, *cache, slots, "auto", scale, scale)
        else:
            rd.append_kv(new, -new, cache if case.writer == "a cache" else rd.KVCache(*cache), slots)
        return before, read(alias)

    def run(function):
        torch.manual_seed(1)
        layers = POOLS[case.pool](lambda *shape: torch.randn(shape, device=target.device))
        results = []
        for count, at in enumerate(case.order):
            cache = rd.KVCache(*layers[at]) if case.writer == "a cache" else layers[at]
            new = torch.randn(2 + count // 2, HEADS, WIDTH, device=target.device)
            slots, scale = target.slots(len(new), below=SLOTS), target.tensor([1.0])
            results.append(function(cache, ALIASES[case.alias](layers, at), new, slots, scale))
        return results, [whole_buffer(tensor) for layer in layers for tensor in layer]

    torch.compiler.reset()
    fast = torch.compile(step, backend=compiler, fullgraph=case.writer == "a cache", dynamic=case.dynamic)
    torch.testing.assert_close(run(fast), run(step), atol=0, rtol=0, msg=lambda message: f"{case}: {message}")


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(len(ALIASES) * (6 if metafunc.config.getoption("--full") else 1)))


@pytest.mark.ci
def test_generated_cases(target, seed, request):
    """AOTAutograd is what bakes offsets in, and it is many times quicker without Inductor behind it."""
    case = draw_case(seed)
    if request.config.getoption("--full"):
        check_against_eager(target, case, "inductor")
    else:  # a layer may need a graph of its own
        check_against_eager(target, case._replace(order=case.order[:3]), "aot_eager")


@pytest.mark.parametrize("alias", ["v", pytest.param("a second cache", marks=pytest.mark.full)])
def test_each_layer_of_two_pools_gets_its_own_values(target, alias):
    def step(cache, alias, new, slots):
        rd.append_kv(new, new, cache, slots)
        return (alias.v if isinstance(alias, rd.KVCache) else alias).sum()

    keys, values = (torch.zeros(LAYERS, SLOTS, HEADS, WIDTH, device=target.device) for _ in "kv")
    layers, fast = [(keys[at], values[at]) for at in range(LAYERS)], compiled(step, dynamic=None)
    for at in range(LAYERS):
        new = torch.full((1, HEADS, WIDTH), at + 1.0, device=target.device)
        other = values[at] if alias == "v" else rd.KVCache(keys[at], values[at])
        assert fast(rd.KVCache(*layers[at]), other, new, target.tensor([0])) == new.sum()
    assert keys[:, 0, 0, 0].tolist() == values[:, 0, 0, 0].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("pool", ["one pool", pytest.param("two pools, pages outermost", marks=pytest.mark.full)])
@pytest.mark.ci
def test_one_cache_beside_each_layers_values_in_turn(target, pool):
    """The second round has no graph in memory, and finds the first round's in AOTAutograd's cache."""

    def step(cache, values, new, slots):
        rd.append_kv(new, new, cache, slots)
        return 2 * values

    layers = POOLS[pool](lambda *shape: torch.randn(shape, device=target.device))
    cache, new, slots = rd.KVCache(*layers[1]), torch.ones(1, HEADS, WIDTH, device=target.device), target.tensor([3])
    for order in ((0, 2), (3, 0)):
        torch.compiler.reset()
        fast = torch.compile(step, fullgraph=True)
        for at in order:
            assert torch.equal(fast(cache, layers[at][1], new, slots), 2 * layers[at][1])


def _append_to_each(caches, new, slots):
    for cache in caches:
        rd.append_kv(new, -new, cache if isinstance(cache, rd.KVCache) else rd.KVCache(*cache), slots)


def _store_through_views(layers, new, slots):
    for k, v in layers:
        rd.compat.sglang.store_cache(new.flatten(1), -new.flatten(1), k.view(SLOTS, -1), v.view(SLOTS, -1), slots)


def _move(caches, new, slots):
    rd.move_tokens(caches, slots, slots ^ 1)


def _append_between_reads(caches, new, slots):
    earlier = caches[0].k * 2
    _append_to_each(caches, new, slots)
    return (earlier + caches[0].k).sum()


@pytest.mark.ci
@pytest.mark.parametrize(
    ("step", "pool", "layers", "is_wrapped"),
    [
        (_append_to_each, "halves", slice(1), False),
        (_store_through_views, "halves", slice(1), False),
        (_store_through_views, "two pools", slice(1, 2), False),
        (_move, "two pools", slice(2), True),
        (_append_between_reads, "two pools", slice(1, 2), True),
    ],
)
def test_a_cache_that_inductor_would_copy_keeps_its_other_slots(target, step, pool, layers, is_wrapped):
    def run(function):
        torch.manual_seed(1)
        make = POOLS.get(pool, lambda new: [new(2, *LAYER).unbind()])
        chosen = make(lambda *shape: torch.randn(shape, device=target.device))[layers]
        caches = [rd.KVCache(k, v) for k, v in chosen] if is_wrapped else chosen
        function(caches, torch.randn(2, HEADS, WIDTH, device=target.device), target.tensor([1, 4]))
        return [whole_buffer(tensor) for tensor in chosen[0]]

    if step is _append_between_reads and torch.__version__ < "2.13":
        with pytest.raises(Exception, match="makes Inductor copy a cache"):
            run(torch.compile(step))
    else:
        torch.testing.assert_close(run(torch.compile(step)), run(step), atol=0, rtol=0)


def test_an_mla_cache_beside_its_own_latent(target):
    def step(cache, latents, new, slots):
        rd.append_mla(new, new, cache, slots)
        return latents.sum()

    latent, rope = (torch.zeros(LAYERS, SLOTS, WIDTH, device=target.device) for _ in range(2))
    fast = torch.compile(step, backend="aot_eager", fullgraph=True)
    for at in range(LAYERS):
        new = torch.full((1, WIDTH), at + 1.0, device=target.device)
        assert fast(rd.MLACache(latent[at], rope[at]), latent[at], new, target.tensor([0])) == new.sum()
    assert latent[:, 0, 0].tolist() == rope[:, 0, 0].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("dynamic", [pytest.param(None, marks=pytest.mark.full), True])
def test_fp8_caches_and_their_scales_in_one_byte_buffer(target, dynamic):
    def step(cache, new, slots):
        rd.append_kv(new, -new, cache, slots)
        return cache.v.float() * cache.v_scale[:, None]

    def run(function):
        torch.manual_seed(1)
        size, results = SLOTS * HEADS * WIDTH, []
        buffer = torch.zeros(2, 2 * size + 2 * HEADS * 4, dtype=torch.uint8, device=target.device)
        for layer in buffer:
            k, v = layer[: 2 * size].view(torch.float8_e4m3fn).view(2, SLOTS, HEADS, WIDTH)
            k_scale, v_scale = layer[2 * size :].view(torch.float32).view(2, HEADS).copy_(target.scale(2, HEADS))
            cache = rd.KVCache(k, v, k_scale=k_scale, v_scale=v_scale)
            new = torch.randn(3, HEADS, WIDTH, device=target.device)
            results.append(function(cache, new, target.slots(3, below=SLOTS)))
        return results, buffer

    torch.testing.assert_close(run(compiled(step, dynamic=dynamic)), run(step), atol=0, rtol=0)


def test_every_field_of_a_cache_outlasts_its_pool_a_copy_and_a_compiled_move(target, monkeypatch):
    buffer = torch.zeros(2, SLOTS, HEADS, 16, dtype=torch.uint8, device=target.device)
    codes, scales = buffer[..., :8].view(torch.float4_e2m1fn_x2), buffer[..., 8:9].view(torch.float8_e4m3fn)
    k_scale, v_scale = (
        rd.DynamicScales(scales[part], min_scale=0.5 + part, global_scale=target.tensor([2.0 + part]))
        for part in (0, 1)
    )
    cache = rd.KVCache(*codes, k_scale=k_scale, v_scale=v_scale)

    def facts(group):
        return {
            name: (value.dtype, value.shape, value.stride(), value.storage_offset(), value.view(torch.uint8).tolist())
            if isinstance(value, torch.Tensor)
            else value
            for name, value in group._asdict().items()
        }

    expected, moves = facts(cache._eager_group), []
    assert [name for name, fact in expected.items() if fact is None] == ["geometry"], "give the new field a value"
    monkeypatch.setattr(registered_move, "run_without_grad", moves.append)
    compiled(rd.move_tokens, "aot_eager", dynamic=False)(cache, target.tensor([0]), target.tensor([1]))
    assert facts(moves[0].activations[2][0]) == expected
    assert facts(unpooled(cache._compiled_group)) == expected
    assert facts(copy.deepcopy(cache)._eager_group) == expected


# Each gives a tensor other memory, or another place in its own.
REBINDINGS = {
    "data": lambda tensor, spare: setattr(tensor, "data", torch.zeros_like(tensor)),
    "data in the pool": lambda tensor, spare: setattr(tensor, "data", spare),
    "set_": lambda tensor, spare: tensor.set_(torch.zeros_like(tensor)),
    "more pages": lambda tensor, spare: setattr(tensor, "data", torch.cat([tensor, spare])),
}


def _append(cache, new, slots):
    rd.append_kv(new, -new, cache, slots)


def _append_move_and_gather(cache, new, slots):
    rd.append_kv(new, -new, cache, slots)
    rd.move_tokens(cache, slots, slots + 4)
    return cache.gather(slots + 4), 2 * cache.k


@pytest.mark.parametrize("is_compiled_first", [False, True])
@pytest.mark.parametrize("rebinding", REBINDINGS)
@pytest.mark.parametrize(
    ("pool", "step"),
    [("one pool", _append), ("two pools", _append), ("no pool", _append), ("one pool", _append_move_and_gather)],
)
def test_compiled_code_follows_tensors_that_get_other_memory(target, pool, step, rebinding, is_compiled_first, request):
    def run(function):
        torch.manual_seed(1)
        layers = POOLS[pool](lambda *shape: torch.randn(shape, device=target.device))
        buffers = [whole_buffer(tensor) for layer in layers for tensor in layer]
        cache, slots = rd.KVCache(*layers[1]), target.tensor([0, 2])
        new = list(torch.randn(3, 2, HEADS, WIDTH, device=target.device))
        results = [function(cache, new[0].clone(), slots)] if is_compiled_first else []
        for tensor, spare in zip(layers[1], layers[2], strict=True):
            REBINDINGS[rebinding](tensor, spare)
        results += [function(cache, new[call].clone(), slots + call - 1) for call in (1, 2)]
        return results, layers, buffers

    fast = compiled(step, inductor_in_full(request), dynamic=None)
    torch.testing.assert_close(run(fast), run(step), atol=0, rtol=0)


@pytest.mark.parametrize("exported", [None, "strictly", "loosely"])
@pytest.mark.ci
def test_a_modules_own_cache_gets_other_memory(target, exported):
    class Layer(torch.nn.Module):
        def forward(self, new, slots):
            _append(self.cache, new, slots)
            return new + 1

    layer, old = Layer(), torch.zeros(2, *LAYER, device=target.device)
    k, v = old
    layer.cache = rd.KVCache(k, v)
    k.data, v.data = torch.zeros(2, *LAYER, device=target.device)
    arguments = torch.ones(1, HEADS, WIDTH, device=target.device), target.tensor([1])
    if exported is not None:  # the tracer must leave nothing of its own in the cache
        torch.export.export(layer, arguments, strict=exported == "strictly")
    compiled(layer, "aot_eager")(*arguments)
    assert [k[0, 1].sum(), v[0, 1].sum(), old.abs().sum()] == [HEADS * WIDTH, -HEADS * WIDTH, 0]
