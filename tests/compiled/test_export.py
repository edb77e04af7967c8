import io

import pytest
import torch
from torch.export import Dim

import rope_dispatch as rd

from ..support.covering import only_in_full
from .helpers import on_cpu_and_gpu, outputs_and_gradients

pytestmark = on_cpu_and_gpu
both_modes = pytest.mark.parametrize("strict", [False, True])
# For a model that Dynamo, which is the strict mode's tracer, also traces in a test of torch.compile.
strict_in_full = pytest.mark.parametrize("strict", only_in_full([False, True], but=[False]))
TOKENS = Dim("tokens")


def forms(program):
    """As exported, after saving and loading, and decomposed around our ops, whose kernels round in their own way."""
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    table = {op: rule for op, rule in torch.export.default_decompositions().items() if "rope_dispatch" not in str(op)}
    return [it.module() for it in (program, torch.export.load(file), program.run_decompositions(table))]


class Rotating(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = rd.RopeTable.build(8, 64)

    def forward(self, q, kv, positions):
        q, k = rd.rotary_embedding(q * 2, kv, self.table, positions)
        q, _ = rd.apply_cos_sin(q, None, self.table.cos[positions], self.table.sin[positions], layout="bshd")
        return rd.mla_rope(q, kv, k[:, :, 0, :8], self.table, 3, layout="bshd")


@both_modes
def test_the_differentiable_ops(target, strict):
    def arguments(tokens):
        return [target.guarded([2, tokens, *head]).clone() for head in ((4, 24), (3, 32))], target.positions(2, tokens)

    model, (tensors, positions) = Rotating().to(target.device), arguments(5)
    program = torch.export.export(model, (*tensors, positions), dynamic_shapes=[{1: TOKENS}] * 3, strict=strict)
    assert all(f"rope_dispatch.{op}" in str(program.graph) for op in ("rotary_embedding", "apply_cos_sin", "mla_rope"))
    for module in (*forms(program), program.run_decompositions().module()):
        inputs = arguments(9)
        torch.testing.assert_close(outputs_and_gradients(module, *inputs), outputs_and_gradients(model, *inputs))


class Appending(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = rd.RopeTable.build(8, 64)
        self.register_buffer("pool", torch.zeros(2, 4, 4, 2, 8))

    def forward(self, qkv, positions, cache=None):
        cache = cache or rd.KVCache(self.pool[0], self.pool[1])
        q, k, v = qkv.unbind(1)
        q, _ = rd.append_kv(
            k, v, cache, cache.slots(positions, rows=positions // 4, window=4), self.table, positions, q=q
        )
        return q, cache.k + 2 * cache.v


@both_modes
@pytest.mark.parametrize("cache", ["a buffer", "an input"])
def test_append_kv(target, strict, cache):
    def arguments(tokens):
        torch.manual_seed(tokens)
        caches = [rd.KVCache(*(target.guarded([4, 4, 2, 8]).clone() for _ in "kv"))] if cache == "an input" else []
        return target.guarded([tokens, 3, 2, 8]).clone(), target.slots(tokens, below=16), *caches

    shapes = [{0: TOKENS}, {0: TOKENS}, *([[None, None]] if cache == "an input" else [])]
    program = torch.export.export(Appending().to(target.device), arguments(5), dynamic_shapes=shapes, strict=strict)
    for module in forms(program):
        inputs, twins, model = arguments(9), arguments(9), Appending().to(target.device)
        module.load_state_dict(model.state_dict(), strict=cache == "a buffer")
        torch.testing.assert_close(module(*inputs), model(*twins))
        if cache == "a buffer":
            torch.testing.assert_close(module.state_dict()["pool"], model.pool)
        else:
            assert torch.equal(inputs[2].v, twins[2].v)
