"""The partial sums that a norm's backward pass writes, and the gradients of weight and bias that they add up to.

Each group of tokens has a row of its own, so no kernel needs an atomic, and every run adds in the same order.
"""

from torch import Tensor

from .._base.options import NormGroup
from ..backends.job import Norm, Operand, arithmetic_dtype


def sum_columns(norm: Norm, operand: Operand) -> int:
    width = operand.tensor.shape[-1]
    return len(norm.parameters) * norm.summed_rows(operand.size(2), width) * width


def empty_sums(operand: Operand, columns: int, groups: int | None = None) -> Tensor:
    tensor = operand.tensor
    rows = _group_count(operand, columns) if groups is None else groups
    return tensor.new_empty(rows, columns, dtype=arithmetic_dtype(tensor.dtype))


def _group_count(operand: Operand, columns: int) -> int:
    """Enough groups to fill a GPU, and large ones, so that their rows cost little."""
    tokens, heads = operand.token_count, operand.size(2)
    if heads == 0:
        return 0
    if columns > 2 * operand.tensor.shape[-1]:  # a row is as large as a token, and PyTorch adds 256 rows in one pass
        return -(-tokens // min(64, max(4, -(-tokens // 256))))
    heads_per_group = min(256, max(16, tokens * heads // 1024))
    return -(-tokens // max(1, heads_per_group // heads))


def parameter_gradients(name: str, norm: NormGroup, sums: Tensor, width: int) -> dict[str, Tensor]:
    """By their flat names."""
    parameters = [(field, it) for field, it in (("weight", norm.weight), ("bias", norm.bias)) if it is not None]
    if not parameters:
        return {}
    totals, gradients = sums.sum(0), {}
    parts = [totals] if len(parameters) == 1 else totals.view(2, totals.shape[0] // 2).unbind()
    for (field, parameter), part in zip(parameters, parts, strict=True):
        if part.numel() != parameter.numel():  # the heads have their own sums, but share this parameter
            part = part.view(part.numel() // width, width).sum(0)
        gradients[f"{name}_{field}"] = (part if parameter.ndim == 1 else part.view(parameter.shape)).to(parameter.dtype)
    return gradients
