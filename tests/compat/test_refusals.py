"""Bad input, made by changing one argument of a row of the table. The error names it, and nothing is written."""

import pytest
import torch

from ..support.harness import Snapshot
from .table import ROWS, bound, tensors_in

APPEND_FP8, NVFP4 = "flashinfer.rope_quantize_fp8_append_paged_kv_cache", "flashinfer.nvfp4"


def fewer(tensor):
    return tensor[:2]


def narrower(tensor):
    return tensor[..., :8]


def each(change):
    return lambda pair: tuple(map(change, pair))


# By the start of a row's name: the argument, its new value or a function of the old one, the error, and the message
# if that is not simply the argument's name.
REFUSALS = {
    "flash_attn.apply_rotary_emb_qkv_-0": [
        ("num_heads_q", 4, ValueError),
        ("num_heads_q", None, ValueError),
        ("cos_k", fewer, ValueError),
        ("sin_k", torch.Tensor.long, TypeError),
        ("qkv", narrower, ValueError),
    ],
    "flash_attn.apply_rotary_emb_kv_": [("kv", lambda it: it[:, :, :1], ValueError), ("sin", None, TypeError)],
    "flash_attn.apply_rotary_emb_torch": [
        ("x", lambda it: it[0, 0], ValueError),
        ("x", narrower, ValueError),
        ("x", torch.Tensor.long, TypeError),
        ("cos", fewer, ValueError),
        ("cos", lambda it: it[None, None], ValueError),
        ("cos", lambda it: it[0], ValueError),
        ("sin", narrower, ValueError),
        ("sin", None, TypeError),
    ],
    "flash_attn.RotaryEmbedding-0": [
        ("kv", narrower, ValueError),
        ("kv", lambda it: it[:, :, 0], ValueError),
        ("qkv", torch.Tensor.long, TypeError),
        ("seqlen_offset", -1, IndexError, "seqlen_offset"),
    ],
    "flash_attn.RotaryEmbedding-1": [("max_seqlen", None, ValueError)],
    "flashinfer.apply_rope_inplace": [
        ("rotary_dim", 130, ValueError),
        ("rotary_dim", 7, ValueError),
        ("k", None, TypeError),
        ("k", narrower, ValueError),
        ("indptr", lambda it: it * 2, ValueError),
        ("offsets", fewer, ValueError),
        ("offsets", None, TypeError),
        ("rope_theta", 0, ValueError),
        ("rope_scale", torch.ones(()), TypeError),
    ],
    "flashinfer.apply_llama31_rope_pos_ids_inplace": [
        ("high_freq_factor", 1, ValueError),
        ("pos_ids", fewer, ValueError),
        ("pos_ids", 0, TypeError),
    ],
    "flashinfer.rope_quantize_fp8-0": [
        ("quantize_dtype", torch.int8, TypeError),
        ("quant_scale_q", 0.0, ValueError),
        ("quant_scale_kv", None, TypeError),
        ("k_nope", fewer, ValueError),
        ("k_nope", torch.Tensor.half, TypeError),
        ("k_nope_out", narrower, ValueError),
        ("k_rope_out", torch.Tensor.half, TypeError),
        ("q_rope", narrower, ValueError),
        ("q_nope", lambda it: it.clone().requires_grad_(), RuntimeError),
        ("q_nope_out", lambda it: it[:1].expand(it.shape), ValueError),
        ("pos_ids", lambda it: it + 64, IndexError),
        ("backend", "triton", ValueError),
    ],
    f"{APPEND_FP8}-0": [
        ("page_size", 16, ValueError),
        ("v", None, ValueError),
        ("v", narrower, ValueError),
        ("paged_kv_cache", each(torch.Tensor.half), TypeError),
        ("paged_kv_cache", lambda it: (it[0], it[0]), ValueError),
        ("pos_ids", fewer, ValueError),
        ("pos_ids", torch.Tensor.float, TypeError),
        ("pos_ids", lambda it: it + 64, IndexError),
        ("positions", lambda it: it + 8, IndexError),
        ("batch_indices", fewer, ValueError),
    ],
    f"{APPEND_FP8}-1": [
        ("v", torch.ones(6, 1, 64), ValueError),
        ("paged_kv_cache", each(lambda it: it[0]), ValueError),
    ],
    "flashinfer.append_paged_kv_cache-1": [("append_value", narrower, ValueError, "append_value .* 2 heads of 128")],
    "flashinfer.append_paged_mla_kv_cache-0": [
        ("kpe_cache", None, TypeError),
        ("ckv_cache", lambda it: it[0], ValueError),
        ("append_kpe", narrower, ValueError),
    ],
    "flashinfer.get_batch_indices_positions-0": [
        ("nnz", -1, ValueError),
        ("seq_lens", fewer, ValueError),
        ("append_indptr", lambda it: it * 2, ValueError),
        ("positions", torch.Tensor.long, TypeError),
        ("batch_indices", fewer, ValueError),
    ],
    NVFP4: [
        ("nvfp4_4over6", True, NotImplementedError),
        ("k_scale", -1.0, ValueError),
        ("v_scale", torch.ones(2), ValueError),
        ("kv_cache_sf", each(lambda it: it[..., :4]), ValueError),
        ("kv_cache_sf", each(fewer), ValueError),
        ("paged_kv_cache", each(torch.Tensor.half), TypeError),
        ("append_value", fewer, ValueError),
    ],
    "flashinfer.fp8_token_head": [
        ("kv_data_type", torch.int8, ValueError),
        ("paged_kv_cache", each(lambda it: it[..., :128]), ValueError),
        ("kv_cache_sf", lambda it: it[0], TypeError),
        ("kv_cache_sf", each(fewer), ValueError),
    ],
    "flashinfer.fused_qk_rmsnorm_rope-0": [
        ("ppf", 5, ValueError),
        ("pph", 0, ValueError),
        ("num_frame_channels", 40, ValueError),
        ("factor", 1.0, ValueError),
        ("qkv", narrower, ValueError),
        ("k_weight", narrower, ValueError),
        ("eps", -1.0, ValueError),
        ("v_out", fewer, ValueError),
        ("v_out", torch.Tensor.half, TypeError),
    ],
    "vllm.fused_qk_norm_rope": [
        ("qkv", narrower, ValueError),
        ("num_heads_k", -2, ValueError),
        ("q_weight", None, TypeError),
        ("k_weight", narrower, ValueError),
        ("position_ids", fewer, ValueError),
    ],
    "vllm.rotary_embedding_out": [
        ("positions", lambda it: it[None], ValueError),
        ("positions", lambda it: it + 64, IndexError),
        ("query_out", torch.Tensor.float, TypeError),
        ("query_out", lambda it: it[:1].expand(it.shape), ValueError),
        ("key_out", fewer, ValueError),
        ("key_out", None, TypeError),
        ("key", None, TypeError),
    ],
    "vllm.fused_qknorm_rope_cache-0": [
        ("qkv", narrower, ValueError),
        ("qkv", lambda it: it.clone().requires_grad_(), RuntimeError),
        ("num_kv_heads", 0, ValueError),
        ("rotary_dim", 130, ValueError),
        ("rotary_dim", 7, ValueError),
        ("cos_sin_cache", narrower, ValueError),
        ("k_weight", narrower, ValueError),
        ("positions", fewer, ValueError),
        ("positions", torch.Tensor.float, TypeError),
        ("positions", lambda it: it + 64, IndexError),
        ("slot_mapping", lambda it: it.repeat(2), ValueError),
        ("slot_mapping", lambda it: it + 8, IndexError),
        ("value_cache", narrower, ValueError),
        ("q_dtype", torch.float16, TypeError),
        ("q_scale", 0.0, ValueError),
        ("k_scale", None, TypeError),
        ("norm_weight_bias", float("nan"), ValueError),
    ],
    "vllm.reshape_and_cache-": [
        ("interleaved_v", True, NotImplementedError),
        ("kv_cache_dtype", "fp8_ds_mla", NotImplementedError),
        ("key_cache", lambda it: it[0], ValueError),
        ("value_cache", fewer, ValueError),
    ],
    "vllm.concat_and_cache_mla-0": [
        ("kv_cache", narrower, ValueError),
        ("kv_cache", torch.Tensor.half, TypeError),
        ("kv_cache", lambda it: torch.zeros(6, 4, 657, dtype=it.dtype)[..., 1:], ValueError),
        ("kv_c", narrower, ValueError),
    ],
    "vllm.concat_and_cache_mla_rope_fused-1": [
        ("positions", fewer, ValueError),
        ("q_pe", narrower, ValueError),
        ("kv_cache_scale", torch.ones(2), ValueError),
    ],
    **{
        f"sglang.{row}": [
            ("rope_dim", 16, ValueError),
            ("q", fewer, ValueError),
            ("q", narrower, ValueError),
            ("q", lambda it: it.flatten(1), ValueError),
            ("k", narrower, ValueError),
            ("k", None, TypeError),
            ("positions", 0, TypeError),
        ]
        for row in ("apply_rope_inplace-0", "apply_rope_inplace-1", "apply_rope_inplace_with_kvcache-2")
    },
    "sglang.apply_rope_inplace_with_kvcache-0": [
        ("v", lambda it: it[:, :128], ValueError, "v must have 2 heads of 128 to fit v_cache"),
        ("k_cache", narrower, ValueError),
        ("out_loc", fewer, ValueError),
    ],
    "sglang.apply_rope_with_cos_sin_cache_inplace": [
        ("fused_args", 1, TypeError),
        ("fused_args", lambda it: type(it)(**vars(it) | {"cache_loc": it.cache_loc[:2]}), ValueError, "cache_loc"),
    ],
    "sglang.qk_norm_rope": [("head_dim", 96, ValueError, "head size of 96"), ("q_weight", narrower, ValueError)],
    "sglang.fused_inplace_qknorm_rope": [
        ("round_norm_before_rope", True, NotImplementedError),
        ("cache_has_full_width", True, NotImplementedError),
        ("head_dim", 64, ValueError),
        ("k", None, TypeError),
    ],
    "sglang.store_cache-0": [
        ("row_bytes", 8, ValueError),
        ("size_limit", 23, IndexError, r"indices\[3\] is 23"),
        ("indices", fewer, ValueError),
        ("v_cache", narrower, ValueError),
    ],
    "sglang.set_mla_kv_buffer": [("kv_buffer", narrower, ValueError), ("loc", torch.Tensor.float, TypeError)],
    "megatron.fused_apply_mla_rope_for_q-0": [
        ("rotary_interleaved", True, NotImplementedError),
        ("cp_rank", 3, ValueError),
        ("qk_head_dim", 64, ValueError),
        ("cos", narrower, ValueError),
        ("cu_seqlens_q", lambda it: it * 2, ValueError),
    ],
    "megatron.fused_apply_mla_rope_for_kv-0": [("v_dim", 8, ValueError), ("k_pos_emb", narrower, ValueError)],
    "liger": [("rotary_dim", 130, ValueError), ("sin", narrower, ValueError), ("k", lambda it: it[:1], ValueError)],
}


