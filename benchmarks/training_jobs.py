"""The training jobs: their tensors, each library's way to do them, and the bytes that they must move."""

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

import rope_dispatch as rd

from .contestants import OURS, compiled, normalized, rotated
from .workloads import NORM_EPS, random_bfloat16

Forward = Callable[..., Sequence[Tensor]]
SEQUENCE = 4096
NOPE, ROPE, V_WIDTH = 128, 64, 128


@dataclass
class TrainingJob:
    inputs: list[Tensor]
    gradients: list[Tensor]  # of the outputs; empty for a forward pass alone
    reference: Forward  # plain PyTorch, in the table's precision or the inputs', whichever is higher
    contestants: dict[str, Callable[[], Forward]]  # each raises ImportError if its library is absent
    bytes_moved: int

    def step(self, forward: Forward, inputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> list[Tensor]:
        """The outputs, then the inputs' gradients."""
        if not gradients:
            return list(forward(*inputs))
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        outputs = forward(*leaves)
        return [*outputs, *torch.autograd.grad(outputs, leaves, gradients)]


def _in_pytorch(function: Forward, **options: object) -> dict[str, Callable[[], Forward]]:
    return {
        "torch.compile": lambda: functools.partial(compiled(function), **options),
        "eager PyTorch": lambda: functools.partial(function, **options),
    }


def _plain_q_and_k(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Sequence[Tensor]:
    return rotated(q, cos, sin, "half"), rotated(k, cos, sin, "half")


def q_and_k(backend: str) -> TrainingJob:
    """8 x 4096 tokens and 32/8 heads of 128, as `bhsd` views."""
    table = rd.RopeTable.build(128, SEQUENCE, device="cuda")
    inputs, gradients = ([random_bfloat16(8, SEQUENCE, heads, 128).transpose(1, 2) for heads in (32, 8)] for _ in "ig")

    def liger() -> Forward:
        function = importlib.import_module("liger_kernel.ops.rope").LigerRopeFunction
        cos, sin = (plane.repeat(1, 2)[None].bfloat16() for plane in (table.cos, table.sin))
        return lambda q, k: function.apply(q, k, cos, sin)

    contestants: dict[str, Callable[[], Forward]] = {
        OURS: lambda: functools.partial(rd.rotary_embedding, table=table, layout="bhsd", backend=backend),
        "Liger": liger,
        **_in_pytorch(_plain_q_and_k, cos=table.cos, sin=table.sin),
    }
    one_pass = 2 * sum(tensor.nbytes for tensor in inputs) + 2 * table.cos.nbytes
    return TrainingJob(inputs, gradients, contestants["eager PyTorch"](), contestants, 2 * one_pass)


def _plain_normed(q: Tensor, k: Tensor, *weights: Tensor, cos: Tensor, sin: Tensor) -> Sequence[Tensor]:
    pairs = zip((q, k), weights, strict=True)
    return [rotated(normalized(x, weight), cos, sin, "half").to(x.dtype) for x, weight in pairs]


def normed(backend: str) -> TrainingJob:
    """As `q_and_k`, with a learned norm on each, as in Qwen3."""
    plain, table = q_and_k(backend), rd.RopeTable.build(128, SEQUENCE, device="cuda")

    def ours(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor) -> Sequence[Tensor]:
        q_norm, k_norm = rd.HeadNorm(q_weight, NORM_EPS), rd.HeadNorm(k_weight, NORM_EPS)
        return rd.rotary_embedding(q, k, table, layout="bhsd", q_norm=q_norm, k_norm=k_norm, backend=backend)

    contestants: dict[str, Callable[[], Forward]] = {OURS: lambda: ours}
    contestants |= _in_pytorch(_plain_normed, cos=table.cos, sin=table.sin)
    inputs = [*plain.inputs, *(1 + random_bfloat16(128) / 8 for _ in "qk")]
    bytes_moved = plain.bytes_moved + sum(tensor.nbytes for tensor in plain.inputs)  # the backward reads q and k
    return TrainingJob(inputs, plain.gradients, contestants["eager PyTorch"](), contestants, bytes_moved)


def _plain_mla(q: Tensor, kv: Tensor, k_pe: Tensor, cos: Tensor, sin: Tensor, inplace: bool) -> Sequence[Tensor]:
    q_pe, k_pe = (rotated(x, cos, sin, "interleaved_to_half") for x in (q[..., NOPE:], k_pe[:, :, None]))
    if inplace:
        q[..., NOPE:] = q_pe
    k = torch.cat([kv[..., :NOPE], k_pe.expand(-1, -1, kv.shape[2], -1)], dim=-1)
    return q if inplace else torch.cat([q[..., :NOPE], q_pe], dim=-1), k, kv[..., NOPE:]


def mla(backend: str, q_heads: int, kv_heads: int, inplace: bool, backward: bool) -> TrainingJob:
    """DeepSeek's widths, on 2 x 4096 tokens in `bshd`."""
    table = rd.RopeTable.build(ROPE, SEQUENCE, style="interleaved_to_half", device="cuda")
    q_head = q_heads, NOPE + ROPE
    inputs = [random_bfloat16(2, SEQUENCE, *head) for head in (q_head, (kv_heads, NOPE + V_WIDTH), (ROPE,))]
    output_heads = (q_head, (kv_heads, NOPE + ROPE), (kv_heads, V_WIDTH)) if backward else ()
    contestants: dict[str, Callable[[], Forward]] = {
        OURS: lambda: functools.partial(rd.mla_rope, table=table, layout="bshd", inplace=inplace, backend=backend),
        **_in_pytorch(_plain_mla, cos=table.cos[:, None], sin=table.sin[:, None], inplace=inplace),
    }
    channels = 2 * q_heads * (ROPE if inplace else NOPE + ROPE) + kv_heads * (2 * NOPE + ROPE) + ROPE
    if backward:  # the same again, and v's gradient is read and written too
        channels = 2 * channels + 2 * kv_heads * V_WIDTH
    bytes_moved = 2 * SEQUENCE * 2 * channels + (1 + backward) * 2 * table.cos.nbytes
    gradients = [random_bfloat16(2, SEQUENCE, *head) for head in output_heads]
    return TrainingJob(inputs, gradients, contestants["eager PyTorch"](), contestants, bytes_moved)
