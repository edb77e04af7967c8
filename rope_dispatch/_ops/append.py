"""`append_kv` and `append_mla`."""

from __future__ import annotations  # torch 2.9 cannot compile a `|` in the signature of an inner function

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._base.checks import check_alike, check_device, check_flag, wrong_type
from .._base.options import CacheGroup
from .._compile.pool import unpooled
from .._paging.sinks import Sinks, kv_sinks, mla_sinks, named_tensors
from ..backends.base import Outputs
from ..backends.job import Operand, Segment, Sink
from .call import Call, Checked, Op
from .common import (
    check_offset,
    check_rotates_whole,
    empty_of_width,
    optional_rotation,
    refuse_hadamard,
    table_tensors,
    trailing_offset,
    whole_heads,
)
from .norms import check_norms
from .outputs import finishes, finishing_tensors, given_outputs, written_names
from .tokens import TokenGrid


def _validate_kv(call: Call) -> Checked:
    (k, v, q), options, cache = call.activations[:3], call.options, _cache_of(call)
    has_indices = cache is not None or isinstance(call.positions, Tensor)
    grid = TokenGrid("k", k, options.layout, has_default_layout=True, has_indices=has_indices)
    keys, values = grid.heads("k", k), None if v is None else grid.heads("v", v)
    rotated = {"k": keys} if q is None else {"q": grid.heads("q", q), "k": keys}
    slots = key_sink = value_sink = None
    if cache is not None:
        slots = grid.slots(call.slots)
        key_sink, value_sink = _fitting_sinks(kv_sinks(cache), ("k", keys, "cache.k"), ("v", values, "cache.v"))

    rotation = optional_rotation(grid, call)
    offset = None if rotation is None else check_offset(options.rotary_offset, rotation, rotated)
    operands = rotated if values is None else rotated | {"v": values}
    norms, given = check_norms(options, operands, {} if rotation is None else rotated), given_outputs(call, rotated)
    if "k_out" in given:
        check_alike("k_out", given["k_out"].tensor, "k", k)
    finish = finishes(grid, options, rotated, given)["q"]
    changed = [name for name in rotated if rotation is not None or name in norms]
    changed, written, others, allocate = _results(call, cache, rotated, given, changed, "k")

    def segments(q_out: Tensor, k_out: Tensor) -> list[Segment]:
        made = [
            whole_heads(keys, k_out if "k" in changed or "k_out" in given else None, offset, norms.get("k"), key_sink)
        ]
        made += [] if values is None else [whole_heads(values, None, None, norms.get("v"), value_sink)]
        if "q_out" not in given and "q" not in changed:
            return made
        return [whole_heads(rotated["q"], q_out, offset, norms.get("q"), finish=finish), *made]

    operands = operands | given
    return Checked(grid, operands, rotation, offset or 0, others, written, allocate, segments, norms, slots, changed)


def _validate_mla(call: Call) -> Checked:
    (latent, k_pe, q, q_nope), options, cache = call.activations[:4], call.options, _cache_of(call)
    grid = TokenGrid.of_shared_head("latent", latent, options.layout, call.slots, call.positions)
    latents, shared = grid.shared_head("latent", latent), None if k_pe is None else grid.shared_head("k_pe", k_pe)
    rotated = ({} if q is None else {"q": grid.heads("q", q)}) | ({} if shared is None else {"k_pe": shared})
    operands = rotated | {"latent": latents} | _checked_front(grid, q_nope, rotated.get("q"))
    slots = latent_sink = rope_sink = None
    if cache is not None:
        slots, parts = grid.slots(call.slots), (("latent", latents, "cache.latent"), ("k_pe", shared, "cache.rope"))
        latent_sink, rope_sink = _fitting_sinks(mla_sinks(cache), *parts)

    rotation, front, offset = optional_rotation(grid, call), 0 if q_nope is None else q_nope.shape[-1], None
    if rotation is not None:
        refuse_hadamard(rotation)
        if k_pe is not None:
            check_rotates_whole(k_pe, rotation)
        offset = 0 if q is None else front + trailing_offset(q, rotation)
    rotates, joins = rotation is not None, q_nope is not None
    norms = check_norms(options, operands, rotated if rotates else {}, front)
    given = given_outputs(call, rotated, front)
    finish = finishes(grid, options, rotated, given)["q"]
    changed = [name for name in rotated if rotates or name in norms or (name == "q" and joins)]
    changed, written, others, allocate = _results(
        call, cache, rotated, given, changed, "k_pe", front if joins else None
    )
    if options.inplace and joins and not given:
        raise ValueError("q has no room for q_nope's channels, so inplace=True needs q_out")

    def segments(q_out: Tensor, k_out: Tensor) -> list[Segment]:
        made = [whole_heads(latents, None, None, norms.get("latent"), latent_sink)]
        if shared is not None:
            made += [whole_heads(shared, k_out if "k_pe" in changed else None, 0 if rotates else None, cache=rope_sink)]
        if not given and "q" not in changed:
            return made
        joined = operands["q_nope"] if front > 0 else None
        return [whole_heads(rotated["q"], q_out, offset, norms.get("q"), None, joined, finish), *made]

    everything = operands | given
    return Checked(grid, everything, rotation, offset or 0, others, written, allocate, segments, norms, slots, changed)


