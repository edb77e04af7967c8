"""The tensors that contestants work on, and the bytes that each job must move."""

from dataclasses import dataclass

import torch
from torch import Tensor

import rope_dispatch as rd

MAX_POSITIONS = 32768
PAGE_SIZE = 16


def random_bfloat16(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


@dataclass(frozen=True)
class Model:
    q_heads: int
    kv_heads: int
    head_size: int
    style: str


class Step:
    """What all layers of one serving step share."""

    def __init__(self, model: Model, tokens: int) -> None:
        self.model, self.tokens = model, tokens
        built = rd.RopeTable.build(model.head_size, max(MAX_POSITIONS, tokens), device="cuda")
        self.cos_sin = torch.cat([built.cos, built.sin], dim=1)
        self.table = rd.RopeTable.from_cos_sin_cache(self.cos_sin, style=model.style)
        self.positions = torch.randperm(built.max_positions, device="cuda")[:tokens]
        self.pages = 2 * tokens // PAGE_SIZE + 1
        self.slots = torch.randperm(self.pages * PAGE_SIZE, device="cuda")[:tokens]

    def bytes_moved(self, stores: bool) -> int:
        model = self.model
        heads = 2 * (model.q_heads + model.kv_heads) + (3 * model.kv_heads if stores else 0)
        return self.tokens * model.head_size * (2 * heads + 4)  # bf16 heads, and an fp32 table row


class Layer:
    """One layer's fused QKV tensor and paged cache."""

    def __init__(self, step: Step) -> None:
        model = step.model
        self.step = step
        qkv = random_bfloat16(step.tokens, model.q_heads + 2 * model.kv_heads, model.head_size)
        self.q, self.k, self.v = qkv.split([model.q_heads, model.kv_heads, model.kv_heads], dim=1)
        self.cache = rd.KVCache(
            *(random_bfloat16(step.pages, PAGE_SIZE, model.kv_heads, model.head_size) for _ in "kv")
        )
