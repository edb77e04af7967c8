"""Caches that are views of a larger buffer, as the compiler must see them.

When a graph writes one of several inputs that overlap, torch (2.9 to 2.16) bakes their storage offsets into
it, and does not guard them. Reused for another layer of a pool, the graph writes the first layer again.
So a cache reaches compiled code in one of three forms:

| K and V are | the graph gets | its geometry is |
|---|---|---|
| each a whole buffer | K and V | None |
| contiguous slices of two buffers | K and V | a fingerprint, guarded only if the graph's inputs overlap |
| anything else | each buffer as one flat pool | a string that says where they lie, always guarded |

Dynamo guards on a string, where it would make ints symbolic. Exported programs hold the string.
"""

import hashlib
import weakref

import torch
from torch import Tensor

from .._base.options import CacheGroup
from ..backends._support.torch_internals import (
    base_of,
    mark_static,
    mark_static_address,
    maybe_mark_dynamic,
    storage_id,
)

# The geometry of a cache that was wrapped inside compiled code, where Dynamo hides its offsets.
UNKNOWN_GEOMETRY = ""

_pools: weakref.WeakValueDictionary[tuple[object, ...], Tensor] = weakref.WeakValueDictionary()


def pooled(cache: CacheGroup) -> CacheGroup:
    """The cache as compiled code gets it. V's pool is None if it is K's too, and so is a scale that lies in a pool."""
    k, v, k_scale, v_scale = cache.k, cache.v, cache.k_scale, cache.v_scale
    assert v is not None
    storages = [k.untyped_storage(), v.untyped_storage()]
    is_shared = storages[0] is storages[1]
    inner = [it if it is not None and it.untyped_storage() in storages else None for it in (k_scale, v_scale)]
    are_plain = not is_shared and k.is_contiguous() and v.is_contiguous() and all(it is None for it in inner)
    if are_plain and all(it.nbytes == it.untyped_storage().nbytes() for it in (k, v)):
        return cache._replace(k=mark_static_address(k), v=mark_static_address(v))

    mark_static(k)  # with dynamic shapes, Inductor (2.9 to 2.13) loses the offsets of views that overlap
    mark_static(v)
    geometry = ";".join(
        "" if view is None else _describe(view, storages.index(view.untyped_storage())) for view in (k, v, *inner)
    )
    if are_plain:
        fingerprint = _fingerprint(geometry, k.device)
        return cache._replace(k=mark_static_address(k), v=mark_static_address(v), geometry=fingerprint)
    k_scale, v_scale = (scale if scale is not it else None for scale, it in zip((k_scale, v_scale), inner, strict=True))
    v_pool = None if is_shared else _pool_of(v)
    return cache._replace(k=_pool_of(k), v=v_pool, geometry=geometry, k_scale=k_scale, v_scale=v_scale)


def unpooled(cache: CacheGroup) -> CacheGroup:
    """The inverse of `pooled`."""
    k, v, geometry, k_scale, v_scale = cache.k, cache.v, cache.geometry, cache.k_scale, cache.v_scale
    v = k if v is None else v
    if isinstance(geometry, str) and geometry != UNKNOWN_GEOMETRY:
        pools, parts = (k, v), [*geometry.split(";"), "", ""]
        k, v = _view(pools, parts[0], 0), _view(pools, parts[1], 1)
        k_scale = _view(pools, parts[2], 0) if parts[2] else k_scale
        v_scale = _view(pools, parts[3], 1) if parts[3] else v_scale
    return CacheGroup(k, v, cache.layout, None, k_scale, v_scale)


def _fingerprint(geometry: str, device: torch.device) -> Tensor:
    """An empty tensor whose last size is a hash of the geometry.

    The size is symbolic, so all layers share one graph until `graph_inputs.pin_if_inputs_overlap` reads it.
    """
    size = 2 + int.from_bytes(hashlib.sha256(geometry.encode()).digest()[:6], "little")
    fingerprint = torch.empty(0, size, dtype=torch.uint8, device=device)
    maybe_mark_dynamic(fingerprint, 1)
    return fingerprint


def _pool_of(view: Tensor) -> Tensor:
    """A buffer has one pool whatever its views' dtypes: a graph may not write inputs that overlap in two dtypes."""
    storage = view.untyped_storage()
    key = storage_id(storage), storage.nbytes(), view.is_inference()
    if (pool := _pools.get(key)) is None:
        with torch.inference_mode(view.is_inference()):
            if storage.nbytes() % view.element_size():
                view = view.as_strided((1,), (1,)).view(torch.uint8)
            pool = _pools[key] = view.as_strided((storage.nbytes() // view.element_size(),), (1,), 0)
        mark_static(mark_static_address(pool))
    return pool


def _describe(view: Tensor, pool: int) -> str:
    # The base's shape is unused here, but graphs that read the caller's views depend on it.
    base = view if (base := base_of(view)) is None else base
    dtype = str(view.dtype).removeprefix("torch.")
    fields = [view.storage_offset()], view.shape, view.stride(), base.shape, [dtype], [pool]
    return "/".join(",".join(map(str, field)) for field in fields)


def _view(pools: tuple[Tensor, Tensor], description: str, default_pool: int) -> Tensor:
    fields = description.split("/")
    (offset,), shape, strides = [[int(word) for word in field.split(",") if word] for field in fields[:3]]
    pool = pools[default_pool]
    if len(fields) > 4:  # version 1 of the format names no dtype and no pool
        pool, dtype = pools[int(fields[5])], getattr(torch, fields[4])
        if dtype != pool.dtype:
            per_element = max(1, dtype.itemsize // pool.dtype.itemsize)
            pool = pool[: pool.shape[0] - pool.shape[0] % per_element].view(dtype)
    return pool.as_strided(shape, strides, offset)  # not of a slice: Inductor 2.11 would drop its offset
