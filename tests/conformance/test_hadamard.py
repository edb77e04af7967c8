"""Hadamard tables and `q_factor`: their purpose, the kernels' tilings, and gradients. Generated calls cover more."""

import contextlib
import copy
import pickle

import pytest
import torch
from torch.nn import functional as F

import rope_dispatch as rd

from ..support.harness import STYLES, as_if_many_tokens
from ..support.reading import check_gather, check_move


@pytest.mark.parametrize(
    ("width", "rotary_dim", "offset", "size"),
    [(128, 128, 0, 128), (128, 64, 0, 128), (256, 64, 192, 256), (96, 96, 0, 32), (512, 512, 0, 256), (64, 32, 0, 2)],
)
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("is_long", [False, True])
def test_real_shapes_through_a_cache(target, is_long, style, width, rotary_dim, offset, size):
    table = target.table(rotary_dim, style=style).with_hadamard(size)
    q, k, v = target.guarded([3, 7, width], torch.bfloat16).split([3, 2, 2], dim=1)
    scales = rd.DynamicScales(target.guarded([8, 2, 1]))
    cache = rd.KVCache(target.guarded([8, 2, width], torch.int8), v.new_zeros(8, 2, width), k_scale=scales)
    slots, positions = target.slots(3, below=8), target.positions(3)
    with as_if_many_tokens() if is_long else contextlib.nullcontext():
        target.check_append(k, v, cache, slots, table, positions, q, rotary_offset=offset, inplace=True)
        target.check_rotary(q, k, table, positions, rotary_offset=offset, inverse=True, inplace=True)
    check_move(target, cache, slots, table=table, shift=-3, rotary_offset=offset)
    check_gather(target, cache, slots, table=table, positions=positions, rotary_offset=offset)


def test_scores_stay_the_same_and_an_outlier_costs_less(target):
    plain, positions, slots = target.table(64), target.positions(8), target.slots(8, below=8)
    q, k = target.guarded([2, 8, 1, 64])
    k[..., 31] = 40
    errors = []
    for table in (plain, plain.with_hadamard(64)):
        scales = rd.DynamicScales(target.guarded([8, 1, 1]))
        cache = rd.KVCache(target.guarded([8, 1, 64], torch.int8), None, k_scale=scales)
        queries, keys = rd.append_kv(k, None, cache, slots, table, positions, q=q, backend=target.backend)
        scores = queries[:, 0].cpu() @ keys[:, 0].cpu().T
        errors.append((scores, (cache.gather(slots, dtype=torch.float32)[0] - keys).norm().item()))
    torch.testing.assert_close(errors[1][0], errors[0][0], rtol=0, atol=1e-4)
    assert errors[1][1] < errors[0][1] / 3


def test_a_shift_gives_the_keys_of_the_new_position(target):
    table, slots = target.table(32).with_hadamard(64), target.slots(4, below=4)
    k, cache = target.guarded([4, 2, 64]), rd.KVCache(target.guarded([4, 2, 64]), None)
    rd.append_kv(k, None, cache, slots, table, slots + 9, backend=target.backend)
    rd.move_tokens(cache, slots, table=table, shift=-9, backend=target.backend)
    torch.testing.assert_close(cache.k[slots], rd.rotary_embedding(k, None, table, slots, backend=target.backend)[0])


def by_formula(heads, norm, table, positions, inverse, factor):
    """For the "half" style, in ops that autograd follows."""
    matrix = torch.ones(1, 1, dtype=heads.dtype)
    while len(matrix) < table.hadamard:
        matrix = torch.kron(heads.new_tensor([[1, 1], [1, -1]]) / 2**0.5, matrix)

    def transformed(heads):
        return (heads.unflatten(-1, (-1, len(matrix))) @ matrix).flatten(-2)

    def normed(heads, is_after):
        if norm is None or norm.after_rotation != is_after:
            return heads
        shape = heads.shape[1 if norm.across_heads else 2 :]
        return (F.layer_norm if norm.centered else F.rms_norm)(heads, shape, eps=norm.eps) * norm.weight

    cos, sin = (plane.cpu()[positions.cpu(), None] for plane in (table.cos, -table.sin if inverse else table.sin))
    x, y, rest = normed(transformed(heads) if inverse else heads, False).tensor_split(
        [cos.shape[2], 2 * cos.shape[2]], 2
    )
    result = normed(torch.cat([x * cos - y * sin, x * sin + y * cos, rest], dim=2), True) * factor
    return result if inverse else transformed(result)


