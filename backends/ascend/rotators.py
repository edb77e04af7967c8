"""The vendor ops that rotate, best first, each behind its limits."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from .._reference.angles import for_both_channels
from .._reference.indexing import table_rows, token_angles
from .._torch.internals import version_of
from ..job import Job, Operand, Rotation, StoredAngles
from .vendor import Chip, Vendor, VendorOp, joined

# Rotates each of some contiguous [tokens, heads, rotary_dim] tensors into new ones.
Rotate = Callable[[list[Tensor]], list[Tensor]]
# A `Rotate`, and the tokens with a bad position, which rotate by some row in range.
Bound = tuple[Rotate, Tensor | None]


class Rotator(VendorOp, ABC):
    @abstractmethod
    def declines(self, job: Job, rotation: Rotation) -> str | None: ...

    @abstractmethod
    def bind(self, job: Job, rotation: Rotation) -> Bound: ...


def pairs_adjacent(rotation: Rotation) -> bool:
    """The vendor ops do not reorder, so a style that does goes through them in the half style."""
    return rotation.reads_interleaved and rotation.writes_interleaved


def _mode(rotation: Rotation) -> str:
    return "interleave" if pairs_adjacent(rotation) else "half"  # npu_mrope's documented "interleaved" is rejected


def _per_token(job: Job, values: Tensor) -> Tensor:
    """From [batch or 1, sequence, ...] to contiguous [tokens, ...]."""
    return values.expand(job.batch, *values.shape[1:]).flatten(0, 1).contiguous()


def _signed_angles(job: Job, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor | None]:
    cos, sin, bad = token_angles(job, rotation)
    cos, sin = cos.squeeze(2), sin.squeeze(2)
    return _per_token(job, cos), _per_token(job, -sin if rotation.negates_sin else sin), bad


def _rows(job: Job, rotation: Rotation) -> tuple[Tensor, Tensor | None]:
    if isinstance(rotation.positions, Operand):
        rows, bad = table_rows(rotation.positions.index_view(), rotation.rows)
        return _per_token(job, rows.long()), bad
    return _per_token(job, torch.arange(job.sequence, device=job.device)[None] + rotation.positions), None


def _table_of(rotation: Rotation) -> tuple[Tensor, Tensor] | None:
    """Its cos and sin, if they have a row for each position and nothing more."""
    angles = rotation.angles
    return (angles.cos, angles.sin) if isinstance(angles, StoredAngles) and angles.is_table else None


def _as_cos_sin_cache(job: Job, rotation: Rotation) -> Tensor | None:
    """The table in the vendor's form, if it is already stored that way."""
    if (planes := _table_of(rotation)) is None or rotation.negates_sin or rotation.axis_masks is not None:
        return None
    table = joined(*planes)
    return table if table is not None and table.dtype == job.dtype and table.stride() == (rotation.width, 1) else None


class MropeOp(Rotator):
    name = "npu_mrope"

    def declines(self, job: Job, rotation: Rotation) -> str | None:
        if not self.vendor.has(self.name):
            return "this torch_npu lacks it"
        if self.vendor.chip != Chip.A2_OR_A3:
            return f"it is not for {self.vendor.chip.value}"
        if rotation.is_by_channel:
            return "it takes one column of cos and sin for each pair"
        if any(segment.heads * rotation.width > 4096 for segment in job.segments if segment.rotary_offset is not None):
            return "it takes at most 4096 rotating channels a token"  # above that, older CANN divides by zero
        multiple = 64 // job.dtype.itemsize
        return f"rotary_dim must be a multiple of {multiple}" if rotation.width % multiple else None

    def bind(self, job: Job, rotation: Rotation) -> Bound:
        if (table := _as_cos_sin_cache(job, rotation)) is not None:
            rows, bad = _rows(job, rotation)
        else:  # converting only this call's rows keeps no copy of the table that could go stale
            cos, sin, bad = _signed_angles(job, rotation)
            table = torch.cat([cos, sin], dim=1).to(job.dtype)
            rows = torch.arange(len(table), device=job.device)

        def rotate(tensors: list[Tensor]) -> list[Tensor]:
            q, k = tensors if len(tensors) == 2 else (tensors[0], tensors[0][:, :1].contiguous())  # k is required
            # Zeros select ordinary RoPE. If they are left out, torch_npu passes uninitialised memory in their place.
            options = {"mrope_section": [0, 0, 0], "rotary_mode": _mode(rotation)}
            results = self.vendor.ops.npu_mrope(rows, q.flatten(1), k.flatten(1), table, rotation.width, **options)
            return [result.view(tensor.shape) for result, tensor in zip(results, tensors, strict=False)]

        return rotate, bad


