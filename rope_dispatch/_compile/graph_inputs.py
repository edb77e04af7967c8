"""For fake kernels: whether the graph being compiled could write a cache in another layer's place.

All of this works around the fault of torch 2.9 to 2.16 that `pool.py` explains. A fake kernel runs twice: in Dynamo,
which knows only the inputs read so far, and in AOTAutograd, which knows them all but has new fake tensors for them.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from ..backends._torch.internals import (
    UnsupportedFakeTensorException,
    base_of,
    example_value,
    free_symbols,
    guard_storage_offset,
    has_storage,
    storage_id,
    tracked_inputs,
    when_dynamo_has_the_graph,
)
from .copied_caches import MISPLACES_COPIES, refuse_misplaced_copies


def pin_if_inputs_overlap(caches: Sequence[Tensor], fingerprint: torch.SymInt) -> None:
    """Makes the graph serve this layer alone: reading the symbolic fingerprint makes Dynamo guard on its value."""
    inputs = _inputs(caches[0])
    if not inputs or any(_may_overlap(aliases) for cache in caches for aliases in _aliases(inputs, cache)):
        int(fingerprint)


def guard_offsets_of_aliases(caches: Sequence[Tensor]) -> None:
    """Guards the offsets of the other inputs in a cache's buffer, which torch also bakes in without a guard."""
    if not torch.compiler.is_exporting():
        when_dynamo_has_the_graph(_guard_offsets, caches)


def _guard_offsets(caches: Sequence[Tensor], graph_module: torch.fx.GraphModule) -> None:
    """Runs when Dynamo has the whole graph, and so all of its inputs."""
    inputs = _inputs(caches[0])
    groups = (aliases for cache in caches for aliases in _aliases(inputs, cache) if _may_overlap(aliases))
    baked = {id(tensor) for aliases in groups for tensor in aliases}
    offsets = []
    for tracked in tracked_inputs(caches[0]):
        if id(tracked.fake) in baked:
            guard_storage_offset(tracked.source)
            offsets.append(example_value(tracked.fake.storage_offset()))
    if offsets:
        # AOTAutograd's cache is keyed by the graph's code and not by offsets, so they go into the code.
        graph = graph_module.graph
        with graph.inserting_before(graph.output_node()):
            graph.call_function(max, (0, *offsets))
        graph_module.recompile()


def refuse_unknown_offsets(caches: Sequence[Tensor]) -> None:
    """For a cache that was wrapped inside compiled code.

    Inductor (2.9 to 2.16) misplaces a view of an input that does not start its buffer, and one that
    a symbolic int picks.
    """
    advice = (
        "this cache is one layer of a larger buffer, and wrapped inside compiled code it could be written "
        "in another layer's place; wrap it outside the compiled code"
    )
    for cache in caches:
        storage, offset, sources = cache.untyped_storage(), cache.storage_offset(), _sources(cache)
        if not sources or (len(sources) == 1 and sources[0] is cache):
            continue
        sizes = (size for source in sources for size in source.shape)
        is_picked_by_an_int = free_symbols(offset) - free_symbols(*sizes)
        is_misplaced = is_picked_by_an_int or any(source.storage_offset() != 0 for source in sources)
        if is_misplaced and storage.nbytes() >= 2 * _layer_bytes(cache, caches):
            raise NotImplementedError(advice)  # Dynamo makes this a graph break where one is allowed
    _refuse_overlapping_inputs(caches, advice)
    _refuse_slices_to_be_copied(caches)


def refuse_bare_layers(caches: Sequence[Tensor]) -> None:
    """For cache tensors that are passed with no `KVCache` to say where they lie."""
    advice = (
        "the cache shares a buffer with another input and with other layers, and compiled code could "
        "write to the wrong layer; wrap them in a KVCache outside the compiled code and call append_kv, "
        "or give each layer a buffer of its own"
    )
    storage = caches[0].untyped_storage()
    is_shared = len(caches) == 2 and storage is caches[1].untyped_storage()
    if is_shared and storage.nbytes() >= 2 * _layer_bytes(caches[0], caches):
        raise NotImplementedError(advice)  # Dynamo makes this a graph break where one is allowed
    _refuse_overlapping_inputs(caches, advice)
    _refuse_slices_to_be_copied(caches)
    refuse_misplaced_copies()
    guard_offsets_of_aliases(caches)


