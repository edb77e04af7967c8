"""The partial sums that a norm's backward pass writes, and the gradients of weight and bias that they add up to.

Each group of tokens has a row of its own, so no kernel needs an atomic, and every run adds in the same order.
"""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.options import NormGroup
from ..backends.job import Norm, Operand, arithmetic_dtype

_WEIGHT, _BIAS = NormGroup._fields.index("weight"), NormGroup._fields.index("bias")


class SumsShape(NamedTuple):
    """Of one activation's sums, but for their rows, which follow the token count."""

    columns: int
    groups_by_head: int  # how many groups to aim at if each head has its own sums, and else 0


def sums_shapes(norms: dict[str, Norm], operands: dict[str, Operand]) -> dict[str, SumsShape]:
    """With sums for each head a row is as large as a token, and PyTorch adds 256 or 1024 rows faster than any count
    between. A block takes 2048 channels at a time, unless they share a norm, so wider tokens need more blocks."""
    is_wide = any(
        operands[name].size(2) * operands[name].width > 2048 and not norm.across_heads for name, norm in norms.items()
    )
    shapes = {}
    for name, norm in norms.items():
        width = operands[name].width
        rows = norm.summed_rows(operands[name].size(2), width)
        groups = 0 if rows == 1 or not norm.parameters else 1024 if is_wide else 256
        shapes[name] = SumsShape(0 if norm.is_frozen else len(norm.parameters) * rows * width, groups)
    return shapes


def sums_maker(operand: Operand, shape: SumsShape) -> Callable[[], Tensor]:
    """For this token count. A backend declines to replay the backward pass for another."""
    tensor, size = operand.tensor, (_group_count(operand, shape), shape.columns)
    make = functools.partial(torch.empty, size, dtype=arithmetic_dtype(tensor.dtype), device=tensor.device)
    return make if shape.columns else functools.cache(make)


def _group_count(operand: Operand, shape: SumsShape) -> int:
    """Enough groups to fill a GPU, and large ones, so that their rows cost little."""
    tokens, heads = operand.token_count, operand.size(2)
    if heads == 0:
        return 0
    if shape.groups_by_head:
        return -(-tokens // min(64, max(4, -(-tokens // shape.groups_by_head))))
    heads_per_group = min(256, max(16, tokens * heads // 1024))
    return -(-tokens // max(1, heads_per_group // heads))


def parameter_gradients(
    name: str, norm: Sequence[Any], learned: Container[str], sums: Tensor, width: int
) -> dict[str, Tensor]:
    """Of the learned parameters, by their flat names. `norm` has the fields of a `NormGroup`."""
    weight, bias = norm[_WEIGHT], norm[_BIAS]
    learns_weight, learns_bias = f"{name}_weight" in learned, f"{name}_bias" in learned
    if learns_weight and learns_bias:
        totals = sums.sum(0)
        if weight.dtype == bias.dtype and weight.numel() == bias.numel() == totals.shape[0] // 2:
            totals = totals.to(weight.dtype)  # one kernel for both
        of_weight, of_bias = totals.chunk(2)
        return {f"{name}_weight": _like(weight, of_weight, width), f"{name}_bias": _like(bias, of_bias, width)}
    if not learns_weight and not learns_bias:
        return {}
    if weight is not None and bias is not None:
        sums = sums.chunk(2, dim=1)[learns_bias]
    return {f"{name}_{'bias' if learns_bias else 'weight'}": _like(bias if learns_bias else weight, sums.sum(0), width)}


def _like(parameter: Tensor, totals: Tensor, width: int) -> Tensor:
    if totals.numel() != parameter.numel():  # the heads have their own sums, but share this parameter
        totals = totals.view(totals.numel() // width, width).sum(0)
    if parameter.ndim != 1:
        totals = totals.view(parameter.shape)
    return totals if totals.dtype == parameter.dtype else totals.to(parameter.dtype)
