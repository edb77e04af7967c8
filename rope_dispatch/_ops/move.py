"""`move_tokens`. Its activations are the source, the destination and a tuple of caches, and its positions the shift.

A move to other slots first copies the tokens to scratch memory, so that none is written before all are read.
"""

from __future__ import annotations  # torch 2.9 cannot compile a `|` in the signature of an inner function

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.checks import INDEX_DTYPES, STYLES, check_device, check_int, check_tensor, is_int, wrong_type
from .._base.options import CacheGroup, TableGroup, labelled
from .._compile.pool import unpooled
from .._dispatch.bad_indices import check_after_call, check_shifts_on_host, check_slots_on_host, raise_earlier_faults
from .._paging.sinks import named_tensors, sinks_of
from .._paging.slots import without_repeats
from ..backends import faults
from ..backends.base import Outputs
from ..backends.job import (
    ROWS,
    ComputedAngles,
    GroupScales,
    Job,
    Operand,
    Rotation,
    Segment,
    Sink,
    channels_per_element,
)
from .call import Call, Checked, Op
from .common import check_offset, hadamard_of, rotated_part, table_angles, widest_dtype
from .tokens import SlotGrid, check_index_list

Layer = list[Sink]  # one for each of a cache's tensors
Room = tuple[int, int, int, torch.dtype] | None  # what scratch memory holds for a token: layers, heads and elements


def _validate(call: Call) -> Checked:
    (source, destination, groups), shift, table = call.activations, call.positions, call.options.table
    caches = [unpooled(cache) for cache in groups]
    layers, device = [[sink for sink in sinks_of(cache) if sink is not None] for cache in caches], caches[0].k.device
    count = check_index_list("source", source, "the cache", device).shape[0]
    if destination is not None and check_index_list("destination", destination, "the cache", device).shape[0] != count:
        raise ValueError(f"destination must have source's shape [{count}], got {list(destination.shape)}")
    stored, written = _like_caches(caches, layers)
    indices = {"source": source, "destination": destination, "shift": shift}
    tensors = indices | labelled("table", TableGroup, table) | stored

    offset = call.options.rotary_offset
    if (table is None) != (shift is None) or (table is None and check_int("rotary_offset", offset) != 0):
        raise ValueError("table and shift need each other, and rotary_offset needs both; without them nothing rotates")
    rotation, keys = None, None
    if table is not None:
        rotation = _shift(table, shift, count, device)
        keys = rotated_part(caches[0], rotation)
        offset = check_offset(offset, rotation, {written[keys]: layers[0][keys].operand})
    slot_count, order = layers[0][0].operand.token_count, call.order
    rooms = [] if destination is None else [_room(len(layers), sink) for sink in layers[0]]

    def allocate(source: Tensor, destination: Tensor | None, _: object) -> Outputs:
        """The source without its repeats, which a shift in place would rotate twice; or else the scratch memory."""
        if destination is None:
            return (without_repeats(source, slot_count, order),)
        return tuple(_scratch(source, size) for room in rooms for size in room)

    def jobs(*outputs: Any) -> list[Job]:
        if count == 0 or (rotation is None and destination is None):
            return []
        if destination is None:
            return _jobs(layers, rotation, keys, offset, outputs[0], outputs[0], None)
        return _jobs(layers, rotation, keys, offset, source, destination, outputs)

    grid = SlotGrid("source", source, device)
    return Checked(grid, {}, rotation, offset, tensors, written, allocate, list, {}, jobs=jobs)


def _like_caches(caches: list[CacheGroup], layers: list[Layer]) -> tuple[dict[str, Any], list[str]]:
    """Their tensors by name, and the names of those that a move writes."""
    tensors, written, first_format = {}, [], _format(caches[0], layers[0])
    for index, cache in enumerate(caches):
        if (own_format := _format(cache, layers[index])) != first_format:
            raise ValueError(
                "the caches must be alike in kind, layout, device, shapes, dtypes and dynamic scales, but "
                f"caches[{index}] has {own_format}, and caches[0] {first_format}"
            )
        own, stored = named_tensors(cache)
        tensors.update({f"caches[{index}]{name[len('cache') :]}": tensor for name, tensor in own.items()})
        written += [f"caches[{index}]{name[len('cache') :]}" for name in stored]
    return tensors, written


def _format(cache: CacheGroup, layer: Layer) -> list[Any]:
    facts: list[Any] = [cache.layout or "MLA", cache.k.device]
    for sink in layer:
        facts += [(list(tensor.shape), tensor.dtype) for tensor in sink.written()]
        if sink.group_scales is not None:
            facts += [(sink.group_scales.min_scale, sink.group_scales.power_of_two)]
    return facts


