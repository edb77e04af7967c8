"""Checks the arguments of `RopeTable.build` and `RopeTable.axial`, and works out the table that they describe."""

from collections.abc import Sequence
from typing import Any

from .._base.checks import check_int, wrong_type
from .fields import ConfigFields, check_count, check_number
from .formulas.axial import axial_frequencies, axis_of_each_pair, check_widths
from .formulas.mrope import mrope_axes
from .formulas.scaling import Spectrum, Unscaled, scale
from .limits import MAX_AXES, check_limit, check_width
from .source import bounded_fields
from .spec import TableSpec


def built_spec(
    rotary_dim: object, max_positions: object, theta: object, scaling: object, style: str, axes: object
) -> TableSpec:
    width = check_width("rotary_dim", check_int("rotary_dim", rotary_dim, minimum=2))
    length = check_count("max_positions", max_positions)
    if width % 2:
        raise ValueError(f"rotary_dim must be even, got {width}")
    parameters = bounded_fields("scaling", {} if scaling is None else scaling)
    base = Unscaled(width, _choose_theta(theta, parameters), length)
    chosen_axes = _choose_axes(axes, parameters, width // 2)
    return TableSpec(scale(base, parameters), length, style, chosen_axes)


def axial_spec(widths: object, max_positions: object, theta: object, style: str) -> TableSpec:
    if isinstance(widths, str) or not isinstance(widths, Sequence):
        raise wrong_type("widths", widths, "a sequence of ints")
    check_limit("widths", len(widths), MAX_AXES, "axes")
    checked = [check_int(f"widths[{axis}]", width, minimum=0) for axis, width in enumerate(widths)]
    check_widths("widths", checked)
    spectrum = Spectrum(axial_frequencies(checked, [check_number("theta", theta)] * len(checked)))
    length = check_count("max_positions", max_positions)
    return TableSpec(spectrum, length, style, axis_of_each_pair(checked), len(checked))


def check_axes(axes: Any, pairs: int) -> tuple[int, ...] | None:
    if axes is None:
        return None
    is_array = getattr(axes, "ndim", 0) == 1
    if isinstance(axes, str) or not (is_array or isinstance(axes, Sequence)):
        raise wrong_type("axes", axes, "a sequence of ints or None")
    if len(axes) != pairs:
        raise ValueError(
            f"axes must name the position axis of each of the {pairs} pairs, got {len(axes)} entries "
            "(for sections such as (16, 24, 24), pass [0] * 16 + [1] * 24 + [2] * 24)"
        )
    values = axes.tolist() if is_array else axes
    checked = tuple(check_int(f"axes[{pair}]", axis, minimum=0) for pair, axis in enumerate(values))
    if max(checked) >= MAX_AXES:
        raise ValueError(f"axes must be below {MAX_AXES}, got {max(checked)}")
    return checked


def _choose_theta(theta: object, scaling: ConfigFields) -> float:
    given = 10000.0 if theta is None else check_number("theta", theta)
    chosen = scaling.number("rope_theta", given)
    if theta is not None and chosen != given:
        raise ValueError(f"theta is {given}, but {scaling.name('rope_theta')} is {chosen}; pass only one")
    return chosen


def _choose_axes(axes: object, scaling: ConfigFields, pairs: int) -> tuple[int, ...] | None:
    given, implied = check_axes(axes, pairs), mrope_axes(scaling, pairs)
    if given and implied and given != implied:
        raise ValueError(f"axes differs from the axes of {scaling.name('mrope_section')}; pass only one")
    return given or implied
