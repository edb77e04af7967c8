"""Calls of `flashinfer.rope`, `flashinfer.page` and `flashinfer.norm`."""

from .._shared.originals import other_names_from
from ._formats import (
    fp8_token_head_quantize_append_paged_kv_cache_with_slot_mapping,
    nvfp4_quantize_append_paged_kv_cache_with_slot_mapping,
)
from ._fp8 import mla_rope_quantize_fp8, rope_quantize_fp8, rope_quantize_fp8_append_paged_kv_cache
from ._page import append_paged_kv_cache, append_paged_mla_kv_cache, get_batch_indices_positions
from ._rope import (
    apply_llama31_rope,
    apply_llama31_rope_inplace,
    apply_llama31_rope_pos_ids,
    apply_llama31_rope_pos_ids_inplace,
    apply_rope,
    apply_rope_inplace,
    apply_rope_pos_ids,
    apply_rope_pos_ids_inplace,
    apply_rope_with_cos_sin_cache,
    apply_rope_with_cos_sin_cache_inplace,
)
from ._video import fused_qk_rmsnorm_rope

__all__ = [
    "append_paged_kv_cache",
    "append_paged_mla_kv_cache",
    "apply_llama31_rope",
    "apply_llama31_rope_inplace",
    "apply_llama31_rope_pos_ids",
    "apply_llama31_rope_pos_ids_inplace",
    "apply_rope",
    "apply_rope_inplace",
    "apply_rope_pos_ids",
    "apply_rope_pos_ids_inplace",
    "apply_rope_with_cos_sin_cache",
    "apply_rope_with_cos_sin_cache_inplace",
    "fp8_token_head_quantize_append_paged_kv_cache_with_slot_mapping",
    "fused_qk_rmsnorm_rope",
    "get_batch_indices_positions",
    "mla_rope_quantize_fp8",
    "nvfp4_quantize_append_paged_kv_cache_with_slot_mapping",
    "rope_quantize_fp8",
    "rope_quantize_fp8_append_paged_kv_cache",
]
__getattr__ = other_names_from(__name__, "flashinfer", "flashinfer.rope", "flashinfer.page", "flashinfer.norm")
