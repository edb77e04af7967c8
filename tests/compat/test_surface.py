"""The names and signatures that users import."""

import gc
import inspect
import operator
import weakref
from pathlib import Path

import pytest
import torch

import rope_dispatch as rd

from ..support.processes import run_python
from .helpers import bare_signature

PEERS = "flash_attn", "flashinfer", "liger", "megatron", "sglang", "vllm"
RELEASED_SCHEMAS = [
    "reshape_and_cache_flash(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, "
    "Tensor slot_mapping, str kv_cache_dtype, Tensor? k_scale, Tensor? v_scale, str? backend) -> ()",
    "batch_indices_positions(Tensor append_indptr, Tensor seq_lens, SymInt nnz, str? backend) -> (Tensor, Tensor)",
    "concat_and_cache_mla(Tensor kv_c, Tensor k_pe, Tensor(a!) kv_cache, Tensor slot_mapping, str kv_cache_dtype, "
    "Tensor? scale, str? backend) -> ()",
    "apply_rope_with_kvcache(Tensor? q, Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor cos, "
    "Tensor sin, str style, Tensor positions, Tensor out_loc, str? backend) -> (Tensor, Tensor)",
    "append_paged_kv_cache(Tensor append_key, Tensor append_value, Tensor batch_indices, Tensor positions, "
    "Tensor(a!) paged_kv_cache, Tensor(b!)? paged_v_cache, Tensor kv_indices, Tensor kv_indptr, "
    "Tensor kv_last_page_len, str kv_layout, str? backend) -> ()",
    "append_paged_mla_kv_cache(Tensor append_ckv, Tensor append_kpe, Tensor batch_indices, Tensor positions, "
    "Tensor(a!) ckv_cache, Tensor(b!) kpe_cache, Tensor kv_indices, Tensor kv_indptr, Tensor kv_last_page_len, str? "
    "backend) -> ()",
    "concat_and_cache_mla_rope_fused(Tensor positions, Tensor q_pe, Tensor k_pe, Tensor kv_c, Tensor cos_sin_cache, "
    "bool is_neox, Tensor slot_mapping, Tensor(a!) kv_cache, str kv_cache_dtype, Tensor? scale, str? backend) -> "
    "(Tensor, Tensor)",
    "fp8_token_head_append(Tensor append_key, Tensor append_value, Tensor slot_mapping, Tensor(a!) paged_kv_cache, "
    "Tensor(b!)? paged_v_cache, Tensor(c!)? kv_cache_sf, Tensor(d!)? v_cache_sf, str kv_layout, str kv_data_type, "
    "str? backend) -> ()",
    "fused_qk_rmsnorm_rope(Tensor qkv, Tensor q_weight, Tensor k_weight, int[] sizes, float[] numbers, bool "
    "interleave, bool is_qk_norm, bool output_fp8, str? backend) -> (Tensor, Tensor, Tensor)",
    "fused_qknorm_rope_cache(Tensor qkv, Tensor q_weight, Tensor k_weight, Tensor cos_sin_cache, Tensor positions, "
    "Tensor slot_mapping, Tensor(a!) key_cache, Tensor(b!) value_cache, str kv_cache_dtype, Tensor? k_scale, "
    "Tensor? v_scale, int[] sizes, float[] numbers, str q_dtype, str? backend) -> (Tensor, Tensor, Tensor)",
    "nvfp4_append(Tensor append_key, Tensor append_value, Tensor slot_mapping, Tensor(a!) paged_kv_cache, Tensor(b!)?"
    " paged_v_cache, Tensor(c!)? kv_cache_sf, Tensor(d!)? v_cache_sf, Tensor? k_scale, float k_number, Tensor? "
    "v_scale, float v_number, str kv_layout, str? backend) -> ()",
    "overwrite(Tensor(a!) x, Tensor result) -> ()",
    "reshape_and_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slot_mapping, "
    "str kv_cache_dtype, Tensor? k_scale, Tensor? v_scale, str? backend) -> ()",
    "rope_quantize_fp8(Tensor q_rope, Tensor k_rope, Tensor? q_nope, Tensor? k_nope, Tensor cos_sin_cache, Tensor "
    "pos_ids, bool is_neox, str quantize_dtype, float quant_scale_q, float quant_scale_kv, str? backend) -> (Tensor, "
    "Tensor, Tensor, Tensor)",
    "rope_quantize_fp8_append_paged_kv_cache(Tensor q_rope, Tensor k_rope, Tensor? q_nope, Tensor? k_nope, Tensor? v,"
    " Tensor cos_sin_cache, Tensor pos_ids, Tensor(a!) first_cache, Tensor(b!) second_cache, Tensor positions, Tensor"
    " batch_indices, Tensor kv_indices, Tensor kv_indptr, SymInt page_size, str kv_layout, bool is_neox, str "
    "quantize_dtype, float quant_scale_q, float quant_scale_kv, str? backend) -> (Tensor, Tensor)",
    "rope_turns(Tensor like, int rotary_dim, float[] numbers) -> Tensor",
    "set_mla_kv_buffer(Tensor(a!) kv_buffer, Tensor loc, Tensor cache_k_nope, Tensor cache_k_rope, str? backend, "
    "SymInt reserved_skip_index=-1) -> ()",
    "store_cache(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor indices, SymInt size_limit, str? "
    "backend, SymInt reserved_skip_index=-1) -> ()",
    "set_mla_kv_buffer(Tensor(a!) kv_buffer, Tensor loc, Tensor cache_k_nope, Tensor cache_k_rope, str? backend) -> ()",
    "store_cache(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor indices, SymInt size_limit, str? "
    "backend) -> ()",
]


def test_signatures():
    names = [f"{peer}.{name}" for peer in PEERS for name in getattr(rd.compat, peer).__all__]
    names.append("flash_attn.RotaryEmbedding.forward")
    ours = [name + bare_signature(operator.attrgetter(name)(rd.compat)) for name in names]
    assert sorted(ours) == Path(__file__).with_name("signatures.txt").read_text().splitlines()[1:]


@pytest.mark.parametrize("peer", PEERS)
def test_no_other_public_function_is_defined(peer):
    module = getattr(rd.compat, peer)
    own = [name for name, it in inspect.getmembers(module, inspect.isfunction) if it.__module__ == module.__name__]
    assert {name for name in own if not name.startswith("_")} <= set(module.__all__)


def test_importing_reaches_every_module_and_no_peer():
    program = """
        import sys
        print(*(getattr(rd.compat, name).__name__ for name in rd.compat.__all__))
        assert not {"vllm", "sglang", "flashinfer", "flash_attn", "liger_kernel", "megatron"} & set(sys.modules)
    """
    assert set(run_python(program).stdout.split()) == {f"rope_dispatch.compat.{peer}" for peer in PEERS}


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
