"""A token's q and k have the same bits in any batch, layout and op, so a trainer and its rollout engine agree."""

import itertools
import random
from typing import NamedTuple

import pytest
import torch

import rope_dispatch as rd

from ..support.harness import DTYPES, STYLES, as_if_many_tokens, bits

pytestmark = pytest.mark.backends("cuda", "hip", "triton", "cpu")
TOKENS = 6


class Model(NamedTuple):
    heads: tuple[int, int]
    width: int
    rotary_dim: int
    style: str
    norm: dict | None
    dtype: torch.dtype = torch.float32  # it shows every bit of the arithmetic
    offset: int = 0
    hadamard: int = 0
    stored: bool = True


RMS, LAYER, ACROSS = {}, {"centered": True}, {"across_heads": True}
MODELS = {
    "Qwen3": Model((4, 2), 128, 128, "half", RMS, torch.bfloat16),
    "Qwen3 in fp32": Model((4, 2), 128, 128, "half", RMS),
    "Llama": Model((4, 1), 64, 64, "half", None),
    "Flux": Model((3, 3), 128, 128, "interleaved", RMS),
    "heads of 96": Model((3, 1), 96, 96, "interleaved", LAYER),
    "GLM": Model((2, 2), 128, 64, "interleaved", RMS, stored=False),
    "an indexer": Model((4, 1), 128, 64, "half", LAYER, hadamard=128),
    "OLMo 2": Model((9, 3), 128, 128, "half", ACROSS),
    "Wan": Model((40, 40), 128, 128, "interleaved", ACROSS),
    "wide heads": Model((2, 1), 640, 64, "interleaved_to_half", LAYER | {"after_rotation": True}, offset=576),
    "computed angles": Model((4, 2), 128, 128, "half", None, torch.float16, stored=False),
    "computed angles, interleaved": Model((14, 2), 64, 64, "interleaved", None, stored=False),
    "computed angles that a block shares": Model((8, 2), 128, 128, "half", RMS, stored=False),
}


def random_model(seed):
    dice = random.Random(seed)
    rotary_dim, before, after = (8 * dice.choice(sizes) for sizes in ([1, 2, 4, 6, 16], [0, 0, 1, 4], [0, 0, 3, 8]))
    norm = {flag: dice.random() < 0.4 for flag in ("centered", "across_heads", "after_rotation")}
    heads, style, dtype = (dice.randint(1, 6), dice.randint(1, 3)), dice.choice(STYLES), dice.choice(DTYPES[1:])
    width, hadamard = before + rotary_dim + after, dice.choice([0, 0, 8])
    return Model(heads, width, rotary_dim, style, norm, dtype, before, hadamard, stored=dice.random() < 0.7)


