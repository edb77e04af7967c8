"""`append_kv` and `append_mla`."""

from __future__ import annotations  # torch 2.9 cannot compile a `|` in the signature of an inner function

import torch
from torch import Tensor

from .._base.checks import check_device, check_flag, check_int, wrong_type
from .._base.options import CacheGroup, labelled
from .._paging.operands import kv_operands, mla_operands
from .._paging.pool import unpooled
from ..backends.base import Outputs
from ..backends.job import Operand, Rotation, Segment, Sink
from .call import Call, Checked, Op
from .common import (
    COMPUTED_TABLE_PARAMETERS,
    check_offset,
    check_rotates_whole,
    empty_of_width,
    given_outputs,
    table_rotation,
    table_tensors,
    trailing_offset,
    whole_heads,
    written_names,
)
from .norms import check_norms, first_norm_parameters, later_norm_parameters
from .tokens import TokenGrid


def _validate_kv(call: Call) -> Checked:
    (k, v, q), options, cache = call.activations[:3], call.options, _cache_of(call)
    has_indices = cache is not None or isinstance(call.positions, Tensor)
    grid = TokenGrid("k", k, options.layout, has_default_layout=True, has_indices=has_indices)
    keys, values = grid.heads("k", k), grid.heads("v", v)
    rotated = {"k": keys} if q is None else {"q": grid.heads("q", q), "k": keys}
    slots = key_sink = value_sink = None
    if cache is not None:
        slots, (key_cache, value_cache) = grid.slots(call.slots), kv_operands(cache)
        key_sink = _cache_sink("k", keys, "cache.k", key_cache, cache.k_scale)
        value_sink = _cache_sink("v", values, "cache.v", value_cache, cache.v_scale)

    rotation = _optional_rotation(grid, call)
    if rotation is None and (call.positions is not None or check_int("rotary_offset", options.rotary_offset) != 0):
        raise ValueError("positions and rotary_offset need a table; leave all three out to store without rotating")
    offset = None if rotation is None else check_offset(options.rotary_offset, rotation, rotated)
    operands = rotated | {"v": values}
    norms, given = check_norms(options, operands, {} if rotation is None else rotated), given_outputs(call, rotated)
    inplace, omits_k = check_flag("inplace", options.inplace), bool(options.omits_k)
    changed = [name for name in rotated if (rotation is not None or name in norms) and not (name == "k" and omits_k)]
    new_q, new_k = (name in changed and not inplace for name in "qk")

    def allocate(k: Tensor, v: Tensor, q: Tensor, q_out: Tensor | None = None) -> Outputs:
        if q_out is None:
            q_out = torch.empty_like(q) if new_q else q
        return q_out, None if omits_k else torch.empty_like(k) if new_k else k

    def segments(q_out: Tensor, k_out: Tensor) -> list[Segment]:
        return [
            *([whole_heads(rotated["q"], q_out, offset, norms.get("q"))] if given or "q" in changed else []),
            whole_heads(keys, k_out if "k" in changed else None, offset, norms.get("k"), key_sink),
            whole_heads(values, None, None, norms.get("v"), value_sink),
        ]

    others = labelled("cache", CacheGroup, cache) | {"slots": call.slots} | table_tensors(call)
    written = ([] if cache is None else ["cache.k", "cache.v"]) + written_names(changed, given, inplace)
    return Checked(grid, operands | given, rotation, offset or 0, others, written, allocate, segments, norms, slots)


def _validate_mla(call: Call) -> Checked:
    (latent, k_pe, q, q_nope), options, cache = call.activations[:4], call.options, _cache_of(call)
    grid = TokenGrid.of_shared_head("latent", latent, options.layout, call.slots, call.positions)
    latents, shared = grid.shared_head("latent", latent), grid.shared_head("k_pe", k_pe)
    rotated = {"k_pe": shared} if q is None else {"q": grid.heads("q", q), "k_pe": shared}
    operands = rotated | {"latent": latents} | _checked_front(grid, q_nope, rotated.get("q"))
    others, written = {"slots": call.slots} | table_tensors(call), []
    slots = latent_sink = rope_sink = None
    if cache is not None:
        slots, (latent_cache, rope_cache) = grid.slots(call.slots), mla_operands(cache)
        latent_sink = _cache_sink("latent", latents, "cache.latent", latent_cache, cache.k_scale)
        rope_sink = _cache_sink("k_pe", shared, "cache.rope", rope_cache, cache.k_scale)
        others = {"cache.latent": cache.k, "cache.rope": cache.v, "cache.scale": cache.k_scale} | others
        written = ["cache.latent", "cache.rope"]

    rotation, front, offset = _optional_rotation(grid, call), 0 if q_nope is None else q_nope.shape[-1], None
    if rotation is not None:
        check_rotates_whole(k_pe, rotation)
        offset = 0 if q is None else front + trailing_offset(q, rotation)
    elif call.positions is not None:
        raise ValueError("positions need a table; leave both out to store without rotating")
    rotates, joins, omits_k = rotation is not None, q_nope is not None, bool(options.omits_k)
    norms = check_norms(options, operands, rotated if rotates else {}, front)
    inplace, given = check_flag("inplace", options.inplace), given_outputs(call, rotated, front)
    if inplace and joins and not given:
        raise ValueError("q has no room for q_nope's channels, so inplace=True needs q_out")
    changed = ["q"] if q is not None and (rotates or joins or "q" in norms) else []
    changed += ["k_pe"] if rotates and not omits_k else []
    new_q, new_k = (name in changed and not inplace for name in ("q", "k_pe"))

    def allocate(latent: Tensor, k_pe: Tensor, q: Tensor, q_nope: Tensor, q_out: Tensor | None = None) -> Outputs:
        if q_out is None:
            q_out = empty_of_width(q, front + q.shape[-1]) if joins else torch.empty_like(q) if new_q else q
        return q_out, None if omits_k else torch.empty_like(k_pe) if new_k else k_pe

    def segments(q_out: Tensor, k_out: Tensor) -> list[Segment]:
        stored = [
            whole_heads(latents, None, None, norms.get("latent"), latent_sink),
            whole_heads(shared, k_out if "k_pe" in changed else None, 0 if rotates else None, cache=rope_sink),
        ]
        if not given and "q" not in changed:
            return stored
        joined = operands["q_nope"] if front > 0 else None
        return [whole_heads(rotated["q"], q_out, offset, norms.get("q"), front=joined), *stored]

    written += written_names(changed, given, inplace)
    return Checked(grid, operands | given, rotation, offset or 0, others, written, allocate, segments, norms, slots)


