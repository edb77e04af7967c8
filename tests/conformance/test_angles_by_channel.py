"""cos and sin with a column for each channel, as the patch passes a model's own. A pair's two columns may differ."""

import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import rope_dispatch as rd

from ..support.harness import DTYPES, STYLES, Snapshot, as_if_many_tokens
from ..support.tables import rotate_by_channel

NORMS = [None, {}, {"after_rotation": True}, {"across_heads": True}, {"centered": True}]


def model_code(x, cos, sin, style, offset, norm):
    def normed(x):
        dims = (2, 3) if norm.across_heads else (3,)
        x = x - x.mean(dims, keepdim=True) if norm.centered else x
        return x * (x.square().mean(dims, keepdim=True) + norm.eps).rsqrt() * norm.weight

    x = normed(x) if norm and not norm.after_rotation else x
    before, x, after = x.tensor_split([offset, offset + cos.shape[-1]], -1)
    if style == "interleaved":
        partners = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    else:
        x = x if style == "half" else torch.cat([x[..., ::2], x[..., 1::2]], -1)
        partners = torch.cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1)
    x = torch.cat([before, x * cos + partners * sin, after], -1)
    return normed(x) if norm and norm.after_rotation else x


def check(target, dtype, style, kind, pairs, offset, table_heads, table_dtype, step):
    width = offset + 2 * pairs + offset // 2
    q, k = (target.guarded([2, 5, heads, width], dtype).requires_grad_() for heads in (9, table_heads or 2))
    cos, sin = (target.guarded([2, 5, table_heads or 1, 2 * pairs * step], table_dtype)[..., ::step] for _ in "cs")
    weights = [] if kind is None else [target.guarded([width]).requires_grad_() for _ in "qk"]
    gradients = [target.guarded(heads.shape, dtype) for heads in (q, k)]

    def norms_of(weights):
        return [rd.HeadNorm(weight, 1e-3, **kind) for weight in weights] or [None, None]

    exact = [tensor.detach().cpu().double().requires_grad_() for tensor in (q, k, *weights)]
    planes = cos.cpu().double(), sin.cpu().double()
    wanted = [
        model_code(x, *planes, style, offset, norm) for x, norm in zip(exact[:2], norms_of(exact[2:]), strict=True)
    ]
    wanted += torch.autograd.grad(wanted, exact, [gradient.cpu().double() for gradient in gradients])
    before = Snapshot(q, k, cos, sin)
    for _ in range(2):  # the second is a replay
        found = list(rotate_by_channel(q, k, cos, sin, style, offset, norms_of(weights), target.backend))
        found += torch.autograd.grad(found, [q, k, *weights], gradients)
        for got, value in zip(found, wanted, strict=True):
            ulps = 16 if got.dtype == torch.float32 else 3 if target.name == "ascend" else 1
            bound = ulps * torch.finfo(got.dtype).eps * value.abs().max().item()
            torch.testing.assert_close(got.cpu().double(), value, rtol=0, atol=bound)
    before.assert_unchanged()


@pytest.mark.parametrize("seed", range(len(STYLES) * len(NORMS)))
def test_results_and_gradients(target, seed):
    dice, style, kind = random.Random(seed), STYLES[seed % len(STYLES)], NORMS[seed % len(NORMS)]
    dtype = DTYPES[seed // len(STYLES) % len(DTYPES)]
    sizes = dice.choice([3, 8, 32, 64]), dice.choice([0, 0, 5, 16]), dice.choice([0, 0, 0, 9])
    with as_if_many_tokens():
        check(target, dtype, style, kind, *sizes, dice.choice([dtype, torch.float32]), dice.choice([1, 1, 1, 2]))


@pytest.mark.parametrize("style", STYLES)
def test_a_decoding_step(target, style):
    check(target, torch.bfloat16, style, {}, 64, 0, 0, torch.bfloat16, 1)


@pytest.mark.parametrize("style", STYLES)
def test_a_block_shares_its_angles_under_a_wide_norm(target, style):
    with as_if_many_tokens():
        check(target, torch.bfloat16, style, {"across_heads": True}, 64, 0, 0, torch.float32, 1)


@pytest.mark.targets("cpu-cpu", "cuda-gpu")
def test_through_the_registered_ops(target):
    class Passive(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.add(op)
            return op(*args, **(kwargs or {}))

    seen = set()
    with Passive():
        check(target, torch.float32, "interleaved_to_half", {}, 8, 0, 0, torch.float32, 1)
    assert {torch.ops.rope_dispatch.apply_cos_sin.default, torch.ops.rope_dispatch.norm_gradients.default} <= seen


def test_an_odd_count_of_columns(target):
    with pytest.raises(ValueError, match="a column for each channel of each pair"):
        rotate_by_channel(target.guarded([1, 2, 1, 8]), None, *target.guarded([2, 1, 2, 7]), backend=target.backend)
