import pytest
import torch

from rope_dispatch.compat.sglang import apply_rope_inplace, apply_rope_inplace_with_kvcache

from ..harness import Snapshot
from .helpers import assert_refused, assert_rotated, assert_same_bits, cos_sin_cache, exact_rotation, fused_qkv, twice


def rotary_arguments(target, tokens=4, q_dtype=torch.bfloat16, index_dtype=torch.int64):
    q, k, _ = (it.unflatten(1, (it.shape[1] // 32, 32)) for it in fused_qkv(target, [tokens], (4, 2, 2), 32))
    q = q if q_dtype is k.dtype else target.guarded(q.shape, q_dtype)
    positions = target.positions(tokens, dtype=index_dtype)
    return {"q": q, "k": k, "cos_sin_cache": cos_sin_cache(target, 32), "positions": positions, "is_neox": True}


def store_arguments(target, tokens=4, q_dtype=torch.bfloat16, index_dtype=torch.int64):
    k_cache, v_cache = target.guarded([8, 2, 64], torch.bfloat16).unbind(1)
    v, out_loc = fused_qkv(target, [tokens], (4, 2, 2), 32)[2], target.tensor([7, -1, 0, 3][:tokens], index_dtype)
    stored = {"v": v, "k_cache": k_cache, "v_cache": v_cache, "out_loc": out_loc}
    return rotary_arguments(target, tokens, q_dtype, index_dtype) | stored


def check_rotation(target, function, arguments, also_written=()):
    tensors, table = [arguments["q"], arguments["k"]], arguments["cos_sin_cache"]
    expected = [exact_rotation(it, arguments["positions"], 32, table, arguments["is_neox"]) for it in tensors]
    before, result = twice(lambda: function(**arguments), *arguments.values())
    assert result is None
    for tensor, exact in zip(tensors, expected, strict=True):
        assert_rotated(target, tensor, exact)
    before.assert_unchanged(but=[*tensors, *also_written])


variants = pytest.mark.parametrize(
    ("q_dtype", "index_dtype", "options"),
    [
        (torch.bfloat16, torch.int64, {}),
        (torch.bfloat16, torch.int32, {"is_neox": False, "rope_dim": 32}),
        (torch.float16, torch.int64, {}),
    ],
    ids=str,
)


@variants
def test_apply_rope_inplace(target, q_dtype, index_dtype, options):
    check_rotation(target, apply_rope_inplace, rotary_arguments(target, 4, q_dtype, index_dtype) | options)


@variants
@pytest.mark.parametrize("v_shape", [(64,), (2, 32)], ids=str)
def test_apply_rope_inplace_with_kvcache(target, q_dtype, index_dtype, options, v_shape):
    arguments = store_arguments(target, 4, q_dtype, index_dtype) | options
    arguments["v"] = arguments["v"].unflatten(1, v_shape)
    caches = arguments["k_cache"], arguments["v_cache"]
    expected = [it.clone() for it in caches]
    check_rotation(target, apply_rope_inplace_with_kvcache, arguments, caches)
    for name, cache, wanted in zip("kv", caches, expected, strict=True):
        wanted[[7, 0, 3]] = arguments[name][[0, 2, 3]].flatten(1)
        assert_same_bits(cache, wanted)


def test_zero_tokens(target):
    for function, make in (apply_rope_inplace, rotary_arguments), (apply_rope_inplace_with_kvcache, store_arguments):
        arguments = make(target, tokens=0)
        before = Snapshot(*arguments.values())
        assert function(**arguments) is None
        before.assert_unchanged()


@pytest.mark.parametrize("q_dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("stores", [False, True])
@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("rope_dim", lambda it: 16, ValueError, "rope_dim must be 0 or the width of cos_sin_cache, 32"),
        ("q", lambda it: it[:3], ValueError, "q"),
        ("q", lambda it: it[..., :16], ValueError, "q must"),
        ("q", lambda it: it.flatten(1), ValueError, "q must"),
        ("k", lambda it: it[..., :16], ValueError, "k must"),
        ("k", lambda it: None, TypeError, "k must be a tensor"),
        ("positions", lambda it: 0, TypeError, "positions must be a tensor"),
    ],
)
def test_bad_rotary_arguments(target, q_dtype, stores, name, change, error, message):
    function = apply_rope_inplace_with_kvcache if stores else apply_rope_inplace
    arguments = (store_arguments if stores else rotary_arguments)(target, 4, q_dtype)
    assert_refused(error, message, function, arguments | {name: change(arguments.get(name))})


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("v", lambda it: it[:, :32], ValueError, "v must have 2 heads of 32 to fit v_cache"),
        ("k_cache", lambda it: it[:, :48], ValueError, "k_cache must be"),
        ("out_loc", lambda it: it[:3], ValueError, "out_loc must have shape"),
    ],
)
def test_bad_store_arguments(target, name, change, error, message):
    arguments = store_arguments(target)
    assert_refused(error, message, apply_rope_inplace_with_kvcache, arguments | {name: change(arguments[name])})
