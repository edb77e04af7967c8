"""The peers' cache writes, as the compiler must see them: one op each, which takes the caller's own tensors.

Given a view of a cache that was made in the graph, Inductor copies the cache, or misplaces the view
if the cache does not start its buffer. So the op makes the views, where Inductor does not look.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.compiler import is_dynamo_compiling

from .._dispatch import override
from .._graph_inputs import refuse_bare_layers

# Exported programs name these ops, so a schema may only ever gain arguments at its end, with defaults.
_LIBRARY = torch.library.Library("rope_dispatch_compat", "DEF")


def register_store(name: str, parameters: str, store: Callable[..., Any], results: str = "()") -> Any:
    """`store` takes the parameters and then a backend. On fake tensors it only validates."""
    cache_places = [place for place, parameter in enumerate(parameters.split(",")) if "!" in parameter]

    def caches(arguments: tuple[Any, ...]) -> list[Tensor]:
        return [arguments[place] for place in cache_places if isinstance(arguments[place], Tensor)]

    def fake(*arguments: Any) -> Any:
        refuse_bare_layers(caches(arguments))
        return store(*arguments)

    tags = torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides
    _LIBRARY.define(f"{name}({parameters}, str? backend) -> {results}", tags=tags)
    # After a graph break Dynamo would trace the kernel. Unlike torch.compiler.disable, this imports it lazily.
    _LIBRARY.impl(name, _disable_dynamo(store), "CompositeExplicitAutograd")
    op = getattr(torch.ops.rope_dispatch_compat, name).default
    torch.library.register_fake(op, fake, lib=_LIBRARY)

    def call(*arguments: Any) -> Any:
        if is_dynamo_compiling():  # with symbolic sizes, V would land on K
            for cache in caches(arguments):
                torch._dynamo.mark_static(cache)
        return op(*arguments, override.order)

    return call
