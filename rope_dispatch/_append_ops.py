"""The append functions as PyTorch's compilers see them. They write the cache alone, and return new tensors.

An empty result stands for one that is absent, or that is the input as it was.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from . import _run, _validate
from ._graph_inputs import guard_offsets_of_aliases, pin_if_inputs_overlap, refuse_unknown_offsets
from ._library import AXES, NORMS, register
from ._ops import allocate
from ._pool import UNKNOWN_GEOMETRY, cache_views
from ._validate import Checked, Settings
from .backends.base import Call, Outputs

_KV_OPTIONS = AXES | {"k_scale": "Tensor? k_scale=None", "v_scale": "Tensor? v_scale=None"} | NORMS
_FINGERPRINT = "SymInt cache_fingerprint=0"  # see `_pool`
_APPEND_KV = (
    "append_kv(Tensor k, Tensor v, Tensor? q, Tensor(a!) cache_k, Tensor(b!)? cache_v, str cache_layout, "
    "str? cache_geometry, Tensor slots, Tensor? cos, Tensor? sin, Tensor? positions, str? style, str layout, "
    f"int rotary_offset, str? backend, {', '.join(_KV_OPTIONS.values())}, {_FINGERPRINT}) "
    "-> (Tensor, Tensor)"
)
_APPEND_MLA = (
    "append_mla(Tensor latent, Tensor k_pe, Tensor? q, Tensor(a!) cache_latent, Tensor(b!)? cache_rope, "
    "str? cache_geometry, Tensor? scale, Tensor slots, Tensor? cos, Tensor? sin, Tensor? axis_masks, "
    f"Tensor? positions, str? style, str layout, str? backend, {_FINGERPRINT}) -> (Tensor, Tensor)"
)


def run(call: Call, checked: Checked) -> Outputs:
    it, rotates = checked.settled(Settings(*call.settings)), checked.rotation is not None
    first, second, q = call.activations
    tensors = first, second, q, it.cache_k, it.cache_v
    geometry, fingerprint = it.cache_geometry, 0
    if isinstance(geometry, Tensor):
        geometry, fingerprint = None, it.cache_geometry.shape[1]
    if call.op is _validate.append_mla:
        rotation = it.cos, it.sin, it.axis_masks, call.positions, it.style, it.layout
        q_out, k_out = _append_mla(*tensors, geometry, it.k_scale, call.slots, *rotation, call.order, fingerprint)
        return q_out if rotates and q is not None else q, k_out if rotates else second
    cache = it.cache_layout, geometry
    rotation = it.cos, it.sin, call.positions, it.style, it.layout, it.offset
    options = [getattr(it, name) for name in _KV_OPTIONS]
    q_out, k_out = _append_kv(*tensors, *cache, call.slots, *rotation, call.order, *options, fingerprint)
    new_q, new_k = (rotates or name in checked.norms for name in "qk")
    return q_out if new_q and q is not None else q, k_out if new_k else first


def _unpooled(settings: Settings, fingerprint: int | torch.SymInt = 0) -> Settings:
    """The settings as an eager call has them. On fake tensors, also keeps the graph from writing another layer."""
    geometry = settings.cache_geometry
    k, v, k_scale, v_scale = cache_views(
        settings.cache_k, settings.cache_v, geometry, settings.k_scale, settings.v_scale
    )
    if geometry == UNKNOWN_GEOMETRY:
        refuse_unknown_offsets(k, v)
    if isinstance(k, FakeTensor):
        guard_offsets_of_aliases((k, v))
    if isinstance(fingerprint, torch.SymInt):
        pin_if_inputs_overlap((k, v), fingerprint)
    return settings._replace(cache_k=k, cache_v=v, cache_geometry=None, k_scale=k_scale, v_scale=v_scale)


def _kv_call(k: Tensor, v: Tensor, q: Tensor | None, cache_k: Tensor, cache_v: Tensor | None, *rest: Any) -> Call:
    cache_layout, geometry, slots, cos, sin, positions, style, layout, offset, order, *options = rest
    named = dict(zip(_KV_OPTIONS, options, strict=False))  # the dispatcher drops trailing defaults
    named |= {"cache_k": cache_k, "cache_v": cache_v, "cache_layout": cache_layout, "cache_geometry": geometry}
    settings = _unpooled(Settings(cos, sin, style, layout, offset, **named), *options[len(_KV_OPTIONS) :])
    return Call(_validate.append_kv, order, (k, v, q), positions, slots, settings)


def _mla_call(latent: Tensor, k_pe: Tensor, q: Tensor | None, *rest: Any) -> Call:
    cache_k, cache_v, geometry, scale, slots, cos, sin, axis_masks, positions, style, layout, order, *fingerprint = rest
    cache = {"cache_k": cache_k, "cache_v": cache_v, "cache_geometry": geometry, "k_scale": scale}
    settings = _unpooled(Settings(cos, sin, style, layout, axis_masks=axis_masks, **cache), *fingerprint)
    return Call(_validate.append_mla, order, (latent, k_pe, q), positions, slots, settings)


def _register(schema: str, make_call: Callable[..., Call]) -> Any:
    def kernel(outputs_of: Callable[[Call], Outputs]) -> Callable[..., Outputs]:
        def run_op(*arguments: Any) -> Outputs:
            outputs, inputs = outputs_of(make_call(*arguments)), arguments[:3]
            return tuple(
                inputs[0].new_empty(0) if output is None or any(output is it for it in inputs) else output
                for output in outputs
            )

        return run_op

    return register(schema, kernel(_run.run_without_grad), kernel(allocate))


_append_kv = _register(_APPEND_KV, _kv_call)
_append_mla = _register(_APPEND_MLA, _mla_call)
