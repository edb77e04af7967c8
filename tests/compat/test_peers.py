"""Against the real libraries. A test exists only if its peer is installed, since a CI lane may not skip."""

import importlib.util

import pytest
import torch

from rope_dispatch import compat

from ..harness import Target
from .helpers import assert_same_bits, bare_signature, cos_sin_cache

pytestmark = [pytest.mark.gpu, pytest.mark.nvidia]
SGLANG = "sglang.kernels.ops.attention.rope"
GPU, TOKENS, HEAD_SIZE = Target("cuda", "cuda", defers_faults=True), 37, 128
both_styles = pytest.mark.parametrize("is_neox", [True, False])


def is_installed(module):
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # of a parent package
        return False


def needs(module, name=None):
    """pytest collects no name that is None. A partial build of a peer may lack the function of that name."""
    exists = is_installed(module) and (name is None or hasattr(importlib.import_module(module), name))
    return lambda test: test if exists else None


def results_of_both(ours, module, run, same_signature=True):
    """`run` makes its tensors, calls the function that it is given, and returns what that wrote."""
    theirs = getattr(importlib.import_module(module), ours.__name__)
    assert not same_signature or bare_signature(ours) == bare_signature(theirs)
    results = []
    for function in (ours, theirs):
        torch.manual_seed(0)
        results.append(run(function))
    return zip(*results, strict=True)


def assert_same_rotation(pairs, roundings=1):
    """Inputs lie in (-1, 1), so results are below 2, where a rounding moves one by at most half of eps.

    We round once, and the peer `roundings` times.
    """
    for ours, theirs in pairs:
        torch.testing.assert_close(ours, theirs, rtol=0, atol=(1 + roundings) / 2 * torch.finfo(ours.dtype).eps)


def random(*shape):
    return (torch.rand(shape, device="cuda") * 2 - 1).bfloat16()


def projection(head_size=HEAD_SIZE):
    qkv = random(TOKENS, 12 * head_size)
    return qkv, *qkv.split([8 * head_size, 2 * head_size, 2 * head_size], 1)


def vllm_rotation(is_neox, rotary_dim, has_key, batched, *options):
    def run(function):
        qkv, query, key, _ = projection()
        positions, table = GPU.positions(TOKENS), cos_sin_cache(GPU, rotary_dim, torch.bfloat16)
        if batched:
            positions, query, key = positions[None], *(it.unflatten(1, (-1, HEAD_SIZE))[None] for it in (query, key))
        function(positions, query, key if has_key else None, HEAD_SIZE, table, is_neox, *options)
        return [qkv]

    return run


vllm_cases = pytest.mark.parametrize("case", [(128, True, False), (64, False, False), (64, True, True)], ids=str)


@needs(SGLANG)
@both_styles
@vllm_cases
def test_sglangs_port_of_vllms_rotation(is_neox, case):
    """The port lacks the last two arguments. In bf16 it rounds both products and their sum."""
    pairs = results_of_both(compat.vllm.rotary_embedding, SGLANG, vllm_rotation(is_neox, *case), same_signature=False)
    assert_same_rotation(pairs, roundings=3)


@needs(SGLANG)
@both_styles
@pytest.mark.parametrize(("head_size", "index_dtype"), [(64, torch.int32), (128, torch.int64)], ids=str)
@pytest.mark.parametrize("stores", [False, True])
def test_sglang(is_neox, head_size, index_dtype, stores):
    def run(function):
        qkv, q, k, v = projection(head_size)
        q, k = (it.unflatten(1, (-1, head_size)) for it in (q, k))
        rotation = cos_sin_cache(GPU, head_size), GPU.positions(TOKENS, dtype=index_dtype)
        caches, slots = [random(64, 2 * head_size) for _ in "kv"], GPU.slots(TOKENS, below=64, dtype=index_dtype)
        arguments = (v, *caches, *rotation, slots) if stores else rotation
        assert function(q, k, *arguments, is_neox=is_neox) is None
        return qkv, *caches

    ours = compat.sglang.apply_rope_inplace_with_kvcache if stores else compat.sglang.apply_rope_inplace
    *rotated, values = results_of_both(ours, SGLANG, run)
    assert_same_rotation(rotated)
    assert_same_bits(*values)


