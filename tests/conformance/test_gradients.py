"""Each backward pass against the oracle's transposed rotation. test_autograd.py holds that to finite differences."""

import threading
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import rope_dispatch as rd
from rope_dispatch._dispatch import registry
from rope_dispatch._ops import run as running

from ..support import oracle
from ..support.harness import (
    DTYPES,
    LAYOUTS,
    STYLES,
    Snapshot,
    as_array,
    as_table,
    index_array,
    planes,
    rotated,
    shape_in,
)

both_ways = pytest.mark.parametrize("inplace", [False, True])


def leaves(target, *shapes, dtype=torch.float32):
    return [target.guarded(shape, dtype).requires_grad_() for shape in shapes]


def like(target, outputs):
    return [target.guarded(output.shape, output.dtype) for output in outputs]


def backward(outputs, inputs, gradients):
    """Runs twice, since the second may be replayed, and must give the same bits."""
    used = [pair for pair in zip(outputs, gradients, strict=True) if pair[1] is not None]
    outputs, gradients = zip(*used, strict=True)
    before = Snapshot(*inputs, *outputs, *gradients)
    first, second = (
        torch.autograd.grad(outputs, inputs, gradients, retain_graph=True, allow_unused=True) for _ in "12"
    )
    before.assert_unchanged()
    assert all(a is b is None or torch.equal(a, b) for a, b in zip(first, second, strict=True))
    return second


def check_rotation(target, outputs, inputs, gradients, layout, table, positions, offset=0, inverse=False):
    for result, gradient in zip(backward(outputs, inputs, gradients), gradients, strict=True):
        if gradient is None:
            assert result is None
        else:
            exact = rotated(
                as_array(gradient, layout), table, positions, table.style, offset, not inverse, layout=layout
            )
            target.assert_accurate(result, layout, exact, gradient)


def check_mla(target, outputs, inputs, gradients, layout, table, positions):
    arrays = [
        as_array(torch.zeros_like(out) if it is None else it, layout)
        for out, it in zip(outputs, gradients, strict=True)
    ]
    expected = oracle.mla_gradients(
        *arrays, *planes(table), index_array(positions, arrays[0], layout), table.style, table.axes
    )
    if inputs[0].dtype == torch.float32:  # an fp32 sum errs in proportion to its terms, not to its result
        terms = np.linalg.norm(arrays[1], ord=np.inf, axis=3, keepdims=True).sum(2, keepdims=True)
        expected[2].lengths[:] = np.maximum(expected[2].lengths, terms)
    for source, result, exact in zip(inputs, backward(outputs, inputs, gradients), expected, strict=True):
        letters = layout if source.ndim == len(layout) else layout.replace("h", "")
        target.assert_accurate(torch.zeros_like(source) if result is None else result, letters, exact, source)


@both_ways
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_dtype_and_style(target, layout, dtype, style, inplace):
    shapes = [shape_in(layout, 2, 5, *head) for head in ((5, 48), (3, 56))]
    q, kv, k_pe = inputs = leaves(target, *shapes, shape_in(layout.replace("h", ""), 2, 5, 1, 32), dtype=dtype)
    table, positions = target.table(32, style=style), target.positions(*([10] if layout == "thd" else [2, 5]))
    options = {"layout": layout, "inplace": inplace, "backend": target.backend}

    outputs = rd.rotary_embedding(q.clone(), kv.clone(), table, positions, rotary_offset=8, **options)
    check_rotation(target, outputs, (q, kv), like(target, outputs), layout, table, positions, offset=8)
    outputs = rd.apply_cos_sin(
        q.clone(), kv.clone(), table.cos[positions], table.sin[positions], style=style, **options
    )
    check_rotation(target, outputs, (q, kv), like(target, outputs), layout, table, positions)
    outputs = rd.mla_rope(q.clone(), kv, k_pe, table, positions, **options)
    check_mla(target, outputs, inputs, like(target, outputs), layout, table, positions)


@pytest.mark.parametrize("positions", [None, 9])
def test_the_inverse_and_int_positions(target, positions):
    (q,), table = leaves(target, [2, 5, 3, 16]), target.table(16, style="interleaved_to_half")
    output, _ = rd.rotary_embedding(q, None, table, positions, layout="bshd", inverse=True, backend=target.backend)
    check_rotation(target, [output], [q], like(target, [output]), "bshd", table, positions, inverse=True)


