"""What `test_torch_npu.py` runs under the real torch_npu, over a stand-in for CANN that computes no values.

It prints the counts that contributing/ascend.md gives.
"""

import copy
import functools
import os
import re

import pytest
import torch
import torch_npu

import rope_dispatch as rd
from rope_dispatch._dispatch import registry
from rope_dispatch.backends import faults
from rope_dispatch.backends.ascend import AscendBackend

from ..support.npu import cann, vendor_ops
from ..support.npu.cann import calls_during

pytestmark = pytest.mark.filterwarnings("error:Cannot create tensor with internal format")
CHIP = next(chip for chip, name in cann.SOC_NAMES.items() if name == os.environ["STAND_IN_SOC"])
HAS_NNAL = "/nnal" in os.environ["LD_LIBRARY_PATH"]
DTYPE = torch.float16 if CHIP == "310P" else torch.bfloat16
TOKENS = 16
BUDGETS = {  # the 310P has no op for a cache, so it keeps only those that store nothing
    "rotation": 11,
    "rotation, 64 heads": 14,
    "append": 9,
    "rotation and append": 19,
    "norms, rotation and append": 23,
    "MLA with the latent's norm": 23,
    "int8 append with dynamic scales": 25,
    "apply_cos_sin with norms": 12,
}
# CANN's names for the ops that a chip's steps must reach. NNAL logs all of its own as "Atb".
_EVERYWHERE = {"ApplyRotaryPosEmbV2", "RmsNorm", "RmsNormGrad", "DynamicQuantV2"}
_FROM_A2 = _EVERYWHERE | {"ScatterPaKvCache"}
FUSED_OPS = {
    "A2": _FROM_A2
    | {"RopeWithSinCosCacheV2", "RotaryPositionEmbeddingV2", "InterleaveRope", "KvRmsNormRopeCache", "Atb"},
    "A5": _FROM_A2 | {"ScatterPaCache"},
    "310P": _EVERYWHERE | {"RotaryMul"},
}


def empty(*shape, dtype=DTYPE):
    return torch.empty(shape, dtype=dtype, device="npu")


def table(width, **options):
    return rd.RopeTable.build(width, 4096, device="npu", **options)


def cache_of(dtype=DTYPE, scales=None, width=128):
    """Of 8 pages of 128 tokens, with 8 heads. `scales` is the dtype of dynamic ones."""
    names = ("k_scale", "v_scale") if scales else ()
    options = {name: rd.DynamicScales(bytes_as(scales, 8, 128, 8, 1)) for name in names}
    return rd.KVCache(*(bytes_as(dtype, 8, 128, 8, width) for _ in "kv"), **options)


def bytes_as(dtype, *shape):
    return empty(*shape, dtype=torch.uint8).view(dtype) if dtype.itemsize == 1 else empty(*shape, dtype=dtype)


@functools.cache
def steps():
    """32 + 8 heads of 128, which come from one projection unless the name says otherwise."""
    call, at, usual = functools.partial, torch.arange(TOKENS).to("npu"), table(128)
    q, k, v = empty(TOKENS, 48, 128).split([32, 8, 8], dim=1)
    norms = {"q_norm": rd.HeadNorm(empty(128)), "k_norm": rd.HeadNorm(empty(128))}
    rotate = call(rd.rotary_embedding, positions=at, inplace=True)
    step = call(rd.append_kv, k, v, slots=at, table=usual, positions=at, q=q, inplace=True)
    latent, k_pe = empty(TOKENS, 576).split([512, 64], dim=1)
    mla = call(rd.append_mla, latent, k_pe, slots=at, table=table(64, style="interleaved_to_half"), positions=at)
    mla = call(mla, q=empty(TOKENS, 16, 192), latent_norm=rd.HeadNorm(empty(512)), inplace=True)
    by_head, cos = [empty(2, TOKENS, heads, 128).transpose(1, 2) for heads in (32, 8)], empty(2, TOKENS, 64)
    return {
        "rotation": call(rotate, q, k, usual),
        "rotation, 64 heads": call(rotate, empty(TOKENS, 64, 128), k, usual),
        "append": call(rd.append_kv, k, v, cache_of(), at),
        "rotation and append": call(step, cache=cache_of()),
        "norms, rotation and append": call(step, cache=cache_of(), **norms),
        "MLA with the latent's norm": call(mla, cache=rd.MLACache(empty(8, 128, 512), empty(8, 128, 64))),
        "int8 append with dynamic scales": call(rd.append_kv, k, v, cache_of(torch.int8, torch.float32), at),
        "apply_cos_sin with norms": call(rd.apply_cos_sin, *by_head, cos, cos, layout="bhsd", rotary_dim=128, **norms),
        "rotation, out of place": call(rotate, q, k, usual, inplace=False),
        "rotation, a joined table": call(rotate, q, k, rd.RopeTable.from_cos_sin_cache(empty(4096, 128))),
        "rotation, interleaved": call(rotate, q, k, table(128, style="interleaved")),
        "rotation of 80 channels": call(rotate, q, k, table(80)),
        "rotation, 192 heads": call(rotate, empty(TOKENS, 192, 128), k, usual),
        "MLA, a joined cache": call(mla, cache=rd.MLACache(*empty(8, 128, 576).split([512, 64], dim=2))),
        "training with norms": call(forward_and_backward, usual, at),
    }


