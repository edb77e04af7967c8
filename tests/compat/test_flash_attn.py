import pytest
import torch

import rope_dispatch as rd
from rope_dispatch.compat.flash_attn import RotaryEmbedding, apply_rotary_emb, apply_rotary_emb_torch

from ..compiled.conftest import _fresh_compiler  # noqa: F401
from ..compiled.helpers import compiled, inductor_in_full, on_cpu_and_gpu, outputs_and_gradients
from ..support.harness import Snapshot
from .helpers import assert_refused, assert_rotated, cos_sin_cache, exact_rotation, twice

PACKED = {"cu_seqlens": [0, 3, 3, 5], "max_seqlen": 3}
# The options, and the positions that they mean. Packed x has a token of padding at its end.
CASES = {
    "plain": ({}, [[0, 1, 2], [0, 1, 2]]),
    "int offset": ({"seqlen_offsets": 61}, [[61, 62, 63], [61, 62, 63]]),
    "offsets": ({"seqlen_offsets": [9, 2]}, [[9, 10, 11], [2, 3, 4]]),
    "decoding": ({"seqlen_offsets": [9, 2]}, [[9], [2]]),
    "packed": (PACKED, [0, 1, 2, 0, 1, 0]),
    "packed, int offset": (PACKED | {"seqlen_offsets": 7}, [7, 8, 9, 7, 8, 0]),
    "packed, offsets": (PACKED | {"seqlen_offsets": [4, 50, 20]}, [4, 5, 6, 20, 21, 0]),
}
each_case = pytest.mark.parametrize("case", CASES)
each_mode = pytest.mark.parametrize(("interleaved", "inplace"), [(False, False), (True, False), (False, True)])


def prepared(target, case):
    options, positions = CASES[case]
    options = {name: target.tensor(it, torch.int32) if isinstance(it, list) else it for name, it in options.items()}
    positions = torch.tensor(positions)
    return target.guarded([*positions.shape, 3, 2, 32], torch.bfloat16), options, positions


@each_case
@each_mode
@pytest.mark.parametrize("rotary_dim", [32, 16])
def test_rotation(target, case, interleaved, inplace, rotary_dim):
    qkv, options, positions = prepared(target, case)
    x, table = qkv[..., 1, :, :], cos_sin_cache(target, rotary_dim, torch.bfloat16)
    exact = exact_rotation(x, positions, 32, table, not interleaved)

    arguments = x, *table.chunk(2, 1), interleaved, inplace
    before, output = twice(lambda: apply_rotary_emb(*arguments, **options), x, table, *options.values())

    assert (output is x) == inplace
    assert (output.shape, output.dtype) == (x.shape, x.dtype)
    assert_rotated(target, output, exact)
    before.assert_unchanged(but=[x] if inplace else ())


@each_case
@each_mode
def test_gradients(target, case, interleaved, inplace):
    qkv, options, positions = prepared(target, case)
    leaf, table = qkv.clone().requires_grad_(), cos_sin_cache(target, 16).requires_grad_()
    output = apply_rotary_emb(leaf.clone()[..., 1, :, :], *table.chunk(2, 1), interleaved, inplace, **options)
    gradient = target.guarded(output.shape, output.dtype)
    before = Snapshot(gradient)

    output.backward(gradient)

    exact = exact_rotation(gradient, positions, 32, table, not interleaved, inverse=True)
    assert_rotated(target, leaf.grad[..., 1, :, :], exact)
    assert not leaf.grad[..., ::2, :, :].any()
    assert table.grad is None
    before.assert_unchanged()


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ([2, 0], {"seqlen_offsets": [1, 2]}),
        ([0, 3], {"seqlen_offsets": []}),
        ([0], {"cu_seqlens": [0, 0], "max_seqlen": 0, "seqlen_offsets": 3}),
        ([0], {"cu_seqlens": [0], "max_seqlen": 0}),
    ],
    ids=str,
)
def test_zero_tokens(target, shape, options):
    options = {name: target.tensor(it, torch.int32) if isinstance(it, list) else it for name, it in options.items()}
    x = target.guarded([*shape, 2, 16])
    assert apply_rotary_emb(x, *cos_sin_cache(target, 16).chunk(2, 1), **options).shape == x.shape


def test_an_offset_past_the_table_is_a_bad_index(target):
    x, table = target.guarded([2, 3, 2, 16]), cos_sin_cache(target, 16)
    with pytest.raises(IndexError, match="position"):
        apply_rotary_emb(x, *table.chunk(2, 1), seqlen_offsets=target.tensor([0, 62]))
        rd.check_indices()


