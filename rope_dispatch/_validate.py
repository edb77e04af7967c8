"""Checks each op's arguments, and says what job they make.

These functions may look at anything about a tensor but its values and its address, and at no other
state: a backend may skip them for a call that matches an earlier one, and torch.compile traces them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._cache import cache_operands
from ._checks import check_alike, check_choice, check_device, check_flag, check_int, is_int, wrong_type
from ._pool import cache_views
from ._table import STYLES, check_table
from ._tokens import TokenGrid
from .backends.base import Call, Outputs
from .backends.job import Operand, Rotation, Segment

# As a call's positions: cos and sin are each token's own. It tells csrc/signature.h that they grow with the tokens.
PER_TOKEN = ...


class Settings(NamedTuple):
    """Names for `Call.settings`, which the ops build as a plain tuple to save time."""

    cos: Any
    sin: Any
    style: Any
    layout: Any
    offset: Any = 0
    inverse: Any = False
    inplace: Any = False
    cache_k: Any = None
    cache_v: Any = None
    cache_layout: Any = None
    cache_geometry: Any = None


class Checked(NamedTuple):
    grid: TokenGrid
    operands: dict[str, Operand]  # the activations, by name
    rotation: Rotation | None
    offset: int
    others: dict[str, Any]  # the remaining tensors, by name
    written: list[str]
    allocate: Callable[..., Outputs]  # makes the outputs from a call's activations; holds no tensor
    segments: Callable[..., list[Segment]]  # from the outputs
    slots: Operand | None = None

    def tensors(self) -> dict[str, Tensor]:
        named = self.others | {name: operand.tensor for name, operand in self.operands.items()}
        return {name: value for name, value in named.items() if isinstance(value, Tensor)}


def rotary_embedding(call: Call) -> Checked:
    confirmed = isinstance(call.positions, Tensor)
    grid = TokenGrid("q", call.activations[0], call.settings[3], confirmed)
    return _rotating_q_and_k(call, grid, _table_rotation)


def apply_cos_sin(call: Call) -> Checked:
    grid = TokenGrid("q", call.activations[0], call.settings[3], confirmed=None)
    return _rotating_q_and_k(call, grid, _per_token_rotation)


def _rotating_q_and_k(call: Call, grid: TokenGrid, find_rotation: Callable[..., Rotation]) -> Checked:
    (q, k), settings = call.activations, Settings(*call.settings)
    rotated = {"q": grid.heads("q", q)}
    if k is not None:
        rotated["k"] = grid.heads("k", k)
    rotation = find_rotation(grid, settings, call.positions)
    offset = _check_offset(settings.offset, rotation, rotated)
    inplace = check_flag("inplace", settings.inplace)

    def allocate(q: Tensor, k: Tensor | None) -> Outputs:
        return (q, k) if inplace else (torch.empty_like(q), None if k is None else torch.empty_like(k))

    def segments(*outputs: Tensor) -> list[Segment]:
        return [_rotating(source, out, offset) for source, out in zip(rotated.values(), outputs, strict=False)]

    written = list(rotated) if inplace else []
    return Checked(grid, rotated, rotation, offset, _angle_tensors(call), written, allocate, segments)


def append_kv(call: Call) -> Checked:
    (k, v, q), settings = call.activations, Settings(*call.settings)
    grid = TokenGrid("k", k, settings.layout, confirmed=True)
    keys, values = grid.heads("k", k), grid.heads("v", v)
    rotated = {"k": keys} if q is None else {"q": grid.heads("q", q), "k": keys}
    slots = grid.slots(call.slots)
    cache_k, cache_v = cache_views(settings.cache_k, settings.cache_v, settings.cache_geometry)
    key_cache, value_cache = cache_operands(cache_k, cache_v, settings.cache_layout)
    _check_fits_cache("k", keys, key_cache)
    _check_fits_cache("v", values, value_cache)

    rotation, offset = None, 0
    if settings.cos is not None:
        if not isinstance(call.positions, Tensor):
            raise wrong_type("positions", call.positions, "a tensor when append_kv is given a table")
        rotation = _table_rotation(grid, settings, call.positions)
        offset = _check_offset(settings.offset, rotation, rotated)
    elif call.positions is not None or check_int("rotary_offset", settings.offset) != 0:
        raise ValueError("positions and rotary_offset need a table; leave all three out to store without rotating")
    overwritten = list(rotated) if check_flag("inplace", settings.inplace) and rotation is not None else []
    returns_inputs = settings.inplace or rotation is None

    def allocate(k: Tensor, v: Tensor, q: Tensor | None) -> Outputs:
        return (q, k) if returns_inputs else (None if q is None else torch.empty_like(q), torch.empty_like(k))

    def segments(q_out: Tensor | None, k_out: Tensor) -> list[Segment]:
        stored_v = Segment(values.size(2), v.shape[-1], values, cache=value_cache)
        if rotation is None:
            return [Segment(keys.size(2), k.shape[-1], keys, cache=key_cache), stored_v]
        queries = [] if q_out is None else [_rotating(rotated["q"], q_out, offset)]
        return [*queries, _rotating(keys, k_out, offset)._replace(cache=key_cache), stored_v]

    others = {"cache.k": cache_k, "cache.v": cache_v, "slots": call.slots} | _angle_tensors(call)
    written = ["cache.k", "cache.v", *overwritten]
    return Checked(grid, rotated | {"v": values}, rotation, offset, others, written, allocate, segments, slots)


def mla_rope(call: Call) -> Checked:
    (q, kv, k_pe), settings = call.activations, Settings(*call.settings)
    grid = TokenGrid("q", q, settings.layout, confirmed=isinstance(call.positions, Tensor))
    queries, latents, shared = grid.heads("q", q), grid.heads("kv", kv), grid.shared_head("k_pe", k_pe)
    rotation = _table_rotation(grid, settings, call.positions)
    rope, nope = rotation.width, q.shape[-1] - rotation.width
    if k_pe.shape[-1] != rope:
        raise ValueError(f"k_pe must have table.rotary_dim = {rope} channels, got {k_pe.shape[-1]}")
    if nope < 0:
        raise ValueError(f"q must have at least table.rotary_dim = {rope} channels, got {q.shape[-1]}")
    if kv.shape[-1] < nope:
        raise ValueError(f"kv must have at least the {nope} channels that q does not rotate, got {kv.shape[-1]}")
    inplace = check_flag("inplace", settings.inplace)

    def allocate(q: Tensor, kv: Tensor, k_pe: Tensor) -> Outputs:
        return q if inplace else torch.empty_like(q), _empty_of_width(kv, nope + rope), kv[..., nope:]

    def segments(q_out: Tensor, k: Tensor, v: Tensor) -> list[Segment]:
        return [
            _rotating(queries, q_out, nope),
            Segment(latents.size(2), nope, latents, Operand(k, latents.axes)),
            Segment(latents.size(2), rope, shared, Operand(k, latents.axes, nope), rotary_offset=0),
        ]

    operands = {"q": queries, "kv": latents, "k_pe": shared}
    return Checked(grid, operands, rotation, nope, _angle_tensors(call), ["q"] if inplace else [], allocate, segments)


def mla_rope_backward(call: Call) -> Checked:
    """From the gradients of `mla_rope`'s q, k and v to those of q, kv and k_pe, the last with a head axis."""
    (q, k, v), settings = call.activations, Settings(*call.settings)
    grid = TokenGrid("q", q, settings.layout, confirmed=isinstance(call.positions, Tensor))
    queries, keys, values = grid.heads("q", q), grid.heads("k", k), grid.heads("v", v)
    rotation = _table_rotation(grid, settings, call.positions)
    rope, nope, heads = rotation.width, q.shape[-1] - rotation.width, keys.size(2)
    if nope < 0 or k.shape[-1] != q.shape[-1] or values.size(2) != heads:
        raise ValueError(f"q, k and v must have mla_rope's output shapes, got {[list(it.shape) for it in (q, k, v)]}")
    head_dim = keys.axes[2]

    def allocate(q: Tensor, k: Tensor, v: Tensor) -> Outputs:
        shape = [1 if dim == head_dim else size for dim, size in enumerate(k.shape[:-1])]
        k_pe = k.new_zeros(*shape, rope) if heads == 0 else k.new_empty(*shape, rope)
        return torch.empty_like(q), _empty_of_width(k, nope + v.shape[-1]), k_pe

    def segments(q_out: Tensor, kv: Tensor, k_pe: Tensor) -> list[Segment]:
        rotated_k, summed = keys._replace(first_channel=nope), Operand(k_pe, keys.axes)
        return [
            # The sum takes longest, so it starts first.
            Segment(min(heads, 1), rope, rotated_k, summed, rotary_offset=0, sums_heads=True),
            Segment(heads, nope, keys, Operand(kv, keys.axes)),
            Segment(heads, v.shape[-1], values, Operand(kv, keys.axes, nope)),
            _rotating(queries, q_out, nope),
        ]

    operands = {"q": queries, "k": keys, "v": values}
    return Checked(grid, operands, rotation, nope, _angle_tensors(call), [], allocate, segments)


