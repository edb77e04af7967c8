from types import SimpleNamespace

import numpy as np
import pytest
import torch

import rope_dispatch as rd
from rope_dispatch._dispatch.registry import load_backend
from rope_dispatch._ops import run as running
from rope_dispatch.compat.vllm import _formats, concat_and_cache_mla, reshape_and_cache_flash, rotary_embedding

from ..support import oracle
from ..support.harness import DTYPES, Part, Snapshot, as_array
from .cases_engines import fused_qk_norm_rope
from .conftest import forgo_replays
from .helpers import assert_refused, assert_rotated, cos_sin_cache, exact_rotation, fused_qkv, twice


def check_rotary(target, positions, query, key, head_size, table, is_neox, *options):
    tensors = [query] if key is None else [query, key]
    expected = [exact_rotation(it, positions, head_size, table, is_neox, *options) for it in tensors]
    arguments = positions, query, key, head_size, table, is_neox, *options
    before, result = twice(lambda: rotary_embedding(*arguments), *arguments)
    assert result is None
    for tensor, exact in zip(tensors, expected, strict=True):
        assert_rotated(target, tensor, exact)
    before.assert_unchanged(but=tensors)


@pytest.mark.parametrize("tokens", [(5,), (2, 3)], ids=str)
@pytest.mark.parametrize("flat", [True, False])
@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rotation_of_a_fused_projection(target, tokens, flat, is_neox, dtype):
    query, key, _ = (
        it if flat else it.unflatten(-1, (-1, 32)) for it in fused_qkv(target, tokens, (4, 2, 2), 32, dtype)
    )
    check_rotary(target, target.positions(*tokens), query, key, 32, cos_sin_cache(target, 32, dtype), is_neox)


@pytest.mark.parametrize("offset", [0, 16])
@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("has_key", [False, True])
def test_offset_inverse_and_no_key(target, offset, inverse, has_key):
    query, key, _ = fused_qkv(target, [5], (3, 2, 2), 32)
    table = cos_sin_cache(target, 16)
    check_rotary(target, target.positions(5), query, key if has_key else None, 32, table, False, offset, inverse)


def test_rotation_reaches_tensors_that_reshape_would_copy(target):
    query = target.guarded([3, 2, 80]).transpose(0, 1)[..., :64]
    key = target.guarded([2, 2, 3, 32]).transpose(1, 2)
    check_rotary(target, target.positions(2, 3), query, key, 32, cos_sin_cache(target, 32), True)
    check_rotary(target, target.positions(3), target.guarded([64, 3]).T, None, 32, cos_sin_cache(target, 32), True)


def test_a_changed_table_is_read_again(target):
    query, table, positions = target.guarded([3, 32]), cos_sin_cache(target, 16), target.positions(3)
    check_rotary(target, positions, query, None, 16, table, True)
    table.data = table.flip(0)
    check_rotary(target, positions, query, None, 16, table, True)


def rotary_arguments(target, tokens=3):
    query, key, _ = fused_qkv(target, [tokens], (2, 1, 1), 16)
    table, positions = cos_sin_cache(target, 16), target.positions(tokens)
    return {
        "positions": positions,
        "query": query,
        "key": key,
        "head_size": 16,
        "cos_sin_cache": table,
        "is_neox": True,
    }


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("positions", lambda it: 0, TypeError, "positions must be a tensor"),
        ("positions", lambda it: it[None, None], ValueError, "positions must be"),
        ("positions", lambda it: it[:2], ValueError, "positions must have shape .* to match query"),
        ("query", lambda it: it[:, :24], ValueError, r"query must be \[tokens, heads \* 16\]"),
        ("query", lambda it: it.unflatten(1, (4, 8)), ValueError, "query must be"),
        ("key", lambda it: it.float(), TypeError, "key must have query's dtype"),
        ("key", lambda it: it[:1].expand(3, -1), ValueError, "overlap"),
        ("head_size", lambda it: 0, ValueError, "head_size must be at least 1"),
        ("head_size", lambda it: 16.0, TypeError, "head_size must be an int"),
        ("cos_sin_cache", lambda it: it[:, :15], ValueError, "cos_sin_cache must be"),
        ("cos_sin_cache", lambda it: it.long(), TypeError, "cos_sin_cache must have"),
        ("cos_sin_cache", lambda it: it.to("meta"), ValueError, "cos_sin_cache is on meta"),
        ("is_neox", lambda it: "half", TypeError, "is_neox must be"),
        ("rope_dim_offset", lambda it: 2, ValueError, "query must have at least rope_dim_offset"),
        ("rope_dim_offset", lambda it: -2, ValueError, "rope_dim_offset must be at least 0"),
    ],
)
def test_bad_rotary_arguments(target, name, change, error, message):
    arguments = rotary_arguments(target)
    assert_refused(error, message, rotary_embedding, arguments | {name: change(arguments.get(name))})


def test_the_chosen_backend_is_the_one_that_runs():
    arguments = torch.tensor([1]), torch.ones(1, 4), None, 4, torch.ones(2, 4), True
    with rd.use_backend("ascend"), pytest.raises(rd.BackendUnavailableError):
        rotary_embedding(*arguments)