GRADIENTS = {
    "of a sum": lambda new, shape: new([1]).expand(shape),
    "shared by the heads": lambda new, shape: new([*shape[:2], 1, shape[3]]).expand(shape),
    "reversed axes": lambda new, shape: new(shape[::-1]).permute(3, 2, 1, 0),
    "heads first": lambda new, shape: new([shape[0], shape[2], shape[1], shape[3]]).transpose(1, 2),
    "a misaligned slice": lambda new, shape: new([*shape[:3], shape[3] + 3])[..., 3:],
}


@pytest.mark.parametrize("form", GRADIENTS)
def test_any_gradient_strides(target, form):
    q, kv, k_pe = inputs = leaves(target, [2, 5, 4, 48], [2, 5, 3, 48], [2, 5, 1, 16], dtype=torch.bfloat16)
    table, options = target.table(16), {"layout": "bshd", "backend": target.backend}

    def gradients(outputs):
        return [GRADIENTS[form](lambda shape: target.guarded(shape, q.dtype), list(it.shape)) for it in outputs]

    outputs = rd.rotary_embedding(q, kv, table, **options)
    check_rotation(target, outputs, (q, kv), gradients(outputs), "bshd", table, None)
    outputs = rd.mla_rope(q, kv, k_pe, table, **options)
    check_mla(target, outputs, inputs, gradients(outputs), "bshd", table, None)


@both_ways
@pytest.mark.parametrize("used", ["q", "k", "v", "qk", "qv", "kv"])
def test_unused_outputs(target, used, inplace):
    q, kv, k_pe = inputs = leaves(target, [5, 4, 24], [5, 3, 32], [5, 8])
    table, options = target.table(8), {"layout": "thd", "inplace": inplace, "backend": target.backend}

    def gradients(outputs):
        return [it if name in used else None for name, it in zip("qkv", like(target, outputs), strict=False)]

    outputs = rd.mla_rope(q.clone(), kv, k_pe, table, **options)
    check_mla(target, outputs, inputs, gradients(outputs), "thd", table, None)
    if used != "v":
        outputs = rd.rotary_embedding(q.clone(), kv.clone(), table, **options)
        check_rotation(target, outputs, (q, kv), gradients(outputs), "thd", table, None)


