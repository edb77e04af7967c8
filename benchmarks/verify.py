"""No contestant is timed before its result has been checked against float64."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .contestants import Entry, plain_append, plain_mla
from .workloads import Layer, MlaLayer, Step


def _compare(name: str, results: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    """Head by head, so that one wrong token cannot hide in an average."""
    for result, exact in zip(results, expected, strict=True):
        error = ((result.double() - exact).norm(dim=-1) / exact.norm(dim=-1)).max().item()
        if not error <= torch.finfo(result.dtype).eps:
            raise SystemExit(f"{name} gives a wrong result: relative error {error:.3g} in a {result.dtype} head")


def verify_serving(name: str, contestant: Callable[[Layer], Entry], step: Step, stores: bool) -> None:
    layer = Layer(step)
    q, k, v, k_cache, v_cache = (x.double() for x in (layer.q, layer.k, layer.v, layer.cache.k, layer.cache.v))
    flat_caches = k_cache.flatten(0, 1), v_cache.flatten(0, 1)
    plain_append(v, *flat_caches, step.slots, q, k, step.cos_sin.double(), step.positions, step.model.style)
    entry = contestant(layer)
    entry.run()
    if stores:
        _compare(name, entry.results or (layer.q, layer.cache.k, layer.cache.v), (q, k_cache, v_cache))
    else:
        _compare(name, (layer.q, layer.k), (q, k))


def verify_mla(name: str, contestant: Callable[[MlaLayer], Entry], layer: MlaLayer) -> None:
    q, kv, k_pe, cos, sin = (x.double() for x in (layer.q, layer.kv, layer.k_pe, layer.table.cos, layer.table.sin))
    _compare(name, contestant(layer).run(), plain_mla(q, kv, k_pe, cos, sin, inplace=False))