NORMS = [None, {}, {"after_rotation": True}, {"centered": True, "across_heads": True}]


@pytest.mark.parametrize("flags", NORMS, ids=str)
@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize(("width", "rotary_dim", "size"), [(64, 64, 64), (96, 16, 32), (32, 32, 0)])
@pytest.mark.parametrize("learned", ["qk", "k"])
def test_gradients(target, learned, width, rotary_dim, size, inverse, flags):
    table, positions, factor = target.table(rotary_dim), target.positions(5), target.guarded([5])
    table = table.with_hadamard(size) if size else table
    given = [target.guarded(shape) for shape in ([5, 3, width], [5, 2, width], [width])]

    def results_and_gradients(tensors, rotate):
        q, k, weight = (
            it.clone().requires_grad_(name in learned + "w") for name, it in zip("qkw", tensors, strict=True)
        )
        results = rotate(q, k, None if flags is None else rd.HeadNorm(weight, **flags))
        used = [result for name, result in zip("qk", results, strict=True) if name in learned]
        loss = sum(
            (result * source.flip(0)).sum() for result, source in zip(used, tensors[-len(used) - 1 :], strict=False)
        )
        gradients = torch.autograd.grad(loss, [it for it in (q, k, weight) if it.requires_grad], allow_unused=True)
        return [it if it is None else it.detach().cpu().double() for it in (*results, *gradients)]

    def ours(q, k, norm):
        options = {"q_norm": norm, "k_norm": norm, "q_factor": factor, "inverse": inverse, "backend": target.backend}
        return rd.rotary_embedding(q, k, table, positions, **options)

    def formula(q, k, norm):
        factors = factor.cpu()[:, None, None], 1
        return [by_formula(it, norm, table, positions, inverse, own) for it, own in zip((q, k), factors, strict=True)]

    expected = results_and_gradients([it.cpu().double() for it in given], formula)
    for _ in ("validated", "replayed"):
        torch.testing.assert_close(results_and_gradients(given, ours), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("stored", [True, False])
def test_the_new_table_shares_the_angles_and_nothing_else(stored):
    plain = rd.RopeTable.build(16, 8, axes=[0, 1] * 4, stored=stored)
    table = plain.with_hadamard(8)
    assert (plain.hadamard, table.hadamard, table.with_hadamard(4).hadamard) == (0, 8, 4)
    assert table.cos is plain.cos and table._turns is plain._turns and table.axes == plain.axes
    assert "hadamard=8" in repr(table)
    assert [it.hadamard for it in (copy.deepcopy(table), pickle.loads(pickle.dumps(table)), table.half())] == [8] * 3
    table.register_forward_hook(print)
    assert not plain._forward_hooks


def test_a_learned_table_trains_through_its_hadamard_twin():
    plain = rd.RopeTable.from_cos_sin_cache(torch.nn.Parameter(torch.randn(4, 8)))
    q, table = torch.randn(4, 2, 8), plain.with_hadamard(8)
    assert list(table.parameters()) == [plain.cos_sin]
    losses = (rd.rotary_embedding(q, None, it, layout="thd")[0].square().sum() for it in (plain, table))
    torch.testing.assert_close(*(torch.autograd.grad(loss, plain.cos_sin) for loss in losses))


@pytest.mark.parametrize("size", [0, 1, 3, 96, 512, -2, 8.0, True, None])
def test_other_sizes_are_refused(size):
    with pytest.raises((ValueError, TypeError), match="the Hadamard size must be"):
        rd.RopeTable.build(16, 8).with_hadamard(size)


def test_an_mla_cache_is_neither_shifted_nor_rotated_with_one():
    cache, slots = rd.MLACache(torch.zeros(4, 16), torch.zeros(4, 8)), torch.arange(2)
    table = rd.RopeTable.build(8, 8).with_hadamard(8)
    with pytest.raises(ValueError, match="MLA takes no table with a Hadamard"):
        rd.move_tokens(cache, slots, table=table, shift=1)
    with pytest.raises(ValueError, match="MLA takes no table with a Hadamard"):
        cache.gather(slots, table=table, positions=slots)
