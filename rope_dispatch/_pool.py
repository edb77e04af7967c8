"""Caches that are views of a larger buffer, as the compiler must see them.

Given two mutated views of one buffer, Inductor clones the buffer at each call, or bakes in their
offsets and then writes to the wrong layer. So compiled code gets the whole buffer as one flat tensor,
the same one for every cache in it, and a string that says where K and V lie. Dynamo guards on a
string, where it would make ints symbolic.
"""

import weakref

import torch
from torch import Tensor

# The geometry of a cache that was wrapped inside compiled code, where Dynamo hides its offsets.
UNKNOWN_GEOMETRY = ""

_pools: weakref.WeakValueDictionary[tuple[object, ...], Tensor] = weakref.WeakValueDictionary()


def pooled(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor | None, str | None]:
    """The tensors that compiled code mutates, and their geometry. V's is None if it is K's too."""
    shared = k.untyped_storage() is v.untyped_storage()
    if not shared and k.is_contiguous() and v.is_contiguous():
        return mark_static_address(k), mark_static_address(v), None
    mark_static(k)  # in case the compiled code reads the caller's views as well
    mark_static(v)
    return _pool_of(k), None if shared else _pool_of(v), f"{_describe(k)};{_describe(v)}"


# These two set the marks of their namesakes in torch._dynamo, whose import would cost every user a second.
def mark_static(tensor: Tensor) -> None:
    vars(tensor).update(_dynamo_static_indices=set(range(tensor.ndim)), _has_dynamo_dim_marking=True)


def mark_static_address(tensor: Tensor) -> Tensor:
    """Without this, "reduce-overhead" gives up CUDA graphs for code that writes the tensor."""
    vars(tensor).setdefault("_dynamo_static_input_type", "unguarded")
    return tensor


def cache_views(k: Tensor, v: Tensor | None, geometry: str | None) -> tuple[Tensor, Tensor]:
    """The inverse of `pooled`."""
    v = k if v is None else v
    if not geometry:
        return k, v
    k_geometry, v_geometry = geometry.split(";")
    return _view(k, k_geometry), _view(v, v_geometry)


def refuse_unknown_offsets(k: Tensor, v: Tensor) -> None:
    """For the fake tensors of a cache of `UNKNOWN_GEOMETRY`.

    Inductor misplaces a view of an input that does not start its buffer, and one that a symbolic int picks.
    Dynamo makes this error a graph break where one is allowed.
    """
    shape_env = getattr(getattr(k, "fake_mode", None), "shape_env", None)
    inputs = [it.fake for it in getattr(shape_env, "tracked_fakes", None) or () if isinstance(it.fake, Tensor)]
    for cache in (k, v):
        storage, offset = cache.untyped_storage(), cache.storage_offset()
        sources = [it for it in inputs if it.untyped_storage() is storage]
        if not sources or (len(sources) == 1 and sources[0] is cache):
            continue
        layer_bytes = sum(it.numel() * it.element_size() for it in (k, v) if it.untyped_storage() is storage)
        is_picked_by_an_int = _symbols(offset) - _symbols(*(size for it in sources for size in it.shape))
        is_misplaced = is_picked_by_an_int or any(it.storage_offset() != 0 for it in sources)
        if is_misplaced and storage.nbytes() >= 2 * layer_bytes:
            raise NotImplementedError(
                "this cache is one layer of a larger buffer, and wrapped inside compiled code it could be written "
                "in another layer's place; wrap it outside the compiled code"
            )


def _symbols(*numbers: int | torch.SymInt) -> set[object]:
    return {symbol for it in numbers if isinstance(it, torch.SymInt) for symbol in it.node.expr.free_symbols}


def _pool_of(view: Tensor) -> Tensor:
    storage = view.untyped_storage()
    key = storage._cdata, storage.nbytes(), view.dtype, view.is_inference()
    if (pool := _pools.get(key)) is None:
        with torch.inference_mode(view.is_inference()):
            pool = _pools[key] = view.as_strided((storage.nbytes() // view.element_size(),), (1,), 0)
        mark_static(mark_static_address(pool))
    return pool


def _describe(view: Tensor) -> str:
    # The base's shape is unused here, but graphs that read the caller's views depend on it.
    base = view if view._base is None else view._base
    parts = [view.storage_offset()], view.shape, view.stride(), base.shape
    return "/".join(",".join(map(str, part)) for part in parts)


def _view(pool: Tensor, geometry: str) -> Tensor:
    (offset,), shape, strides = [[int(word) for word in part.split(",")] for part in geometry.split("/")[:3]]
    return pool.as_strided(shape, strides, offset)  # not of a slice: Inductor 2.11 would drop its offset
