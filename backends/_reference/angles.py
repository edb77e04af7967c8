"""The rotation itself."""

import torch
from torch import Tensor

from ..job import Rotation, arithmetic_dtype


class Angles:
    """Each token's cos and sin, [batch, sequence, 1, pairs], in the arithmetic dtype."""

    def __init__(self, rotation: Rotation, cos: Tensor, sin: Tensor, bad: Tensor | None, dtype: torch.dtype) -> None:
        self.rotation, self.bad = rotation, bad
        dtype = arithmetic_dtype(dtype)
        cos, sin = cos.to(dtype), sin.to(dtype)
        if bad is not None:
            sin = sin.masked_fill(bad.unsqueeze(-1), torch.nan)
        self.cos = cos.unsqueeze(2)
        self.sin = (-sin if rotation.negates_sin else sin).unsqueeze(2)

    def rotate_each(self, runs: list[Tensor]) -> list[Tensor]:
        return [self.rotate(channels) for channels in runs]

    def rotate(self, channels: Tensor) -> Tensor:
        """The rotated channels, not yet rounded."""
        cos, sin = self.cos, self.sin
        x, y = split_pairs(channels.to(cos.dtype), self.rotation.reads_interleaved)
        rotated = x * cos - y * sin, x * sin + y * cos
        return torch.stack(rotated, dim=-1 if self.rotation.writes_interleaved else -2).reshape(channels.shape)


def split_pairs(channels: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    return (channels[..., 0::2], channels[..., 1::2]) if interleaved else channels.chunk(2, dim=-1)