def _results(
    call: Call,
    cache: CacheGroup | None,
    rotated: dict[str, Operand],
    given: dict[str, Operand],
    computed: list[str],
    key: str,
    q_front: int | None = None,
) -> tuple[list[str], list[str], dict[str, Any], Callable[..., Outputs]]:
    """`Checked`'s changed, written, others and allocate, from the activations that differ after the call."""
    options, names = call.options, call.op.activations
    inplace, omits_k = check_flag("inplace", options.inplace), bool(options.omits_k)
    q_dtype = None if options.result_dtype is None else getattr(torch, options.result_dtype)
    if omits_k and "k_out" in given:
        raise ValueError("k_out is given, but return_k=False asks for no k; leave one of them out")
    computed = [*computed, "q"] if q_dtype is not None or options.q_factor is not None else computed
    changed = [name for name in rotated if (name in computed and not (name == key and omits_k))]
    new_q, new_k = ["q" in changed and not inplace, key in changed and not inplace]
    q_place, k_place, out_place = names.index("q"), names.index(key), len(names)
    has_q_out, has_k_out = "q_out" in given, "k_out" in given

    def allocate(*activations: Tensor) -> Outputs:
        q, k = activations[q_place], activations[k_place]
        if has_q_out:
            q = activations[out_place]
        elif q_front is not None:
            q = empty_of_width(q, q_front + q.shape[-1], q_dtype)
        elif new_q:
            q = torch.empty_like(q, dtype=q_dtype)
        if has_k_out:
            return q, activations[out_place + 1]
        return q, None if omits_k else torch.empty_like(k) if new_k else k

    tensors, stored = ({}, []) if cache is None else named_tensors(cache)
    others = tensors | {"slots": call.slots} | finishing_tensors(options) | table_tensors(call)
    return changed, stored + written_names(changed, given, options), others, allocate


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


def _fitting_sinks(sinks: Sinks, *parts: tuple[str, Operand | None, str]) -> Sinks:
    """Each part has a new tensor's name, that tensor, and the name of its cache."""
    for place, (name, new, cache_name) in enumerate(parts):
        check_fit(name, new, cache_name, sinks[place])
    return sinks


def check_fit(name: str, new: Operand | None, cache_name: str, sink: Sink | None) -> None:
    if new is None and sink is not None:
        raise wrong_type(name, None, f"a tensor, unless {cache_name} is None too")
    if new is not None and sink is None:
        raise ValueError(f"{name} is given, but {cache_name} is None")
    if new is None or sink is None:
        return
    cache = sink.operand
    check_device(cache_name, cache.tensor, name, new.tensor.device)
    if new.size(2) != cache.size(2) or new.width != cache.width:
        came, fits = (
            f"{side.size(2)} heads of {side.width}" if cache.has_head_axis else f"{side.width} channels"
            for side in (new, cache)
        )
        raise ValueError(f"{name} must have {fits} to fit {cache_name} {list(cache.tensor.shape)}, got {came}")


APPEND_KV = Op(
    "append_kv",
    ("k", "v", "q"),
    _validate_kv,
    (("q",), ("k",)),
    given_outputs=("q_out", "k_out"),
    is_inference=True,
)
APPEND_MLA = Op(
    "append_mla",
    ("latent", "k_pe", "q", "q_nope"),
    _validate_mla,
    (("q", "q_nope"), ("k_pe",)),
    given_outputs=("q_out",),
    is_inference=True,
)
