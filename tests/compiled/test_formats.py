"""The cache formats, `gather` and `move_tokens` under torch.compile and export."""

import io

import pytest
import torch

import rope_dispatch as rd
from rope_dispatch._dispatch import registry

from ..support.covering import only_in_full
from ..support.formats import E4M3, FORMATS, SLOTS, append_of, make_cache, new_tokens
from ..support.harness import bits, parts_of, whole_buffer
from .helpers import compiled, on_cpu_and_gpu

pytestmark = on_cpu_and_gpu


def tensors_of(caches):
    return [it for cache in caches for part in parts_of(cache).values() for it in part.tensors()]


def twins(make):
    made = []
    for _ in range(2):
        torch.manual_seed(1)
        made.append(make())
    return made


def assert_same(results, others, caches, other_caches):
    assert all(torch.equal(bits(a), bits(b)) for a, b in zip(results, others, strict=True) if a is not None)
    for a, b in zip(tensors_of(caches), tensors_of(other_caches), strict=True):
        assert torch.equal(whole_buffer(a), whole_buffer(b))


@pytest.fixture
def seen(target, monkeypatch):
    """The address of each cache tensor that reaches the backend. The profiler misses Inductor's copies."""
    backend, addresses = registry.load_backend(target.name), set()

    def spy(job, run=backend.run):
        addresses.update(end.operand.tensor.data_ptr() for it in job.segments for end in it.ends if end.by_slot)
        addresses.update(
            end.group_scales.operand.tensor.data_ptr()
            for it in job.segments
            for end in it.ends
            if end.by_slot and end.group_scales
        )
        return run(job)

    monkeypatch.setattr(backend, "run", spy)
    monkeypatch.setattr(backend, "remember", lambda call, prepared: None)
    monkeypatch.setattr("rope_dispatch._ops.run.replays", ())
    return addresses


class Step(torch.nn.Module):
    """Stores in each layer, moves and shifts, and reads."""

    def __init__(self, table):
        super().__init__()
        self.table = table

    def forward(self, caches, new, q, q_out, slots, positions):
        for cache in caches:
            append_of(cache)(
                *new, cache, slots, self.table, positions, q=q, q_out=q_out, q_scale=q.new_ones(2).float() / 8
            )
        rd.move_tokens(caches, slots, slots.flip(0), table=self.table, shift=positions - 9)
        rd.move_tokens(caches[0], slots, table=self.table, shift=-3)
        return *caches[0].gather(slots), *caches[-1].gather(
            slots, dtype=torch.float32, table=self.table, positions=positions
        )


def inputs(target, caches, tokens):
    q, q_out = (
        target.guarded([tokens, 4, 64], torch.bfloat16),
        torch.zeros(tokens, 4, 64, device=target.device).to(E4M3),
    )
    new = [None if it is None else it.clone() for it in new_tokens(target, caches[0], tokens)]
    return new, q.clone(), q_out, target.slots(tokens, below=SLOTS), target.positions(tokens)


def run_both(target, function, step, caches, other_caches, tokens):
    new, q, q_out, *indices = inputs(target, caches, tokens)
    other_out = q_out.clone()
    results = function(caches, new, q, q_out, *indices)
    assert_same([q_out, *results], [other_out, *step(other_caches, new, q, other_out, *indices)], caches, other_caches)


@pytest.mark.parametrize("name", only_in_full(FORMATS, but=["mxfp4", "fp8_ds_mla"]))
@pytest.mark.ci
def test_a_step_is_one_graph_and_copies_no_cache(target, name, seen):
    caches, other_caches = twins(lambda: [make_cache(target, name) for _ in range(2)])
    function = compiled(step := Step(target.table(64)))
    run_both(target, function, step, caches, other_caches, 5)
    with torch.compiler.set_stance("fail_on_recompile"):
        run_both(target, function, step, caches, other_caches, 7)
    assert seen <= {it.data_ptr() for it in tensors_of(caches + other_caches)}


@pytest.mark.parametrize(
    "storage", only_in_full(["one pool", "a pool for each tensor", "own buffers"], but=["one pool"])
)
@pytest.mark.ci
def test_a_graph_that_is_reused_writes_each_layers_own_scales(target, storage, seen):
    def make():
        codes, scales = target.guarded([3, 2, SLOTS, 2, 64], torch.int8), target.guarded([3, 2, SLOTS, 2, 1])
        if storage == "a pool for each tensor":
            codes, scales = (list(zip(it[:, 0].clone(), it[:, 1].clone(), strict=True)) for it in (codes, scales))
        elif storage == "own buffers":
            codes, scales = ([[it.clone() for it in layer] for layer in pool] for pool in (codes, scales))
        return [
            rd.KVCache(*own, k_scale=rd.DynamicScales(k_scales), v_scale=rd.DynamicScales(v_scales))
            for own, (k_scales, v_scales) in zip(codes, scales, strict=True)
        ]

    (caches, other_caches), step = twins(make), Step(target.table(64))
    function = compiled(step)
    for layers in (slice(1, 2), slice(2, 3), slice(0, 2)):
        run_both(target, function, step, caches[layers], other_caches[layers], 5)
    assert_same([], [], caches, other_caches)
    assert seen <= {it.data_ptr() for it in tensors_of(caches + other_caches)}


