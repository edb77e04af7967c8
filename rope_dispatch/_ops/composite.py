"""The differentiable ops in ordinary PyTorch ops, for learned tables, torch.func, forward AD, Hessians and export.

It computes an op's segments with the reference, and joins their results where a backend would write them.
"""

from dataclasses import replace

import torch
from torch import Tensor

from .._base.tracing import is_traced_for_onnx
from .._compile.index_ops import checked_rows, plain_rows
from .._compile.saved_copy import saved_copy
from .._dispatch.bad_indices import check_int_positions
from ..backends._reference import steps
from ..backends._reference.angles import TokenAngles
from ..backends._reference.indexing import angles_at, angles_from
from ..backends._torch.internals import example_value
from ..backends.base import Outputs
from ..backends.job import ABSENT, Operand, Rotation, Segment
from .call import OWN_ANGLES, Call, Checked


def run(call: Call, checked: Checked) -> Outputs:
    assert checked.rotation is not None
    if call.op.check_values is not None:
        call.op.check_values(call, checked)
    outputs = checked.allocate(*call.activations)  # they only tell the sinks apart, and are never written
    segments = checked.segments(*outputs)
    for segment in segments:
        # The gradients of a table and of a norm need their input, whose buffer an in-place call may write.
        if checked.written and segment.rotary_offset is not None:
            source = segment.source.operand
            segment.source.operand = Operand(saved_copy(source.tensor), source.axes, source.first_channel)
    results = steps.compute(segments, checked.rotation, _angles(call, checked, checked.rotation).rotate_each)
    return tuple(None if output is None else _value_of(output, segments, results) for output in outputs)


def _value_of(output: Tensor, segments: list[Segment], results: list[steps.Result]) -> Tensor:
    """An op lists the segments that write one output in the order of their channels."""
    runs, operand = [], None
    for segment, result in zip(segments, results, strict=True):
        for target, gradient in zip(segment.parameter_gradients, result.parameter_gradients, strict=True):
            if target is output:
                return gradient.to(output.dtype)
        for sink in segment.sinks:
            if sink.operand.tensor is output:
                operand = sink.operand
                runs += [run.to(output.dtype).expand(-1, -1, segment.heads, -1) for run in result.runs]
    runs = [run for run in runs if run.shape[3] > 0] or runs  # the ONNX tracer would expand no channels to one
    return output if operand is None else _in_layout(steps.joined(runs), operand.axes)


def _in_layout(heads: Tensor, axes: tuple[int, int, int]) -> Tensor:
    """The inverse of `Operand.view`."""
    return heads.squeeze(0) if axes[0] == ABSENT else heads.permute(axes.index(0), axes.index(1), axes.index(2), 3)


def _angles(call: Call, checked: Checked, rotation: Rotation) -> TokenAngles:
    grid, first = checked.grid, rotation.positions
    rows_of = plain_rows if is_traced_for_onnx() else checked_rows
    if isinstance(first, Operand):
        rows, bad = rows_of(first.index_view(), rotation.rows)
        rows = rows if rotation.has_float_positions else rows.long()  # ONNX gathers by int64 alone
    elif call.positions is not OWN_ANGLES and (torch.compiler.is_exporting() or is_traced_for_onnx()):
        # ONNX keeps no check of sizes, and would broadcast a slice of the table that came out short.
        check_int_positions(replace(rotation, positions=example_value(first)), 1, example_value(grid.sequence))
        positions = torch.arange(grid.sequence, device=grid.leader.device)[None] + first
        rows, bad = rows_of(positions, rotation.rows)
        bad = bad | (positions < 0)
    else:
        check_int_positions(rotation, grid.batch, grid.sequence)
        return TokenAngles(rotation, *angles_from(rotation, first, grid.sequence), grid.leader.dtype)
    return TokenAngles(rotation, *angles_at(rotation, rows, bad), grid.leader.dtype)
