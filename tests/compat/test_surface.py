"""The names and signatures that users import."""

import gc
import inspect
import weakref

import pytest
import torch

import rope_dispatch as rd

from ..processes import run_python
from .helpers import bare_signature

# As in vLLM 0.35, SGLang 1.0, FlashInfer 0.7 and flash-attn 2.
SIGNATURES = {
    "vllm": {
        "rotary_embedding": "(positions, query, key, head_size, cos_sin_cache, is_neox, rope_dim_offset=0, "
        "inverse=False)",
        "reshape_and_cache_flash": "(key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, k_scale, "
        "v_scale)",
        "concat_and_cache_mla": "(kv_c, k_pe, kv_cache, slot_mapping, kv_cache_dtype, scale, skip_scale=False)",
    },
    "sglang": {
        "apply_rope_inplace": "(q, k, cos_sin_cache, positions, *, is_neox, rope_dim=0)",
        "apply_rope_inplace_with_kvcache": "(q, k, v, k_cache, v_cache, cos_sin_cache, positions, out_loc, *, "
        "is_neox, rope_dim=0)",
    },
    "flashinfer": {
        "apply_rope_with_cos_sin_cache": "(positions, query, key, head_size, cos_sin_cache, is_neox=True)",
        "apply_rope_with_cos_sin_cache_inplace": "(positions, query, key, head_size, cos_sin_cache, is_neox=True)",
        "append_paged_kv_cache": "(append_key, append_value, batch_indices, positions, paged_kv_cache, kv_indices, "
        "kv_indptr, kv_last_page_len, kv_layout='NHD')",
    },
    "flash_attn": {
        "apply_rotary_emb": "(x, cos, sin, interleaved=False, inplace=False, seqlen_offsets=0, cu_seqlens=None, "
        "max_seqlen=None)"
    },
}
RELEASED_SCHEMAS = [
    "reshape_and_cache_flash(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, "
    "Tensor slot_mapping, str kv_cache_dtype, Tensor? k_scale, Tensor? v_scale, str? backend) -> ()",
    "concat_and_cache_mla(Tensor kv_c, Tensor k_pe, Tensor(a!) kv_cache, Tensor slot_mapping, str kv_cache_dtype, "
    "Tensor? scale, str? backend) -> ()",
    "apply_rope_with_kvcache(Tensor? q, Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor cos, "
    "Tensor sin, str style, Tensor positions, Tensor out_loc, str? backend) -> (Tensor, Tensor)",
    "append_paged_kv_cache(Tensor append_key, Tensor append_value, Tensor batch_indices, Tensor positions, "
    "Tensor(a!) paged_kv_cache, Tensor(b!)? paged_v_cache, Tensor kv_indices, Tensor kv_indptr, "
    "Tensor kv_last_page_len, str kv_layout, str? backend) -> ()",
]


@pytest.mark.parametrize("peer", SIGNATURES)
def test_signatures(peer):
    module = getattr(rd.compat, peer)
    assert {name: bare_signature(getattr(module, name)) for name in module.__all__} == SIGNATURES[peer]
    own = [name for name, it in inspect.getmembers(module, inspect.isfunction) if it.__module__ == module.__name__]
    assert {name for name in own if not name.startswith("_")} == set(SIGNATURES[peer])


def test_importing_reaches_every_module_and_no_peer():
    program = """
        import sys
        print(*(getattr(rd.compat, name).__name__ for name in rd.compat.__all__))
        assert not {"vllm", "sglang", "flashinfer", "flash_attn"} & set(sys.modules)
    """
    assert set(run_python(program).stdout.split()) == {f"rope_dispatch.compat.{peer}" for peer in SIGNATURES}


def test_exported_programs_keep_working():
    released = [torch._C.parse_schema(f"rope_dispatch_compat::{schema}") for schema in RELEASED_SCHEMAS]
    names = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("rope_dispatch_compat::")}
    assert names == {schema.name for schema in released}
    for schema in released:
        op = getattr(torch.ops.rope_dispatch_compat, schema.name.partition("::")[2]).default
        assert op._schema.is_backward_compatible_with(schema)


def test_no_tensor_is_kept_alive(target):
    tensors = [torch.ones(shape, device=target.device) for shape in [(1, 1, 8)] * 3 + [(4, 8)] * 3]
    indices = target.tensor([1]), target.tensor([2])
    for _ in range(2):
        rd.compat.sglang.apply_rope_inplace_with_kvcache(*tensors, *indices, is_neox=True)
    references = [weakref.ref(it) for it in tensors]
    tensors.clear()
    gc.collect()
    assert [reference() for reference in references] == [None] * 6