CACHES = {
    "separate": lambda new: (new([3, 4, 2, 16]), new([3, 4, 2, 16])),
    "halves": lambda new: new([2, 3, 4, 2, 16]).unbind(),
    "joined, heads first": lambda new: new([3, 2, 4, 32]).transpose(1, 2).chunk(2, -1),
}
# kv_cache_dtype, the dtype of the tensor, and the dtype that it holds.
FORMATS = [
    ("auto", torch.bfloat16, torch.bfloat16),
    ("bfloat16", torch.bfloat16, torch.bfloat16),
    ("fp8", torch.uint8, torch.float8_e4m3fn),
    ("fp8_e4m3", torch.uint8, torch.float8_e4m3fn),
    ("fp8_e5m2", torch.uint8, torch.float8_e5m2),
    ("fp8", torch.float8_e4m3fn, torch.float8_e4m3fn),
    ("fp8", torch.float8_e4m3fnuz, torch.float8_e4m3fnuz),
    ("fp8_e5m2", torch.float8_e5m2, torch.float8_e5m2),
]


def dtypes_here(target, given, held):
    """On gfx94x, bytes mean another e4m3, and e5m2 must be spelled out."""
    is_amd = target.device == "cuda" and torch.version.hip
    if given is torch.uint8 and is_amd and "gfx94" in torch.cuda.get_device_properties().gcnArchName:
        return (held, held) if held is torch.float8_e5m2 else (given, torch.float8_e4m3fnuz)
    return given, held


def check_store(target, call, sources, caches, slots, scales, others=()):
    """`sources` are [token, head, channel], and `caches` are typed [block, row, head, channel]."""
    old = [as_array(it, "bshd") for it in caches]
    before, result = twice(call, *sources, *caches, slots, *scales, *others)
    assert result is None
    places = slots.cpu().numpy()[None]
    for source, cache, was, scale in zip(sources, caches, old, scales, strict=True):
        new = oracle.copied(as_array(source[: len(slots)], "thd"))
        target.assert_stored(Part(cache, "bshd", scale), [was], new, places, np.zeros_like(places, bool), source)
    before.assert_unchanged(but=caches)


def check_flash(target, storage, kv_cache_dtype, given, held, scale_shape=(1,)):
    _, key, value = (it.unflatten(1, (-1, 16)) for it in fused_qkv(target, [6], (4, 2, 2), 16))
    caches = CACHES[storage](lambda shape: target.guarded(shape, held))
    slots, scales = target.tensor([11, -1, 0, 5]), [target.scale(*scale_shape) for _ in "kv"]
    arguments = key, value, *(it.view(given) for it in caches), slots, kv_cache_dtype, *scales
    applied = scales if held.itemsize == 1 else [None, None]
    check_store(target, lambda: reshape_and_cache_flash(*arguments), [key, value], caches, slots, applied, scales)


@pytest.mark.parametrize("storage", CACHES)
@pytest.mark.parametrize(("kv_cache_dtype", "given", "held"), FORMATS, ids=str)
def test_reshape_and_cache_flash(target, storage, kv_cache_dtype, given, held):
    check_flash(target, storage, kv_cache_dtype, *dtypes_here(target, given, held))


@pytest.mark.parametrize("scale_shape", [(), (2,)], ids=str)
def test_scalar_and_per_head_scales(target, scale_shape):
    check_flash(target, "separate", "fp8", torch.float8_e4m3fn, torch.float8_e4m3fn, scale_shape)


@pytest.mark.parametrize(("kv_cache_dtype", "given", "held"), FORMATS, ids=str)
@pytest.mark.parametrize(("skip_scale", "pe_dim"), [(False, 8), (True, 8), (False, 0)])
def test_concat_and_cache_mla(target, kv_cache_dtype, given, held, skip_scale, pe_dim):
    given, held = dtypes_here(target, given, held)
    row, cache = target.guarded([6, 32 + pe_dim], torch.bfloat16), target.guarded([3, 4, 32 + pe_dim], held)
    slots, scale = target.tensor([11, -1, 0, 5]), target.scale(1)
    arguments = row[:, :32], row[:, 32:], cache.view(given), slots, kv_cache_dtype, scale, skip_scale
    applied = scale if held.itemsize == 1 and not skip_scale else None
    check_store(target, lambda: concat_and_cache_mla(*arguments), [row[:, None]], [cache[:, :, None]], slots, [applied])


@pytest.mark.parametrize(
    ("hip", "architecture", "expected"),
    [
        ("7.0", "gfx942:sramecc+:xnack-", True),
        ("7.0", "gfx950", False),
        ("7.0", "gfx90a", False),
        (None, "H100", False),
    ],
)
def test_only_gfx94x_uses_fnuz(monkeypatch, hip, architecture, expected):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(gcnArchName=architecture))
    assert _formats._uses_fnuz.__wrapped__(torch.device("cuda", 0)) == expected
    assert not _formats._uses_fnuz.__wrapped__(torch.device("cpu"))