@pytest.mark.parametrize(
    ("case", "name", "change", "error", "message"),
    [
        ("plain", "x", lambda it: it[0], ValueError, "x must be .* without cu_seqlens"),
        ("plain", "x", lambda it: it[..., :8], ValueError, "x must have at least"),
        ("plain", "cos", lambda it: it[None], ValueError, "cos must be"),
        ("plain", "sin", lambda it: None, TypeError, "sin must be a tensor"),
        ("plain", "seqlen_offsets", lambda it: 62, IndexError, "62 to 64"),
        ("plain", "seqlen_offsets", lambda it: None, TypeError, "seqlen_offsets must be an int"),
        ("offsets", "seqlen_offsets", lambda it: it[:1], ValueError, r"seqlen_offsets must .* shape \[2\]"),
        ("offsets", "seqlen_offsets", lambda it: it.float(), TypeError, "seqlen_offsets must have dtype"),
        ("packed", "seqlen_offsets", lambda it: -1, IndexError, "seqlen_offsets must be at least 0"),
        ("packed", "max_seqlen", lambda it: None, ValueError, "max_seqlen is needed"),
        ("packed", "x", lambda it: it[None], ValueError, "x must be .* with cu_seqlens"),
        ("packed", "cu_seqlens", lambda it: it[0], ValueError, "cu_seqlens must have shape"),
        ("packed, offsets", "seqlen_offsets", lambda it: it[:2], ValueError, r"seqlen_offsets must .* shape \[3\]"),
    ],
)
def test_bad_arguments(target, case, name, change, error, message):
    qkv, options, _ = prepared(target, case)
    cos, sin = cos_sin_cache(target, 16).chunk(2, 1)
    arguments = options | {"x": qkv[..., 0, :, :], "cos": cos, "sin": sin, "inplace": True}
    assert_refused(error, message, apply_rotary_emb, arguments | {name: change(arguments.get(name))})


def chunks_step(qkv, table, inplace):
    """Autograd refuses a write to a chunk, and any later use of the other chunks once their base was written."""
    q, k, v = (qkv * 2).chunk(3, dim=2)
    new_q, new_k = (apply_rotary_emb(it, *table.chunk(2, 1), inplace=inplace) for it in (q, k))
    return new_q, new_k, v * 3, (q if inplace else new_q).detach() + qkv[:, :, :2] * 0


def assert_chunks_are_overwritten(target, step):
    qkv, table = target.guarded([2, 3, 6, 16]), cos_sin_cache(target, 16)
    results = outputs_and_gradients(step, [qkv], table, True), outputs_and_gradients(chunks_step, [qkv], table, False)
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_in_place_on_chunks(target):
    assert_chunks_are_overwritten(target, chunks_step)


@on_cpu_and_gpu[0]
@on_cpu_and_gpu[1]
def test_in_place_on_chunks_compiled(target, request):
    assert_chunks_are_overwritten(target, compiled(chunks_step, inductor_in_full(request)))


@pytest.mark.targets("torch-cpu")
def test_a_hidden_write_keeps_its_backend_and_has_a_second_derivative(target):
    table, x = cos_sin_cache(target, 8, torch.float64), target.guarded([1, 3, 1, 16], torch.float64)

    def cubed(x):
        return apply_rotary_emb(x.clone().chunk(2, 3)[0], *table.chunk(2, 1), inplace=True) ** 3

    assert torch.autograd.gradgradcheck(cubed, x.requires_grad_())
    total = cubed(x).sum()
    with rd.use_backend("ascend"):
        assert torch.autograd.grad(total, x)[0].any()


def test_the_modules_table_grows_and_outlasts_casts_and_modes(target):
    module, qkv = RotaryEmbedding(16).to(target.device, torch.bfloat16), target.guarded([2, 3, 3, 1, 16])
    with torch.inference_mode():
        module(qkv.clone())
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as mode:
        module(mode.from_tensor(qkv), max_seqlen=4)
    for first, offset in ((0, 0), (9, 9), (9, target.tensor([9, 9]))):
        output = module(qkv.clone().requires_grad_(), seqlen_offset=offset)[:, :, 0]
        positions = torch.arange(3).expand(2, 3) + first
        exact = exact_rotation(qkv[:, :, 0], positions, 16, cos_sin_cache(target, 16), True)
        # Its angles are fp32, so below position 12 they are within 12 * 2^-23.
        target.assert_accurate(output, "bshd", exact, output, more_ulps=24)
    assert not module.state_dict()
    with pytest.raises(IndexError):
        module(qkv, seqlen_offset=target.tensor([0, 10]))
        rd.check_indices()


@pytest.mark.targets("cuda-gpu", "hip-gpu")
def test_a_cuda_graph_keeps_the_table_that_it_captured(target):
    module, qkv = RotaryEmbedding(16, device=target.device), target.guarded([2, 3, 3, 1, 16])
    expected, graph = module(qkv.clone()), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        module(qkv)
    module(expected.clone(), max_seqlen=64)
    _reuse = [torch.full((2, 3, 8), torch.nan, device=target.device) for _ in range(64)]
    graph.replay()
    assert torch.equal(qkv, expected)


@pytest.mark.parametrize("tokens", [(1,), (3,), (1, 3), (2, 1), (2, 3)], ids=str)
def test_each_tokens_own_angles_broadcast_and_get_gradients(tokens):
    def by_the_formula(x, cos, sin):
        (first, second, rest), cos, sin = x.split([4, 4, 2], -1), cos[..., None, :], sin[..., None, :]
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)

    leaves = [torch.randn(shape, requires_grad=True) for shape in ((2, 3, 5, 10), (*tokens, 4), (*tokens, 4))]
    ours, expected, incoming = apply_rotary_emb_torch(*leaves), by_the_formula(*leaves), torch.randn(2, 3, 5, 10)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(it, leaves, incoming) for it in (ours, expected)))
    with torch.no_grad():
        torch.testing.assert_close(apply_rotary_emb_torch(*leaves), expected)
