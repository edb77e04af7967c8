"""Checks the arguments of `RopeTable.build` and `RopeTable.axial`, and works out the table that they describe."""

from collections.abc import Sequence
from typing import Any

from .._base.checks import check_int, wrong_type
from .fields import check_count, check_positive
from .formulas.angles import TableSpec
from .formulas.axes import axial_frequencies, axis_of_each_pair, check_widths, mrope_axes
from .formulas.scaling import Spectrum, Unscaled, scale
from .limits import MAX_AXES, check_even_width, check_limit
from .source import bounded_fields


def built_spec(
    rotary_dim: object, max_positions: object, theta: object, scaling: object, style: str, axes: object
) -> TableSpec:
    width = check_even_width("rotary_dim", check_int("rotary_dim", rotary_dim, minimum=2))
    length = check_count("max_positions", max_positions)
    parameters = bounded_fields("scaling", {} if scaling is None else scaling)
    given_theta = 10000.0 if theta is None else check_positive("theta", theta)
    base = Unscaled(width, parameters.number("rope_theta", given_theta), length)
    if theta is not None and base.theta != given_theta:
        raise ValueError(f"theta is {given_theta}, but {parameters.name('rope_theta')} is {base.theta}; pass only one")
    given_axes, implied_axes = check_axes(axes, width // 2), mrope_axes(parameters, width // 2)
    if given_axes and implied_axes and given_axes != implied_axes:
        raise ValueError(f"axes differs from the axes of {parameters.name('mrope_section')}; pass only one")
    return TableSpec(scale(base, parameters), length, style, given_axes or implied_axes)


def axial_spec(widths: object, max_positions: object, theta: object, style: str) -> TableSpec:
    if isinstance(widths, str) or not isinstance(widths, Sequence):
        raise wrong_type("widths", widths, "a sequence of ints")
    check_limit("widths", len(widths), MAX_AXES, "axes")
    checked = [check_int(f"widths[{axis}]", width, minimum=0) for axis, width in enumerate(widths)]
    check_widths("widths", checked)
    spectrum = Spectrum(axial_frequencies(checked, [check_positive("theta", theta)] * len(checked)))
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
