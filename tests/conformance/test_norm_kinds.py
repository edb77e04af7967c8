"""LayerNorm, biases, weights for each head, norms across heads and after the rotation: forward and backward."""

from unittest import mock

import pytest
import torch
from torch.nn import functional

import rope_dispatch as rd
from rope_dispatch._ops import run as running

from ..support.harness import DTYPES, LAYOUTS, STYLES, as_if_many_tokens, as_table, shape_in
from .test_gradients import leaves, like
from .test_norm import check_gradients

# The forms of the weight and the bias, and the flags.
KINDS = {
    "layer norm": ("shared", "shared", "centered"),
    "no weight": (None, None),
    "bias alone": (None, "by head"),
    "by head": ("by head", None, "centered"),
    "across": ("flat", None, "across_heads"),
    "across, shared weight": ("shared", None, "across_heads"),
    "after": ("shared", None, "after_rotation"),
    "everything": ("flat", "shared", "centered", "across_heads", "after_rotation"),
}
# (q's heads, k's heads, head size, rotary_dim, rotary_offset): a token within a warp, within a block, in two blocks
# and in several passes; a head in several passes; and single channels.
SHAPES = [
    (2, 1, 32, 32, 0),
    (12, 3, 128, 64, 16),
    (40, 36, 128, 128, 0),
    (70, 5, 144, 128, 8),
    (3, 2, 1040, 64, 8),
    (19, 4, 73, 46, 2),
]


def norm_of(target, kind, heads, width, dtype=torch.float32):
    weight, bias, *flags = KINDS[kind]
    shapes = {"shared": [width], "by head": [heads, width], "flat": [heads * width]}
    weight, bias = (form and target.guarded(shapes[form], dtype).requires_grad_() for form in (weight, bias))
    return rd.HeadNorm(weight, 1e-4, 0.5, bias=bias, **dict.fromkeys(flags, True))


def check_both_passes(target, inputs, norms, table, positions, layout, offset=0):
    options = {"layout": layout, "rotary_offset": offset, "q_norm": norms[0], "k_norm": norms[1]}
    outputs = rd.rotary_embedding(*inputs, table, positions, backend=target.backend, **options)
    check_gradients(target, outputs, inputs, norms, like(target, outputs), layout, table, positions, offset)
    with torch.no_grad():
        target.check_rotary(*(it.detach() for it in inputs), table, positions, **options)
        with as_if_many_tokens():
            target.check_rotary(*(it.detach() for it in inputs), table, positions, inplace=True, **options)


@pytest.mark.parametrize("place", range(len(SHAPES)))
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_at_each_size(target, kind, place):
    """The other options take turns, and at every other size k has the next kind."""
    (q_heads, k_heads, width, rotary_dim, offset), turn = SHAPES[place], place + list(KINDS).index(kind)
    layout, dtype, style = LAYOUTS[turn % 4], DTYPES[turn % 3], STYLES[(turn + place) % 3]
    kinds = kind, list(KINDS)[(list(KINDS).index(kind) + place % 2) % len(KINDS)]
    inputs = leaves(target, *(shape_in(layout, 1, 3, heads, width) for heads in (q_heads, k_heads)), dtype=dtype)
    norms = [norm_of(target, it, heads, width, dtype) for it, heads in zip(kinds, (q_heads, k_heads), strict=True)]
    table = target.table(rotary_dim, 8, style, stored=turn % 2 == 0)
    check_both_passes(target, inputs, norms, table, target.tensor([7, -1, 2]), layout, offset)


@pytest.mark.parametrize("kind", ["by head", "across", "everything"])
@pytest.mark.parametrize(("tokens", "heads"), [(0, 2), (3, 0), (1, 1), (13, 5), (6, 70)])
def test_the_parameters_gradients_reach_every_token_and_head(target, kind, tokens, heads):
    inputs = leaves(target, [tokens, heads, 32], [tokens, 2, 32])
    norms = [norm_of(target, kind, count, 32) for count in (heads, 2)]
    check_both_passes(target, inputs, norms, target.table(32), None, "thd")


@pytest.mark.parametrize("stored", [True, False])
def test_a_video_models_step(target, stored):
    inputs = leaves(target, [2, 5, 12, 128], [2, 5, 12, 128], dtype=torch.bfloat16)
    table = rd.RopeTable.axial([44, 42, 42], 64, stored=stored, device=target.device)
    norms = [norm_of(target, "across", 12, 128) for _ in "qk"]
    check_both_passes(target, inputs, norms, table, target.positions(3, 1, 5), "bshd")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["across", "after"])
