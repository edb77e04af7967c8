"""`rotary_embedding`, `apply_cos_sin`, and the backward pass of a norm."""

from __future__ import annotations  # torch 2.9 cannot compile a `|` in the signature of an inner function

from typing import Any

import torch
from torch import Tensor

from .._checks import check_alike, check_choice, check_flag
from .._table import STYLES
from .._tokens import TokenGrid
from ..backends.base import Call, Outputs
from ..backends.job import NormGradient, Operand, Rotation, Segment, arithmetic_dtype
from .common import (
    PER_TOKEN,
    Checked,
    Settings,
    check_norms,
    check_offset,
    rewriting,
    rotation_by,
    table_rotation,
    table_tensors,
)


def rotary_embedding(call: Call) -> Checked:
    settings = Settings(*call.settings)
    grid = TokenGrid("q", call.activations[0], settings.layout, confirmed=isinstance(call.positions, Tensor))
    rotated = _q_and_k(grid, *call.activations)
    rotation = table_rotation(grid, settings, call.positions)
    return _rotating(grid, rotated, rotation, settings, table_tensors(call, settings))


def apply_cos_sin(call: Call) -> Checked:
    settings = Settings(*call.settings)
    grid = TokenGrid("q", call.activations[0], settings.layout, confirmed=None)
    rotated = _q_and_k(grid, *call.activations)
    return _rotating(grid, rotated, _own_angles(grid, settings), settings, {"cos": settings.cos, "sin": settings.sin})


def _own_angles(grid: TokenGrid, settings: Settings) -> Rotation:
    cos, sin = grid.angles("cos", settings.cos), grid.angles("sin", settings.sin)
    check_alike("sin", sin, "cos", cos)
    if sin.shape != cos.shape:
        raise ValueError(f"sin must have cos's shape, {list(cos.shape)}, got {list(sin.shape)}")
    check_choice("style", settings.style, STYLES)
    return rotation_by(cos, sin, 0, settings)


def _q_and_k(grid: TokenGrid, q: object, k: object) -> dict[str, Operand]:
    return {"q": grid.heads("q", q)} if k is None else {"q": grid.heads("q", q), "k": grid.heads("k", k)}


def _rotating(
    grid: TokenGrid, rotated: dict[str, Operand], rotation: Rotation, settings: Settings, others: dict[str, Any]
) -> Checked:
    offset, norms = check_offset(settings.offset, rotation, rotated), check_norms(settings, rotated)
    inplace = check_flag("inplace", settings.inplace)

    def allocate(q: Tensor, k: Tensor | None) -> Outputs:
        return (q, k) if inplace else (torch.empty_like(q), None if k is None else torch.empty_like(k))

    def segments(*outputs: Tensor) -> list[Segment]:
        named = zip(rotated, outputs, strict=False)
        return [rewriting(rotated[name], output, offset, norms.get(name)) for name, output in named]

    return Checked(grid, rotated, rotation, offset, others, list(rotated) if inplace else [], allocate, segments, norms)


def norm_backward(call: Call) -> Checked:
    """From q and k, and the gradients of their normed and rotated results, to their own gradients.

    Two more outputs have rows that add up to the gradients of the norms' weights. k may be None.
    """
    (q, k, q_gradient, k_gradient), settings = call.activations, Settings(*call.settings)
    grid = TokenGrid("q", q, settings.layout, confirmed=None)
    inputs, gradients = _q_and_k(grid, q, k), _q_and_k(grid, q_gradient, k_gradient)
    if call.positions is PER_TOKEN:
        rotation, others = _own_angles(grid, settings), {"cos": settings.cos, "sin": settings.sin}
    else:
        rotation, others = table_rotation(grid, settings, call.positions), table_tensors(call, settings)
    offset, norms = check_offset(settings.offset, rotation, inputs), check_norms(settings, inputs)
    for name, operand in inputs.items():
        if name not in norms or name not in gradients or gradients[name].tensor.shape != operand.tensor.shape:
            raise ValueError(f"{name} needs a norm, and a gradient of its own shape {list(operand.tensor.shape)}")
    axes = inputs["q"].axes

    def allocate(q: Tensor, k: Tensor | None, *_: Tensor | None) -> Outputs:
        if k is None:
            return torch.empty_like(q), None, _empty_sums(Operand(q, axes)), None
        return torch.empty_like(q), torch.empty_like(k), _empty_sums(Operand(q, axes)), _empty_sums(Operand(k, axes))

    def segments(*outputs: Tensor) -> list[Segment]:
        return [
            rewriting(gradients[name], output, offset, norms[name])._replace(
                norm_gradient=NormGradient(inputs[name], sums)
            )
            for name, output, sums in zip(inputs, outputs, outputs[2:], strict=False)
        ]

    operands = inputs | {f"{name}_gradient": operand for name, operand in gradients.items()}
    return Checked(grid, operands, rotation, offset, others, [], allocate, segments, norms)


def _empty_sums(operand: Operand) -> Tensor:
    """One row for each group of tokens: enough groups to fill a GPU, and large ones, so that the rows cost little."""
    tensor, tokens, heads = operand.tensor, operand.token_count, operand.size(2)
    heads_per_group = min(256, max(16, tokens * heads // 1024))
    groups = -(-tokens // max(1, heads_per_group // heads)) if heads else 0
    return tensor.new_empty(groups, tensor.shape[-1], dtype=arithmetic_dtype(tensor.dtype))
