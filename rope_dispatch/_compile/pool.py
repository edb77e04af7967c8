"""Caches that are views of a larger buffer, as the compiler must see them.

When a graph writes one of several inputs that overlap, torch (2.9 to 2.16) bakes their storage offsets into
it, and does not guard them. Reused for another layer of a pool, the graph writes the first layer again.
So a cache reaches compiled code in one of three forms:

| K, V and any dynamic scales are | the graph gets | its geometry is |
|---|---|---|
| each a whole buffer | those tensors | None |
| contiguous slices of separate buffers | those tensors | a fingerprint, guarded only if the graph's inputs overlap |
| anything else | each buffer as one flat pool | a string that says where they lie, always guarded |

Dynamo guards on a string, where it would make ints symbolic. Exported programs hold the string.
"""

import functools
import hashlib
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._base.checks import name_of
from .._base.options import CacheGroup
from ..backends._torch.internals import base_of, mark_static, mark_static_address, maybe_mark_dynamic, storage_id

# The geometry of a cache that was wrapped inside compiled code, where Dynamo hides its offsets.
UNKNOWN_GEOMETRY = ""
# The same for packed rows. The graph gets their bytes as k, and the op takes the views.
PACKED_GEOMETRY = "fp8_ds_mla"
# Where the parts of a packed row end: e4m3 codes, an fp32 scale for each 128 of them, and 64 channels of rope.
CODES_END, SCALES_END, ROPE_END = 512, 528, 656

_pools: weakref.WeakValueDictionary[tuple[object, ...], Tensor] = weakref.WeakValueDictionary()

# The fields that a store writes. A pool replaces the first of them that lies in it, and has that field's index.
WRITTEN_FIELDS = "k", "v", "k_scales", "v_scales"
# The fields that a geometry describes, in its order. The last ones may be left out.
_DESCRIBED_FIELDS = "k", "v", "k_scale", "v_scale", "k_scales", "v_scales"
_FIELDS = CacheGroup._fields


def fields_of(cache: CacheGroup) -> dict[str, Any]:
    """`_asdict`, in a form that every release of torch.compile traces."""
    return dict(zip(_FIELDS, cache, strict=True))


def written_tensors(cache: CacheGroup) -> list[Tensor]:
    return [tensor for tensor in (cache.k, cache.v, cache.k_scales, cache.v_scales) if tensor is not None]


def has_e8m0(cache: CacheGroup) -> bool:
    """Inductor (2.9 and 2.13) cannot compile an op that writes such a tensor, so the graph gets its pool, as bytes."""
    return any(tensor.dtype == torch.float8_e8m0fnu for tensor in written_tensors(cache))


def pooled(cache: CacheGroup) -> CacheGroup:
    """The cache as compiled code gets it. A tensor that lies in an earlier one's pool is None."""
    fields = {name: _without_stale_base(value) for name, value in fields_of(cache).items()}
    cache = CacheGroup(**fields)
    written = {name: fields[name] for name in WRITTEN_FIELDS if fields[name] is not None}
    storages = [fields[name].untyped_storage() if name in written else None for name in WRITTEN_FIELDS]
    places = {
        name: storages.index(fields[name].untyped_storage())
        for name in _DESCRIBED_FIELDS
        if fields[name] is not None and fields[name].untyped_storage() in storages
    }
    are_plain = all(WRITTEN_FIELDS[place] == name and fields[name].is_contiguous() for name, place in places.items())
    are_plain &= not has_e8m0(cache)
    if are_plain:
        for tensor in written.values():
            mark_static_address(tensor)
        if all(tensor.nbytes == tensor.untyped_storage().nbytes() for tensor in written.values()):
            return cache

    for tensor in written.values():
        mark_static(tensor)  # with dynamic shapes, Inductor (2.9 to 2.13) loses the offsets of views that overlap
    geometry = ";".join(_describe(fields[name], places[name]) if name in places else "" for name in _DESCRIBED_FIELDS)
    if are_plain:
        return cache._replace(geometry=_fingerprint(geometry, cache.k.device))
    pools = dict.fromkeys(places)
    for name in (WRITTEN_FIELDS[place] for place in set(places.values())):
        storage = written[name].untyped_storage()
        dtypes = {tensor.dtype for tensor in written.values() if tensor.untyped_storage() is storage}
        pools[name] = _pool_of(written[name], as_bytes=len(dtypes) > 1 or torch.float8_e8m0fnu in dtypes)
    fields.update(pools, geometry=geometry)
    return CacheGroup(**fields)


