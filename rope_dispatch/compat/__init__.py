"""Other libraries' calls, with their own signatures, on any device. An adapter never imports its library."""

from . import _old_pickles, flash_attn, flashinfer, liger, megatron, sglang, vllm  # noqa: F401

__all__ = ["flash_attn", "flashinfer", "liger", "megatron", "sglang", "vllm"]
