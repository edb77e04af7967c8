"""Every option of `append_kv` together with every other."""

import itertools

import pytest
import torch

import rope_dispatch as rd

from ..support.harness import STYLES, as_array, assert_accurate, bits, normalized, rotated
from .test_bad_indices import expect_fault

OPTIONS = ["norm", "fp8", "axes", "partial", "inplace"]
COMBINATIONS = [it for count in range(1, 6) for it in itertools.combinations(OPTIONS, count)]


def step(target, options, style="half", tokens=11, dtype=torch.bfloat16, heads=(5, 2)):
    """The arguments of a padded step. With "partial", V is narrower than K too."""
    width, rotary_dim, offset, v_width = (96, 32, 48, 40) if "partial" in options else (64, 64, 0, 64)
    q, k, v = target.guarded([tokens, heads[0] + 2 * heads[1], width], dtype).split([heads[0], heads[1], heads[1]], 1)
    cache_dtype = torch.float8_e4m3fn if "fp8" in options else dtype
    scales = {"k_scale": target.scale(heads[1]), "v_scale": target.scale()} if "fp8" in options else {}
    cache = rd.KVCache(*(target.guarded([tokens, 3, heads[1], it], cache_dtype) for it in (width, v_width)), **scales)
    axes = [pair % 3 for pair in range(rotary_dim // 2)] if "axes" in options else None
    slots, positions = target.slots(tokens, below=3 * tokens), target.positions(*([3] if axes else []), tokens)
    slots[::4] = positions[..., ::8] = -1
    arguments = {"k": k, "v": v[..., :v_width], "cache": cache, "slots": slots, "positions": positions, "q": q}
    arguments |= {"table": target.table(rotary_dim, style=style, axes=axes), "rotary_offset": offset}
    if "norm" in options:
        arguments |= {"q_norm": target.norm(width, dtype), "k_norm": target.norm(width, weight_offset=1.0)}
    return arguments | {"inplace": "inplace" in options}


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("options", COMBINATIONS, ids="+".join)
def test_every_combination(target, options, style):
    target.check_append(**step(target, options, style))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("options", [OPTIONS, ["norm", "fp8", "inplace"]], ids="+".join)
def test_the_other_dtypes(target, options, style, dtype):
    target.check_append(**step(target, options, style, dtype=dtype))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(("width", "rotary_dim", "offset"), [(6, 2, 2), (5, 2, 2), (5, 4, 1)])
def test_a_norm_beside_a_single_pair_or_a_single_plain_channel(target, width, rotary_dim, offset, inplace):
    q, k, v = target.guarded([2, 3, 12, width], torch.bfloat16).split(4, dim=2)
    cache = rd.KVCache(*target.guarded([2, 4, 4, 4, width], torch.bfloat16), layout="nhd")
    slots, positions = target.slots(2, 3, below=16).int(), target.positions(2, 3).int()
    options = {"k_norm": target.norm(width), "rotary_offset": offset, "inplace": inplace, "layout": "bshd"}
    target.check_append(k, v, cache, slots, target.table(rotary_dim), positions, q, **options)


@pytest.mark.parametrize("cause", ["position", "slot"])
@pytest.mark.parametrize("options", [OPTIONS, ["norm", "fp8", "partial"]], ids="+".join)
def test_a_bad_index(target, options, cause):
    arguments = step(target, options)
    arguments[f"{cause}s"][..., 2] = 64
    expect_fault(target, target.check_append, cause, **arguments)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("dropped", [None, "q_norm", "k_norm"])
def test_a_norm_without_a_table(target, dropped, inplace):
    arguments = step(target, ["norm", "fp8"]) | {"table": None, "positions": None, "inplace": inplace}
    arguments.pop(dropped, None)
    target.check_append(**arguments)


def test_fused_and_unfused_agree_padded_tokens_included(target):
    """Each is within 1 ulp of the exact result, and so within 2 of the other."""
    fused = step(target, ["norm", "axes", "partial"])
    cache, rotation = (
        fused["cache"],
        {name: fused[name] for name in ("table", "positions", "rotary_offset", "q_norm", "k_norm")},
    )
    twin = rd.KVCache(cache.k.clone(), cache.v.clone())
    outputs = target.check_append(**fused)
    unfused = target.check_rotary(fused["q"], fused["k"], **rotation)
    target.check_append(unfused[1], fused["v"], twin, fused["slots"])

    for name, one, other in zip("qk", outputs, unfused, strict=True):
        heads = normalized(as_array(fused[name], "thd"), fused[f"{name}_norm"])
        exact = rotated(heads, fused["table"], fused["positions"], "half", 48, layout="thd")
        assert_accurate(one, "thd", exact._replace(values=as_array(other, "thd")), half_precision_ulps=2)
    live = fused["slots"].cpu() >= 0
    for stored, keys in ((cache.k, outputs[1]), (twin.k, unfused[1])):
        assert torch.equal(stored.cpu().flatten(0, 1)[fused["slots"].cpu()[live]], keys.cpu()[live])
    assert torch.equal(bits(cache.v), bits(twin.v))