@pytest.mark.parametrize(
    ("heads", "nope", "rope", "v_width"), [(128, 128, 64, 128), (13, 0, 6, 3), (1, 8, 8, 0), (0, 8, 8, 8)]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_mla_head_counts_and_widths(target, dtype, heads, nope, rope, v_width):
    inputs = leaves(target, [3, 2, nope + rope], [3, heads, nope + v_width], [3, rope], dtype=dtype)
    table, positions = target.table(rope, style="interleaved_to_half"), target.positions(3)
    outputs = rd.mla_rope(*inputs, table, positions, backend=target.backend)
    check_mla(target, outputs, inputs, like(target, outputs), "thd", table, positions)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("tokens", [16, 17, 33, 64, 65, 150])
def test_the_sum_reaches_every_token(target, tokens, dtype):
    inputs, table = leaves(target, [tokens, 1, 24], [tokens, 3, 16], [tokens, 16], dtype=dtype), target.table(16, 150)
    outputs = rd.mla_rope(*inputs, table, layout="thd", backend=target.backend)
    check_mla(target, outputs, inputs, like(target, outputs), "thd", table, None)


def test_k_pes_gradient_is_summed_in_fp32(target):
    q, kv, k_pe = leaves(target, [1, 1, 32], [1, 129, 0], [1, 32], dtype=torch.bfloat16)
    _, k, _ = rd.mla_rope(q, kv, k_pe, target.table(32), layout="thd", backend=target.backend)
    gradient = torch.ones_like(k)
    gradient[:, 0] = 256  # in bf16, 256 + 1 is 256
    assert torch.autograd.grad(k, k_pe, gradient)[0].tolist() == [[384] * 32]


@pytest.mark.parametrize("op", ["rotary_embedding", "mla_rope"])
def test_in_place_on_slices_of_one_projection_in_one_launch(target, op, monkeypatch):
    (fused,), table, weights = leaves(target, [2, 5, 9, 32]), target.table(16), target.guarded([2, 5, 9, 32])
    backend = registry.load_backend(target.name)
    monkeypatch.setattr(running, "replays", ())
    monkeypatch.setattr(backend, "remember", lambda call, prepared: None)

    def gradient(inplace):
        qkv = (fused * 1).transpose(1, 2)
        tensors = qkv[:, :5], qkv[:, 5:7], qkv[:, 7, :, :16]
        options = {"layout": "bhsd", "inplace": inplace, "backend": target.backend}
        outputs = getattr(rd, op)(*tensors[: 3 if op == "mla_rope" else 2], table, **options)
        assert (outputs[0] is tensors[0]) == inplace
        loss = sum((it.transpose(1, 2) * weights[:, :, : it.shape[1], : it.shape[3]]).sum() for it in outputs)
        with mock.patch.object(backend, "run", wraps=backend.run) as run:
            (result,) = torch.autograd.grad(loss + qkv[:, 8].sum(), fused)
        assert run.call_count == 1
        return result

    torch.testing.assert_close(gradient(inplace=True), gradient(inplace=False))


@pytest.mark.parametrize("kind", ["leaf", "view of a leaf", "split", "view of a split"])
def test_what_autograd_will_not_have_overwritten_is_refused_before_any_write(target, kind):
    (leaf,) = leaves(target, [4, 4, 16])
    split = (leaf * 1).split(2, dim=1)[1]
    k = {"leaf": leaf, "view of a leaf": leaf[:, :2], "split": split, "view of a split": split[:, :1]}[kind]
    q = leaf * 2
    before, history = Snapshot(q, k), q.grad_fn
    with pytest.raises(RuntimeError, match=r"k is .* pass inplace=False"):
        rd.rotary_embedding(q, k, target.table(16), layout="thd", inplace=True, backend=target.backend)
    before.assert_unchanged()
    assert q.grad_fn is history


@both_ways
def test_only_outputs_that_depend_on_a_gradient_have_one(target, inplace):
    (k,), table = leaves(target, [4, 2, 16]), target.table(16)
    options = {"layout": "thd", "inplace": inplace, "backend": target.backend}
    with torch.no_grad():
        assert not rd.rotary_embedding(target.guarded([4, 2, 16]), k * 1, table, **options)[1].requires_grad
    outputs = rd.rotary_embedding(target.guarded([4, 2, 16]), k * 1, table, **options)
    assert [output.requires_grad for output in outputs] == [False, True]
    outputs = rd.mla_rope(target.guarded([4, 2, 24]), target.guarded([4, 2, 24]), k[:, 0], table, **options)
    assert [output.requires_grad for output in outputs] == [False, True, False]


@pytest.mark.places("cpu", "emulated", "python", "interpreted", "gpu", "npu")
@both_ways
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_autocast(target, reentrant, inplace):
    (x, weight), table = leaves(target, [6, 32], [32, 128]), target.table(16)
    options = {"layout": "thd", "inplace": inplace, "backend": target.backend}

    def block(x):
        q, k = ((x @ half).view(6, 2, 32) for half in weight.chunk(2, dim=1))
        q, k = rd.rotary_embedding(q, k, table, **options)
        outputs = rd.mla_rope(q, k, k[:, 0, :16], table, 3, **options)
        assert outputs[0].dtype == torch.bfloat16
        return sum(output.float().square().sum() for output in outputs)

    def gradients(step):
        x.grad = weight.grad = None
        with torch.autocast(target.device, torch.bfloat16, cache_enabled=False):
            loss = step(x)
        loss.backward()
        return x.grad, weight.grad

    torch.testing.assert_close(gradients(lambda x: checkpoint(block, x, use_reentrant=reentrant)), gradients(block))


def test_a_backward_on_another_thread_uses_its_forwards_backend(target):
    (q,), table, results = leaves(target, [4, 2, 32]), target.table(32), []
    with rd.use_backend(target.backend):
        output, _ = rd.rotary_embedding(q, None, table, layout="thd")

    def run_backward():
        with rd.use_backend("hip" if target.name == "ascend" else "ascend"):  # it would raise
            results.extend(torch.autograd.grad(output, q, output.detach()))

    thread = threading.Thread(target=run_backward)
    thread.start()
    thread.join()
    torch.testing.assert_close(results, [q.detach()])


def test_learned_angles_go_through_torch_or_are_refused(target):
    (cos, sin), q = leaves(target, [4, 8], [4, 8]), target.guarded([4, 2, 16])
    with torch.no_grad():
        target.check_cos_sin(q, None, cos, sin, "thd")
    output, _ = rd.apply_cos_sin(q, None, cos, sin, layout="thd", backend=f"{target.name},torch")
    target.assert_accurate(output, "thd", rotated(as_array(q, "thd"), *as_table(cos, sin), "half"), q)
    x, y = q.sum(1).chunk(2, dim=1)
    torch.testing.assert_close(torch.autograd.grad(output.sum(), (cos, sin)), (x + y, x - y))
    if target.name != "torch":
        with pytest.raises(rd.BackendUnavailableError, match="cos or sin requires grad, which needs the torch backend"):
            rd.apply_cos_sin(q, None, cos, sin, layout="thd", backend=target.name)