@needs("flashinfer.rope")
@both_styles
@pytest.mark.parametrize("rotary_dim", [64, 128])
@pytest.mark.parametrize("name", ["apply_rope_with_cos_sin_cache", "apply_rope_with_cos_sin_cache_inplace"])
def test_flashinfers_rotation(is_neox, rotary_dim, name):
    def run(function):
        qkv, query, key, _ = projection()
        outputs = function(GPU.positions(TOKENS), query, key, HEAD_SIZE, cos_sin_cache(GPU, rotary_dim), is_neox)
        return qkv, *(outputs or ())

    assert_same_rotation(results_of_both(getattr(compat.flashinfer, name), "flashinfer.rope", run))


@needs("flashinfer.page")
@pytest.mark.parametrize("kv_layout", ["NHD", "HND"])
@pytest.mark.parametrize("paired", [False, True])
def test_flashinfers_append(kv_layout, paired):
    def run(function):
        cache = random(6, 2, *((4, 2) if kv_layout == "NHD" else (2, 4)), HEAD_SIZE)
        indices = [[0, 0, 1, 2], [3, 4, 0, 7], [4, 1, 5, 0, 3], [0, 2, 3, 5], [1, 1, 4]]
        requests, positions, *page_table = (GPU.tensor(it, torch.int32) for it in indices)
        tokens = *random(2, 4, 2, HEAD_SIZE), requests, positions
        function(*tokens, cache.unbind(1) if paired else cache, *page_table, kv_layout)
        return [cache]

    assert_same_bits(*next(results_of_both(compat.flashinfer.append_paged_kv_cache, "flashinfer.page", run)))


@needs("vllm._custom_ops", "rotary_embedding")
@both_styles
@pytest.mark.parametrize("options", [(), (64, True)], ids=str)
def test_vllms_rotation(is_neox, options):
    run = vllm_rotation(is_neox, 64, True, False, *options)
    assert_same_rotation(results_of_both(compat.vllm.rotary_embedding, "vllm._custom_ops", run), roundings=3)


@needs("vllm._custom_ops")
@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8", "fp8_e5m2"])
@pytest.mark.parametrize("name", ["reshape_and_cache_flash", "concat_and_cache_mla"])
def test_vllms_stores(kv_cache_dtype, name):
    def run(function):
        dtype = torch.bfloat16 if kv_cache_dtype == "auto" else torch.uint8
        slots, scale = GPU.tensor([17, -1, 0, 5]), GPU.tensor([0.125])
        if name == "concat_and_cache_mla":
            cache = torch.zeros(2, 16, 576, dtype=dtype, device="cuda")
            function(random(6, 512), random(6, 64), cache, slots, kv_cache_dtype, scale)
        else:
            cache = torch.zeros(2, 2, 16, 2, HEAD_SIZE, dtype=dtype, device="cuda")
            function(*random(2, 6, 2, HEAD_SIZE), *cache, slots, kv_cache_dtype, scale, scale * 2)
        return [cache]

    assert_same_bits(*next(results_of_both(getattr(compat.vllm, name), "vllm._custom_ops", run)))


@needs("flash_attn.layers.rotary")
@both_styles
@pytest.mark.parametrize("packed", [False, True])
def test_flash_attn(is_neox, packed):
    def run(function):
        x = random(*([10] if packed else [2, 5]), 4, HEAD_SIZE).requires_grad_()
        packing = (GPU.tensor([0, 3, 10], torch.int32), 7) if packed else ()
        planes = cos_sin_cache(GPU, 64, torch.bfloat16).chunk(2, 1)
        output = function(x, *planes, not is_neox, False, GPU.tensor([9, 2], torch.int32), *packing)
        return output.detach(), *torch.autograd.grad(output, x, random(*x.shape))

    assert_same_rotation(results_of_both(compat.flash_attn.apply_rotary_emb, "flash_attn.layers.rotary", run))
