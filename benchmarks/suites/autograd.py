"""The host's time for a training call, on CPU tensors so small that nothing else counts."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import rope_dispatch as rd

from .. import timing
from ..bench import Bench
from ..contestants import normalized, rotated
from ..verify import compare
from ..workloads import NORM_EPS

BARE, WIDTH = "a bare Function", 16
# Whether the norms' weights are learned, or None for no norms; and the limit over a bare Function.
CASES = {"no norms": (None, 1.5), "frozen norms": (False, 1.7), "learned norms": (True, 2.4)}


class _Bare(torch.autograd.Function):
    """Two ops each way."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return q * 2, k * 2

    @staticmethod
    def backward(ctx: Any, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return q * 2, k * 2


def autograd(bench: Bench) -> None:
    q, k = (torch.randn(1, heads, 4, WIDTH, requires_grad=True) for heads in (4, 2))
    angles, incoming = torch.randn(1, 4, WIDTH // 2), (torch.randn_like(q), torch.randn_like(k))
    cos, sin = angles.cos(), angles.sin()

    def both_passes(forward: Callable[[], Any], inputs: list[Tensor]) -> tuple[Tensor, ...]:
        return torch.autograd.grad(forward(), inputs, incoming)

    def plain(weights: list[Tensor] | None) -> list[Tensor]:
        heads = [q, k] if weights is None else map(normalized, (q, k), weights)
        return [rotated(one, cos, sin, "half") for one in heads]

    steps: dict[str, timing.Step] = {BARE: functools.partial(both_passes, functools.partial(_Bare.apply, q, k), [q, k])}
    for case, (learns, _) in CASES.items():
        weights = None if learns is None else [torch.randn(WIDTH, requires_grad=learns) for _ in "qk"]
        q_norm, k_norm = (None, None) if weights is None else (rd.HeadNorm(weight, NORM_EPS) for weight in weights)
        ours = functools.partial(rd.apply_cos_sin, q, k, cos, sin, layout="bhsd", q_norm=q_norm, k_norm=k_norm)
        inputs = [q, k, *(weights if weights and learns else ())]
        steps[case] = functools.partial(both_passes, ours, inputs)
        compare(case, both_passes(ours, inputs), both_passes(functools.partial(plain, weights), inputs), 1e-5)
    times = timing.eager_microseconds(steps, calls=200, waits=False)
    ratios = {case: time / times[BARE] for case, time in times.items()}
    bench.report.table("`apply_cos_sin`, forward and backward", {"µs": times, f"over {BARE}": ratios})
    for case, (_, limit) in CASES.items():
        bench.report.target(f"a training call with {case}, over {BARE}", ratios[case], limit)