def unpooled(cache: CacheGroup) -> CacheGroup:
    """The inverse of `pooled`."""
    if cache.geometry is None:
        return cache
    fields = fields_of(cache)
    fields["geometry"] = None
    if isinstance(cache.geometry, str) and cache.geometry == PACKED_GEOMETRY:
        fields["k"], fields["k_scales"], fields["v"] = packed_views(cache.k)
    elif isinstance(cache.geometry, str):
        pools = cache.k, cache.k if cache.v is None else cache.v, cache.k_scales, cache.v_scales
        for place, description in enumerate(cache.geometry.split(";")):
            if description:
                fields[_DESCRIBED_FIELDS[place]] = _view(pools, description, place % 2)
    return CacheGroup(**fields)


def packed_views(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, the scales and the rope."""
    codes, scales, rope = rows[..., :CODES_END], rows[..., CODES_END:SCALES_END], rows[..., SCALES_END:]
    return codes.view(torch.float8_e4m3fn), scales.view(torch.float32), rope.view(torch.bfloat16)


def pool_beside(buffer: Tensor) -> Tensor:
    """The pool of the caches that view these bytes in other dtypes, made so that a graph may also take `buffer`.

    The two must then have the same base, which a view in another dtype has lost.
    """
    mark_static(buffer)
    return _pool_of(buffer, as_bytes=True)


def _without_stale_base(field: Any) -> Any:
    """A view that got other memory, as by `k.data = ...`, keeps its base, which torch 2.9 and 2.13 would write."""
    base = base_of(field) if isinstance(field, Tensor) else None
    return field if base is None or base.untyped_storage() is field.untyped_storage() else field.detach()


def _fingerprint(geometry: str, device: torch.device) -> Tensor:
    """An empty tensor whose last size is a hash of the geometry.

    The size is symbolic, so all layers share one graph until `graph_inputs.pin_if_inputs_overlap` reads it.
    """
    size = 2 + int.from_bytes(hashlib.sha256(geometry.encode()).digest()[:6], "little")
    fingerprint = torch.empty(0, size, dtype=torch.uint8, device=device)
    maybe_mark_dynamic(fingerprint, 1)
    return fingerprint


def _pool_of(view: Tensor, as_bytes: bool) -> Tensor:
    """A buffer has one pool: AOTAutograd (2.9 and 2.13) refuses to write inputs that overlap in two dtypes."""
    storage = view.untyped_storage()
    key = storage_id(storage), storage.nbytes(), view.is_inference()
    if (pool := _pools.get(key)) is None:
        with torch.inference_mode(view.is_inference()):
            if view.dtype != torch.uint8 and (as_bytes or storage.nbytes() % view.element_size()):
                # A view of another dtype has lost its base. Without one, the pool still matches a whole buffer.
                pool = view.as_strided((1,), (1,)).view(torch.uint8).as_strided((storage.nbytes(),), (1,), 0).detach()
            else:
                pool = view.as_strided((storage.nbytes() // view.element_size(),), (1,), 0)
            _pools[key] = pool
        mark_static(mark_static_address(pool))
    return pool


def _describe(view: Tensor, pool: int) -> str:
    # The base's shape is unused here, but graphs that read the caller's views depend on it.
    base = view if (base := base_of(view)) is None else base
    fields = [view.storage_offset()], view.shape, view.stride(), base.shape, [name_of(view.dtype)], [pool]
    return "/".join(",".join(map(str, field)) for field in fields)


def _view(pools: tuple[Any, ...], description: str, default_pool: int) -> Tensor:
    place, dtype, geometry = (_parsed if is_dynamo_compiling() else _parsed_once)(description)
    pool: Tensor = pools[default_pool if place is None else place]
    if dtype is not None and dtype != pool.dtype:
        per_element = max(1, dtype.itemsize // pool.dtype.itemsize)
        pool = pool[: pool.shape[0] - pool.shape[0] % per_element].view(dtype)
    return pool.as_strided(*geometry)  # not of a slice: Inductor 2.11 would drop its offset


def _parsed(description: str) -> tuple[int | None, torch.dtype | None, tuple[Any, ...]]:
    """The pool, the dtype, and the arguments of `as_strided`. Version 1 of the format names only the last."""
    fields = description.split("/")
    (offset,), shape, strides = [[int(word) for word in field.split(",") if word] for field in fields[:3]]
    place, dtype = (int(fields[5]), getattr(torch, fields[4])) if len(fields) > 4 else (None, None)
    return place, dtype, (shape, strides, offset)


_parsed_once = functools.lru_cache(maxsize=4096)(_parsed)
