"""`HeadNorm` in `rotary_embedding`, forward and backward."""

import numpy as np
import pytest
import torch

import rope_dispatch as rd

from ..support import oracle
from ..support.harness import DTYPES, LAYOUTS, STYLES, as_array, exact_norm, rotated, shape_in
from .test_gradients import GRADIENTS, backward, both_ways, leaves, like

# (head size, rotary_dim, rotary_offset): within a warp, across warps, in several passes, and in single channels.
WIDTHS = [
    (64, 64, 0),
    (80, 80, 0),
    (96, 32, 0),
    (128, 64, 64),
    (88, 16, 24),
    (256, 256, 0),
    (512, 128, 0),
    (1040, 64, 8),
    (2120, 2112, 8),
    (2, 2, 0),
    (9, 2, 5),
    (70, 46, 1),
    (523, 260, 2),
]


def exact_gradients(gradient, source, norm, table, positions, layout, offset, inverse):
    """Those of the source, the weight and the bias."""

    def turned(heads, inverse):
        return rotated(heads, table, positions, table.style, offset, inverse, layout=layout)

    if norm is None:
        return turned(gradient, not inverse), None, None
    exact = exact_norm(norm, source.shape[-1])
    if not norm.after_rotation:
        return oracle.norm_gradients(turned(gradient, not inverse), oracle.copied(source), exact)
    of_source, *others = oracle.norm_gradients(oracle.copied(gradient), turned(source, inverse), exact)
    return turned(of_source, not inverse), *others


def check_gradients(target, outputs, inputs, norms, gradients, layout, table, positions, offset=0, inverse=False):
    """`inputs` are q and k. Only what requires grad is checked."""
    expected = {}
    for source, norm, gradient in zip(inputs, norms, gradients, strict=True):
        if gradient is None:
            continue
        arrays = as_array(gradient, layout), as_array(source, layout)
        of_source, *of_parameters = exact_gradients(*arrays, norm, table, positions, layout, offset, inverse)
        expected[source] = layout, of_source, norm
        for parameter, exact in zip((norm.weight, norm.bias) if norm else (), of_parameters, strict=False):
            if parameter is not None:
                parts = (it.sum(2) if parameter.numel() == source.shape[-1] else it for it in exact)
                expected[parameter] = "d", oracle.Exact(*(it.reshape(1, 1, 1, -1) for it in parts)), norm
    parameters = [it for norm in norms if norm for it in (norm.weight, norm.bias) if it is not None]
    tensors = [it for it in (*inputs, *parameters) if it.requires_grad]
    for tensor, result in zip(tensors, backward(outputs, tensors, gradients), strict=True):
        if tensor not in expected:
            assert result is None
            continue
        letters, exact, norm = expected[tensor]
        assert (result.dtype, result.shape) == (tensor.dtype, tensor.shape)
        if norm is not None and tensor.element_size() == 2:  # rounded once: only fp32's error follows the terms
            exact = exact._replace(lengths=abs(exact.values) + exact.lengths * 2.0**-19 / torch.finfo(tensor.dtype).eps)
        target.assert_accurate(result.flatten() if letters == "d" else result, letters, exact, tensor, norm, table)


def learned_norm(target, width, dtype=torch.float32, **options):
    norm = target.norm(width, dtype, **options)
    norm.weight.requires_grad_()
    return norm


@both_ways
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_dtype_and_style(target, layout, dtype, style, inplace):
    q, k, _ = target.guarded(shape_in(layout, 2, 5, 9, 48), dtype).split([5, 2, 2], dim=layout.index("h"))
    table, positions = target.table(32, style=style), target.positions(*([10] if layout == "thd" else [2, 5]))
    norms = learned_norm(target, 48, dtype), learned_norm(target, 48, eps=0.25, weight_offset=1.0)
    options = {"layout": layout, "inplace": inplace, "q_norm": norms[0], "k_norm": norms[1], "rotary_offset": 8}
    with torch.no_grad():
        target.check_rotary(q, k, table, positions, **options)

    inputs = [tensor.detach().requires_grad_() for tensor in (q, k)]
    sources = [tensor.clone() for tensor in inputs]
    outputs = rd.rotary_embedding(*sources, table, positions, backend=target.backend, **options)
    assert [output is source for output, source in zip(outputs, sources, strict=True)] == [inplace] * 2
    check_gradients(target, outputs, inputs, norms, like(target, outputs), layout, table, positions, offset=8)


