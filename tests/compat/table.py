"""Every adapter, with the calls that test it. `test_table.py` and `test_peers.py` run each row."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from rope_dispatch import compat
from rope_dispatch.compat import flash_attn, flashinfer, liger, megatron, sglang, vllm

from . import cases_engines as engines
from . import cases_flashinfer as infer
from . import cases_training as training
from .cases import E4M3

FP32, E5M2 = torch.float32, torch.float8_e5m2
VLLM, FLASH_ATTN = "vllm._custom_ops", "flash_attn.layers.rotary"
FLASHINFER, SGLANG = "flashinfer", "sglang.kernels.ops"
SGLANG_ROPE, MEGATRON = f"{SGLANG}.attention.rope", "megatron.core.fusions.fused_mla_yarn_rope_apply"


class Row(NamedTuple):
    adapter: Callable
    peer: str | None  # the original's module, unless that does not serve this call, or gives another result
    build: Callable  # from a target and a token count of 6, 4 or 0, to a `Case`
    roundings: int  # how often the original rounds a value that we round once


def rows(adapter, peer, build, *variants, ours_alone=(), roundings=1):
    """Each variant is a dict of options for `build`. A plain run compiles the first."""
    made = [(peer, it) for it in variants] + [(None, it) for it in ours_alone]
    library = next(it for it in compat.__all__ if getattr(getattr(compat, it), adapter.__name__, None) is adapter)
    return {
        f"{library}.{adapter.__name__}-{place}": Row(adapter, module, functools.partial(build, **options), roundings)
        for place, (module, options) in enumerate(made)
    }


def _without_table(name, **options):
    form = {"inplace": "inplace" in name, "llama": "llama" in name, "ragged": "pos_ids" not in name}
    return rows(getattr(flashinfer, name), FLASHINFER, infer.apply_rope, form | options)


_PARTIAL = {"is_neox": False, "rotary_dim": 64}
_SCALES = {"quant_scale_q": 4.0, "quant_scale_kv": 0.5}
_CONTEXT_PARALLEL = {"packed": True, "cp_rank": 1, "cp_size": 3}
_FP8 = {"kv_cache_dtype": "fp8"}
_PACKED = {"kv_cache_dtype": "fp8_ds_mla"}
_YARN = {"factor": 4.0, "low": 3.0, "high": 12.0, "attention_factor": 1.25, "base": 500.0}

ROWS = {
    # flash-attn
    **rows(
        flash_attn.apply_rotary_emb, FLASH_ATTN, training.apply_rotary_emb,
        {"inplace": True, "offsets": [9, 2]}, {"packed": True, "interleaved": True, "offsets": 7},
    ),
    **rows(
        flash_attn.apply_rotary_emb_torch, FLASH_ATTN, training.apply_rotary_emb_torch,
        {}, {"by_batch": True, "interleaved": True}, {"packed": True}, {"table_dtype": FP32}, roundings=3,
    ),
    **rows(
        flash_attn.apply_rotary_emb_qkv_, FLASH_ATTN, functools.partial(training.packed_projection, name="qkv"),
        {"heads": [7], "num_heads_q": 3, "own_k": True, "offsets": [9, 2]}, {"heads": [3, 2], "interleaved": True},
    ),
    **rows(
        flash_attn.apply_rotary_emb_kv_, FLASH_ATTN, training.packed_projection,
        {"name": "kv", "heads": [2, 2], "offsets": 5},
    ),
    **rows(
        flash_attn.RotaryEmbedding, FLASH_ATTN, training.rotary_module,
        {"separate": True, "scale_base": 8, "offsets": 4}, {"interleaved": True, "offsets": [9, 2], "rows": 16},
        {"scale_base": 8, "rows": 11}, roundings=2,  # its table is bf16
    ),
    # FlashInfer
    **rows(
        flashinfer.apply_rope_with_cos_sin_cache, FLASHINFER, engines.flat_rotation,
        {"table_dtype": FP32, "gives": "new"}, ours_alone=[{"gives": "new", "heads": True} | _PARTIAL],
    ),
    **rows(
        flashinfer.apply_rope_with_cos_sin_cache_inplace, FLASHINFER, engines.flat_rotation,
        {"table_dtype": FP32} | _PARTIAL,
    ),
    **_without_table("apply_rope", rope_scale=2.0, interleave=True),
    **_without_table("apply_rope_inplace", rotary_dim=64),
    **_without_table("apply_rope_pos_ids"),
    **_without_table("apply_rope_pos_ids_inplace", rope_theta=300.0, rope_scale=4),
    **_without_table("apply_llama31_rope"),
    **_without_table("apply_llama31_rope_inplace", old_context_len=64, interleave=True),
    **_without_table("apply_llama31_rope_pos_ids", old_context_len=128, low_freq_factor=2, rotary_dim=64),
    **_without_table("apply_llama31_rope_pos_ids_inplace", old_context_len=64, rope_scale=32.0, rope_theta=1e3),
    **rows(
        flashinfer.rope_quantize_fp8, FLASHINFER, infer.rope_quantize,
        {"gives": True, "dtype": E5M2} | _SCALES, {"nope": 0, "is_neox": False, "dtype": E5M2},
        ours_alone=[{"nope": 0, "quant_scale_q": 0.3, "quant_scale_kv": 700.0}],
    ),
    **rows(flashinfer.mla_rope_quantize_fp8, FLASHINFER, infer.rope_quantize, {"mla": True, "nope": 512} | _SCALES),
    **rows(
        flashinfer.rope_quantize_fp8_append_paged_kv_cache, FLASHINFER, infer.rope_quantize_append,
        {"gives": True, "kv_layout": "HND"} | _SCALES, {"mla": True, "nope": 512, "is_neox": False} | _SCALES,
        {"nope": 0}, {"adjacent": False}, ours_alone=[{"pads": True}],
    ),
    **rows(
        flashinfer.append_paged_kv_cache, FLASHINFER, infer.append_paged,
        {"stacked": True}, {"kv_layout": "HND", "dtype": E4M3}, ours_alone=[{"pads": True}],
    ),
    **rows(
        flashinfer.append_paged_mla_kv_cache, FLASHINFER, infer.append_paged_mla,
        {}, ours_alone=[{"dtype": E4M3, "pads": True}],
    ),
    **rows(flashinfer.get_batch_indices_positions, FLASHINFER, infer.get_batch_indices_positions, {"gives": True}, {}),
    **rows(
        flashinfer.nvfp4_quantize_append_paged_kv_cache_with_slot_mapping, FLASHINFER, infer.nvfp4_append,
        {"numbers": True}, {"kv_layout": "HND", "stacked": True},
    ),
    **rows(
        flashinfer.fp8_token_head_quantize_append_paged_kv_cache_with_slot_mapping, FLASHINFER,
        infer.fp8_token_head_append, {}, {"kv_layout": "HND", "stacked": True},
        ours_alone=[{"inline": False, "kv_data_type": E5M2}],
    ),
    **rows(
        flashinfer.fused_qk_rmsnorm_rope, FLASHINFER, infer.fused_qk_rmsnorm_rope,
        {"output_fp8": True, "output_quant_scale": 4.0, "v_quant_scale": 0.5, "flat": True, "gives": True} | _YARN,
        {}, {"is_qk_norm": False, "interleave": False}, roundings=2,
    ),
    # vLLM. In bf16 its rotation rounds both products and their sum.
    **rows(vllm.rotary_embedding, VLLM, engines.flat_rotation, _PARTIAL, roundings=3),
    **rows(
        vllm.rotary_embedding_out, VLLM, engines.rotation_into_outputs,
        _PARTIAL, {"heads": True, "has_key": False}, {"overwrites_key": True},
    ),
    **rows(vllm.fused_qk_norm_rope, VLLM, engines.fused_qk_norm_rope, {}, _PARTIAL, {"rotary_dim": 0}),
    **rows(
        vllm.fused_qknorm_rope_cache, VLLM, engines.fused_qknorm_rope_cache,
        {"q_dtype": E4M3, "q_scale": 0.25, "norm_weight_bias": 1.0} | _FP8, {"rotary_dim": 64},
        {"rotary_dim": 0}, {"unstored": 2}, ours_alone=[{"rotary_dim": 0, "table_dim": 0}], roundings=2,
    ),
    **rows(vllm.reshape_and_cache_flash, VLLM, engines.vllm_store, _FP8, {}),
    **rows(vllm.reshape_and_cache, VLLM, functools.partial(engines.vllm_store, paged_attention=True), _FP8, {}),
    **rows(
        vllm.concat_and_cache_mla, VLLM, engines.vllm_mla,
        _PACKED, _FP8, {}, _PACKED | {"pe_dim": 0}, _PACKED | {"pe_dim": 0, "row_bytes": 528},
    ),
    **rows(
        vllm.concat_and_cache_mla_rope_fused, VLLM, engines.vllm_mla,
        {"is_neox": False, "pads": False}, {"is_neox": True, "pads": False} | _FP8,
        ours_alone=[{"is_neox": False} | _PACKED], roundings=3,
    ),
    # SGLang
    **rows(
        sglang.rotary_embedding, SGLANG_ROPE, engines.flat_rotation,
        {"gives": "inputs"}, {"gives": "inputs", "heads": True} | _PARTIAL, roundings=3,
    ),
    **rows(
        sglang.apply_rope_inplace, SGLANG_ROPE, engines.sglang_rotation,
        {"is_neox": False}, ours_alone=[{"q_dtype": torch.float16}],
    ),
    **rows(
        sglang.apply_rope_inplace_with_kvcache, SGLANG_ROPE,
        functools.partial(engines.sglang_rotation, stores="arguments"),
        {}, {"is_neox": False, "flat_v": False}, ours_alone=[{"q_dtype": torch.float16, "pads": True}],
    ),
    **rows(
        sglang.apply_rope_with_cos_sin_cache_inplace, SGLANG_ROPE, engines.sglang_rotation,
        {"stores": "fused_args"}, {},
    ),
    **rows(sglang.qk_norm_rope, f"{SGLANG}.attention.qk_norm_rope", engines.qk_norm_rope, {}, roundings=2),
    **rows(
        sglang.fused_inplace_qknorm_rope, f"{SGLANG}.diffusion", engines.fused_inplace_qknorm_rope,
        {}, {"is_neox": False}, ours_alone=[_PARTIAL],
    ),
    **rows(
        sglang.store_cache, f"{SGLANG}.kvcache.kvcache", engines.store_cache,
        {}, {"reserved_skip_index": -1, "size_limit": 24, "row_bytes": 512}, {"dtype": E4M3, "reserved_skip_index": 9},
        ours_alone=[{"dtype": torch.int8, "widths": (6, 3)}],
    ),
    **rows(
        sglang.set_mla_kv_buffer, f"{SGLANG}.kvcache.set_mla_kv_buffer", engines.set_mla_kv_buffer,
        {"paged": True}, {"reserved_skip_index": -1, "spare": 64}, ours_alone=[{"dtype": E4M3}, {"rope_dim": 0}],
    ),
    # Megatron and Liger. Megatron rounds its sum over the heads, and Liger each product.
    **rows(megatron.fused_apply_mla_rope_for_q, MEGATRON, training.megatron_q, _CONTEXT_PARALLEL, {}, {"packed": True}),
    **rows(megatron.fused_apply_mla_rope_for_kv, MEGATRON, training.megatron_kv, {}, _CONTEXT_PARALLEL, roundings=2),
    **rows(
        liger.liger_rotary_pos_emb, "liger_kernel.transformers.rope", training.liger,
        {}, {"width": 64, "angles": (1, 1)}, {"width": 64, "rotary_dim": 128, "angles": ()},
        ours_alone=[{"k_dtype": FP32}], roundings=3,
    ),
}  # fmt: skip


def bound(function, case):
    """A function of the case's arguments, and those arguments. A module is made first."""
    arguments = dict(case.arguments)
    return (function(**arguments.pop("module")) if "module" in arguments else function), arguments


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, sglang.FusedSetKVBufferArg):
        value = vars(value)
    members = value.values() if isinstance(value, dict) else value if isinstance(value, (tuple, list)) else ()
    return [tensor for member in members for tensor in tensors_in(member)]
