"""The partial sums that a norm's backward pass writes, and the gradients of weight and bias that they add up to.

Each group of tokens has a row of its own, so no kernel needs an atomic, and every run adds in the same order.
"""

from typing import NamedTuple

from torch import Tensor

from .._base.options import NormGroup
from ..backends.job import Norm, Operand, arithmetic_dtype


class SumsShape(NamedTuple):
    """Of one activation's sums, but for their rows, which follow the token count."""

    columns: int
    groups_by_head: int  # how many groups to aim at if each head has its own sums, and else 0


def sums_shapes(norms: dict[str, Norm], operands: dict[str, Operand]) -> dict[str, SumsShape]:
    """With sums for each head a row is as large as a token, and PyTorch adds 256 or 1024 rows faster than any count
    between. A block takes 2048 channels at a time, unless they share a norm, so wider tokens need more blocks."""
    is_wide = any(
        operands[name].size(2) * operands[name].width > 2048 and not it.across_heads for name, it in norms.items()
    )
    shapes = {}
    for name, norm in norms.items():
        width = operands[name].width
        rows = norm.summed_rows(operands[name].size(2), width)
        groups = 0 if rows == 1 or not norm.parameters else 1024 if is_wide else 256
        shapes[name] = SumsShape(len(norm.parameters) * rows * width, groups)
    return shapes


def empty_sums(operand: Operand, shape: SumsShape, groups: int | None = None) -> Tensor:
    tensor = operand.tensor
    rows = _group_count(operand, shape) if groups is None else groups
    return tensor.new_empty(rows, shape.columns, dtype=arithmetic_dtype(tensor.dtype))


def _group_count(operand: Operand, shape: SumsShape) -> int:
    """Enough groups to fill a GPU, and large ones, so that their rows cost little."""
    tokens, heads = operand.token_count, operand.size(2)
    if heads == 0:
        return 0
    if shape.groups_by_head:
        return -(-tokens // min(64, max(4, -(-tokens // shape.groups_by_head))))
    heads_per_group = min(256, max(16, tokens * heads // 1024))
    return -(-tokens // max(1, heads_per_group // heads))


def parameter_gradients(name: str, norm: NormGroup, sums: Tensor, width: int) -> dict[str, Tensor]:
    """By their flat names."""
    parameters = [(field, it) for field, it in (("weight", norm.weight), ("bias", norm.bias)) if it is not None]
    if not parameters:
        return {}
    totals, gradients = sums.sum(0), {}
    if all(it.dtype == parameters[0][1].dtype and it.numel() * len(parameters) == len(totals) for _, it in parameters):
        totals = totals.to(parameters[0][1].dtype)  # one kernel for both
    parts = [totals] if len(parameters) == 1 else totals.view(2, totals.shape[0] // 2).unbind()
    for (field, parameter), part in zip(parameters, parts, strict=True):
        if part.numel() != parameter.numel():  # the heads have their own sums, but share this parameter
            part = part.view(part.numel() // width, width).sum(0)
        gradients[f"{name}_{field}"] = (part if parameter.ndim == 1 else part.view(parameter.shape)).to(parameter.dtype)
    return gradients
