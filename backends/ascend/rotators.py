"""The vendor ops that rotate, best first, each behind its limits.

Each call gathers its own rows from the table. A converted copy would miss a change to the table in a replayed graph.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from .._reference.indexing import valid_rows
from .._torch.internals import version_of
from ..job import Job, Operand, Rotation, StoredAngles
from .operands import Operands, pairs_adjacent
from .vendor import FROM_A2, HALVES, Chip, Vendor, VendorOp, concatenated, joined


class Rotator(VendorOp, ABC):
    @abstractmethod
    def declines(self, job: Job, rotation: Rotation) -> str | None: ...

    @abstractmethod
    def rotate(self, operands: Operands, runs: list[Tensor]) -> list[Tensor]:
        """Each run and each result is [batch, sequence, head, rotary_dim], with any strides and float dtype."""


def _mode(rotation: Rotation) -> str:
    return "interleave" if pairs_adjacent(rotation) else "half"  # npu_mrope's documented "interleaved" is rejected


def _rotating_heads(job: Job) -> list[int]:
    return [segment.heads for segment in job.segments if segment.rotary_offset is not None]


class InterleaveRope(Rotator):
    name = "npu_interleave_rope"
    chips = (Chip.A2_OR_A3,)

    def declines(self, job: Job, rotation: Rotation) -> str | None:
        is_its_style = rotation.reads_interleaved and not rotation.writes_interleaved
        fits = is_its_style and rotation.width == 64 and job.dtype in HALVES
        return self.absence(job.dtype) or (None if fits else "it takes 64 16-bit channels, from interleaved to half")

    def rotate(self, operands: Operands, runs: list[Tensor]) -> list[Tensor]:
        cos, sin = (plane.view(-1, 1, 1, 64) for plane in operands.full_width(operands.dtype))
        heads = [operands.dense(run).view(len(cos), -1, 1, 64) for run in runs]
        results = [self.vendor.ops.npu_interleave_rope(own, cos, sin) for own in heads]
        return [result.view(run.shape) for result, run in zip(results, runs, strict=True)]


class ApplyRotary(Rotator):
    """It overwrites q and k, though its schema does not say so."""

    name = "npu_apply_rotary_pos_emb"
    chips = (*FROM_A2, Chip.INFERENCE_310P)
    _BUFFER_BYTES = 192 * 1024  # a core's unified buffer. Before A5 it must hold five copies of a token's heads

    def declines(self, job: Job, rotation: Rotation) -> str | None:
        if absence := self.absence(job.dtype):
            return absence
        is_recent = self.vendor.has("npu_mrope", "cache_mode")  # as the releases for CANN 9 do
        if is_recent and self.vendor.chip == Chip.A5:
            return "rotary_dim must be at most 1024" if rotation.width > 1024 else None
        if pairs_adjacent(rotation) or rotation.width not in ((64, 128) if is_recent else (128,)):
            return "before A5 it takes the half style, and a rotary_dim of 128, or of 64 in a recent release"
        head_bytes = rotation.width * (2 if job.dtype == torch.float16 else 4)
        fits = (5 * (sum(_rotating_heads(job)) + 1) + 4) * head_bytes <= self._BUFFER_BYTES
        return None if fits else "a token's heads must fit a core's buffer"

    def rotate(self, operands: Operands, runs: list[Tensor]) -> list[Tensor]:
        places = [place for place in operands.places if place is not None]
        if len(places) == 2 and not places[0].is_contiguous() and not all(operands.are_scratch):
            both = joined(*(place.flatten(2) for place in places)) if all(map(_has_dense_tokens, places)) else None
            if both is not None:  # as in a fused QKV projection: one copy there, and one back
                together = concatenated(runs, 2, operands.dtype)
                self._overwrite(operands, [together])
                both.copy_(together.flatten(2))
                return places
        heads = [operands.writable(index, run) for index, run in enumerate(runs)]
        self._overwrite(operands, heads)
        return [operands.as_written(own) for own in heads]

    def _overwrite(self, operands: Operands, heads: list[Tensor]) -> None:
        q = heads[0]
        k = heads[1] if len(heads) == 2 else q.new_empty(*q.shape[:2], 1, q.shape[3])  # k is required
        mode = {"rotary_mode": "interleave"} if pairs_adjacent(operands.rotation) else {}
        self.vendor.ops.npu_apply_rotary_pos_emb(q, k, *operands.full_width(operands.dtype), layout="BSND", **mode)
        for result in heads:
            operands.with_nan(result)


def _has_dense_tokens(heads: Tensor) -> bool:
    return heads[0, 0].is_contiguous()


class ComplexProduct(Rotator):
    """For angles that lie as complex numbers, so that no call arranges them.

    It serves no others, as a chip may be slow at complex numbers. A caller who keeps them multiplies by them anyway.
    """

    name = "a complex product"
    chips = (*FROM_A2, Chip.INFERENCE_310P)

    def is_installed(self) -> bool:
        return True

    def declines(self, job: Job, rotation: Rotation) -> str | None:
        if absence := self.absence(job.dtype):
            return absence
        if not pairs_adjacent(rotation) or rotation.negates_sin or rotation.is_by_channel:
            return "it takes the interleaved style, with one angle for each pair, and cannot invert it"
        angles = rotation.angles
        fits = isinstance(rotation.positions, int) and isinstance(angles, StoredAngles) and _are_complex(angles)
        return None if fits else "cos and sin must be the parts of one complex64 tensor, with a row for each token"

    def rotate(self, operands: Operands, runs: list[Tensor]) -> list[Tensor]:
        heads = concatenated(runs, 2, torch.float32)
        torch.view_as_complex(heads.unflatten(3, (-1, 2))).mul_(operands.as_complex())
        return list(operands.spoiled(heads).split([run.shape[2] for run in runs], dim=2))


def _are_complex(angles: StoredAngles) -> bool:
    """With one pair, the two might not overlap, and then a replay would not notice that they had moved apart."""
    cos, sin = angles.cos, angles.sin
    if cos.dtype != torch.float32 or angles.pairs == 1 or cos.stride(-1) != 2 or cos.stride() != sin.stride():
        return False
    is_aligned = not any(step % 2 for step in (cos.storage_offset(), *cos.stride()))
    is_next = cos.untyped_storage() is sin.untyped_storage() and sin.storage_offset() == cos.storage_offset() + 1
    return is_aligned and is_next


class MropeOp(Rotator):
    name = "npu_mrope"
    chips = (Chip.A2_OR_A3,)

    def declines(self, job: Job, rotation: Rotation) -> str | None:
        if absence := self.absence(job.dtype):
            return absence
        if rotation.is_by_channel:
            return "it takes one column of cos and sin for each pair"
        if max(_rotating_heads(job), default=0) * rotation.width > 4096:
            return "it takes at most 4096 rotating channels a token"  # above that, older CANN divides by zero
        multiple = 64 // job.dtype.itemsize
        return f"rotary_dim must be a multiple of {multiple}" if rotation.width % multiple else None

    def rotate(self, operands: Operands, runs: list[Tensor]) -> list[Tensor]:
        table, heads = operands.cos_then_sin(), [operands.dense(operands.as_read(run)) for run in runs]
        rows, width = torch.arange(len(table), device=table.device), table.shape[1]
        q, *others = (own.view(len(table), -1) for own in heads)
        k = others[0] if others else q.new_empty(len(table), width)  # k is required
        # Zeros select ordinary RoPE. If they are left out, torch_npu passes uninitialised memory in their place.
        options = {"mrope_section": [0, 0, 0], "rotary_mode": _mode(operands.rotation)}
        results = self.vendor.ops.npu_mrope(rows, q, k, table, width, **options)
        return [operands.as_written(result.view(run.shape)) for result, run in zip(results, runs, strict=False)]


class RotaryMul(Rotator):
    name = "npu_rotary_mul"
    # The op is specified for angles within [-1, 1], which a scaled table exceeds. A power of two rounds nothing.
    _HEADROOM = 256

    def declines(self, job: Job, rotation: Rotation) -> str | None:
        if absence := self.absence(job.dtype):
            return absence
        if self.vendor.chip not in FROM_A2 and (pairs_adjacent(rotation) or rotation.width != 128):
            return f"on {self.vendor.chip.value} it takes a rotary_dim of 128, and not the interleaved style"
        if rotation.width >= 896:
            return "rotary_dim must be below 896"
        return "it takes fewer than 1000 heads" if sum(_rotating_heads(job)) >= 1000 else None

    def rotate(self, operands: Operands, runs: list[Tensor]) -> list[Tensor]:
        dtype = torch.float32 if operands.dtype == torch.float16 else operands.dtype  # fp16 has no room below
        width = operands.rotation.width
        # Tokens go on the sequence axis: the batch axis is limited to 1000.
        cos, sin = (operands.full_width(dtype) / self._HEADROOM).view(2, 1, -1, 1, width)
        heads = concatenated([operands.as_read(run) for run in runs], 2, dtype)
        shape = *heads.shape[:3], width
        result = self.vendor.ops.npu_rotary_mul(heads.view(1, -1, *shape[2:]), cos, sin, _mode(operands.rotation))
        result = operands.with_nan(result.mul_(self._HEADROOM).view(shape))
        return [operands.as_written(part) for part in result.split([run.shape[2] for run in runs], dim=2)]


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
        if absence := self.absence(job.dtype):
            return absence
        if job.dtype == torch.float32 or not 16 <= rotation.width <= 4096:
            return "it takes float16 and bfloat16, and a rotary_dim from 16 to 4096"
        if rotation.axis_masks is not None or rotation.is_by_channel:
            return "it has no M-RoPE, and takes one column of cos and sin for each pair"
        angles = rotation.angles
        planes = (angles.cos, angles.sin) if isinstance(angles, StoredAngles) and angles.is_table else None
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

    def rotate(self, operands: Operands, runs: list[Tensor]) -> list[Tensor]:
        job, rotation, results = operands.job, operands.rotation, []
        if isinstance(positions := rotation.positions, Operand):
            rows = valid_rows(positions.index_view(), rotation.rows).long()
        else:
            rows = torch.arange(positions, positions + job.sequence, device=job.device)
        rows = rows.expand(job.batch, job.sequence).contiguous().flatten()
        for run in runs:  # one at a time, since q's heads must be a multiple of k's
            heads = concatenated([operands.as_read(run)], 2, job.dtype).view(run.shape)
            q, k = heads.view(len(rows), -1), heads.new_empty(len(rows), rotation.width)
            self.vendor.ops._npu_rotary_embedding(rows, q, k, rotation.width, self._table, not pairs_adjacent(rotation))
            results.append(operands.as_written(operands.spoiled(heads)))
        return results


ROTATORS = (InterleaveRope, ApplyRotary, ComplexProduct, MropeOp, RotaryMul, FirstTableOnly)
