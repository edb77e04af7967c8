"""`append_kv` and `append_mla`."""

from __future__ import annotations  # torch 2.9 cannot compile a `|` in the signature of an inner function

import torch
from torch import Tensor

from .._base.checks import check_device, check_flag, check_int, wrong_type
from .._base.options import CacheGroup, Options, labelled
from .._paging.operands import kv_operands, mla_operands
from .._paging.pool import unpooled
from ..backends.base import Outputs
from ..backends.job import Operand, Rotation, Segment, Sink
from .call import Call, Checked, Op
from .common import (
    NORM_PARAMETERS,
    check_norms,
    check_offset,
    check_rotates_whole,
    table_rotation,
    table_tensors,
    trailing_offset,
    whole_heads,
)
from .tokens import TokenGrid


def _validate_kv(call: Call) -> Checked:
    (k, v, q), options = call.activations, call.options
    grid = TokenGrid("k", k, options.layout, has_default_layout=True)
    keys, values = grid.heads("k", k), grid.heads("v", v)
    rotated = {"k": keys} if q is None else {"q": grid.heads("q", q), "k": keys}
    slots, cache = grid.slots(call.slots), _cache_of(options)
    key_cache, value_cache = kv_operands(cache)
    _check_fits_cache("k", keys, "cache.k", key_cache)
    _check_fits_cache("v", values, "cache.v", value_cache)

    rotation = _optional_rotation(grid, call)
    if rotation is None and (call.positions is not None or check_int("rotary_offset", options.rotary_offset) != 0):
        raise ValueError("positions and rotary_offset need a table; leave all three out to store without rotating")
    offset = None if rotation is None else check_offset(options.rotary_offset, rotation, rotated)
    norms = check_norms(options, rotated)
    changed = [name for name in rotated if rotation is not None or name in norms]
    inplace = check_flag("inplace", options.inplace)
    new_q, new_k = (name in changed and not inplace for name in "qk")

    def allocate(k: Tensor, v: Tensor, q: Tensor) -> Outputs:
        return torch.empty_like(q) if new_q else q, torch.empty_like(k) if new_k else k

    def segments(q_out: Tensor, k_out: Tensor) -> list[Segment]:
        key_sink, value_sink = Sink(key_cache, True, cache.k_scale), Sink(value_cache, True, cache.v_scale)
        return [
            *([whole_heads(rotated["q"], q_out, offset, norms.get("q"))] if "q" in changed else []),
            whole_heads(keys, k_out if "k" in changed else None, offset, norms.get("k"), key_sink),
            whole_heads(values, None, cache=value_sink),
        ]

    others = labelled("cache", CacheGroup, cache) | {"slots": call.slots} | table_tensors(call)
    written, operands = ["cache.k", "cache.v", *(changed if inplace else [])], rotated | {"v": values}
    return Checked(grid, operands, rotation, offset or 0, others, written, allocate, segments, norms, slots)


def _validate_mla(call: Call) -> Checked:
    (latent, k_pe, q), options = call.activations, call.options
    grid = TokenGrid.of_shared_head("latent", latent, options.layout, call.slots)
    latents, shared = grid.shared_head("latent", latent), grid.shared_head("k_pe", k_pe)
    rotated = {"k_pe": shared} if q is None else {"q": grid.heads("q", q), "k_pe": shared}
    slots, cache = grid.slots(call.slots), _cache_of(options)
    latent_cache, rope_cache = mla_operands(cache)
    _check_fits_cache("latent", latents, "cache.latent", latent_cache)
    _check_fits_cache("k_pe", shared, "cache.rope", rope_cache)

    rotation, nope = _optional_rotation(grid, call), 0
    if rotation is not None:
        check_rotates_whole(k_pe, rotation)
        nope = 0 if q is None else trailing_offset(q, rotation)
    elif call.positions is not None:
        raise ValueError("positions need a table; leave both out to store without rotating")
    rotates = rotation is not None
    overwritten = list(rotated) if check_flag("inplace", options.inplace) and rotates else []
    returns_inputs = options.inplace or not rotates

    def allocate(latent: Tensor, k_pe: Tensor, q: Tensor | None) -> Outputs:
        return (q, k_pe) if returns_inputs else (None if q is None else torch.empty_like(q), torch.empty_like(k_pe))

    def segments(q_out: Tensor, k_out: Tensor) -> list[Segment]:
        latent_sink, rope_sink = Sink(latent_cache, True, cache.k_scale), Sink(rope_cache, True, cache.k_scale)
        return [
            *([whole_heads(rotated["q"], q_out, nope)] if rotates and q is not None else []),
            whole_heads(latents, None, cache=latent_sink),
            whole_heads(shared, k_out if rotates else None, 0 if rotates else None, cache=rope_sink),
        ]

    others = {"cache.latent": cache.k, "cache.rope": cache.v, "cache.scale": cache.k_scale}
    others = others | {"slots": call.slots} | table_tensors(call)
    written, operands = ["cache.latent", "cache.rope", *overwritten], rotated | {"latent": latents}
    return Checked(grid, operands, rotation, nope, others, written, allocate, segments, {}, slots)


def _cache_of(options: Options) -> CacheGroup:
    assert options.cache is not None  # the public functions demand one
    return unpooled(options.cache)


def _optional_rotation(grid: TokenGrid, call: Call) -> Rotation | None:
    if call.options.table is None:
        return None
    if not isinstance(call.positions, Tensor):
        raise wrong_type("positions", call.positions, f"a tensor when {call.op.name} is given a table")
    return table_rotation(grid, call.options, call.positions)


def _check_fits_cache(name: str, new: Operand, cache_name: str, cache: Operand) -> None:
    check_device(cache_name, cache.tensor, name, new.tensor.device)
    if new.size(2) != cache.size(2) or new.tensor.shape[-1] != cache.tensor.shape[-1]:
        came, fits = (
            f"{it.size(2)} heads of {it.tensor.shape[-1]}" if cache.has_head_axis else f"{it.tensor.shape[-1]} channels"
            for it in (new, cache)
        )
        raise ValueError(f"{name} must have {fits} to fit {cache_name} {list(cache.tensor.shape)}, got {came}")


APPEND_KV = Op(
    "append_kv",
    ("k", "v", "q"),
    _validate_kv,
    (("q",), ("k",)),
    parameters=(
        "Tensor k, Tensor v, Tensor? q, Tensor(a!) cache_k, Tensor(b!)? cache_v, str cache_layout, "
        "str? cache_geometry, Tensor slots, Tensor? cos, Tensor? sin, Tensor? positions, str? style, str layout, "
        "int rotary_offset, str? backend"
    ),
    later_parameters=("axis_masks", "k_scale", "v_scale", *NORM_PARAMETERS, "cache_fingerprint"),
    spellings={"k_scale": "cache_k_scale", "v_scale": "cache_v_scale"},
    writes_cache=True,
)
APPEND_MLA = Op(
    "append_mla",
    ("latent", "k_pe", "q"),
    _validate_mla,
    (("q",), ("k_pe",)),
    parameters=(
        "Tensor latent, Tensor k_pe, Tensor? q, Tensor(a!) cache_latent, Tensor(b!)? cache_rope, "
        "str? cache_geometry, Tensor? scale, Tensor slots, Tensor? cos, Tensor? sin, Tensor? axis_masks, "
        "Tensor? positions, str? style, str layout, str? backend"
    ),
    later_parameters=("cache_fingerprint",),
    spellings={"cache_latent": "cache_k", "cache_rope": "cache_v", "scale": "cache_k_scale"},
    writes_cache=True,
)
