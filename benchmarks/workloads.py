"""The tensors that contestants work on, and the bytes that each job must move."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

import rope_dispatch as rd

MAX_POSITIONS = 32768
PAGE_SIZE = 16
FP8_SCALE = 0.03
NORM_EPS = 1e-6
# q heads, kv heads and head size.
MODELS = {
    "Llama 3 8B": (32, 8, 128),
    "Llama 3 70B": (64, 8, 128),
    "Qwen2.5 7B": (28, 4, 128),
    "Llama 3.2 1B": (32, 8, 64),
    "gpt-oss": (64, 8, 64),
    "Qwen2.5 0.5B": (14, 2, 64),
}


def random_bfloat16(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


@dataclass(frozen=True)
class Model:
    q_heads: int
    kv_heads: int
    head_size: int
    style: str
    rotary_dim: int | None = None  # the whole head


STYLED_MODELS = {
    f"{name}, {style}": Model(*shape, style) for name, shape in MODELS.items() for style in ("half", "interleaved")
}


@functools.cache
def _cos_sin(rotary_dim: int, max_positions: int) -> Tensor:
    built = rd.RopeTable.build(rotary_dim, max_positions, device="cuda")
    return torch.cat([built.cos, built.sin], dim=1)


class Step:
    """What all layers of one serving step share."""

    def __init__(self, model: Model, tokens: int) -> None:
        self.model, self.tokens = model, tokens
        self.cos_sin = _cos_sin(model.rotary_dim or model.head_size, max(MAX_POSITIONS, tokens))
        self.table = rd.RopeTable.from_cos_sin_cache(self.cos_sin, style=model.style)
        self.positions = torch.randperm(len(self.cos_sin), device="cuda")[:tokens]
        self.pages = 2 * tokens // PAGE_SIZE + 1
        self.slot_count = self.pages * PAGE_SIZE
        self.slots = torch.randperm(self.slot_count, device="cuda")[:tokens]

    @functools.cached_property
    def by_axis(self) -> tuple[rd.RopeTable, Tensor]:
        """Qwen3-VL's interleaved axes, with an image's positions: one time, and a grid of 32 columns."""
        axes = [pair % 3 for pair in range(self.table.rotary_dim // 2)]
        patch = torch.arange(self.tokens, device="cuda")
        table = rd.RopeTable.from_cos_sin_cache(self.cos_sin, style=self.model.style, axes=axes)
        return table, 7 + torch.stack([0 * patch, patch // 32, patch % 32])

    @functools.cached_property
    def computed_table(self) -> rd.RopeTable:
        """`table` without its rows."""
        rows, width = self.cos_sin.shape
        return rd.RopeTable.build(width, rows, style=self.model.style, stored=False, device="cuda")

    def page_table(self) -> tuple[Tensor, ...]:
        """FlashInfer's four tensors, for one sequence that owns every page in order, so that a position is a slot."""
        pages = torch.arange(self.pages, dtype=torch.int32, device="cuda")
        return pages, pages.new_tensor([0, self.pages]), pages.new_zeros(self.tokens), self.slots.int()

    def bytes_moved(self, cache_bytes: int) -> int:
        """In place in bf16, with an fp32 table. `cache_bytes` is the size of a cached element, or 0 without a cache."""
        model, rotating = self.model, self.table.rotary_dim
        token = 4 * rotating * (model.q_heads + model.kv_heads + 1)
        if cache_bytes:  # v and the rest of k are read, and both are stored
            token += model.kv_heads * (2 * (2 * model.head_size - rotating) + 2 * model.head_size * cache_bytes)
        return self.tokens * token


class Layer:
    """One layer's fused QKV tensor and paged cache."""

    def __init__(self, step: Step) -> None:
        model = step.model
        self.step = step
        self.qkv = random_bfloat16(step.tokens, model.q_heads + 2 * model.kv_heads, model.head_size)
        self.q, self.k, self.v = self.qkv.split([model.q_heads, model.kv_heads, model.kv_heads], dim=1)
        self.cache = rd.KVCache(
            *(random_bfloat16(step.pages, PAGE_SIZE, model.kv_heads, model.head_size) for _ in "kv"), layout="nhd"
        )

    @functools.cached_property
    def fp8_cache(self) -> rd.KVCache:
        """It holds what `cache` holds."""
        k, v = ((part.float() / FP8_SCALE).to(torch.float8_e4m3fn) for part in (self.cache.k, self.cache.v))
        k_scale, v_scale = (torch.full((1,), FP8_SCALE, device="cuda") for _ in "kv")
        return rd.KVCache(k, v, layout="nhd", k_scale=k_scale, v_scale=v_scale)

    @functools.cached_property
    def norms(self) -> tuple[rd.HeadNorm, rd.HeadNorm]:
        q_weight, k_weight = 1 + random_bfloat16(2, self.step.model.head_size) / 8
        return rd.HeadNorm(q_weight, NORM_EPS), rd.HeadNorm(k_weight, NORM_EPS)
