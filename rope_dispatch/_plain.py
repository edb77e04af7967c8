"""The differentiable ops in ordinary PyTorch ops, for learned tables, torch.func, forward AD and a norm's Hessian."""

from __future__ import annotations  # torch 2.9 cannot compile a `|` in the signature of an inner function

import torch
from torch import Tensor

from . import _validate
from ._index_ops import checked_rows
from ._indices import check_int_positions
from ._saved_copy import saved_copy
from ._validate import Checked
from .backends.base import Call, Outputs
from .backends.indexing import angles_at
from .backends.job import Operand, Rotation
from .backends.norm import norm_gradients, normalized
from .backends.pytorch.angles import Angles


def run(call: Call, checked: Checked) -> Outputs:
    assert checked.rotation is not None
    angles, start = _angles(checked, checked.rotation), checked.offset
    stop, layout, dtype = start + checked.rotation.width, checked.grid.layout, checked.grid.leader.dtype

    def whole(name: str) -> Tensor:
        operand = checked.operands[name]
        return operand.view(operand.tensor.shape[-1])

    def preserved(name: str) -> Tensor:
        """The gradients of a table and of a norm need their input, whose buffer an in-place call may write."""
        return saved_copy(whole(name)) if checked.written else whole(name)

    def rotated(channels: Tensor) -> Tensor:
        return angles.rotate(channels).to(dtype)

    def unrounded(heads: Tensor) -> list[Tensor]:
        before, channels, after = heads.split([start, stop - start, heads.shape[-1] - stop], dim=-1)
        return [before, angles.rotate(channels), after]

    def rotated_part(name: str) -> Tensor:
        heads = preserved(name)
        if name in checked.norms:
            heads = normalized(heads, checked.norms[name])
        return _joined(layout, *(run.to(dtype) for run in unrounded(heads)))

    def normed_gradients(name: str) -> tuple[Tensor | None, Tensor | None]:
        if name not in checked.norms:
            return None, None
        gradient = torch.cat([run.to(angles.cos.dtype) for run in unrounded(whole(f"{name}_gradient"))], dim=-1)
        gradient, weight_gradient = norm_gradients(gradient, whole(name), checked.norms[name])
        return _joined(layout, gradient.to(dtype)), weight_gradient[None]

    if call.op is _validate.norm_backward:
        (q, q_sums), (k, k_sums) = normed_gradients("q"), normed_gradients("k")
        return q, k, q_sums, k_sums
    if call.op is _validate.mla_rope:
        kv = whole("kv")
        k_pe = rotated(preserved("k_pe")).expand(-1, -1, kv.shape[2], -1)
        return rotated_part("q"), _joined(layout, kv.narrow(3, 0, start), k_pe), call.activations[1][..., start:]
    if call.op is _validate.mla_rope_backward:
        k_nope, k_pe = whole("k").split([start, stop - start], dim=-1)
        k_pe = rotated(k_pe.sum(2, keepdim=True, dtype=angles.cos.dtype))
        return rotated_part("q"), _joined(layout, k_nope, whole("v")), _joined(layout, k_pe)
    return rotated_part("q"), rotated_part("k") if "k" in checked.operands else None


def _angles(checked: Checked, rotation: Rotation) -> Angles:
    grid, cos, sin = checked.grid, rotation.cos, rotation.sin
    bad: Tensor | None = None
    if isinstance(rotation.positions, Operand):
        cos, sin, bad = angles_at(rotation, *checked_rows(rotation.positions.index_view(), rotation.rows))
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
