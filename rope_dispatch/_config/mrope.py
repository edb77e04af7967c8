"""From an `mrope_section` to the position axis that each pair reads."""

from typing import Literal, NamedTuple

from .._base.checks import check_int
from ..backends._support.notices import warn_caller
from .fields import ConfigFields

_TIME, _HEIGHT, _WIDTH = range(3)
_KEY = "mrope_section"


class Mrope(NamedTuple):
    """How a model deals its pairs out to the axes, and its sections when the config gives none."""

    form: Literal["chunked", "interleaved", "alternating"]
    sections: tuple[int, int, int]


def mrope_axes(scaling: ConfigFields, pairs: int, model: Mrope | None = None) -> tuple[int, ...] | None:
    if "xdrope_section" in scaling:
        raise ValueError(
            f"{scaling.name('xdrope_section')} is not supported: it gives the two channels of a pair different angles"
        )
    form = _choose_form(scaling, model)
    if form is None:
        return None
    sections = list(model.sections) if model and _KEY not in scaling else _read_sections(scaling)
    name = scaling.name(_KEY) if _KEY in scaling else f"the model's default for {scaling.name(_KEY)}"
    misfit = f"{name} must add up to the {pairs} rotated pairs, got {sections}"

    if form == "interleaved":
        if _KEY in scaling and sum(sections) != pairs:  # well defined all the same, and transformers runs it
            warn_caller(f"{misfit}; the time axis takes up the difference")
        return tuple(pair % 3 if pair < 3 * sections[pair % 3] else _TIME for pair in range(pairs))
    if sum(sections) != pairs:
        raise ValueError(misfit)
    if form == "chunked":
        return tuple(axis for axis, count in enumerate(sections) for _ in range(count))
    height, width, time = sections
    if height != width:
        raise ValueError(f"{name} must start with equal sections for height and width, got {sections}")
    return (_HEIGHT, _WIDTH) * height + (_TIME,) * time


def _choose_form(scaling: ConfigFields, model: Mrope | None) -> str | None:
    flag = next((key for key in ("mrope_interleaved", "interleaved") if key in scaling), None)  # Qwen3-Omni has both
    interleaved = flag is not None and scaling.flag(flag, False)
    if model is not None:
        if flag and interleaved != (model.form == "interleaved"):
            warn_caller(f"{scaling.name(flag)} is ignored: this model type's M-RoPE is always {model.form}")
        return model.form
    if _KEY in scaling or "mrope" in (scaling.get("rope_type"), scaling.get("type")):
        return "interleaved" if interleaved else "chunked"
    if flag and interleaved:
        warn_caller(f"{scaling.name(flag)} is ignored without {scaling.name(_KEY)}")
    return None


def _read_sections(scaling: ConfigFields) -> list[int]:
    sections = [check_int(name, value, minimum=0) for name, value in scaling.items(_KEY)]
    if len(sections) != 3:
        raise ValueError(f"{scaling.name(_KEY)} must have 3 entries, one for each position axis, got {sections}")
    return sections