@pytest.mark.targets("torch-cpu")
@pytest.mark.parametrize("start", REFUSALS)
def test_refusals(target, start):
    row = next(row for name, row in ROWS.items() if name.startswith(start))
    for name, change, error, *message in REFUSALS[start]:
        function, arguments = bound(row.adapter, row.build(target, 6))
        before = Snapshot(*tensors_in(arguments))
        with pytest.raises(error, match=message[0] if message else rf"\b{name}\b"):
            function(**arguments | {name: change(arguments[name]) if callable(change) else change})
        before.assert_unchanged()


@pytest.mark.parametrize("dtype", [torch.int8, torch.float4_e2m1fn_x2], ids=str)
@pytest.mark.parametrize(
    ("row", "name"),
    [
        ("flashinfer.append_paged_kv_cache-0", "paged_kv_cache"),
        ("flashinfer.append_paged_mla_kv_cache-0", "ckv_cache"),
        ("flashinfer.append_paged_mla_kv_cache-0", "kpe_cache"),
        ("sglang.apply_rope_inplace_with_kvcache-0", "k_cache"),
        ("sglang.apply_rope_inplace_with_kvcache-0", "v_cache"),
        ("sglang.store_cache-0", "k_cache"),
        ("sglang.store_cache-0", "v_cache"),
        ("sglang.set_mla_kv_buffer-0", "kv_buffer"),
    ],
)
def test_a_call_with_no_scale_refuses_a_cache_that_needs_one(target, row, name, dtype):
    function, arguments = bound(ROWS[row].adapter, ROWS[row].build(target, 6))
    codes = torch.zeros_like(arguments[name], dtype=torch.uint8)
    before = Snapshot(codes, *tensors_in(arguments))
    with pytest.raises(ValueError, match=rf"{name}.* needs a scale .* KVCache"):
        function(**arguments | {name: codes.view(dtype)})
    before.assert_unchanged()
