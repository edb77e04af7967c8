"""For fake kernels: keeps Inductor, before torch 2.13, from copying a cache that does not start its buffer.

Where it cannot let an op write a tensor in place, it writes a copy, and copies that back. It reads the copy from
twice the tensor's offset, so every slot that the op leaves alone gets another's contents.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends._torch.internals import base_of, example_value, node_being_lowered

MISPLACES_COPIES = torch.__version__ < "2.13"


def break_before_misplaced_copies(
    caches: Sequence[Tensor], inputs: list[Tensor], may_overlap: Callable[[list[Tensor]], bool]
) -> None:
    """The cases that show in Dynamo, which makes the error a graph break where one is allowed."""
    if not MISPLACES_COPIES:
        return
    for cache in caches:
        storage = cache.untyped_storage()
        sources = [tensor for tensor in inputs if tensor.untyped_storage() is storage]
        # Inputs that overlap become views of one, which an op may write twice. Two others it may not.
        are_apart = len(sources) > 1 and not may_overlap(sources)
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


def refuse_misplaced_copies() -> None:
    """Any other case shows only in Inductor's final graph."""
    if not MISPLACES_COPIES or (node := node_being_lowered()) is None:
        return
    for argument in node.all_input_nodes:
        copy = _viewed(argument)
        if copy.target is torch.ops.aten.clone.default and copy.args[0].target is torch.ops.aten.as_strided.default:
            source = _viewed(copy.args[0])
            if source.op == "placeholder" and example_value(source.meta["val"].storage_offset()) != 0:
                raise RuntimeError(
                    "this graph makes Inductor copy a cache that is a slice of a buffer, which torch before 2.13 "
                    "would corrupt; read what the cache held in a graph before the one that writes it, "
                    "or give each layer's K and V buffers of their own"
                )


def _viewed(node: Any) -> Any:
    while getattr(node.target, "is_view", False):
        node = node.args[0]
    return node