def _empty_of_width(like: Tensor, width: int) -> Tensor:
    """Its other dimensions are in the same order in memory as `like`'s."""
    strides = like.stride()
    order: list[int] = []
    for dim in range(like.ndim - 1):  # torch.compile cannot trace sorted() on symbolic strides
        order.insert(len([earlier for earlier in order if strides[earlier] >= strides[dim]]), dim)
    shape = (*like.shape[:-1], width)
    return torch.empty_permuted(shape, (*order, like.ndim - 1), dtype=like.dtype, device=like.device)


def _angle_tensors(call: Call) -> dict[str, Any]:
    owner = "" if call.op is apply_cos_sin else "table."
    return {"positions": call.positions, f"{owner}cos": call.settings[0], f"{owner}sin": call.settings[1]}


def _table_rotation(grid: TokenGrid, settings: Settings, positions: Any) -> Rotation:
    cos, sin, device = settings.cos, settings.sin, grid.leader.device
    check_table(cos, sin, settings.style)
    if device.type == "meta":  # a table never follows its model there
        cos, sin = cos.to(device), sin.to(device)
    if cos.device != device:
        advice = "wrap tensors that have values" if cos.is_meta else f"call table.to({str(device)!r})"
        raise ValueError(f"table is on {cos.device}, but the other tensors are on {device}; {advice}")

    if isinstance(positions, Tensor):
        return _rotation(cos, sin, grid.positions(positions), settings)
    if positions is not None and not is_int(positions):
        raise wrong_type("positions", positions, "a tensor, an int or None")
    return _rotation(cos, sin, 0 if positions is None else check_int("positions", positions), settings)


