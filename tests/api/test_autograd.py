"""Finite differences in fp64, and everything in PyTorch that differentiates."""

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import rope_dispatch as rd

from ..support.harness import STYLES

POSITIONS = torch.tensor([[2, -1], [2, 1]])


def random(*shape):
    return torch.randn(shape, dtype=torch.float64)


def rotary_embedding(q, k, k_pe, cos, sin, style="half", inplace=False):
    table = rd.RopeTable(cos, sin, style=style)
    return rd.rotary_embedding(q * 1, k * 1, table, POSITIONS, rotary_offset=1, inplace=inplace)


def rotary_embedding_from_an_int(q, k, k_pe, cos, sin, style="half", inplace=False):
    table = rd.RopeTable(cos, sin, style=style)
    return rd.rotary_embedding((q * 1)[..., :4], None, table, 1, layout="sbhd", inverse=True, inplace=inplace)[:1]


def apply_cos_sin(q, k, k_pe, cos, sin, style="half", inplace=False):
    return rd.apply_cos_sin(q * 1, k * 1, cos[POSITIONS], sin[POSITIONS], layout="bshd", style=style, inplace=inplace)


def mla_rope(q, kv, k_pe, cos, sin, style="half", inplace=False):
    return rd.mla_rope(q * 1, kv, k_pe, rd.RopeTable(cos, sin, style=style), POSITIONS, inplace=inplace)


def normed(q, k, k_pe, cos, sin, style="half", inplace=False):
    """k_pe stands in for the weights, and the positions have two axes."""
    table, weights = rd.RopeTable(cos, sin, style=style, axes=[1, 0]), k_pe.flatten()
    norms = {"q_norm": rd.HeadNorm(weights[:6], 0.1), "k_norm": rd.HeadNorm(weights[6:11], 0.2, 1.0)}
    positions = torch.stack([POSITIONS, POSITIONS.T])
    return rd.rotary_embedding(q * 1, k * 1, table, positions, rotary_offset=1, inplace=inplace, **norms)


def normed_by_own_angles(q, k, k_pe, cos, sin, style="half", inplace=False):
    options = {"layout": "bshd", "style": style, "inplace": inplace, "q_norm": rd.HeadNorm(k_pe.flatten()[:6], 0.1)}
    return rd.apply_cos_sin(q * 1, k * 1, cos[POSITIONS], sin[POSITIONS], **options)


def normed_k_alone(q, k, k_pe, cos, sin, style="half", inplace=False):
    table, norm = rd.RopeTable(cos, sin, style=style), rd.HeadNorm(k_pe.flatten()[:5], 0.1)
    return rd.rotary_embedding(q * 1, k * 1, table, POSITIONS, inverse=True, k_norm=norm, inplace=inplace)


def layer_normed(q, k, k_pe, cos, sin, style="half", inplace=False):
    """q's LayerNorm has a bias. k's norm spans its heads, and follows a rotation by each head's own angles."""
    numbers, options = k_pe.flatten(), {"layout": "bshd", "style": style, "inplace": inplace}
    k_norm = rd.HeadNorm(numbers[6:16], 0.2, bias=numbers[:5], across_heads=True, after_rotation=True)
    by_head = [plane[POSITIONS][:, :, None] * plane[:2] for plane in (cos, sin)]
    k, _ = rd.apply_cos_sin(k * 1, None, *by_head, q_norm=k_norm, **options)
    q_norm = rd.HeadNorm(numbers[:6], 0.1, bias=numbers[8:14], centered=True)
    return *rd.apply_cos_sin(q * 1, None, cos[POSITIONS], sin[POSITIONS], q_norm=q_norm, **options)[:1], k


def computed_angles(q, k, k_pe, cos, sin, style="half", inplace=False):
    table, positions = COMPUTED[style], torch.stack([POSITIONS, POSITIONS.T]) * 0.75
    norms = {"q_norm": rd.HeadNorm(None, 0.1), "k_norm": rd.HeadNorm(k_pe.flatten()[:10].view(2, 5), centered=True)}
    q, k = rd.rotary_embedding(q * 1, k * 1, table, positions, inplace=inplace, **norms)
    return rd.mla_rope(q, k * 1, k_pe, table, positions)


