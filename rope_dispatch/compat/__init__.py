"""Other libraries' calls, with their own signatures, on any device. None of those libraries is imported."""

from . import flash_attn, flashinfer, liger, megatron, sglang, vllm

__all__ = ["flash_attn", "flashinfer", "liger", "megatron", "sglang", "vllm"]
