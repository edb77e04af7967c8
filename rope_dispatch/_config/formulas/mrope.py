"""From an `mrope_section` to the position axis that each pair reads."""

from typing import Literal, NamedTuple

from ...backends._torch.notices import warn_caller
from ..fields import ConfigFields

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
        return tuple(axis for axis, count in enumerate(sections) for _ in range(count))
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
