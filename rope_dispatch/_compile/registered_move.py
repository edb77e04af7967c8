"""`move_tokens` as PyTorch's compilers see it.

The layers of a pool share their buffers, and an op may be given a buffer to write only once. So the schema has a list
of them, and `places` has each layer's index into it for each of `WRITTEN_FIELDS`, or -1.
"""

from typing import Any

import torch
from torch import Tensor

from .._base.options import CacheGroup, TableGroup
from .._ops import move
from ..backends.job import ComputedAngles
from .library import register
from .pool import WRITTEN_FIELDS
from .registered_caches import out_of_pool

_SCHEMA = (
    "move_tokens(Tensor(a!)[] buffers, int[] places, Tensor?[] scales, str geometries, SymInt[] fingerprints, "
    "str? layout, float? k_min_scale, float? v_min_scale, bool? k_power_of_two, bool? v_power_of_two, "
    "Tensor source, Tensor? destination, Tensor? shifts, SymInt? shift, int rotary_offset, "
    "Tensor? cos, Tensor? sin, str? style, Tensor? turns, int? max_positions, str? backend) -> ()"
)
# In `geometries`: between two layers, and for a layer that has none.
_SEPARATOR, _NO_GEOMETRY = "|", "-"
# The other fields of a cache, in the schema's order: those of each layer in `scales`, and those that all layers share.
_SCALE_FIELDS = "k_scale", "v_scale"
_FORMAT_FIELDS = "layout", "k_min_scale", "v_min_scale", "k_power_of_two", "v_power_of_two"


def run(call: move.Move, checked: move.CheckedMove) -> None:
    buffers: list[Tensor] = []
    places = [_place(getattr(cache, name), buffers) for cache in call.caches for name in WRITTEN_FIELDS]
    scales = [getattr(cache, name) for cache in call.caches for name in _SCALE_FIELDS]
    geometries = _SEPARATOR.join([it.geometry if isinstance(it.geometry, str) else _NO_GEOMETRY for it in call.caches])
    fingerprints = [it.geometry.shape[1] if isinstance(it.geometry, Tensor) else 0 for it in call.caches]
    formats = [getattr(call.caches[0], name) for name in _FORMAT_FIELDS]

    shifts: tuple[Any, ...] = None, None
    table: tuple[Any, ...] = None, None, None, None, None
    if (rotation := checked.rotation) is not None and call.table is not None:
        shifts, angles = (
            (call.shift, None) if isinstance(call.shift, Tensor) else (None, rotation.positions),
            rotation.angles,
        )
        if isinstance(angles, ComputedAngles):
            table = None, None, call.table.style, angles.turns, angles.rows
        else:
            table = angles.cos, angles.sin, call.table.style, None, None
    indices = call.source, call.destination, *shifts, checked.rotary_offset
    _REGISTERED(buffers, places, scales, geometries, fingerprints, *formats, *indices, *table, call.order)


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
) -> move.Move:
    *formats, source, destination, shifts, shift, rotary_offset, cos, sin, style, turns, rows, order = rest
    written, fixed_scales = (None if place < 0 else buffers[place] for place in places), iter(scales)
    caches = []
    for index, geometry in enumerate(geometries.split(_SEPARATOR)):
        fields: dict[str, Any] = dict(zip(_FORMAT_FIELDS, formats, strict=True))
        fields |= {name: next(written) for name in WRITTEN_FIELDS}
        fields |= {name: next(fixed_scales) for name in _SCALE_FIELDS}
        fields["geometry"] = None if geometry == _NO_GEOMETRY else geometry
        caches.append(out_of_pool(CacheGroup(**fields), fingerprints[index]))
    table = (
        None if style is None else TableGroup(cos, sin, style, turns=turns, max_positions=rows, attention_factor=1.0)
    )
    return move.Move(order, caches, source, destination, table, shift if shifts is None else shifts, rotary_offset)


def _kernel(*arguments: Any) -> None:
    with torch.no_grad():
        call = _call_of(*arguments)
        move.run(call, move.validate(call))


def _fake(*arguments: Any) -> None:
    move.validate(_call_of(*arguments))


_REGISTERED = register(_SCHEMA, _kernel, _fake)