@pytest.mark.parametrize("name", only_in_full(["fp8 by head", "keys alone", "5-D keys"], but=["fp8 by head"]))
def test_an_exported_step_is_saved_and_loaded(target, name):
    caches, other_caches = twins(lambda: [make_cache(target, name) for _ in range(2)])
    step = Step(target.table(64))
    torch.export.save(torch.export.export(step, (caches, *inputs(target, caches, 5))), file := io.BytesIO())
    run_both(target, torch.export.load(io.BytesIO(file.getvalue())).module(), step, caches, other_caches, 5)


@pytest.mark.ci
def test_a_packed_cache_that_is_wrapped_inside_compiled_code(target):
    def step(buffer, latent, k_pe, slots):
        cache = rd.MLACache.from_packed(buffer, "fp8_ds_mla")
        rd.append_mla(latent, k_pe, cache, slots)
        return cache.gather(slots)

    buffer = torch.randint(1, 100, (6, 4, 656), dtype=torch.uint8).to(target.device)
    twin, arguments = buffer.clone(), (target.guarded([5, 512]), target.guarded([5, 64]), target.slots(5, below=SLOTS))
    assert_same(compiled(step)(buffer, *arguments), step(twin, *arguments), [], [])
    assert torch.equal(buffer, twin)


def _store_in_halves(buffer, new, slots):
    rd.append_kv(new, new, rd.KVCache(buffer[0].view(torch.bfloat16), buffer[1].view(torch.bfloat16)), slots)


def _store_beside_scales(buffer, new, slots):
    scales = rd.DynamicScales(buffer[0, ..., 28:].view(torch.float32))
    rd.append_kv(new, None, rd.KVCache(buffer[0, ..., :16].view(torch.int8), None, k_scale=scales), slots)


def _store_by_an_adapter(buffer, new, slots):
    k_cache, v_cache = (buffer[half].flatten(1).view(torch.bfloat16) for half in range(2))
    rd.compat.sglang.store_cache(new.flatten(1), new.flatten(1), k_cache, v_cache, slots)


@pytest.mark.ci
@pytest.mark.parametrize("step", [_store_in_halves, _store_beside_scales, _store_by_an_adapter])
def test_a_slice_viewed_in_a_wider_dtype_inside_compiled_code_keeps_its_other_slots(target, step):
    buffer = torch.randint(1, 100, (2, SLOTS, 2, 32), dtype=torch.uint8).to(target.device)
    twin, arguments = buffer.clone(), (target.guarded([5, 2, 16]), target.slots(5, below=SLOTS))
    if torch.__version__ < "2.13":
        with pytest.raises(Exception, match="outside the compiled code"):
            compiled(step)(buffer, *arguments)
        torch.compiler.reset()
    torch.compile(step)(buffer, *arguments)
    step(twin, *arguments)
    assert torch.equal(buffer, twin)


def test_attention_may_read_a_packed_buffer_in_the_same_graph(target, seen):
    def step(cache, buffer, latent, k_pe, slots):
        rd.append_mla(latent, k_pe, cache, slots)
        return buffer.flatten(0, 1)[slots]

    buffers = [torch.zeros(2, 6, 4, 656, dtype=torch.uint8, device=target.device)[1] for _ in range(2)]
    caches = [rd.MLACache.from_packed(it, "fp8_ds_mla") for it in buffers]
    arguments = target.guarded([5, 512]), target.guarded([5, 64]), target.slots(5, below=SLOTS)
    rows = compiled(step)(caches[0], buffers[0], *arguments)
    assert_same([rows], [step(caches[1], buffers[1], *arguments)], caches[:1], caches[1:])
    assert seen <= {it.data_ptr() for it in tensors_of(caches)}


def test_slots_with_sinks(target):
    cache, positions = make_cache(target, "bf16"), target.positions(2, 5)
    find = lambda positions: cache.slots(positions, window=4, sinks=1)  # noqa: E731
    assert torch.equal(compiled(find, "aot_eager")(positions), find(positions))
