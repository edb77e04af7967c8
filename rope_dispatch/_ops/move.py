"""`move_tokens`. It takes many caches and may need two jobs, so it has no descriptor.

A move to other slots first copies the tokens to scratch memory, so that none is written before all are read.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.access import check_access
from .._base.checks import INDEX_DTYPES, STYLES, check_device, check_int, check_tensor, is_int, wrong_type
from .._base.options import CacheGroup, TableGroup, labelled
from .._compile.pool import unpooled
from .._dispatch import check_order, choose, resolve
from .._dispatch.bad_indices import check_after_call, check_shifts_on_host, check_slots_on_host, raise_earlier_faults
from .._dispatch.registry import load_backend
from .._paging.sinks import named_tensors, sinks_of
from ..backends import faults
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
from .common import check_offset, rotated_part, table_angles, widest_dtype
from .run import DryRun
from .tokens import check_index_list

Layer = list[Sink]  # one for each of a cache's tensors


class Move(NamedTuple):
    """The public call's arguments, before validation."""

    order: Any
    caches: Sequence[CacheGroup]
    source: Any
    destination: Any
    table: TableGroup | None
    shift: Any
    rotary_offset: Any


class CheckedMove(NamedTuple):
    layers: list[Layer]
    rotation: Rotation | None
    keys: int | None  # the place in a layer of the tensor that rotates
    rotary_offset: int
    tensors: dict[str, Tensor]
    written: list[str]


def validate(move: Move) -> CheckedMove:
    caches = [unpooled(cache) for cache in move.caches]
    layers, device = [[it for it in sinks_of(cache) if it is not None] for cache in caches], caches[0].k.device
    count, destination = check_index_list("source", move.source, "the cache", device).shape[0], move.destination
    if destination is not None and check_index_list("destination", destination, "the cache", device).shape[0] != count:
        raise ValueError(f"destination must have source's shape [{count}], got {list(destination.shape)}")

    tensors = {"source": move.source, "destination": move.destination, "shift": move.shift}
    tensors, written = tensors | labelled("table", TableGroup, move.table), []
    first_format = _format(caches[0], layers[0])
    for index, cache in enumerate(caches):
        if (own_format := _format(cache, layers[index])) != first_format:
            raise ValueError(
                "the caches must be alike in kind, layout, device, shapes, dtypes and dynamic scales, but "
                f"caches[{index}] has {own_format}, and caches[0] {first_format}"
            )
        own, stored = named_tensors(cache)
        tensors.update({f"caches[{index}]{name[len('cache') :]}": tensor for name, tensor in own.items()})
        written += [f"caches[{index}]{name[len('cache') :]}" for name in stored]
    tensors = {name: value for name, value in tensors.items() if isinstance(value, Tensor)}

    if (move.table is None) != (move.shift is None) or (
        move.table is None and check_int("rotary_offset", move.rotary_offset) != 0
    ):
        raise ValueError("table and shift need each other, and rotary_offset needs both; without them nothing rotates")
    if move.table is None:
        return CheckedMove(layers, None, None, 0, tensors, written)
    rotation, keys = _shift(move.table, move.shift, count, device), rotated_part(caches[0])
    offset = check_offset(move.rotary_offset, rotation, {written[keys]: layers[0][keys].operand})
    return CheckedMove(layers, rotation, keys, offset, tensors, written)


def _format(cache: CacheGroup, layer: Layer) -> list[Any]:
    facts: list[Any] = [cache.layout or "MLA", cache.k.device]
    for sink in layer:
        facts += [(list(it.shape), it.dtype) for it in sink.written()]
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
    return Rotation(angles, distances, interleaved, interleaved, False, is_shift=True)


