"""`mla_rope`, forward and backward at few tokens, beside Megatron's fused kernels."""

import functools
import importlib
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import Tensor

import rope_dispatch as rd

from .. import timing
from ..bench import Bench
from ..contestants import OURS, rotated
from ..training_jobs import NOPE, ROPE, V_WIDTH, Forward
from ..verify import compare
from ..workloads import random_bfloat16

MEGATRON, HEADS, TOKENS = "Megatron", 128, (32, 256)
_STYLE = "interleaved_to_half"


def megatron(bench: Bench) -> None:
    columns = {}
    for tokens in TOKENS:
        # Megatron's kernels autotune at the first size that they see, so each size gets a process.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            times = columns[str(tokens)] = process.submit(measure, bench.backend, tokens, bench.skipped).result()
        if MEGATRON in times:
            what = f"mla_rope forward + backward, {tokens} tokens, over Megatron"
            bench.report.target(what, times[OURS] / times[MEGATRON], 1)
        else:
            bench.report.note(f"{MEGATRON} was skipped.")
    bench.report.table(
        f"`mla_rope` in place, {HEADS}/{HEADS} heads, forward + backward, GPU µs by token count", columns
    )


class _Projected(torch.autograd.Function):
    """Stands for the projection that makes q, at no cost: autograd allows no write to a leaf."""

    @staticmethod
    def forward(ctx: object, leaf: Tensor) -> Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> Tensor:
        return gradient


def _step(forward: Forward, inputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    outputs = forward(_Projected.apply(leaves[0]), *leaves[1:])
    return [result.detach() for result in (*outputs, *torch.autograd.grad(outputs, leaves, gradients))]


def measure(backend: str, tokens: int, skipped: set[str]) -> dict[str, float]:
    table = rd.RopeTable.build(ROPE, tokens, style=_STYLE, device="cuda")
    cos, sin = table.cos[:, None, None], table.sin[:, None, None]

    def plain(q: Tensor, kv: Tensor, k_pe: Tensor) -> Sequence[Tensor]:
        k = torch.cat([kv[..., :NOPE], rotated(k_pe, cos, sin, _STYLE).expand(-1, -1, HEADS, -1)], dim=-1)
        return torch.cat([q[..., :NOPE], rotated(q[..., NOPE:], cos, sin, _STYLE)], dim=-1), k, kv[..., NOPE:]

    def tensors() -> list[list[Tensor]]:
        inputs = (HEADS, NOPE + ROPE), (HEADS, NOPE + V_WIDTH), (1, ROPE)
        outputs = (HEADS, NOPE + ROPE), (HEADS, NOPE + ROPE), (HEADS, V_WIDTH)
        return [[random_bfloat16(tokens, 1, *head) for head in heads] for heads in (inputs, outputs)]

    forwards: dict[str, Forward] = {
        OURS: functools.partial(rd.mla_rope, table=table, layout="sbhd", inplace=True, backend=backend)
    }
    try:
        if MEGATRON not in skipped:
            forwards[MEGATRON] = _megatrons(cos, sin)
            _step(forwards[MEGATRON], *tensors())  # autotuning repeats its writes in place
    except ImportError as error:
        print(error)
    for name, forward in forwards.items():
        inputs, gradients = tensors()
        expected = _step(plain, [x.double() for x in inputs], [x.double() for x in gradients])
        compare(name, _step(forward, inputs, gradients), expected)
    layers = [tensors() for _ in range(16)]
    steps = {
        name: [functools.partial(_step, forward, *layer) for layer in layers] for name, forward in forwards.items()
    }
    return timing.graph_microseconds(steps)


def _megatrons(cos: Tensor, sin: Tensor) -> Forward:
    """It overwrites q and q's incoming gradient, and copies v."""
    kernels = importlib.import_module("megatron.core.fusions.fused_mla_yarn_rope_apply")
    cos, sin = (plane.repeat(1, 1, 1, 2) for plane in (cos, sin))
    return lambda q, kv, k_pe: (
        kernels.fused_apply_mla_rope_for_q(q, cos, sin, NOPE, ROPE),
        *kernels.fused_apply_mla_rope_for_kv(kv, k_pe, cos, sin, ROPE, NOPE, V_WIDTH),
    )
