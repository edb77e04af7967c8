"""`rotary_embedding` and `apply_cos_sin`."""

from __future__ import annotations  # torch 2.9 cannot compile a `|` in the signature of an inner function

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.checks import check_flag
from .._base.doubled import refuse_doubled_columns
from ..backends.base import Outputs
from ..backends.job import ABSENT, Segment, StoredAngles
from .call import OWN_ANGLES, Call, Checked, Forward, Op
from .common import check_offset, q_and_k, rotation_of, table_of, whole_heads
from .norm_gradients import NORM_GRADIENTS
from .norms import check_norms
from .outputs import finishes, finishing_tensors, given_outputs, written_names
from .tokens import TokenGrid


def _validate(call: Call) -> Checked:
    options, has_table = call.options, call.op.name == ROTARY_EMBEDDING.name
    grid = TokenGrid("q", call.activations[0], options.layout, has_table, isinstance(call.positions, Tensor))
    rotated = q_and_k(grid, call.activations[0], call.activations[1])
    rotation, others = rotation_of(grid, call, has_table, rotated)
    offset, norms = check_offset(options.rotary_offset, rotation, rotated), check_norms(options, rotated, rotated)
    inplace, given = check_flag("inplace", options.inplace), given_outputs(call, rotated)
    finish = finishes(grid, options, rotated, given)

    def allocate(q: Tensor, k: Tensor | None, q_out: Tensor | None = None, k_out: Tensor | None = None) -> Outputs:
        if q_out is None:
            q_out = q if inplace else torch.empty_like(q)
        if k_out is None:
            k_out = k if inplace or k is None else torch.empty_like(k)
        return q_out, k_out

    def segments(*outputs: Tensor) -> list[Segment]:
        return [
            whole_heads(rotated[name], outputs[at], offset, norms.get(name), finish=finish[name])
            for at, name in enumerate(rotated)
        ]

    written, others = written_names(list(rotated), given, options), others | finishing_tensors(options)
    return Checked(grid, rotated | given, rotation, offset, others, written, allocate, segments, norms)


def _judge_columns(call: Call, checked: Checked) -> bool:
    """Refuses doubled columns in a caller's `apply_cos_sin`. Returns whether like calls need no further look."""
    options = call.options
    if options.inverse or table_of(options).rotary_dim is not None:
        return True
    angles = checked.rotation and checked.rotation.angles
    assert isinstance(angles, StoredAngles)
    heads = [(name, operand.size(2), operand.width, operand.tensor.dtype) for name, operand in checked.operands.items()]
    planes = angles.pairs, angles.axes, angles.cos.dtype, angles.cos.device, table_of(options).style
    kind = *heads, *planes, checked.grid.layout, checked.rotary_offset, options.inplace, *checked.norms
    return refuse_doubled_columns(angles.cos, angles.sin, tuple(dim for dim in angles.axes[:2] if dim != ABSENT), kind)


def _gradient(forward: Forward, gradients: Sequence[Tensor | None]) -> dict[str, Tensor | None]:
    """Without a norm the op is linear, so its gradient is the same op with the rotation transposed."""
    (q_gradient, k_gradient), (q_norm, k_norm) = gradients, forward.norms
    linear: list[str] = []
    normed: list[str] = []
    if q_gradient is not None:
        (linear if q_norm is None else normed).append("q")
    if k_gradient is not None:
        (linear if k_norm is None else normed).append("k")
    results: dict[str, Tensor | None] = {}
    if linear:
        op = APPLY_COS_SIN if forward.positions is OWN_ANGLES else ROTARY_EMBEDDING
        outputs = forward.transposed(op, _picked(linear, gradients), forward.rotary_offset, has_q="q" in linear)
        for place, name in enumerate(linear):
            results[name] = outputs[place]
    if normed:
        norms = _picked(normed, forward.norms)
        activations = _picked(normed, forward.normed) + _picked(normed, gradients)
        outputs = forward.transposed(NORM_GRADIENTS, activations, forward.rotary_offset, norms, has_q="q" in normed)
        for place, name in enumerate(normed):
            results[name] = outputs[place]
            if f"{name}_weight" in forward.learned:
                results[f"{name}_weight"] = outputs[2 + 2 * place]
            if f"{name}_bias" in forward.learned:
                results[f"{name}_bias"] = outputs[3 + 2 * place]
    return results


def _picked(names: list[str], of_q_and_k: Sequence[Any]) -> tuple[Any, Any]:
    """Those of the named activations, as an op's q and k."""
    return (of_q_and_k[0], of_q_and_k[1]) if len(names) == 2 else (of_q_and_k[names[0] == "k"], None)


_RESULTS = ("q", "q_weight", "q_bias"), ("k", "k_weight", "k_bias")
_OUTPUTS = "q_out", "k_out"

ROTARY_EMBEDDING: Op = Op("rotary_embedding", ("q", "k"), _validate, _RESULTS, _OUTPUTS, gradient=_gradient)
APPLY_COS_SIN: Op = Op("apply_cos_sin", ("q", "k"), _validate, _RESULTS, _OUTPUTS, _judge_columns, gradient=_gradient)