def _refuse_slices_to_be_copied(caches: Sequence[Tensor]) -> None:
    """The cases of `copied_caches.py` that show in Dynamo, which makes the error a graph break where one is allowed."""
    if not MISPLACES_COPIES:
        return
    for cache in caches:
        storage, sources = cache.untyped_storage(), _sources(cache)
        # Inputs that overlap become views of one, which an op may write twice. Two others it may not.
        are_apart = len(sources) > 1 and not _may_overlap(sources)
        is_written_twice = are_apart and sum(other.untyped_storage() is storage for other in caches) > 1
        if is_written_twice or _is_misplaced_view(cache, sources):
            raise NotImplementedError(
                "torch before 2.13 would corrupt this cache, as its tensors are slices of a buffer; "
                "wrap them in a KVCache or an MLACache outside the compiled code"
            )


def _is_misplaced_view(cache: Tensor, sources: list[Tensor]) -> bool:
    """Whether the graph takes it from a slice: one that came in, or one that it views in a dtype of another size."""
    if any(source is cache for source in sources):
        return False
    view = cache if (base := base_of(cache)) is None else base  # a view in another dtype is its own base
    return any(
        source.storage_offset() != 0 or (source.element_size() != cache.element_size() and view.storage_offset() != 0)
        for source in sources
    )


def _refuse_overlapping_inputs(caches: Sequence[Tensor], advice: str) -> None:
    """A graph that gets every layer of the buffer is let through: it has no other layer to be reused for."""
    for cache in caches:
        for aliases in _aliases(_inputs(cache), cache):
            unseen_bytes = example_value(cache.untyped_storage().nbytes()) - _covered_bytes(aliases, _bytes(cache))
            if unseen_bytes >= _layer_bytes(cache, caches) and _may_overlap(aliases):
                raise UnsupportedFakeTensorException(advice)  # a graph break even when AOTAutograd meets it


def _aliases(inputs: list[Tensor], cache: Tensor) -> list[list[Tensor]]:
    """The inputs in each buffer that could be the cache's. AOTAutograd's tensors match Dynamo's only in size."""
    buffers = defaultdict(list)
    for tensor in inputs:
        storage = tensor.untyped_storage()
        if example_value(storage.nbytes()) == example_value(cache.untyped_storage().nbytes()):
            buffers[storage_id(storage)].append(tensor)
    return list(buffers.values())


def _may_overlap(aliases: list[Tensor]) -> bool:
    """No less cautious than AOTAutograd, for which only contiguous tensors are sure to lie apart."""
    if len(aliases) < 2:
        return False
    for alias in aliases:
        if free_symbols(alias.storage_offset(), *alias.shape, *alias.stride()) or not alias.is_contiguous():
            return True
    spans = sorted((example_value(alias.storage_offset()) * alias.element_size(), _bytes(alias)) for alias in aliases)
    return any(start + size > next_start for (start, size), (next_start, _) in itertools.pairwise(spans))


def _covered_bytes(aliases: list[Tensor], cache_bytes: int) -> int:
    """The bytes of the layers that the graph gets: its smallest inputs that could hold the cache, of one shape."""
    layer_bytes = min((_bytes(alias) for alias in aliases if _bytes(alias) >= cache_bytes), default=0)
    offsets = defaultdict(set)
    for alias in aliases:
        if _bytes(alias) == layer_bytes:
            geometry = tuple(map(example_value, (*alias.shape, *alias.stride())))
            offsets[geometry].add(example_value(alias.storage_offset()))
    return layer_bytes * max(map(len, offsets.values()), default=0)


def _layer_bytes(cache: Tensor, caches: Sequence[Tensor]) -> int:
    return sum(_bytes(other) for other in caches if other.untyped_storage() is cache.untyped_storage())


def _bytes(tensor: Tensor) -> int:
    return example_value(tensor.numel()) * tensor.element_size()


def _sources(cache: Tensor) -> list[Tensor]:
    """The inputs in the cache's own buffer."""
    return [tensor for tensor in _inputs(cache) if tensor.untyped_storage() is cache.untyped_storage()]


def _inputs(fake: Tensor) -> list[Tensor]:
    fakes = (tracked.fake for tracked in tracked_inputs(fake))
    return list({id(tensor): tensor for tensor in fakes if isinstance(tensor, Tensor) and has_storage(tensor)}.values())
