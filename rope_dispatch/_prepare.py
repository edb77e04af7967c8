"""Turns each op's arguments into the canonical job, or into an error.

These functions may look at anything about a tensor but its values, and at no state but autograd's:
a backend may skip them for a call that matches an earlier one in all those respects.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._access import check_access, refuse_gradients
from ._cache import cache_operands
from ._checks import check_device, check_flag, check_int, wrong_type
from ._table import STYLES, check_table
from ._tokens import TokenGrid
from .backends.base import Call, Outputs, Prepared
from .backends.job import Job, Operand, Rotation, Segment


def prepare_rotary_embedding(call: Call) -> Prepared:
    q, k = call.activations
    cos, sin, style, layout, offset, inverse, inplace = call.settings
    grid = TokenGrid("q", q, layout, confirmed=isinstance(call.positions, Tensor))
    rotated = {"q": grid.heads("q", q)}
    if k is not None:
        rotated["k"] = grid.heads("k", k)
    rotation = _rotation(grid, cos, sin, style, call.positions, check_flag("inverse", inverse))
    offset = _check_offset(offset, rotation, rotated)
    inputs = {"q": q, "k": k, "positions": call.positions, "table.cos": cos, "table.sin": sin}
    refuse_gradients("rotary_embedding", inputs, differentiable=True)
    check_access(inputs, written=rotated if check_flag("inplace", inplace) else ())

    def allocate(q: Tensor, k: Tensor | None) -> Outputs:
        return (q, k) if inplace else (torch.empty_like(q), None if k is None else torch.empty_like(k))

    outputs = allocate(q, k)
    segments = [_rotating(source, out, offset) for source, out in zip(rotated.values(), outputs, strict=False)]
    return _prepared(grid, segments, outputs, allocate, rotation)


def prepare_append_kv(call: Call) -> Prepared:
    k, v, q = call.activations
    cache_k, cache_v, cache_layout, cos, sin, style, layout, offset, inplace = call.settings
    grid = TokenGrid("k", k, layout, confirmed=True)
    keys, values = grid.heads("k", k), grid.heads("v", v)
    rotated = {"k": keys} if q is None else {"q": grid.heads("q", q), "k": keys}
    slots = grid.slots(call.slots)
    key_cache, value_cache = cache_operands(cache_k, cache_v, cache_layout)
    _check_fits_cache("k", keys, key_cache)
    _check_fits_cache("v", values, value_cache)

    rotation = None
    if cos is not None:
        if not isinstance(call.positions, Tensor):
            raise wrong_type("positions", call.positions, "a tensor when append_kv is given a table")
        rotation = _rotation(grid, cos, sin, style, call.positions, inverse=False)
        offset = _check_offset(offset, rotation, rotated)
    elif call.positions is not None or check_int("rotary_offset", offset) != 0:
        raise ValueError("positions and rotary_offset need a table; leave all three out to store without rotating")
    overwritten = list(rotated) if check_flag("inplace", inplace) and rotation is not None else []
    inputs = {"cache.k": cache_k, "cache.v": cache_v, "q": q, "k": k, "v": v, "slots": call.slots}
    inputs |= {"positions": call.positions, "table.cos": cos, "table.sin": sin}
    refuse_gradients("append_kv", inputs, differentiable=False)
    check_access(inputs, written=["cache.k", "cache.v", *overwritten])
    returns_inputs = inplace or rotation is None

    def allocate(k: Tensor, v: Tensor, q: Tensor | None) -> Outputs:
        return (q, k) if returns_inputs else (None if q is None else torch.empty_like(q), torch.empty_like(k))

    outputs = allocate(k, v, q)
    if rotation is None:
        segments = [Segment(keys.size(2), k.shape[-1], keys)]
    else:
        out = dict(zip("qk", outputs, strict=True))
        segments = [_rotating(source, out[name], offset) for name, source in rotated.items()]
    segments[-1] = segments[-1]._replace(cache=key_cache)
    segments.append(Segment(values.size(2), v.shape[-1], values, cache=value_cache))
    return _prepared(grid, segments, outputs, allocate, rotation, slots)


def prepare_mla_rope(call: Call) -> Prepared:
    q, kv, k_pe = call.activations
    cos, sin, style, layout, inplace = call.settings
    grid = TokenGrid("q", q, layout, confirmed=isinstance(call.positions, Tensor))
    queries, latents, shared = grid.heads("q", q), grid.heads("kv", kv), grid.shared_head("k_pe", k_pe)
    rotation = _rotation(grid, cos, sin, style, call.positions, inverse=False)
    rope, nope = rotation.width, q.shape[-1] - rotation.width
    if k_pe.shape[-1] != rope:
        raise ValueError(f"k_pe must have table.rotary_dim = {rope} channels, got {k_pe.shape[-1]}")
    if nope < 0:
        raise ValueError(f"q must have at least table.rotary_dim = {rope} channels, got {q.shape[-1]}")
    if kv.shape[-1] < nope:
        raise ValueError(f"kv must have at least the {nope} channels that q does not rotate, got {kv.shape[-1]}")
    inputs = {"q": q, "kv": kv, "k_pe": k_pe, "positions": call.positions, "table.cos": cos, "table.sin": sin}
    refuse_gradients("mla_rope", inputs, differentiable=True)
    check_access(inputs, written=["q"] if check_flag("inplace", inplace) else ())
    memory_order = [*sorted(range(kv.ndim - 1), key=lambda dim: -kv.stride(dim)), kv.ndim - 1]

    def allocate(q: Tensor, kv: Tensor, k_pe: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        k = torch.empty_permuted((*kv.shape[:-1], nope + rope), memory_order, dtype=kv.dtype, device=kv.device)
        return q if inplace else torch.empty_like(q), k, kv[..., nope:]

    q_out, k, _ = outputs = allocate(q, kv, k_pe)
    segments = [
        _rotating(queries, q_out, nope),
        Segment(latents.size(2), nope, latents, Operand(k, latents.axes)),
        Segment(latents.size(2), rope, shared, Operand(k, latents.axes, nope), rotary_offset=0),
    ]
    return _prepared(grid, segments, outputs, allocate, rotation)


def _rotation(grid: TokenGrid, cos: Tensor, sin: Tensor, style: str, positions: Any, inverse: bool) -> Rotation:
    check_table(cos, sin, style)
    device = grid.leader.device
    if device.type == "meta":  # a table never follows its model there
        cos, sin = cos.to(device), sin.to(device)
    if cos.device != device:
        advice = "wrap tensors that have values" if cos.is_meta else f"call table.to({str(device)!r})"
        raise ValueError(f"table is on {cos.device}, but the other tensors are on {device}; {advice}")

    where: Operand | int
    if isinstance(positions, Tensor):
        where = grid.positions(positions)
    elif positions is not None and not hasattr(positions, "__index__"):
        raise wrong_type("positions", positions, "a tensor, an int or None")
    else:
        where = 0 if positions is None else check_int("positions", positions)
        if where < 0 or (where + grid.sequence > len(cos) and grid.batch * grid.sequence > 0):
            raise IndexError(
                f"positions run from {where} to {where + grid.sequence - 1}, "
                f"but the table holds 0 to {len(cos) - 1} (max_positions is {len(cos)})"
            )
    reads, writes = reversed(STYLES[style]) if inverse else STYLES[style]
    return Rotation(cos, sin, where, reads, writes, negates_sin=inverse)


def _check_offset(value: object, rotation: Rotation, rotated: dict[str, Operand]) -> int:
    offset = check_int("rotary_offset", value, minimum=0)
    for name, operand in rotated.items():
        if operand.tensor.shape[-1] < offset + rotation.width:
            raise ValueError(
                f"{name} must have at least rotary_offset + table.rotary_dim = {offset} + {rotation.width} "
                f"channels in each head, got {operand.tensor.shape[-1]}"
            )
    return offset


def _check_fits_cache(name: str, new: Operand, cache: Operand) -> None:
    check_device(f"cache.{name}", cache.tensor, name, new.tensor.device)
    came, fits = (f"{operand.size(2)} heads of {operand.tensor.shape[-1]}" for operand in (new, cache))
    if came != fits:
        raise ValueError(f"{name} must have {fits} to fit cache.{name} {list(cache.tensor.shape)}, got {came}")


def _rotating(source: Operand, output: Tensor | None, offset: int) -> Segment:
    written = None if output is None else Operand(output, source.axes)
    return Segment(source.size(2), source.tensor.shape[-1], source, written, rotary_offset=offset)


def _prepared(
    grid: TokenGrid,
    segments: list[Segment],
    outputs: Outputs,
    allocate: Callable[..., Outputs],
    rotation: Rotation | None,
    slots: Operand | None = None,
) -> Prepared:
    has_tokens = grid.batch * grid.sequence > 0
    work = tuple(segment for segment in segments if has_tokens and segment.heads * segment.width > 0)
    job = Job(grid.leader.device, grid.leader.dtype, grid.batch, grid.sequence, work, rotation, slots)
    return Prepared(job, outputs, allocate)
