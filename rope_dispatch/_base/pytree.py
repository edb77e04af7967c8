"""Lets our references to tensors be inputs of an exported program, and be saved with it."""

from collections.abc import Callable
from typing import Any

import torch

from ..backends._torch.internals import pytree


def register_reference(
    cls: type, take_apart: Callable[[Any], tuple[dict[str, Any], Any]], rebuild: Callable[[Any, Any], Any]
) -> None:
    """`take_apart` gives the leaves by attribute name, and a context. Saved programs hold their order.

    `k_scale` must come before `k`, because torch.export replaces names in its guards as text.
    """

    def flatten(reference: Any) -> tuple[list[Any], Any]:
        leaves, context = take_apart(reference)
        return list(leaves.values()), context

    def flatten_with_keys(reference: Any) -> tuple[list[Any], Any]:
        leaves, context = take_apart(reference)
        return [(pytree.GetAttrKey(name), leaf) for name, leaf in leaves.items()], context

    torch.serialization.add_safe_globals([cls])
    name = f"rope_dispatch.{cls.__name__}"
    pytree.register_pytree_node(
        cls, flatten, rebuild, serialized_type_name=name, flatten_with_keys_fn=flatten_with_keys
    )