def run(move: Move, checked: CheckedMove) -> Any:
    check_access(checked.tensors, checked.written)
    device, slot_count = move.source.device, checked.layers[0][0].operand.token_count
    _check_indices(move, checked.rotation, slot_count)
    jobs = _jobs(move, checked)
    if isinstance(move.order, DryRun):
        return resolve(move.order.order, device, jobs[-1] if jobs else None)
    check_order(move.order)
    # All are chosen first, so that a refusal leaves every layer as it was.
    backends = [load_backend(choose(move.order, device, job)) for job in jobs]
    if not faults.checked_on_host(device):
        raise_earlier_faults(device)
        if not jobs:  # none will meet the slots
            faults.record(faults.Fault.SLOT, move.source.long() >= slot_count)
    for backend, job in zip(backends, jobs, strict=True):
        backend.run(job)
    if not faults.checked_on_host(device):
        check_after_call(device)
    return None


def _check_indices(move: Move, rotation: Rotation | None, slot_count: int) -> None:
    is_on_host = faults.checked_on_host(move.source.device)
    if rotation is not None and (is_on_host or not isinstance(move.shift, Tensor)):
        check_shifts_on_host(move.shift, rotation.rows)
    for name, slots in (("source", move.source), ("destination", move.destination)):
        if is_on_host and slots is not None:
            check_slots_on_host(name, slots, slot_count)


def _jobs(move: Move, checked: CheckedMove) -> list[Job]:
    rotation, count, device = checked.rotation, len(move.source), move.source.device
    if count == 0 or (rotation is None and move.destination is None):
        return []
    source = move.source
    if move.destination is None:
        source = _without_repeats(source, checked.layers[0][0].operand.token_count)
    slots = Operand(source if move.destination is None else move.destination, ROWS), Operand(source, ROWS)

    jobs = []
    for layers in _by_strides(checked.layers):
        places = range(len(layers[0])) if move.destination is not None else [checked.keys or 0]
        copies, stores = [], []
        for place in places:
            cache, offset = layers[0][place], checked.rotary_offset if place == checked.keys else None
            tensors = tuple(_layer_tensors(layer[place]) for layer in layers)
            size = cache.operand.size(2), cache.operand.width
            held = cache if move.destination is None else _scratch(cache, len(layers), count)
            copies += [] if held is cache else [Segment(*size, cache.as_source(), (held,), layers=tensors)]
            stores += [Segment(*size, held.as_source(), (cache,), offset, layers=tensors)]
        grid = device, widest_dtype([it.sinks[0].operand.tensor.dtype for it in stores]), len(layers), count
        jobs += [Job(*grid, tuple(copies), None, *slots)] if copies else []
        jobs += [Job(*grid, tuple(stores), rotation, *slots)]
    return jobs


def _by_strides(layers: list[Layer]) -> list[list[Layer]]:
    """One job serves the layers whose tensors differ only in their addresses, as nearly always all do."""
    groups = defaultdict(list)
    for layer in layers:
        tensors = (tensor for sink in layer for tensor in _layer_tensors(sink))
        groups[tuple(None if it is None else (it.shape, it.stride()) for it in tensors)].append(layer)
    return list(groups.values())


def _layer_tensors(cache: Sink) -> tuple[Tensor, Tensor | None, Tensor | None]:
    return cache.operand.tensor, cache.scale, None if cache.group_scales is None else cache.group_scales.operand.tensor


def _scratch(cache: Sink, layers: int, count: int) -> Sink:
    """Room for the tokens of each layer, in the cache's own format."""

    def room_for(operand: Operand) -> Operand:
        dtype = operand.tensor.dtype
        shape = layers, count, operand.size(2), operand.width // channels_per_element(dtype) * dtype.itemsize
        return Operand(operand.tensor.new_empty(shape, dtype=torch.uint8).view(dtype), (0, 1, 2))

    groups = cache.group_scales
    groups = groups and GroupScales(room_for(groups.operand), groups.min_scale, groups.power_of_two)
    return Sink(room_for(cache.operand), False, cache.scale, groups)


def _without_repeats(slots: Tensor, slot_count: int) -> Tensor:
    """All but one of a slot's entries become -1. Otherwise a shift in place could rotate its keys twice."""
    places = slots.clamp(-1, min(slot_count, torch.iinfo(slots.dtype).max))
    entries = torch.arange(len(slots), device=slots.device)
    owners = entries.new_empty(slot_count + 2)  # only the entries just written are read
    owners[places] = entries
    return places.masked_fill_(owners[places] != entries, -1)
