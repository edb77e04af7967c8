"""The position axis that each pair reads.

M-RoPE divides one series of frequencies among the axes. In axial RoPE, each axis's start again from the highest.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ...backends._torch.notices import warn_caller
from ..fields import ConfigFields
from ..limits import MAX_AXES, check_width
from .scaling import Unscaled

_TIME, _HEIGHT, _WIDTH = range(3)
_KEY = "mrope_section"


class Mrope(NamedTuple):
    """How a model deals its pairs out to the axes, and its sections when the config gives none."""

    form: Literal["chunked", "interleaved", "alternating"]
    sections: tuple[int, int, int]


def mrope_axes(scaling: ConfigFields, pairs: int, model: Mrope | None = None) -> tuple[int, ...] | None:
    if scaling.is_on("xdrope_section"):
        raise ValueError(
            f"{scaling.name('xdrope_section')} is not supported: it gives the two channels of a pair different angles"
        )
    form = _choose_form(scaling, model)
    if form is None:
        return None
    sections = list(model.sections) if model and _KEY not in scaling else read_sections(scaling, _KEY)
    name = scaling.name(_KEY) if _KEY in scaling else f"the model's default for {scaling.name(_KEY)}"
    misfit = f"{name} must add up to the {pairs} rotated pairs, got {sections}"

    if form == "interleaved":
        if _KEY in scaling and sum(sections) != pairs:  # well defined all the same, and transformers runs it
            warn_caller(f"{misfit}; the time axis takes up the difference")
        return interleaved_axes(sections, pairs)
    if sum(sections) != pairs:
        raise ValueError(misfit)
    if form == "chunked":
        return axis_of_each_pair([2 * count for count in sections])
    height, width, time = sections
    if height != width:
        raise ValueError(f"{name} must start with equal sections for height and width, got {sections}")
    return (_HEIGHT, _WIDTH) * height + (_TIME,) * time


def _choose_form(scaling: ConfigFields, model: Mrope | None) -> str | None:
    flag = scaling.first_key("mrope_interleaved", "interleaved")  # Qwen3-Omni has both
    interleaved = flag is not None and scaling.flag(flag, False)
    if model is not None:
        if flag and interleaved and model.form == "chunked":
            raise ValueError(
                f"{scaling.name(flag)} is true, but this model type gives each axis one run of pairs; "
                "remove the key, or pass the parameters to RopeTable.build if the model's own code interleaves"
            )
        return model.form
    if scaling.is_on(_KEY) or "mrope" in (scaling.get("rope_type"), scaling.get("type")):
        return "interleaved" if interleaved else "chunked"
    if flag and interleaved:
        raise ValueError(f"{scaling.name(flag)} needs {scaling.name(_KEY)}; add the sections, or remove the key")
    return None


def interleaved_axes(sections: list[int], pairs: int) -> tuple[int, ...]:
    return tuple(pair % 3 if pair < 3 * sections[pair % 3] else _TIME for pair in range(pairs))


def read_sections(config: ConfigFields, key: str) -> list[int]:
    if len(sections := config.counts(key)) != 3:
        raise ValueError(f"{config.name(key)} must have 3 entries, one for each position axis, got {len(sections)}")
    return sections


def check_widths(name: str, widths: Sequence[int]) -> None:
    if len(widths) > MAX_AXES or not any(widths) or any(width % 2 for width in widths):
        raise ValueError(
            f"{name} must give each axis an even count of channels, but gives {list(widths[: MAX_AXES + 1])}; "
            f"the widths must be 1 to {MAX_AXES} even counts, and not all 0"
        )
    check_width(name, sum(widths))


def axial_frequencies(widths: Sequence[int], thetas: Sequence[float]) -> Tensor:
    return torch.cat([Unscaled(width, theta, 1).frequencies for width, theta in zip(widths, thetas, strict=True)])


def axis_of_each_pair(widths: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis for axis, width in enumerate(widths) for _ in range(width // 2))


def restarts_on_each_axis(frequencies: Tensor | None, axes: tuple[int, ...] | None) -> bool | None:
    """True for an axial table. Otherwise None, as in a `TableGroup`."""
    if frequencies is None or axes is None or frequencies.is_meta:
        return None
    firsts = [float(frequencies[axes.index(axis)]) for axis in set(axes)]
    return (len(firsts) > 1 and len(set(firsts)) == 1) or None