def forward_and_backward(table, positions):
    q, k, weight = (empty(*shape).requires_grad_() for shape in ((TOKENS, 32, 128), (TOKENS, 8, 128), (128,)))
    results = rd.rotary_embedding(q, k, table, positions, q_norm=rd.HeadNorm(weight), k_norm=rd.HeadNorm(weight))
    torch.autograd.backward(results, [torch.empty_like(result) for result in results])


def later_calls(step, backend="auto"):
    """A step is validated, then recorded, and from then on replayed from its tape."""
    with rd.use_backend(backend):
        step()
        recorded, replayed = calls_during(step), calls_during(step)
    assert recorded == replayed
    return replayed


def captured(step):
    """The calls that a graph of the step holds."""

    def capture():
        with torch.npu.graph(torch.npu.NPUGraph()):
            step()

    return [name.removeprefix("graph:") for name in calls_during(capture) if name.startswith("graph:")]


def test_the_backend_starts():
    assert rd.available_backends("npu") == ["ascend", "torch"]


def test_the_models_have_the_real_schemas():
    for text in vendor_ops.CURRENT:
        if HAS_NNAL or text not in vendor_ops.NNAL:
            modelled = torch._C.parse_schema(text)
            assert str(modelled) == str(torch._C._get_schema(modelled.name, modelled.overload_name))


def test_each_fused_op_is_reached():
    assert FUSED_OPS[CHIP] <= {name for step in steps().values() for name in later_calls(step)}


@pytest.mark.parametrize("name", [name for name in BUDGETS if CHIP != "310P" or not re.search("append|MLA", name)])
def test_budgets(name):
    assert len(calls := later_calls(steps()[name])) <= BUDGETS[name], calls


@pytest.mark.parametrize("name", steps())
def test_ascend_makes_fewer_calls_than_torch(name):
    ours, plain = later_calls(steps()[name]), later_calls(steps()[name], "torch")
    print(f"\n{CHIP}, {name}: {len(ours)} calls, and {len(plain)} with the torch backend")
    assert not {"Memcpy", "Synchronize"} & {*ours, *plain}
    if CHIP == "310P" and name in ("append", "rotation, interleaved", "rotation of 80 channels"):  # it has no op
        assert ours == plain
    else:
        assert len(ours) < len(plain), ours


@pytest.mark.parametrize("backend", ["ascend,torch", "torch"])
@pytest.mark.parametrize(
    ("dtype", "scales", "width"),
    [
        (DTYPE, None, 128),
        (torch.int8, torch.float32, 128),
        (torch.float8_e4m3fn, torch.float8_e8m0fnu, 128),
        (torch.float4_e2m1fn_x2, torch.float8_e4m3fn, 64),
    ],
    ids=str,
)
def test_no_format_copies_from_the_host_or_waits(backend, dtype, scales, width):
    cache, at, turning = cache_of(dtype, scales, width), torch.arange(TOKENS).to("npu"), table(128).with_hadamard(32)
    q, k, factor = empty(TOKENS, 32, 128), empty(TOKENS, 8, 128), empty(TOKENS, dtype=torch.float32)

    def step():
        rd.append_kv(k, k, cache, at, turning, at, q=q, q_factor=factor)
        cache.gather(at, dtype=DTYPE, table=turning, positions=at)
        rd.move_tokens(cache, at, at + 1, table=turning, shift=at)

    assert not {"Memcpy", "Synchronize"} & set(later_calls(step, backend))


