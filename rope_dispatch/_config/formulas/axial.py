"""Axial RoPE: each axis owns a run of pairs, whose frequencies start again from the highest."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..limits import MAX_AXES, check_width
from .scaling import Unscaled


def check_widths(name: str, widths: Sequence[int]) -> None:
    if len(widths) > MAX_AXES or not any(widths) or any(width % 2 for width in widths):
        raise ValueError(
            f"{name} must give each axis an even count of channels, but gives {list(widths[: MAX_AXES + 1])}; "
            f"the widths must be 1 to {MAX_AXES} even counts, and not all 0"
        )
    check_width(name, sum(widths))


def axial_frequencies(widths: Sequence[int], thetas: Sequence[float]) -> Tensor:
    return torch.cat([Unscaled(width, theta, 1).frequencies for width, theta in zip(widths, thetas, strict=True)])


def axis_of_each_pair(widths: Sequence[int]) -> list[int]:
    return [axis for axis, width in enumerate(widths) for _ in range(width // 2)]


def restarts_on_each_axis(frequencies: Tensor | None, axes: tuple[int, ...] | None) -> bool | None:
    """True for an axial table, where M-RoPE divides one series of frequencies. Otherwise None, as in a `TableGroup`."""
    if frequencies is None or axes is None or frequencies.is_meta:
        return None
    firsts = [float(frequencies[axes.index(axis)]) for axis in set(axes)]
    return (len(firsts) > 1 and len(set(firsts)) == 1) or None