@pytest.mark.parametrize(
    ("style", "dtype"), list(zip(STYLES, [torch.bfloat16, torch.float32, torch.float16], strict=True)), ids=str
)
@pytest.mark.parametrize(("width", "rotary_dim", "offset"), WIDTHS)
def test_any_head_size(target, width, rotary_dim, offset, style, dtype):
    inputs, table = leaves(target, [3, 3, width], [3, 1, width], dtype=dtype), target.table(rotary_dim, 8, style)
    norms, positions = [learned_norm(target, width, dtype) for _ in "qk"], target.tensor([7, -1, 2])
    options = {"q_norm": norms[0], "k_norm": norms[1], "rotary_offset": offset}
    outputs = rd.rotary_embedding(*inputs, table, positions, backend=target.backend, **options)
    check_gradients(target, outputs, inputs, norms, like(target, outputs), "thd", table, positions, offset)
    with torch.no_grad():
        for inplace in (False, True):
            target.check_rotary(*(it.detach() for it in inputs), table, positions, inplace=inplace, **options)


@pytest.mark.parametrize("weight_dtype", DTYPES, ids=str)
@pytest.mark.parametrize("form", ["aligned", "misaligned", "strided", "expanded"])
def test_any_weight_and_table(target, form, weight_dtype):
    weights = target.guarded([80], weight_dtype)
    weight = {"aligned": weights[:32], "misaligned": weights[1:33], "strided": weights[:64:2]}.get(form)
    norm = rd.HeadNorm((weights[:1].expand(32) if weight is None else weight).detach().requires_grad_(), 0)
    (q,), table = leaves(target, [6, 3, 32], dtype=torch.bfloat16), target.table(32)
    table = rd.RopeTable(table.cos.to(weight_dtype), table.sin.to(weight_dtype))
    outputs = rd.rotary_embedding(q, None, table, 3, layout="thd", q_norm=norm, backend=target.backend)[:1]
    check_gradients(target, outputs, [q], [norm], like(target, outputs), "thd", table, 3)
    with torch.no_grad():
        target.check_rotary(q.detach(), None, table, 3, layout="thd", q_norm=norm)


@pytest.mark.parametrize("used", ["q", "k", "qk"])
@pytest.mark.parametrize("normed", ["q", "k", "qk"])
def test_one_norm_or_one_output_of_heads_of_two_sizes(target, normed, used):
    inputs, table = leaves(target, [5, 4, 24], [5, 3, 40]), target.table(16, style="interleaved_to_half")
    norms = [
        learned_norm(target, it.shape[2]) if name in normed else None for name, it in zip("qk", inputs, strict=True)
    ]
    options = {"layout": "thd", "inverse": True, "q_norm": norms[0], "k_norm": norms[1]}
    outputs = rd.rotary_embedding(*inputs, table, backend=target.backend, **options)
    gradients = [it if name in used else None for name, it in zip("qk", like(target, outputs), strict=True)]
    check_gradients(target, outputs, inputs, norms, gradients, "thd", table, None, inverse=True)
    with torch.no_grad():
        target.check_rotary(*(it.detach() for it in inputs), table, inplace=True, **options)


@both_ways
def test_a_learned_weight_beside_frozen_heads_and_the_reverse(target, inplace):
    inputs, table = [target.guarded([5, 2, 16]), *leaves(target, [5, 2, 16])], target.table(16)
    norms = learned_norm(target, 16), target.norm(16)
    options = {"layout": "thd", "inplace": inplace, "backend": target.backend}
    outputs = rd.rotary_embedding(*(it.clone() for it in inputs), table, q_norm=norms[0], k_norm=norms[1], **options)
    check_gradients(target, outputs, inputs, norms, like(target, outputs), "thd", table, None)
    outputs = rd.rotary_embedding(inputs[0].clone(), inputs[0].clone(), table, q_norm=norms[0], **options)
    assert [output.requires_grad for output in outputs] == [True, False]