def _checked_front(grid: TokenGrid, q_nope: object, queries: Operand | None) -> dict[str, Operand]:
    if q_nope is None:
        return {}
    if queries is None:
        raise ValueError("q_nope is given, but q is None")
    front = grid.heads("q_nope", q_nope)
    if front.size(2) != queries.size(2):
        raise ValueError(f"q_nope must have q's {queries.size(2)} heads, got {list(front.tensor.shape)}")
    return {"q_nope": front}


def _cache_of(call: Call) -> CacheGroup | None:
    if call.options.cache is None:
        if call.slots is not None:
            raise ValueError("slots are given, but cache is None; to store nothing, pass None for both")
        return None
    if call.slots is None:
        raise wrong_type("slots", None, "a tensor, unless cache is None too")
    return unpooled(call.options.cache)


def _optional_rotation(grid: TokenGrid, call: Call) -> Rotation | None:
    if call.options.table is None:
        return None
    if not isinstance(call.positions, Tensor):
        raise wrong_type("positions", call.positions, f"a tensor when {call.op.name} is given a table")
    return table_rotation(grid, call.options, call.positions)


def _cache_sink(name: str, new: Operand, cache_name: str, cache: Operand, scale: Tensor | None) -> Sink:
    check_device(cache_name, cache.tensor, name, new.tensor.device)
    if new.size(2) != cache.size(2) or new.tensor.shape[-1] != cache.tensor.shape[-1]:
        came, fits = (
            f"{it.size(2)} heads of {it.tensor.shape[-1]}" if cache.has_head_axis else f"{it.tensor.shape[-1]} channels"
            for it in (new, cache)
        )
        raise ValueError(f"{name} must have {fits} to fit {cache_name} {list(cache.tensor.shape)}, got {came}")
    return Sink(cache, True, scale)


APPEND_KV = Op(
    "append_kv",
    ("k", "v", "q"),
    _validate_kv,
    (("q",), ("k",)),
    parameters=(
        "Tensor k, Tensor v, Tensor? q, Tensor(a!)? cache_k, Tensor(b!)? cache_v, str? cache_layout, "
        "str? cache_geometry, Tensor? slots, Tensor? cos, Tensor? sin, Tensor? positions, str? style, str layout, "
        "int rotary_offset, str? backend"
    ),
    later_parameters=(
        *("axis_masks", "k_scale", "v_scale", *first_norm_parameters("q", "k"), "cache_fingerprint"),
        *(*first_norm_parameters("v"), *later_norm_parameters("q", "k", "v"), *COMPUTED_TABLE_PARAMETERS, "omits_k"),
    ),
    spellings={"k_scale": "cache_k_scale", "v_scale": "cache_v_scale"},
    given_outputs=("q_out",),
    writes_cache=True,
)
APPEND_MLA = Op(
    "append_mla",
    ("latent", "k_pe", "q", "q_nope"),
    _validate_mla,
    (("q", "q_nope"), ("k_pe",)),
    parameters=(
        "Tensor latent, Tensor k_pe, Tensor? q, Tensor(a!)? cache_latent, Tensor(b!)? cache_rope, "
        "str? cache_geometry, Tensor? scale, Tensor? slots, Tensor? cos, Tensor? sin, Tensor? axis_masks, "
        "Tensor? positions, str? style, str layout, str? backend"
    ),
    later_parameters=(
        *("cache_fingerprint", "q_nope", *first_norm_parameters("q", "latent"), *later_norm_parameters("q", "latent")),
        *(*COMPUTED_TABLE_PARAMETERS, "omits_k"),
    ),
    spellings={"cache_latent": "cache_k", "cache_rope": "cache_v", "scale": "cache_k_scale"},
    given_outputs=("q_out",),
    writes_cache=True,
)