def _shift(table: TableGroup, shift: Any, count: int, device: torch.device) -> Rotation:
    angles = table_angles(table, device)
    if isinstance(angles, ComputedAngles):
        angles = ComputedAngles(angles.turns, angles.rows, 1.0)
    distances: Operand | int
    if isinstance(shift, Tensor):
        check_device("shift", check_tensor("shift", shift, INDEX_DTYPES), "the cache", device)
        if shift.ndim != 1 or shift.shape[0] != count:
            raise ValueError(f"shift must be an int, or have source's shape [{count}], got {list(shift.shape)}")
        distances = Operand(shift, ROWS)
    elif is_int(shift):
        distances = check_int("shift", shift)
    else:
        raise wrong_type("shift", shift, "an int, a tensor or None")
    interleaved = STYLES[table.style][1]  # the keys stay in the order in which they were written
    return Rotation(angles, distances, interleaved, interleaved, False, is_shift=True, hadamard=hadamard_of(table))


def _check_indices(call: Call, checked: Checked) -> bool:
    (source, destination, caches), device = call.activations, checked.grid.leader.device
    slot_count, is_on_host = sinks_of(unpooled(caches[0]))[0].operand.token_count, faults.checked_on_host(device)
    if checked.rotation is not None and (is_on_host or not isinstance(call.positions, Tensor)):
        check_shifts_on_host(call.positions, checked.rotation.rows)
    if is_on_host:
        check_slots_on_host("source", source, slot_count)
        if destination is not None:
            check_slots_on_host("destination", destination, slot_count)
    elif checked.rotation is None and destination is None:  # no kernel will meet the slots
        raise_earlier_faults(device)
        faults.record(faults.Fault.SLOT, source.long() >= slot_count)
        check_after_call(device)
    return True


def _jobs(
    all_layers: list[Layer],
    rotation: Rotation | None,
    keys: int | None,
    rotary_offset: int,
    source: Tensor,
    destination: Tensor,
    scratch: Sequence[Any] | None,
) -> list[Job]:
    """`keys` is the place in a layer of the tensor that rotates. Without scratch memory, only that one is written."""
    slots, jobs = (Operand(destination, ROWS), Operand(source, ROWS)), []
    for layers in _by_strides(all_layers):
        copies, stores = [], []
        for place in [keys or 0] if scratch is None else range(len(layers[0])):
            cache, offset = layers[0][place], rotary_offset if place == keys else None
            tensors = tuple(_layer_tensors(layer[place]) for layer in layers)
            size = cache.operand.size(2), cache.operand.width
            held = cache if scratch is None else _held_in(cache, len(layers), *scratch[2 * place : 2 * place + 2])
            copies += [] if held is cache else [Segment(*size, cache.as_source(), (held,), layers=tensors)]
            stores += [Segment(*size, held.as_source(), (cache,), offset, layers=tensors)]
        dtype = widest_dtype([store.sinks[0].operand.tensor.dtype for store in stores])
        grid = source.device, dtype, len(layers), len(source)
        jobs += [Job(*grid, tuple(copies), None, *slots)] if copies else []
        jobs += [Job(*grid, tuple(stores), rotation, *slots)]
    return jobs


def _by_strides(layers: list[Layer]) -> list[list[Layer]]:
    """One job serves the layers whose tensors differ only in their addresses, as nearly always all do."""
    groups = defaultdict(list)
    for layer in layers:
        tensors = (tensor for sink in layer for tensor in _layer_tensors(sink))
        groups[tuple(None if tensor is None else (tensor.shape, tensor.stride()) for tensor in tensors)].append(layer)
    return list(groups.values())


def _layer_tensors(cache: Sink) -> tuple[Tensor, Tensor | None, Tensor | None]:
    return cache.operand.tensor, cache.scale, None if cache.group_scales is None else cache.group_scales.operand.tensor


def _room(layers: int, cache: Sink) -> tuple[Room, Room]:
    """For the codes of one of each layer's tensors, and for their dynamic scales."""

    def room_for(operand: Operand) -> Room:
        dtype = operand.tensor.dtype
        return layers, operand.size(2), operand.width // channels_per_element(dtype), dtype

    return room_for(cache.operand), None if cache.group_scales is None else room_for(cache.group_scales.operand)


def _scratch(slots: Tensor, room: Room) -> Tensor | None:
    """The tokens come first, so that no stride follows their count."""
    if room is None:
        return None
    layers, heads, elements, dtype = room
    return slots.new_empty(len(slots), layers, heads, elements * dtype.itemsize, dtype=torch.uint8).view(dtype)


def _held_in(cache: Sink, layers: int, codes: Tensor, scales: Tensor) -> Sink:
    """Scratch memory in the cache's own format."""

    def operand(scratch: Tensor) -> Operand:
        return Operand(scratch if layers == scratch.shape[1] else scratch[:, :layers], (1, 0, 2))

    groups = cache.group_scales
    groups = groups and GroupScales(operand(scales), groups.min_scale, groups.power_of_two)
    return Sink(operand(codes), False, cache.scale, groups)


MOVE = Op("move_tokens", ("source", "destination", "caches"), _validate, check_values=_check_indices, is_inference=True)
