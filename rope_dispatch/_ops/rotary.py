"""`rotary_embedding`, `apply_cos_sin`, and the backward pass of a norm."""

from __future__ import annotations  # torch 2.9 cannot compile a `|` in the signature of an inner function

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.checks import STYLES, check_alike, check_choice, check_flag
from .._base.doubled import check_rotary_dim, refuse_doubled_columns
from ..backends.base import Outputs
from ..backends.job import ABSENT, NormGradient, Operand, Rotation, Segment, StoredAngles
from .call import OWN_ANGLES, Call, Checked, Forward, Op
from .common import (
    check_offset,
    given_outputs,
    rotation_by,
    table_of,
    table_rotation,
    table_tensors,
    whole_heads,
    written_names,
)
from .norms import check_norms
from .parameter_sums import parameter_gradients, sums_maker, sums_shapes
from .tokens import TokenGrid


def _validate(call: Call) -> Checked:
    options, has_table = call.options, call.op.name == ROTARY_EMBEDDING.name
    grid = TokenGrid("q", call.activations[0], options.layout, has_table, isinstance(call.positions, Tensor))
    rotated = _q_and_k(grid, call.activations[0], call.activations[1])
    rotation, others = _rotation(grid, call, has_table, rotated)
    offset, norms = check_offset(options.rotary_offset, rotation, rotated), check_norms(options, rotated, rotated)
    inplace, given = check_flag("inplace", options.inplace), given_outputs(call, rotated)

    def allocate(q: Tensor, k: Tensor | None, q_out: Tensor | None = None, k_out: Tensor | None = None) -> Outputs:
        if q_out is None:
            q_out = q if inplace else torch.empty_like(q)
        if k_out is None:
            k_out = k if inplace or k is None else torch.empty_like(k)
        return q_out, k_out

    def segments(*outputs: Tensor) -> list[Segment]:
        return [whole_heads(rotated[name], outputs[at], offset, norms.get(name)) for at, name in enumerate(rotated)]

    written = written_names(list(rotated), given, inplace)
    return Checked(grid, rotated | given, rotation, offset, others, written, allocate, segments, norms)


def _q_and_k(grid: TokenGrid, q: object, k: object) -> dict[str, Operand]:
    return {"q": grid.heads("q", q)} if k is None else {"q": grid.heads("q", q), "k": grid.heads("k", k)}


def _rotation(
    grid: TokenGrid, call: Call, has_table: bool, rotated: dict[str, Operand]
) -> tuple[Rotation, dict[str, Any]]:
    """The rotation, and its tensors by name."""
    if has_table:
        return table_rotation(grid, call.options, call.positions), table_tensors(call)
    given = table_of(call.options)
    plane = grid.angles("cos", given.cos)
    cos, sin = plane.tensor, grid.angles("sin", given.sin).tensor
    check_alike("sin", sin, "cos", cos)
    if sin.shape != cos.shape:
        raise ValueError(f"sin must have cos's shape, {list(cos.shape)}, got {list(sin.shape)}")
    for name, operand in rotated.items():
        if plane.size(2) != 1 and plane.size(2) != operand.size(2):
            raise ValueError(
                f"cos must have 1 head, or the {operand.size(2)} heads of {name}, "
                f"got {list(cos.shape)} in layout {grid.layout!r}"
            )
    check_choice("style", given.style, STYLES)
    if given.rotary_dim is not None:
        check_rotary_dim(given.rotary_dim, cos)
    return rotation_by(StoredAngles(cos, sin, plane.axes), 0, call.options), {"cos": cos, "sin": sin}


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
        outputs = forward.transposed(op, _picked(linear, gradients), forward.rotary_offset)
        for place, name in enumerate(linear):
            results[name] = outputs[place]
    if normed:
        norms = _picked(normed, forward.norms)
        activations = _picked(normed, forward.normed) + _picked(normed, gradients)
        outputs = forward.transposed(NORM_BACKWARD, activations, forward.rotary_offset, norms)
        for place, name in enumerate(normed):
            results[name] = outputs[place]
            if forward.learned:
                sums, width = outputs[2 + place], outputs[place].shape[-1]
                results |= parameter_gradients(name, norms[place], forward.learned, sums, width)
    return results


def _picked(names: list[str], of_q_and_k: Sequence[Any]) -> tuple[Any, Any]:
    """Those of the named activations, as an op's q and k."""
    return (of_q_and_k[0], of_q_and_k[1]) if len(names) == 2 else (of_q_and_k[names[0] == "k"], None)


def _validate_norm_backward(call: Call) -> Checked:
    """From q and k, and the gradients of their normed and rotated results, to their own gradients.

    Two more outputs have rows that add up to the gradients of the norms' parameters. k may be None.
    """
    (q, k, q_gradient, k_gradient), options = call.activations, call.options
    grid = TokenGrid("q", q, options.layout)
    inputs, gradients = _q_and_k(grid, q, k), _q_and_k(grid, q_gradient, k_gradient)
    rotation, others = _rotation(grid, call, call.positions is not OWN_ANGLES, inputs)
    offset, norms = check_offset(options.rotary_offset, rotation, inputs), check_norms(options, inputs, inputs)
    for name, operand in inputs.items():
        if name not in norms or name not in gradients or gradients[name].tensor.shape != operand.tensor.shape:
            raise ValueError(f"{name} needs a norm, and a gradient of its own shape {list(operand.tensor.shape)}")
    axes, shapes = inputs["q"].axes, sums_shapes(norms, inputs)
    make_sums: list[Callable[[], Tensor]] = []  # found at the first call, since a fake kernel must not count tokens

    def allocate(q: Tensor, k: Tensor | None, *_: Tensor | None) -> Outputs:
        if not make_sums:
            present = zip(shapes.values(), (q, k), strict=False)
            make_sums[:] = [sums_maker(Operand(heads, axes), shape) for shape, heads in present if heads is not None]
        if k is None:
            return torch.empty_like(q), None, make_sums[0](), None
        return torch.empty_like(q), torch.empty_like(k), make_sums[0](), make_sums[1]()

    def segments(*outputs: Tensor) -> list[Segment]:
        made = [whole_heads(gradients[name], outputs[at], offset, norms[name]) for at, name in enumerate(inputs)]
        for at, name in enumerate(inputs):
            made[at].norm_gradient = NormGradient(inputs[name], outputs[2 + at])
        return made

    operands = inputs | {f"{name}_gradient": operand for name, operand in gradients.items()}
    return Checked(grid, operands, rotation, offset, others, [], allocate, segments, norms)


_RESULTS = ("q", "q_weight", "q_bias"), ("k", "k_weight", "k_bias")
_OUTPUTS = "q_out", "k_out"

ROTARY_EMBEDDING: Op = Op("rotary_embedding", ("q", "k"), _validate, _RESULTS, _OUTPUTS, gradient=_gradient)
APPLY_COS_SIN: Op = Op("apply_cos_sin", ("q", "k"), _validate, _RESULTS, _OUTPUTS, _judge_columns, gradient=_gradient)
NORM_BACKWARD = Op(
    "norm_backward", ("q", "k", "q_gradient", "k_gradient"), _validate_norm_backward, (("q",), ("k",), ("q",), ("k",))
)
