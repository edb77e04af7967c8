"""`move_tokens` as PyTorch's compilers see it.

The layers of a pool share their buffers, and an op may be given a buffer to write only once. So the schema has a list
of them, and `places` has each layer's index into it for each of `WRITTEN_FIELDS`, or -1.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._base.options import CacheGroup, Options, TableGroup
from .._ops import MOVE
from .._ops.call import Call, Checked
from .._ops.common import table_of
from .._ops.run import run_without_grad
from ..backends.base import Outputs
from ..backends.job import ComputedAngles
from .copied_caches import MISPLACES_COPIES
from .library import register
from .pool import WRITTEN_FIELDS
from .registered_caches import out_of_pool
from .schemas import SCHEMAS

# In `geometries`: between two layers, and for a layer that has none.
_SEPARATOR, _NO_GEOMETRY = "|", "-"
# The other fields of a cache, in the schema's order: those of each layer in `scales`, and those that all layers share.
_SCALE_FIELDS = "k_scale", "v_scale"
_FORMAT_FIELDS = "layout", "k_min_scale", "v_min_scale", "k_power_of_two", "v_power_of_two"


def run(call: Call, checked: Checked) -> Outputs:
    caches = call.activations[2]
    if MISPLACES_COPIES and any(isinstance(cache.geometry, Tensor) for cache in caches):
        for cache in caches:  # Inductor would copy all but one of the slices that an op writes in a buffer
            _move([cache], call, checked)
    else:
        _move(caches, call, checked)
    return ()


def _move(caches: Sequence[CacheGroup], call: Call, checked: Checked) -> None:
    source, destination = call.activations[:2]
    buffers: list[Tensor] = []
    places = [_place(getattr(cache, name), buffers) for cache in caches for name in WRITTEN_FIELDS]
    scales = [getattr(cache, name) for cache in caches for name in _SCALE_FIELDS]
    geometries = [cache.geometry if isinstance(cache.geometry, str) else _NO_GEOMETRY for cache in caches]
    fingerprints = [cache.geometry.shape[1] if isinstance(cache.geometry, Tensor) else 0 for cache in caches]
    formats = [getattr(caches[0], name) for name in _FORMAT_FIELDS]

    shifts: tuple[Any, ...] = None, None
    table: tuple[Any, ...] = None, None, None, None, None
    hadamard = None
    if (rotation := checked.rotation) is not None:
        hadamard = rotation.hadamard or None
        shifts = (call.positions, None) if isinstance(call.positions, Tensor) else (None, rotation.positions)
        angles, style = rotation.angles, table_of(call.options).style
        if isinstance(angles, ComputedAngles):
            table = None, None, style, angles.turns, angles.rows
        else:
            table = angles.cos, angles.sin, style, None, None
    layers = buffers, places, scales, _SEPARATOR.join(geometries), fingerprints
    _REGISTERED(*layers, *formats, source, destination, *shifts, checked.rotary_offset, *table, call.order, hadamard)


def _place(tensor: Tensor | None, buffers: list[Tensor]) -> int:
    if tensor is None:
        return -1
    for place, buffer in enumerate(buffers):
        if buffer is tensor:
            return place
    buffers.append(tensor)
    return len(buffers) - 1


def _call_of(
    buffers: list[Tensor], places: list[int], scales: list[Any], geometries: str, fingerprints: list[Any], *rest: Any
) -> Call:
    formats, rest = rest[: len(_FORMAT_FIELDS)], (*rest[len(_FORMAT_FIELDS) :], None)  # a default may be dropped
    source, destination, shifts, shift, rotary_offset, cos, sin, style, turns, rows, order, hadamard, *_ = rest
    written, fixed_scales = (None if place < 0 else buffers[place] for place in places), iter(scales)
    caches = []
    for index, geometry in enumerate(geometries.split(_SEPARATOR)):
        fields: dict[str, Any] = dict(zip(_FORMAT_FIELDS, formats, strict=True))
        fields |= {name: next(written) for name in WRITTEN_FIELDS}
        fields |= {name: next(fixed_scales) for name in _SCALE_FIELDS}
        fields["geometry"] = None if geometry == _NO_GEOMETRY else geometry
        caches.append(out_of_pool(CacheGroup(**fields), fingerprints[index]))
    table = None if style is None else TableGroup(cos, sin, style, None, turns, rows, 1.0, hadamard=hadamard)
    activations, options = (source, destination, tuple(caches)), Options(table, None, rotary_offset)
    return Call(MOVE, order, activations, shift if shifts is None else shifts, source, options)


def _kernel(*arguments: Any) -> None:
    run_without_grad(_call_of(*arguments))


def _fake(*arguments: Any) -> None:
    MOVE.validate(_call_of(*arguments))


_REGISTERED = register(SCHEMAS[MOVE.name], _kernel, _fake)
