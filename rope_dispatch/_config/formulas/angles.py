"""From a table's description to what a kernel reads: rows of cos and sin, or turns in fixed point."""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import torch
from torch import Tensor

from ..._base.checks import FLOAT_DTYPES, check_tensor
from ..limits import check_width
from .scaling import Spectrum

_ANGLES_PER_STEP = 2**20  # bounds the float64 scratch memory of a build
_TURN = Fraction("6.283185307179586476925286766559005768394338798750")
_MAX_FREQUENCY = 2.0**60  # its whole turns must fit an int64


class TableSpec(NamedTuple):
    """What the readers of configs and of arguments hand to `RopeTable`."""

    spectrum: Spectrum
    max_positions: int
    style: str
    axes: Sequence[int] | None = None
    axial_count: int = 0  # the axes of an axial table, with those that own no channels
    rotates_end: bool = False
    front_rotating_width: int = 0  # heads of this width rotate their first channels all the same
    refused_heads: tuple[int, str] | None = None  # a width that has no default offset, and the message for it


def cos_and_sin(spectrum: Spectrum, max_positions: int) -> tuple[Tensor, Tensor]:
    """From float64 angles, rounded once: fp32 angles are off by 5e-2 near a million positions."""
    frequencies, amplitude = spectrum.frequencies, spectrum.attention_factor
    cos = torch.empty(max_positions, len(frequencies), dtype=torch.float32, device="cpu")
    sin = torch.empty(cos.shape, dtype=torch.float32, device="cpu")
    step = max(1, _ANGLES_PER_STEP // len(frequencies))
    for start in range(0, max_positions, step):
        stop = min(start + step, max_positions)
        angles = torch.arange(start, stop, dtype=torch.float64, device="cpu")[:, None] * frequencies
        cos[start:stop] = angles.cos().mul_(amplitude)
        sin[start:stop] = angles.sin_().mul_(amplitude)
    return cos, sin


def fixed_point_turns(frequencies: Tensor) -> Tensor:
    """The `turns` of `ComputedAngles` in `backends/job.py`."""
    exact = [round(Fraction(frequency) / _TURN * 2**64) for frequency in frequencies.tolist()]
    parts = [divmod(turns + 2**63, 2**64) for turns in exact]
    rows = [[fraction - 2**63 for _, fraction in parts], [2 * whole for whole, _ in parts]]
    return torch.tensor(rows, dtype=torch.int64, device="cpu")


def checked_frequencies(value: object) -> Tensor:
    """A float64 copy on the CPU."""
    frequencies = check_tensor("frequencies", value, FLOAT_DTYPES)
    if frequencies.ndim != 1 or frequencies.numel() == 0:
        raise ValueError(f"frequencies must be [rotary_dim / 2] and not empty, got {list(frequencies.shape)}")
    check_width("frequencies", 2 * len(frequencies))
    if frequencies.requires_grad:
        raise ValueError("frequencies have no gradient, but require grad; to learn angles, use apply_cos_sin")
    if frequencies.is_meta:
        raise ValueError("frequencies must have values, but are on the meta device")
    with torch.inference_mode(False):
        copy = frequencies.cpu().to(torch.float64, copy=True)
    if not (copy.abs() < _MAX_FREQUENCY).all():
        raise ValueError(f"frequencies must be finite and below 2^60 in size, got {copy.abs().max().item()}")
    return copy
