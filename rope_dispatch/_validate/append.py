"""`append_kv` and `append_mla`."""

from __future__ import annotations  # torch 2.9 cannot compile a `|` in the signature of an inner function

import torch
from torch import Tensor

from .._cache_operands import kv_operands, mla_operands
from .._checks import check_device, check_flag, check_int, wrong_type
from .._pool import cache_views
from .._tokens import TokenGrid
from ..backends.base import Call, Outputs
from ..backends.job import Operand, Rotation, Segment
from .common import (
    Checked,
    Settings,
    check_norms,
    check_offset,
    check_rotates_whole,
    rewriting,
    table_rotation,
    table_tensors,
    trailing_offset,
)


def append_kv(call: Call) -> Checked:
    (k, v, q), settings = call.activations, Settings(*call.settings)
    grid = TokenGrid("k", k, settings.layout, confirmed=True)
    keys, values = grid.heads("k", k), grid.heads("v", v)
    rotated = {"k": keys} if q is None else {"q": grid.heads("q", q), "k": keys}
    slots = grid.slots(call.slots)
    cache_k, cache_v, k_scale, v_scale = _cache_tensors(settings)
    key_cache, value_cache = kv_operands(cache_k, cache_v, settings.cache_layout, k_scale, v_scale)
    _check_fits_cache("k", keys, "cache.k", key_cache)
    _check_fits_cache("v", values, "cache.v", value_cache)

    rotation = _optional_rotation("append_kv", grid, settings, call.positions)
    if rotation is None and (call.positions is not None or check_int("rotary_offset", settings.offset) != 0):
        raise ValueError("positions and rotary_offset need a table; leave all three out to store without rotating")
    offset = None if rotation is None else check_offset(settings.offset, rotation, rotated)
    norms = check_norms(settings, rotated)
    changed = [name for name in rotated if rotation is not None or name in norms]
    inplace = check_flag("inplace", settings.inplace)
    new_q, new_k = (name in changed and not inplace for name in "qk")

    def allocate(k: Tensor, v: Tensor, q: Tensor) -> Outputs:
        return torch.empty_like(q) if new_q else q, torch.empty_like(k) if new_k else k

    def segments(q_out: Tensor, k_out: Tensor) -> list[Segment]:
        queries = [rewriting(rotated["q"], q_out, offset, norms.get("q"))] if "q" in changed else []
        new_keys = rewriting(keys, k_out, offset, norms.get("k")) if "k" in changed else _reading(keys)
        return [
            *queries,
            new_keys._replace(cache=key_cache, scale=k_scale),
            _reading(values)._replace(cache=value_cache, scale=v_scale),
        ]

    others = {"cache.k": cache_k, "cache.v": cache_v, "slots": call.slots} | table_tensors(call, settings)
    others = others | {"cache.k_scale": k_scale, "cache.v_scale": v_scale}
    written, operands = ["cache.k", "cache.v", *(changed if inplace else [])], rotated | {"v": values}
    return Checked(grid, operands, rotation, offset or 0, others, written, allocate, segments, norms, slots)


def append_mla(call: Call) -> Checked:
    (latent, k_pe, q), settings = call.activations, Settings(*call.settings)
    grid = TokenGrid.of_shared_head("latent", latent, settings.layout, call.slots)
    latents, shared = grid.shared_head("latent", latent), grid.shared_head("k_pe", k_pe)
    rotated = {"k_pe": shared} if q is None else {"q": grid.heads("q", q), "k_pe": shared}
    slots = grid.slots(call.slots)
    cache_latent, cache_rope, scale, _ = _cache_tensors(settings)
    latent_cache, rope_cache = mla_operands(cache_latent, cache_rope, scale)
    _check_fits_cache("latent", latents, "cache.latent", latent_cache)
    _check_fits_cache("k_pe", shared, "cache.rope", rope_cache)

    rotation, nope = _optional_rotation("append_mla", grid, settings, call.positions), 0
    if rotation is not None:
        check_rotates_whole(k_pe, rotation)
        nope = 0 if q is None else trailing_offset(q, rotation)
    elif call.positions is not None:
        raise ValueError("positions need a table; leave both out to store without rotating")
    overwritten = list(rotated) if check_flag("inplace", settings.inplace) and rotation is not None else []
    returns_inputs = settings.inplace or rotation is None

    def allocate(latent: Tensor, k_pe: Tensor, q: Tensor | None) -> Outputs:
        return (q, k_pe) if returns_inputs else (None if q is None else torch.empty_like(q), torch.empty_like(k_pe))

    def segments(q_out: Tensor, k_out: Tensor) -> list[Segment]:
        queries = [] if q is None or rotation is None else [rewriting(rotated["q"], q_out, nope)]
        keys = _reading(shared) if rotation is None else rewriting(shared, k_out, 0)
        return [
            *queries,
            _reading(latents)._replace(cache=latent_cache, scale=scale),
            keys._replace(cache=rope_cache, scale=scale),
        ]

    others = {"cache.latent": cache_latent, "cache.rope": cache_rope, "cache.scale": scale}
    others = others | {"slots": call.slots} | table_tensors(call, settings)
    written, operands = ["cache.latent", "cache.rope", *overwritten], rotated | {"latent": latents}
    return Checked(grid, operands, rotation, nope, others, written, allocate, segments, {}, slots)


def _cache_tensors(settings: Settings) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    return cache_views(settings.cache_k, settings.cache_v, settings.cache_geometry, settings.k_scale, settings.v_scale)


def _optional_rotation(op: str, grid: TokenGrid, settings: Settings, positions: object) -> Rotation | None:
    if settings.cos is None:
        return None
    if not isinstance(positions, Tensor):
        raise wrong_type("positions", positions, f"a tensor when {op} is given a table")
    return table_rotation(grid, settings, positions)


def _check_fits_cache(name: str, new: Operand, cache_name: str, cache: Operand) -> None:
    check_device(cache_name, cache.tensor, name, new.tensor.device)
    if new.size(2) != cache.size(2) or new.tensor.shape[-1] != cache.tensor.shape[-1]:
        came, fits = (
            f"{it.size(2)} heads of {it.tensor.shape[-1]}" if cache.has_head_axis else f"{it.tensor.shape[-1]} channels"
            for it in (new, cache)
        )
        raise ValueError(f"{name} must have {fits} to fit {cache_name} {list(cache.tensor.shape)}, got {came}")


def _reading(source: Operand) -> Segment:
    return Segment(source.size(2), source.tensor.shape[-1], source)