def test_a_split_that_would_gain_a_gradient_is_refused_before_any_write(target):
    q, (k, _) = target.guarded([4, 2, 16]).clone(), target.guarded([4, 4, 16]).split(2, dim=1)
    before, options = q.clone(), {"layout": "thd", "inplace": True, "backend": target.backend}
    with pytest.raises(RuntimeError, match="k is an output of split"):
        rd.rotary_embedding(q, k, target.table(16), k_norm=learned_norm(target, 16), **options)
    assert torch.equal(q, before)


def test_one_weight_for_q_and_k_gets_both_gradients(target):
    (q, k), table, norm = leaves(target, [5, 4, 16], [5, 2, 16]), target.table(16), learned_norm(target, 16)

    def gradient(**norms):
        outputs = rd.rotary_embedding(q, k, table, layout="thd", backend=target.backend, **norms)
        return torch.autograd.grad(outputs, norm.weight, (q, k))[0]

    torch.testing.assert_close(gradient(q_norm=norm, k_norm=norm), gradient(q_norm=norm) + gradient(k_norm=norm))


@pytest.mark.parametrize("form", GRADIENTS)
def test_any_gradient_strides(target, form):
    inputs, table = leaves(target, [2, 5, 4, 48], [2, 5, 3, 48], dtype=torch.bfloat16), target.table(16)
    norms = [learned_norm(target, 48) for _ in "qk"]
    outputs = rd.rotary_embedding(
        *inputs, table, layout="bshd", q_norm=norms[0], k_norm=norms[1], backend=target.backend
    )
    gradients = [GRADIENTS[form](lambda shape: target.guarded(shape, it.dtype), list(it.shape)) for it in outputs]  # noqa: B023
    check_gradients(target, outputs, inputs, norms, gradients, "bshd", table, None)


@pytest.mark.parametrize(("tokens", "heads"), [(0, 2), (3, 0), (1, 1), (17, 1), (37, 5), (2, 300)])
def test_the_weights_gradient_reaches_every_token_and_head(target, tokens, heads):
    (q,), table, norm = leaves(target, [tokens, heads, 16]), target.table(16), learned_norm(target, 16)
    outputs = rd.rotary_embedding(q, None, table, layout="thd", q_norm=norm, backend=target.backend)[:1]
    check_gradients(target, outputs, [q], [norm], like(target, outputs), "thd", table, None)


@pytest.mark.places("cpu", "gpu", "general", "portable", "npu")
@pytest.mark.parametrize("style", STYLES)
def test_a_training_step_with_large_groups_of_tokens(target, style):
    inputs, table = (
        leaves(target, [3, 1111, 12, 32], [3, 1111, 2, 32], dtype=torch.bfloat16),
        target.table(32, 1111, style),
    )
    norms = [learned_norm(target, 32) for _ in "qk"]
    options = {"layout": "bshd", "q_norm": norms[0], "k_norm": norms[1]}
    outputs = rd.rotary_embedding(*inputs, table, backend=target.backend, **options)
    check_gradients(target, outputs, inputs, norms, like(target, outputs), "bshd", table, None)
    with torch.no_grad():
        target.check_rotary(*(it.detach() for it in inputs), table, **options)


def test_a_known_value_and_a_head_of_zeros(target):
    q, norm = target.tensor([[[3.0, 4.0], [0.0, 0.0]]]), rd.HeadNorm(target.tensor([1.0, -0.5]), 3.5, weight_offset=1)
    normed, _ = target.check_rotary(q, None, target.table(2), layout="thd", q_norm=norm)
    np.testing.assert_allclose(normed.cpu(), [[[1.5, 0.5], [0, 0]]], rtol=1e-6)


def test_a_changed_eps_or_weight_is_seen(target):
    q, table, weight = target.guarded([4, 2, 16]), target.table(16), target.guarded([16])
    for eps, weight_offset in ((1e-6, 0.0), (0.5, 0.0), (0.5, 1.0), (1, 2)):
        target.check_rotary(q, None, table, layout="thd", q_norm=rd.HeadNorm(weight.mul_(2), eps, weight_offset))