@pytest.mark.parametrize("name", BUDGETS)
def test_a_graph_holds_the_calls_of_an_eager_step(name):
    assert later_calls(steps()[name]) == captured(steps()[name])


def test_a_first_call_in_a_capture_leaves_its_start_out_of_the_graph(monkeypatch):
    step = steps()["rotation and append"]
    expected = later_calls(step)
    monkeypatch.setitem(registry._loaded, "ascend", AscendBackend())
    monkeypatch.setattr("rope_dispatch._ops.run.replays", ())
    monkeypatch.setattr(faults, "_flags", {})
    assert captured(step) == expected
    assert "RmsNorm" in calls_during(lambda: rd.available_backends("npu")), "the trial was only put off"


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_compiled_code_makes_the_same_calls(compiler):
    (q, k, v), at = [empty(TOKENS, heads, 128) for heads in (32, 8, 8)], torch.arange(TOKENS).to("npu")
    cache, usual, norm = cache_of(), table(128), rd.HeadNorm(empty(128))

    def step():
        return rd.append_kv(k, v, cache, at, usual, at, q=q, q_norm=norm, k_norm=norm)

    compiled, eager = later_calls(torch.compile(step, backend=compiler, fullgraph=True)), later_calls(step)
    # Without Inductor, AOTAutograd copies what an op writes.
    assert [name for name in compiled if name != "InplaceCopy"] == [name for name in eager if name != "InplaceCopy"]


def test_a_tiled_cache_is_left_to_torch():
    tiled = torch_npu.empty_with_format((8, 128, 8, 128), dtype=DTYPE, device="npu", acl_format=29)
    assert tiled.is_contiguous() and torch_npu.get_npu_format(tiled) == torch_npu.Format.FRACTAL_NZ
    k, at = empty(TOKENS, 8, 128), torch.arange(TOKENS).to("npu")
    found = rd.explain(rd.append_kv, k, k, rd.KVCache(empty(8, 128, 8, 128), tiled), at, table(128), at)
    assert (found.backend, "untiled" in found.rejected["ascend"]) == ("torch", True)


_HEADS = {"head_dim": 128, "hidden_size": 512}
_LATENT_HEADS = {"qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
LAYERS = {
    **dict.fromkeys(("llama", "qwen3", "phi", "cohere", "glm4", "llama4"), _HEADS),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), _LATENT_HEADS),
    "gemma2": {"head_dim": 256, "hidden_size": 1024},
    "gpt_neox": {"hidden_size": 512},
}


@pytest.mark.parametrize("tokens", [1, TOKENS])
@pytest.mark.parametrize("family", LAYERS)
def test_a_patched_layer_makes_fewer_calls_than_the_stock_one(family, tokens):
    from ..hf.models import causal_lm

    whole = causal_lm(family, **LAYERS[family]).to("npu", DTYPE)
    model = whole.gpt_neox if family == "gpt_neox" else whole.model
    rd.hf.patch(twin := copy.deepcopy(model))
    hidden = empty(1, tokens, model.config.hidden_size)
    angles = model.rotary_emb(hidden, torch.arange(tokens)[None].to("npu"))

    def calls_of(layer):
        attention = layer.attention if family == "gpt_neox" else layer.self_attn
        return later_calls(functools.partial(attention, hidden, position_embeddings=angles, attention_mask=None))

    with torch.no_grad():
        stock, patched = calls_of(model.layers[0]), calls_of(twin.layers[0])
    print(f"\n{CHIP}, {family}'s attention layer at {tokens}: {len(patched)} calls patched, and {len(stock)} stock")
    assert len(patched) < len(stock), patched