def test_bytes_on_gfx94x(target, monkeypatch):
    forgo_replays(monkeypatch)
    monkeypatch.setattr(_formats, "_uses_fnuz", lambda device: True)
    check_flash(target, "separate", "fp8", torch.uint8, torch.float8_e4m3fnuz)
    with pytest.raises(NotImplementedError, match="gfx94x"):
        check_flash(target, "separate", "fp8_e5m2", torch.uint8, torch.float8_e5m2)


def flash_arguments(target):
    key, value = target.guarded([2, 3, 2, 16], torch.bfloat16)
    key_cache, value_cache = target.guarded([2, 3, 4, 2, 16], torch.float8_e4m3fn)
    tensors = {"key": key, "value": value, "key_cache": key_cache, "value_cache": value_cache}
    scales = {"k_scale": target.scale(1), "v_scale": target.scale(1)}
    return tensors | scales | {"slot_mapping": target.tensor([3, 1, 4]), "kv_cache_dtype": "fp8"}


def mla_arguments(target):
    tensors = {"kv_c": target.guarded([3, 32]), "k_pe": target.guarded([3, 8]), "kv_cache": target.guarded([3, 4, 40])}
    return tensors | {"slot_mapping": target.tensor([3, 1, 4]), "kv_cache_dtype": "auto", "scale": target.scale(1)}


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("kv_cache_dtype", lambda it: "nvfp4", NotImplementedError, "'nvfp4' is not implemented"),
        ("kv_cache_dtype", lambda it: torch.uint8, TypeError, "kv_cache_dtype must be a string"),
        ("kv_cache_dtype", lambda it: "auto", TypeError, "key_cache has dtype .* must name its format"),
        ("kv_cache_dtype", lambda it: "fp8_e5m2", TypeError, "key_cache must have dtype"),
        ("value_cache", lambda it: it.float(), TypeError, "value_cache must have dtype"),
        ("value_cache", lambda it: it[..., :8], ValueError, "value must have 2 heads of 8 to fit value_cache"),
        ("value", lambda it: it[:2], ValueError, "value must have a row for each of the 3 entries of slot_mapping"),
        ("slot_mapping", lambda it: it[None], ValueError, "slot_mapping must be"),
        ("slot_mapping", lambda it: it.float(), TypeError, "slot_mapping must have dtype"),
        ("v_scale", lambda it: 1.0, TypeError, "v_scale must be a tensor"),
        ("k_scale", lambda it: it.repeat(3), ValueError, "k_scale must have shape"),
        ("key", lambda it: it.clone().requires_grad_(), RuntimeError, "reshape_and_cache_flash .* key requires grad"),
    ],
)
def test_bad_flash_arguments(target, name, change, error, message):
    arguments = flash_arguments(target)
    assert_refused(error, message, reshape_and_cache_flash, arguments | {name: change(arguments[name])})


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("kv_cache_dtype", lambda it: "nvfp4_ds_mla", NotImplementedError, "'nvfp4_ds_mla' is not implemented"),
        ("kv_cache", lambda it: it[..., :36], ValueError, r"kv_cache must be \[blocks, block_size, 32 \+ 8\]"),
        ("k_pe", lambda it: it.half(), TypeError, "k_pe must have kv_c's dtype"),
        ("kv_c", lambda it: None, TypeError, "kv_c must be a tensor"),
    ],
)
def test_bad_mla_arguments(target, name, change, error, message):
    arguments = mla_arguments(target)
    assert_refused(error, message, concat_and_cache_mla, arguments | {name: change(arguments[name])})


def test_the_norm_alone_is_one_launch(target, monkeypatch):
    arguments, backend, jobs = fused_qk_norm_rope(target, 4, rotary_dim=0).arguments, load_backend(target.backend), []
    monkeypatch.setattr(running, "replays", ())
    monkeypatch.setattr(backend, "run", jobs.append)
    rd.compat.vllm.fused_qk_norm_rope(**arguments)
    assert [(len(job.segments), job.rotation) for job in jobs] == [(2, None)]


@pytest.mark.parametrize("name", ["cos_sin_cache", "position_ids"])
def test_the_norm_alone_needs_none_for_both(target, name):
    arguments = fused_qk_norm_rope(target, 4).arguments | {name: None}
    assert_refused(TypeError, f"{name} must be a tensor, unless", rd.compat.vllm.fused_qk_norm_rope, arguments)


def test_the_norm_alone_refuses_to_skip_a_gradient(target):
    arguments = fused_qk_norm_rope(target, 4, rotary_dim=0).arguments
    arguments["qkv"] = 2 * arguments["qkv"].clone().requires_grad_()
    with pytest.raises(RuntimeError, match="has no gradient, but qkv requires grad"):
        rd.compat.vllm.fused_qk_norm_rope(**arguments)


def test_a_slot_past_the_cache(target):
    arguments = flash_arguments(target) | {"slot_mapping": target.tensor([12])}
    before = Snapshot(*arguments.values())
    with pytest.raises(IndexError, match="slot past" if target.defers_faults else r"slot_mapping\[0\] is 12"):
        reshape_and_cache_flash(**arguments)
        rd.check_indices()
    before.assert_unchanged()