def results_by_call(target, model):
    """Yields a name, and q and k as [TOKENS, heads, width]."""
    (q_heads, kv_heads), width, dtype = model.heads, model.width, model.dtype
    table = target.table(model.rotary_dim, style=model.style, stored=model.stored)
    table = table.with_hadamard(model.hadamard) if model.hadamard else table
    q, k = (target.guarded([TOKENS, heads, width], dtype).clone() for heads in model.heads)
    positions, slots = target.positions(TOKENS), target.slots(TOKENS, below=8)
    options = {"rotary_offset": model.offset, "q_factor": None, "backend": target.backend}
    if model.norm is not None:
        bias = target.guarded([width]) if model.norm.get("centered") else None
        options |= {f"{name}_norm": rd.HeadNorm(target.guarded([width]), bias=bias, **model.norm) for name in "qk"}

    def rotate(q, k, positions=positions, **changes):
        return rd.rotary_embedding(q, k, table, positions, **options | changes)

    yield "a batch", rotate(q, k)
    with as_if_many_tokens():
        yield "a long prefill", rotate(q, k)
    steps = [rotate(q[token, None], k[token, None], positions[token, None]) for token in range(TOKENS)]
    yield "decoding", [torch.cat(parts) for parts in zip(*steps, strict=True)]
    yield "each alone", [rotate(q, None, k_norm=None)[0], rotate(k, None, q_norm=options.get("k_norm"), k_norm=None)[0]]

    fused = torch.cat([q, k, k], dim=1)
    yield "in place in one projection", rotate(fused[:, :q_heads], fused[:, q_heads:-kv_heads], inplace=True)
    heads_first = (it.view(2, -1, *it.shape[1:]).transpose(1, 2).contiguous() for it in (q, k))
    results = rotate(*heads_first, positions.view(2, -1), layout="bhsd")
    yield "heads first", [it.transpose(1, 2).flatten(0, 1) for it in results]
    with as_if_many_tokens():
        yield "training", [it.detach() for it in rotate(q.clone().requires_grad_(), k.clone().requires_grad_())]

    if model.stored and not model.hadamard:
        planes = torch.stack([table.cos[positions], table.sin[positions]], dim=-1)
        for name, angles in (("own angles", planes.movedim(-1, 0).contiguous()), ("strided angles", planes.unbind(-1))):
            yield name, rd.apply_cos_sin(q, k, *angles, layout="thd", style=model.style, **options)

    v = target.guarded([TOKENS, kv_heads, 12], dtype)
    plain = rd.KVCache(*target.guarded([2, 8, kv_heads, width], dtype))
    scales = rd.DynamicScales(target.guarded([8, kv_heads, 1]))
    coded = rd.KVCache(target.guarded([8, kv_heads, width], torch.int8), v.new_empty(8, kv_heads, 12), k_scale=scales)
    with as_if_many_tokens():
        yield "an append", rd.append_kv(k, k, plain, slots, table, positions, q=q, **options)
    yield "what it stored", [rotate(q, k)[0], plain.k[slots]]
    if not (model.norm or {}).get("across_heads") or kv_heads * width <= 4096:  # the kernels' limit for scales
        yield "a quantised append", rd.append_kv(k, v, coded, slots, table, positions, q=q, **options)


def assert_equal_bits(calls):
    _, expected = next(calls)
    for (name, results), place in itertools.product(calls, range(2)):
        differ = (bits(results[place]) != bits(expected[place])).sum()
        assert not differ, f"{name}: {differ} elements of {'qk'[place]} differ"


@pytest.mark.parametrize("name", MODELS)
def test_real_models(target, name):
    assert_equal_bits(results_by_call(target, MODELS[name]))


@pytest.mark.parametrize("seed", range(4))
def test_generated_models(target, seed, request):
    for own in range(seed, request.config.getoption("--cases") or 4, 4):
        assert_equal_bits(results_by_call(target, random_model(own)))


def test_mla(target):
    table, positions = target.table(64, style="interleaved"), target.positions(TOKENS)
    q, kv, k_pe, latent = (target.guarded([TOKENS, *shape]) for shape in ([3, 192], [3, 256], [1, 64], [512]))
    cache, slots = rd.MLACache(target.guarded([8, 512]), target.guarded([8, 64])), target.slots(TOKENS, below=8)

    def calls():
        results = rd.mla_rope(q, kv, k_pe, table, positions)
        yield "mla_rope", (results[0], results[1][:, :1, 128:])
        yield "append_mla", rd.append_mla(latent, k_pe, cache, slots, table, positions, q=q)
        parts = {"q": q[..., 128:], "q_nope": q[..., :128]}
        yield "absorbed", rd.append_mla(latent, k_pe, cache, slots, table, positions, **parts)
        rotated_q, _ = rd.rotary_embedding(q, None, table, positions, rotary_offset=128)
        yield "rotary_embedding", (rotated_q, rd.rotary_embedding(k_pe, None, table, positions)[0])

    with rd.use_backend(target.backend):
        assert_equal_bits(calls())