COMPUTED = {style: rd.RopeTable.axial([2, 2], 4, style=style, stored=False) for style in STYLES}
LINEAR_OPS = [rotary_embedding, rotary_embedding_from_an_int, apply_cos_sin, mla_rope]
every_op = pytest.mark.parametrize("op", LINEAR_OPS)


def inputs():
    return random(2, 2, 1, 6), random(2, 2, 2, 5), random(2, 2, 4), random(3, 2), random(3, 2)


def flattened(op, **options):
    return lambda *arguments: torch.cat([output.flatten() for output in op(*arguments, **options)])


@pytest.mark.parametrize(
    "op", [*LINEAR_OPS, normed, normed_k_alone, normed_by_own_angles, layer_normed, computed_angles]
)
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.slow
def test_gradcheck_and_gradgradcheck(op, style, learned, inplace):
    arguments = inputs()
    for tensor in arguments[: None if learned else 3]:
        tensor.requires_grad_()

    def function(*arguments):
        return op(*arguments, style=style, inplace=inplace)

    assert gradcheck(
        function, arguments, check_forward_ad=True, check_batched_grad=True, check_batched_forward_grad=True
    )
    assert gradgradcheck(function, arguments, check_fwd_over_rev=True, check_batched_grad=True, fast_mode=True)


def test_positions_have_no_derivative_in_forward_mode_either():
    q, positions = random(2, 1, 4), torch.ones(2)
    with pytest.raises(ValueError, match="positions have no derivative"), forward_ad.dual_level():
        rd.rotary_embedding(q, None, COMPUTED["half"], forward_ad.make_dual(positions, positions))


@every_op
@pytest.mark.parametrize("inplace", [False, True])
def test_torch_func_gives_the_jacobian(op, inplace):
    arguments, function = inputs(), flattened(op, inplace=inplace)
    # The ops are linear in each argument, so a difference is exact.
    for place in range(5):

        def of_one(value, place=place):
            return function(*arguments[:place], value, *arguments[place + 1 :])

        at = arguments[place]
        steps = torch.eye(at.numel(), dtype=at.dtype).view(-1, *at.shape)
        exact = torch.stack([of_one(at + step) - of_one(at) for step in steps], dim=1).unflatten(1, at.shape)
        torch.testing.assert_close(torch.func.jacrev(of_one)(at), exact)
        if not inplace or place < 3:  # PyTorch has no in-place write of a batch into one tensor
            torch.testing.assert_close(torch.func.jacfwd(of_one)(at), exact)


@every_op
def test_vmap_and_functionalize(op):
    batch, function = [inputs() for _ in range(3)], flattened(op, inplace=True)
    expected = torch.stack([function(*arguments) for arguments in batch])
    torch.testing.assert_close(torch.vmap(function)(*map(torch.stack, zip(*batch, strict=True))), expected)
    torch.testing.assert_close(torch.func.functionalize(function)(*batch[0]), expected[0])


def test_vmap_over_positions_checks_them():
    q, table = random(2, 1, 4), rd.RopeTable.build(4, 8)

    def rotate(positions):
        return rd.rotary_embedding(q, None, table, positions)[0]

    torch.testing.assert_close(torch.vmap(rotate, in_dims=1)(POSITIONS), torch.stack([*map(rotate, POSITIONS.T)]))
    with pytest.raises(IndexError, match="is 8, but the table holds 0 to 7"):
        torch.vmap(rotate)(POSITIONS + 6)


@pytest.mark.places("cpu", "emulated", "python", "gpu")
def test_a_tangent_is_not_lost_after_calls_without_one(target):
    q, tangent, table = target.guarded([4, 2, 16]), target.guarded([4, 2, 16]), target.table(16)

    def rotate(q):
        return rd.rotary_embedding(q, None, table, layout="thd", backend=f"{target.name},torch")[0]

    expected, _ = rotate(tangent), rotate(q)
    with forward_ad.dual_level():
        torch.testing.assert_close(forward_ad.unpack_dual(rotate(forward_ad.make_dual(q, tangent))).tangent, expected)
    torch.testing.assert_close(torch.func.jvp(rotate, (q,), (tangent,))[1], expected)