def test_angles_for_each_head(target, kind, layout):
    inputs = leaves(target, *[shape_in(layout, 2, 3, 5, 64)] * 2)
    cos, sin = (target.guarded(shape_in(layout, 2, 3, 5, 32)) for _ in range(2))
    norms = norm_of(target, kind, 5, 64), None
    outputs = rd.apply_cos_sin(*inputs, cos, sin, layout=layout, q_norm=norms[0], backend=target.backend)
    check_gradients(target, outputs, inputs, norms, like(target, outputs), layout, *as_table(cos, sin, "half", layout))
    with torch.no_grad():
        target.check_cos_sin(*(it.detach() for it in inputs), cos, sin, layout, q_norm=norms[0])


@pytest.mark.parametrize("across_heads", [False, True])
def test_layer_norm_is_pytorchs_even_when_the_mean_is_far_from_zero(target, across_heads):
    q, shape = target.guarded([4, 6, 96]).add_(3000), (6, 96) if across_heads else (96,)
    norm = rd.HeadNorm(
        target.guarded(shape), 1e-5, bias=target.guarded(shape), centered=True, across_heads=across_heads
    )
    normed, _ = target.check_rotary(q, None, target.table(96), target.tensor([0] * 4), q_norm=norm)
    exact = functional.layer_norm(q.cpu().double(), shape, norm.weight.cpu().double(), norm.bias.cpu().double(), 1e-5)
    # fp32 holds the mean to 1e-4. A variance from plain squares would be off by its own size.
    torch.testing.assert_close(normed.cpu().double(), exact, rtol=0, atol=3e-3)


@pytest.mark.places("cpu", "gpu", "general")
@pytest.mark.parametrize("kind", ["layer norm", "by head", "everything"])
def test_many_tokens_give_the_same_gradients_on_every_run(target, kind):
    inputs, table = leaves(target, [2, 1100, 8, 64], [2, 1100, 2, 64], dtype=torch.bfloat16), target.table(64, 1100)
    norms = [norm_of(target, kind, heads, 64) for heads in (8, 2)]
    options = {"layout": "bshd", "q_norm": norms[0], "k_norm": norms[1], "backend": target.backend}
    outputs = rd.rotary_embedding(*inputs, table, **options)
    gradients, weights = like(target, outputs), [norm.weight for norm in norms]
    first, *others = (torch.autograd.grad(outputs, weights, gradients, retain_graph=True) for _ in range(3))
    assert all(all(map(torch.equal, first, other)) for other in others)
    check_gradients(target, outputs, inputs, norms, gradients, "bshd", table, None)


def test_v_may_be_the_raw_k(target):
    k, cache = target.guarded([5, 2, 32]), rd.KVCache(*target.guarded([2, 8, 2, 32]))
    options = {"k_norm": target.norm(32), "v_norm": rd.HeadNorm(None), "return_k": False, "inplace": True}
    target.check_append(k, k, cache, target.slots(5, below=8), target.table(32), target.positions(5), **options)


@pytest.mark.parametrize("learned", [(), ("weight",), ("bias",)], ids=str)
def test_only_the_learned_parameters_are_summed(target, learned):
    q, table, positions = target.guarded([5, 3, 16]).requires_grad_(), target.table(16), target.positions(5)
    norm = rd.HeadNorm(target.guarded([16], torch.float32), bias=target.guarded([16], torch.float32), centered=True)
    for name in learned:
        getattr(norm, name).requires_grad_()
    with (
        mock.patch.object(running, "replays", ()),
        mock.patch.object(running, "remember"),
        mock.patch.object(running, "_launch", wraps=running._launch) as launch,
    ):
        outputs = rd.rotary_embedding(q, None, table, positions, q_norm=norm, backend=target.backend)[:1]
        check_gradients(target, outputs, [q], [norm], [torch.randn_like(q)], "thd", table, positions)
    (segment,) = launch.call_args.args[1][0].segments
    found = segment.norm_gradient
    assert tuple(name for name in ("weight", "bias") if getattr(found, f"of_{name}") is not None) == learned
    assert (0 if found.partial_sums is None else found.partial_sums.shape[1]) == 16 * len(learned)


@pytest.mark.parametrize("tokens", [0, 300])
def test_each_parameter_is_summed_into_its_own_shape_and_dtype(target, tokens):
    """With 16 heads, each token of k is a group, so there are more rows of partial sums than are loaded at once."""
    q, k = (target.guarded([tokens, heads, 12]).requires_grad_() for heads in (3, 16))
    shapes = ([12], torch.bfloat16), ([3, 12], torch.float32), ([12], torch.float16)
    q_weight, q_bias, k_bias = (target.guarded(*shape).requires_grad_() for shape in shapes)
    norms = rd.HeadNorm(q_weight, bias=q_bias, across_heads=True), rd.HeadNorm(None, bias=k_bias)
    table, positions = target.table(8), target.positions(tokens)
    outputs = rd.rotary_embedding(q, k, table, positions, q_norm=norms[0], k_norm=norms[1], backend=target.backend)
    check_gradients(target, outputs, [q, k], norms, like(target, outputs), "thd", table, positions)
