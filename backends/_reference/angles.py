"""The rotation itself, and the angles of a table without rows."""

import math

import torch
from torch import Tensor

from .._torch.internals import in_onnx_export
from ..job import ComputedAngles, Rotation, arithmetic_dtype


class TokenAngles:
    """Each token's cos and sin, [batch or 1, sequence, heads or 1, columns]."""

    def __init__(self, rotation: Rotation, cos: Tensor, sin: Tensor, bad: Tensor | None, dtype: torch.dtype) -> None:
        self.rotation, self.bad = rotation, bad
        self._dtype = arithmetic_dtype(dtype)
        # One conversion after the stack is enough, but the CPU's autocast refuses to stack the other 16-bit dtype.
        self.cos, self.sin = (cos.to(self._dtype), sin.to(self._dtype)) if cos.is_cpu else (cos, sin)
        self._columns: dict[bool, tuple[Tensor, ...]] = {}

    def rotate_each(self, runs: list[Tensor], transposed: bool) -> list[Tensor]:
        return [self._rotate(channels, transposed) for channels in runs]

    def _rotate(self, channels: Tensor, transposed: bool) -> Tensor:
        """The rotated channels, not yet rounded. Two ops find both results of every pair."""
        if transposed not in self._columns:
            self._columns[transposed] = self._matrix_columns(transposed)
        of_x, of_y = self._columns[transposed]
        reads, writes = self.rotation.reads_interleaved, self.rotation.writes_interleaved
        if transposed:
            reads, writes = writes, reads
        x, y = split_pairs(channels.unsqueeze(3), reads)
        rotated = torch.addcmul(x * of_x, y, of_y)
        return (rotated.transpose(3, 4) if writes else rotated).reshape(channels.shape)

    def _matrix_columns(self, transposed: bool) -> tuple[Tensor, ...]:
        """What a pair's x adds to its two results, and what its y does: [..., 2, pairs]. A bad token's are NaN."""
        sin, minus_sin = self.sin, -self.sin
        if self.rotation.negates_sin != transposed:
            sin, minus_sin = minus_sin, sin
        (x_cos, y_cos), (_, y_sin) = for_both_channels(self.rotation, self.cos, sin, transposed)
        _, (x_sin, _) = for_both_channels(self.rotation, self.cos, minus_sin, transposed)
        entries = torch.stack([x_cos, y_sin, x_sin, y_cos], dim=3).to(self._dtype)
        if self.bad is not None:
            entries.masked_fill_(self.bad.view(*self.bad.shape, 1, 1, 1), torch.nan)
        return entries.chunk(2, dim=3)


def for_both_channels(
    rotation: Rotation, cos: Tensor, sin: Tensor, transposed: bool = False
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """The cos of a pair's first result and of its second, and then the same for sin."""
    if not rotation.is_by_channel:
        return (cos, cos), (sin, sin)
    interleaved = rotation.reads_interleaved if rotation.negates_sin else rotation.writes_interleaved
    sines = split_pairs(sin, interleaved)
    return split_pairs(cos, interleaved), sines[::-1] if rotation.negates_sin != transposed else sines


def split_pairs(channels: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    return (channels[..., 0::2], channels[..., 1::2]) if interleaved else channels.chunk(2, dim=-1)


def computed_cos_and_sin(angles: ComputedAngles, positions: Tensor) -> tuple[Tensor, Tensor]:
    """From finite positions, [..., pairs or 1]. The int64 products overflow, and so lose whole turns."""
    dtype = torch.float64 if positions.device.type in ("cpu", "cuda") else torch.float32  # others lack float64
    fraction, twice_whole = angles.turns[0], angles.turns[1]
    if positions.is_floating_point():
        whole = positions.round()
        rest = positions - whole
        fixed = whole.clamp(-(2.0**62), 2.0**62).long() * fraction + (rest * 2.0**63).long() * twice_whole
        turns = fixed.to(dtype) + rest.to(dtype) * fraction.to(dtype)
    else:
        turns = (positions.long() * fraction).to(dtype)
    radians = turns * (2 * math.pi / 2.0**64)
    # Older ONNX Runtimes, such as the last for Python 3.10, have Sin in float64 but not Cos.
    cos = (radians + math.pi / 2).sin() if in_onnx_export() else radians.cos()
    return cos * angles.amplitude, radians.sin() * angles.amplitude