class RotaryMul(Rotator):
    name = "npu_rotary_mul"

    def declines(self, job: Job, rotation: Rotation) -> str | None:
        if not self.vendor.has(self.name):
            return "this torch_npu lacks it"
        if self.vendor.chip in (Chip.FIRST_910, Chip.INFERENCE_310):
            if pairs_adjacent(rotation) or job.dtype == torch.bfloat16:
                return f"on {self.vendor.chip.value} it takes neither the interleaved style nor bfloat16"
            if rotation.width != 128:
                return f"on {self.vendor.chip.value} rotary_dim must be 128"
        if rotation.width >= 896:
            return "rotary_dim must be below 896"
        if any(segment.heads >= 1000 for segment in job.segments):
            return "it takes fewer than 1000 heads"
        return None

    def bind(self, job: Job, rotation: Rotation) -> Bound:
        cos, sin, bad = _signed_angles(job, rotation)
        planes = torch.stack([cos, sin]).float()
        # The op demands values in [-1, 1], which a scaled table exceeds. Powers of two round nothing.
        scale = planes.abs().amax((0, 2), keepdim=True).clamp(min=1).log2().ceil().exp2().to(job.dtype)
        cos, sin = (planes / scale).clamp(-1, 1).to(job.dtype)
        wide = (
            torch.stack(both, 2 if pairs_adjacent(rotation) else 1) for both in for_both_channels(rotation, cos, sin)
        )
        # Tokens go on the sequence axis: the batch axis is limited to 1000.
        cos, sin = (plane.view(1, -1, 1, rotation.width) for plane in wide)

        def rotate(tensors: list[Tensor]) -> list[Tensor]:
            multiply = self.vendor.ops.npu_rotary_mul
            return [multiply(x[None], cos, sin, _mode(rotation))[0].mul_(scale.view(-1, 1, 1)) for x in tensors]

        return rotate, bad


class FirstTableOnly(Rotator):
    """This op keeps the first table that it sees for the whole process, and ignores any later one."""

    name = "_npu_rotary_embedding"

    def __init__(self, vendor: Vendor) -> None:
        super().__init__(vendor)
        self._owner: tuple[object, ...] | None = None
        self._planes: tuple[Tensor, ...] = ()  # held, so that their addresses in `_owner` are never reused
        self._table: Tensor | None = None

    def declines(self, job: Job, rotation: Rotation) -> str | None:
        if self.vendor.has_public_rotation():
            return "it is used only where torch_npu lacks the public ops"
        if not self.vendor.has(self.name):
            return "this torch_npu lacks it"
        if job.dtype == torch.float32 or not 16 <= rotation.width <= 4096:
            return "it takes float16 and bfloat16, and a rotary_dim from 16 to 4096"
        if rotation.axis_masks is not None or rotation.is_by_channel:
            return "it has no M-RoPE, and takes one column of cos and sin for each pair"
        planes = _table_of(rotation)
        if rotation.negates_sin or planes is None or any(plane.is_inference() for plane in planes):
            return "it needs one table whose changes can be seen, and cannot invert it"
        stamps = [(plane.data_ptr(), plane.dtype, plane.shape, plane.stride(), version_of(plane)) for plane in planes]
        owner = job.dtype, job.device, *stamps
        if self._owner is None:
            self._owner, self._planes = owner, planes
            self._table = self._hand_over(torch.cat(planes, dim=1).detach().to(job.dtype))
        return None if owner == self._owner and self._table is not None else "it already holds another table"

    def _hand_over(self, table: Tensor) -> Tensor | None:
        """The table, unless another library got there first: rotating (1, 0) must give back its rows."""
        rows = torch.arange(0, len(table), max(1, len(table) // 64), device=table.device)
        q = torch.zeros_like(table[rows])
        q[:, : table.shape[1] // 2] = 1
        try:
            self.vendor.ops._npu_rotary_embedding(rows, q, q.clone(), table.shape[1], table, True)
        except (RuntimeError, IndexError):  # the table that it holds has another shape
            return None
        return table if torch.equal(q, table[rows]) else None

    def bind(self, job: Job, rotation: Rotation) -> Bound:
        rows, bad = _rows(job, rotation)

        def rotate(tensors: list[Tensor]) -> list[Tensor]:
            results = [tensor.clone() for tensor in tensors]
            for q in results:  # one at a time, since q's heads must be a multiple of k's
                arguments = q.flatten(1), q[:, 0].clone(), rotation.width, self._table, not pairs_adjacent(rotation)
                self.vendor.ops._npu_rotary_embedding(rows, *arguments)
            return results

        return rotate, bad


ROTATORS = (MropeOp, RotaryMul, FirstTableOnly)