def _per_token_rotation(grid: TokenGrid, settings: Settings, positions: Any) -> Rotation:
    cos, sin = grid.angles("cos", settings.cos), grid.angles("sin", settings.sin)
    check_alike("sin", sin, "cos", cos)
    if sin.shape != cos.shape:
        raise ValueError(f"sin must have cos's shape, {list(cos.shape)}, got {list(sin.shape)}")
    check_choice("style", settings.style, STYLES)
    return _rotation(cos, sin, 0, settings)


def _rotation(cos: Tensor, sin: Tensor, positions: Operand | int, settings: Settings) -> Rotation:
    reads, writes = STYLES[settings.style]
    if check_flag("inverse", settings.inverse):
        reads, writes = writes, reads
    return Rotation(cos, sin, positions, reads, writes, negates_sin=settings.inverse)


def _check_offset(value: object, rotation: Rotation, rotated: dict[str, Operand]) -> int:
    offset = check_int("rotary_offset", value, minimum=0)
    for name, operand in rotated.items():
        if operand.tensor.shape[-1] < offset + rotation.width:
            raise ValueError(
                f"{name} must have at least rotary_offset + rotary_dim = {offset} + {rotation.width} channels "
                f"in each head, got {operand.tensor.shape[-1]} (cos and sin have one column for each pair)"
            )
    return offset


def _check_fits_cache(name: str, new: Operand, cache: Operand) -> None:
    check_device(f"cache.{name}", cache.tensor, name, new.tensor.device)
    if new.size(2) != cache.size(2) or new.tensor.shape[-1] != cache.tensor.shape[-1]:
        came, fits = (f"{operand.size(2)} heads of {operand.tensor.shape[-1]}" for operand in (new, cache))
        raise ValueError(f"{name} must have {fits} to fit cache.{name} {list(cache.tensor.shape)}, got {came}")


def _rotating(source: Operand, output: Tensor, offset: int) -> Segment:
    return Segment(source.size(2), source.tensor.shape[-1], source, Operand(output, source.axes), rotary_offset=offset)
