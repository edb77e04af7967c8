"""What the readers of configs and of arguments hand to `RopeTable`."""

from collections.abc import Sequence
from typing import NamedTuple

from .formulas.scaling import Spectrum


class TableSpec(NamedTuple):
    spectrum: Spectrum
    max_positions: int
    style: str
    axes: Sequence[int] | None = None
    axial_count: int = 0  # the axes of an axial table, with those that own no channels
    rotates_end: bool = False
    front_rotating_width: int = 0  # heads of this width rotate their first channels all the same
    refused_heads: tuple[int, str] | None = None  # a width that has no default offset, and the message for it
