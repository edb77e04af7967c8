"""The differentiable ops in ordinary PyTorch ops, for learned tables, torch.func and forward AD."""

import torch
from torch import Tensor

from . import _validate
from ._index_ops import checked_rows
from ._indices import check_int_positions
from ._validate import Checked
from .backends.base import Call, Outputs
from .backends.job import Operand, Rotation
from .backends.pytorch.angles import Angles


def run(call: Call, checked: Checked) -> Outputs:
    assert checked.rotation is not None
    angles, start = _angles(checked, checked.rotation), checked.offset
    stop, layout = start + checked.rotation.width, checked.grid.layout

    def whole(name: str) -> Tensor:
        operand = checked.operands[name]
        return operand.view(operand.tensor.shape[-1])

    def rotated(channels: Tensor) -> Tensor:
        # The table's gradient needs the channels as they were before an in-place call.
        return angles.rotate(channels.clone() if checked.written else channels).to(checked.grid.leader.dtype)

    def rotated_part(name: str) -> Tensor:
        heads = whole(name)
        before, channels, after = heads.split([start, stop - start, heads.shape[-1] - stop], dim=-1)
        return _joined(layout, before, rotated(channels), after)

    if call.op is _validate.mla_rope:
        kv = whole("kv")
        k_pe = rotated(whole("k_pe")).expand(-1, -1, kv.shape[2], -1)
        return rotated_part("q"), _joined(layout, kv.narrow(3, 0, start), k_pe), call.activations[1][..., start:]
    if call.op is _validate.mla_rope_backward:
        k_nope, k_pe = whole("k").split([start, stop - start], dim=-1)
        k_pe = rotated(k_pe.sum(2, keepdim=True, dtype=angles.cos.dtype))
        return rotated_part("q"), _joined(layout, k_nope, whole("v")), _joined(layout, k_pe)
    return rotated_part("q"), rotated_part("k") if "k" in checked.operands else None


def _angles(checked: Checked, rotation: Rotation) -> Angles:
    grid, cos, sin, bad = checked.grid, rotation.cos, rotation.sin, None
    if isinstance(rotation.positions, Operand):
        rows, bad = checked_rows(rotation.positions.index_view(), rotation.rows)
        cos, sin = cos[rows], sin[rows]
    else:
        check_int_positions(rotation, grid.batch, grid.sequence)
        if cos.ndim == 2:
            first = rotation.positions
            cos, sin = cos[None, first : first + grid.sequence], sin[None, first : first + grid.sequence]
    return Angles(rotation, cos, sin, bad, grid.leader.dtype)


def _joined(layout: str, *runs: Tensor) -> Tensor:
    """Runs of channels, each [batch, sequence, head, channel], as one tensor in the caller's layout."""
    if runs[0].is_cpu and torch.is_autocast_enabled("cpu"):  # there, cat refuses the other 16-bit dtype
        with torch.autocast("cpu", enabled=False):
            return _joined(layout, *runs)
    heads = torch.cat(runs, dim=-1)
    return heads.squeeze(0) if layout == "thd" else heads.permute(["bshd".index(letter) for letter in layout])
