"""Tensors whose memory is not there: autograd's zero gradients, and storage that was freed or shrunk."""

import pytest
import torch

import rope_dispatch as rd

from ..support.harness import Snapshot

# The model of an NPU has no tensors without memory.
pytestmark = pytest.mark.places(
    "cpu", "deferred", "emulated", "python", "interpreted", "gpu", "general", "portable", "npu"
)
OPS = {
    "rotary_embedding": lambda q, table, **options: rd.rotary_embedding(q, None, table, **options),
    "with a norm": lambda q, table, **options: rd.rotary_embedding(
        q, None, table, q_norm=rd.HeadNorm(q[0, 0]), **options
    ),
    "apply_cos_sin": lambda q, table, **options: rd.apply_cos_sin(q, q, table.cos[:4], table.sin[:4], **options),
    "mla_rope": lambda q, table, **options: rd.mla_rope(q, q, q[:, 0, :16], table, **options),
}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("derivative", ["of sgn", "the second of abs"])
def test_a_gradient_that_autograd_knows_to_be_zero(target, op, derivative):
    q = target.guarded([4, 2, 32]).requires_grad_()
    backend = f"{target.name},torch"  # a norm's second derivative is the torch backend's
    for _ in range(2):
        outputs = [it for it in OPS[op](q, target.table(16), layout="thd", backend=backend) if it is not None]
        if derivative == "of sgn":
            loss = sum(it.sgn().sum() for it in outputs)
        else:
            (first,) = torch.autograd.grad(sum(it.abs().sum() for it in outputs), q, create_graph=True)
            loss = first.sum()
        (gradient,) = torch.autograd.grad(loss, q)
        assert gradient.isfinite().all()
        assert gradient.any() == (op == "with a norm" and derivative != "of sgn")  # only a norm is not linear


def test_a_zero_tensor_is_read_as_zeros_and_never_written(target):
    new, slots = target.guarded([3, 2, 16]), target.slots(3, below=8)
    zeros = torch._efficientzerotensor(new.shape, device=target.device)
    cache = rd.KVCache(*target.guarded([2, 8, 2, 16]))
    rd.append_kv(new, zeros, cache, slots, backend=target.backend)
    assert torch.equal(cache.k[slots], new)
    assert not cache.v[slots].any()
    with pytest.raises(RuntimeError, match="q is written, but is one of autograd's zero tensors"):
        rd.rotary_embedding(zeros, None, target.table(16), slots, inplace=True, backend=target.backend)


@pytest.mark.parametrize("kept_bytes", [0, 8])
@pytest.mark.parametrize("name", ["cache.k", "cache.v", "k", "v", "q", "slots", "positions", "table.sin"])
def test_freed_storage_is_refused_after_a_valid_call(target, name, kept_bytes):
    tensors = {it: target.guarded([8 if "cache" in it else 3, 2, 16]).clone() for it in ("cache.k", "cache.v", *"qkv")}
    tensors |= {"slots": target.slots(3, below=8).clone(), "positions": target.positions(3)}
    tensors |= {it: target.guarded([64, 8]).clone() for it in ("table.cos", "table.sin")}
    cache_k, cache_v, q, k, v, slots, positions, cos, sin = tensors.values()
    cache, table = rd.KVCache(cache_k, cache_v), rd.RopeTable(cos, sin)
    calls = [lambda: rd.append_kv(k, v, cache, slots, table, positions, q=q, backend=target.backend)]
    if name in ("q", "k", "positions", "table.sin"):
        calls.append(lambda: rd.rotary_embedding(q, k, table, positions, backend=target.backend))
    for call in calls:
        call()
    tensors.pop(name).untyped_storage().resize_(kept_bytes)
    before = Snapshot(*tensors.values())
    for call in calls:
        with pytest.raises(RuntimeError, match=rf"^{name} needs \d+ bytes, but its storage was freed or shrunk"):
            call()
    before.assert_unchanged()