def test_append_kv_refuses_every_kind_of_differentiation():
    k, cache, slots = random(1, 1, 4), rd.KVCache(random(2, 1, 4), random(2, 1, 4)), torch.tensor([0])
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match=r"for inference.*v has a forward-mode tangent"):
        rd.append_kv(k, forward_ad.make_dual(k, k.clone()), cache, slots)
    with pytest.raises(RuntimeError, match=r"for inference.*torch\.func"):
        torch.vmap(lambda k: rd.append_kv(k, k, cache, slots)[1])(k[None])


def test_a_learned_table_trains_when_k_pe_shares_the_buffer_that_q_overwrites():
    def step(fused, kv, cos, sin):
        fused = fused * 1
        return rd.mla_rope(fused[:, :, :2], kv, fused[:, :, 2, :4], rd.RopeTable(cos, sin), POSITIONS, inplace=True)

    assert gradcheck(step, [random(*shape).requires_grad_() for shape in ((2, 2, 3, 6), (2, 2, 1, 5), (3, 2), (3, 2))])


def test_a_learned_table_trains_in_half_precision_under_autocast():
    owner = torch.nn.Module()
    owner.cos, owner.sin = (torch.nn.Parameter(torch.ones(3, 2)) for _ in range(2))
    table, q = rd.RopeTable(owner.cos, owner.sin, rotary_dim=4), torch.ones(3, 1, 6, dtype=torch.float16)
    assert rd.explain(rd.rotary_embedding, q, None, table, layout="thd").backend == "torch"
    with torch.autocast("cpu", torch.bfloat16):
        rotated, _ = rd.rotary_embedding(q, None, table, layout="thd")
    rotated.sum().backward()
    assert (rotated.dtype, owner.cos.grad.tolist()) == (torch.float16, [[2, 2]] * 3)


@every_op
def test_no_activation_is_saved(op):
    arguments, saved = inputs(), []
    for tensor in arguments[:3]:
        tensor.requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape[-1]), lambda _: None):
        op(*arguments)
    assert set(saved) == {2}  # the width of cos, sin and the positions


def test_positions_that_changed_since_the_forward_are_noticed():
    positions = POSITIONS.clone()
    rotated, _ = rd.rotary_embedding(random(2, 2, 1, 4).requires_grad_(), None, rd.RopeTable.build(4, 8), positions)
    positions += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        rotated.sum().backward()


def test_an_overwritten_tensor_that_was_saved_is_noticed():
    q = random(2, 1, 4).requires_grad_().exp()
    rd.rotary_embedding(q, None, rd.RopeTable.build(4, 8), layout="thd", inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        q.sum().backward()


def test_positions_and_angles_made_in_inference_mode_can_be_trained_with():
    with torch.inference_mode():
        table, positions = rd.RopeTable(torch.ones(4, 2), torch.zeros(4, 2)), POSITIONS.clone()
    q = random(2, 2, 1, 4).requires_grad_()
    rd.rotary_embedding(q, None, table, positions)[0].sum().backward()
    assert torch.equal(q.grad, torch.ones_like(q))


@every_op
@pytest.mark.parametrize("policy", [CheckpointPolicy.PREFER_SAVE, CheckpointPolicy.PREFER_RECOMPUTE])
def test_selective_checkpointing_sees_the_ops(op, policy):
    arguments, seen = inputs(), set()
    q = arguments[0].requires_grad_()

    def choose(context, operator, *args, **kwargs):
        seen.add(operator.namespace)
        return policy if operator.namespace == "rope_dispatch" else CheckpointPolicy.PREFER_RECOMPUTE

    def loss(*arguments):
        return flattened(op, inplace=True)(*arguments).square().sum()

    result = checkpoint(
        loss, *arguments, use_reentrant=False, context_fn=lambda: create_selective_checkpoint_contexts(choose)
    )
    torch.testing.assert_close(torch.autograd.grad(result, q), torch.autograd.grad(loss(*arguments), q))
    assert "rope_dispatch" in seen


def test_torch_func_agrees_with_autograd_through_a_norm():
    arguments, function = inputs(), flattened(normed)
    expected = torch.autograd.functional.jacobian(lambda *it: function(*it, *arguments[3:]), arguments[:3])
    torch.testing.assert_close(torch.func.jacrev(function, argnums=(0, 1, 2))(*arguments), expected)
