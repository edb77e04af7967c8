"""A call that overwrites a tensor gives the right gradient, or an error, whoever else reads that tensor."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import rope_dispatch as rd
from rope_dispatch.compat import flash_attn, flashinfer, megatron, sglang, vllm

from ..compiled.conftest import _fresh_compiler  # noqa: F401
from ..compiled.helpers import compiled, inductor_in_full, on_cpu_and_gpu
from .helpers import cos_sin_cache

SHAPE = 2, 3, 6, 8  # a tensor to overwrite. A projection has twice its heads


def _megatron(x, cos, sin):
    return megatron.fused_apply_mla_rope_for_q(x, cos[:, :2].repeat(1, 2), sin[:, :2].repeat(1, 2), 4, 4)


def _packed(function, parts):
    return lambda x, *planes: function(x.unflatten(2, (parts, -1)), *planes).flatten(2, 3)


ADAPTERS = {
    "x": lambda x, *planes: flash_attn.apply_rotary_emb(x, *planes, inplace=True),
    "qkv": lambda x, *planes: flash_attn.apply_rotary_emb_qkv_(x, *planes, num_heads_q=2),
    "qkv of 5 dimensions": _packed(flash_attn.apply_rotary_emb_qkv_, 3),
    "kv": _packed(flash_attn.apply_rotary_emb_kv_, 2),
    "module": lambda x, *_: flash_attn.RotaryEmbedding(8, device=x.device)(x, num_heads_q=2),
    "megatron": _megatron,
}


class _Tripled(torch.autograd.Function):
    """Returns a view, as a tensor-parallel layer may, and has a gradient that must not be skipped."""

    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient


def _whole(x):
    return x, x, x.new_zeros(())


# From a leaf and a projection, to the projection's result, the tensor to overwrite, and the rest.
HOLDERS = {
    "result": lambda leaf, project: _whole(project(leaf[:, :, :6])),
    "reshaped": lambda leaf, project: _whole(project(leaf[:, :, :6].flatten()).view(SHAPE)),
    "slice": lambda leaf, project: (whole := project(leaf), whole[:, :, :6], whole[:, :, 6:]),
    "chunk": lambda leaf, project: (whole := project(leaf), *whole.chunk(2, 2)),
    "reshaped chunk": lambda leaf, project: (whole := project(leaf.flatten()).view(leaf.shape), *whole.chunk(2, 2)),
    "chunk beside a slice": lambda leaf, project: (whole := project(leaf), whole.chunk(2, 2)[0], whole[:, :, 6:]),
    "Function's view": lambda leaf, project: _whole(_Tripled.apply(project(leaf[:, :, :6]))),
    "Function's chunk": lambda leaf, project: (whole := _Tripled.apply(project(leaf)), *whole.chunk(2, 2)),
}
RECORDED = "result", "reshaped", "slice"
USES = "result", "ignored", "whole", "whole and rest", "saved by tanh", "saved", "whole saved"


def weighted(tensor):
    return (tensor * torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape).sin()).sum()


def loss(leaf, planes, rotate, holder, use, on_a_copy):
    whole, x, rest = HOLDERS[holder](leaf, torch.tanh if use == "saved by tanh" else lambda values: 2 * values)
    earlier = weighted(x * x) if use == "saved" else weighted(whole * whole) if use == "whole saved" else 0
    result = rotate(x.clone() if on_a_copy else x, *planes)
    if on_a_copy:
        whole, x = torch.cat([result, whole[:, :, 6:]], 2), result
    if use == "whole":
        return weighted(whole)
    return earlier + weighted({"ignored": x, "whole and rest": whole}.get(use, result)) + weighted(rest)


def gradient(function, leaf, *arguments):
    leaf = leaf.clone().requires_grad_()
    return torch.autograd.grad(function(leaf, *arguments), leaf)[0]


def check(target, adapter, holder, use, wrap=lambda function: function):
    leaf, planes = torch.randn(2, 3, 12, 8, device=target.device), cos_sin_cache(target, 8).chunk(2, 1)
    arguments = leaf, planes, ADAPTERS[adapter], holder, use
    if use == "result" or (holder in RECORDED and "saved" not in use):
        torch.testing.assert_close(gradient(wrap(loss), *arguments, False), gradient(loss, *arguments, True))
    else:
        with pytest.raises(RuntimeError, match=r"modified (by an )?inplace"):
            gradient(wrap(loss), *arguments, False)


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_the_gradient_is_right_or_refused(target, adapter):
    for holder in HOLDERS:
        for use in USES:
            check(target, adapter, holder, use)


@on_cpu_and_gpu[0]
@on_cpu_and_gpu[1]
@pytest.mark.parametrize(
    ("adapter", "holder", "use"),
    [
        ("megatron", "reshaped", "ignored"),
        ("kv", "result", "saved by tanh"),
        ("qkv", "chunk beside a slice", "result"),
        ("qkv", "chunk", "ignored"),
        ("x", "chunk", "saved by tanh"),
        ("x", "reshaped chunk", "whole"),
    ],
)
def test_compiled(target, adapter, holder, use, request):
    check(target, adapter, holder, use, lambda function: compiled(function, inductor_in_full(request), dynamic=False))


@on_cpu_and_gpu[0]
@on_cpu_and_gpu[1]
def test_a_graph_that_cannot_raise_gives_nan(target, request):
    leaf, planes = torch.randn(2, 3, 12, 8, device=target.device), cos_sin_cache(target, 8).chunk(2, 1)
    fast = compiled(loss, inductor_in_full(request), dynamic=False)
    assert gradient(fast, leaf, planes, ADAPTERS["x"], "chunk", "whole saved", False)[:, :, :6].isnan().any()


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_a_leaf_that_an_earlier_op_saved(target, adapter):
    leaf = torch.randn(SHAPE, device=target.device, requires_grad=True)
    earlier = weighted(leaf * leaf)
    ADAPTERS[adapter](leaf, *cos_sin_cache(target, 8).chunk(2, 1))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        earlier.backward()


PARTS = {"slices": lambda leaf: (leaf[:, :, :6], leaf[:, :, 6:]), "chunks": lambda leaf: leaf.chunk(2, 2)}


@pytest.mark.parametrize("cut", PARTS)
@pytest.mark.parametrize("with_result", [False, True])
@pytest.mark.parametrize("adapter", ["x", "qkv", "megatron"])
def test_a_part_of_a_leaf_that_an_earlier_op_saved_whole(target, adapter, cut, with_result):
    leaf = torch.randn(2, 3, 12, 8, device=target.device, requires_grad=True)
    earlier = weighted(leaf * leaf)
    result = ADAPTERS[adapter](PARTS[cut](leaf)[0], *cos_sin_cache(target, 8).chunk(2, 1))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(earlier + weighted(result) if with_result else earlier, leaf)


@pytest.mark.parametrize("cut", PARTS)
def test_the_parts_of_a_leaf_are_overwritten_at_every_step(target, cut):
    def step(leaf, inplace):
        parts = [flash_attn.apply_rotary_emb(part, *planes, inplace=inplace) for part in PARTS[cut](leaf)]
        return weighted(parts[0] * parts[1])

    leaf, planes = torch.randn(2, 3, 12, 8, device=target.device), cos_sin_cache(target, 8).chunk(2, 1)
    losses = []
    for _ in range(3):
        expected = gradient(step, leaf.detach(), False)
        losses.append(step(leaf.requires_grad_(), True))
        torch.testing.assert_close(torch.autograd.grad(losses[-1], leaf)[0], expected)
    losses.clear()
    torch.testing.assert_close(torch.autograd.grad(leaf.square().sum(), leaf)[0], 2 * leaf)


ENGINES = {
    "vllm": lambda q, k, table, at: vllm.rotary_embedding(at, q, k, 8, table, True),
    "sglang": lambda q, k, table, at: sglang.apply_rope_inplace(q, k, table, at, is_neox=True),
    "flashinfer": lambda q, k, table, at: flashinfer.apply_rope_pos_ids_inplace(q, k, at),
}


@pytest.mark.backends("torch")  # the one that serves float64
@pytest.mark.parametrize("engine", ENGINES)
def test_an_engines_call_is_a_write_that_autograd_sees(target, engine):
    def step(leaf, project):
        ENGINES[engine](q := project(leaf), leaf.detach().clone(), table, positions)
        return weighted(q)

    leaf, table = torch.randn(3, 2, 8, device=target.device, dtype=torch.float64), cos_sin_cache(target, 8)
    positions = target.positions(3)
    with rd.use_backend("torch"):
        assert torch.autograd.gradcheck(lambda leaf: step(leaf, lambda x: 2 * x), leaf.requires_grad_())
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            gradient(step, leaf, torch.tanh)


def test_a_chunk_of_a_result_that_a_function_saved(target):
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(result := x.exp())
            return result

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0]

    leaf, planes = torch.randn(2, 3, 12, 8, device=target.device), cos_sin_cache(target, 8).chunk(2, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient(lambda leaf: weighted(ADAPTERS["x"](Exp.apply(leaf).chunk(2, 2)[0], *planes)), leaf)


def test_leaves_in_one_buffer_are_overwritten_in_turn(target):
    buffer, planes = torch.randn(2, *SHAPE, device=target.device), cos_sin_cache(target, 8).chunk(2, 1)
    expected = gradient(lambda leaf: weighted(flash_attn.apply_rotary_emb(leaf, *planes)), buffer[0])
    leaves = [part.detach().requires_grad_() for part in buffer]
    results = [ADAPTERS["x"](leaf, *planes) for leaf in leaves]
    torch.testing.assert_close(torch.autograd.grad(sum(map(weighted, results)), leaves), (expected, expected))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_chunks_beside_saved_ones_in_a_checkpoint_and_backward_twice(target, use_reentrant):
    def step(leaf, inplace):
        q, k, gate = (2 * leaf).chunk(3, 2)
        gate = gate * gate
        q = flash_attn.apply_rotary_emb(q, *planes, inplace=inplace).square()
        k = flash_attn.apply_rotary_emb(k, *planes, inplace=inplace)
        return weighted(q * flash_attn.apply_rotary_emb(k, *planes, inplace=inplace) * gate)

    leaf, planes = torch.randn(SHAPE, device=target.device), cos_sin_cache(target, 8).chunk(2, 1)
    expected = gradient(step, leaf, False)
    total = checkpoint(step, leaf.requires_grad_(), True, use_reentrant=use_reentrant)
    for _ in range(2):
        total.backward(retain_graph=True)
    torch.testing.assert_close(leaf.grad, 2 * expected)


def test_a_norms_weight_is_trained_where_only_k_needs_a_gradient(target):
    q, k = torch.randn(2, 3, 2, 8, device=target.device)
    table, positions = cos_sin_cache(target, 8), target.positions(3)

    def adapted(weight):
        keys = 1 * k.clone().requires_grad_()
        sglang.fused_inplace_qknorm_rope(q.clone(), keys, weight.detach(), weight, table, positions, is_neox=True)
        return weighted(keys)

    def native(weight):
        rope = rd.RopeTable.from_cos_sin_cache(table)
        return weighted(rd.rotary_embedding(k, None, rope, positions, q_norm=rd.HeadNorm(weight, 1e-6))[0])

    weight = torch.randn(8, device=target.device)
    torch.testing.assert_close(gradient(adapted, weight), gradient(native, weight))
