"""The peers' cache writes, as the compiler must see them: one op each, which takes the caller's own tensors.

Given a view of a cache that was made in the graph, Inductor (2.9 to 2.16) copies the cache, or misplaces
the view if the cache does not start its buffer. So the op makes the views, where Inductor does not look.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._base.library import register
from .._dispatch import override
from .._paging.graph_inputs import refuse_bare_layers
from ..backends._support.torch_internals import mark_static_while_compiling

_LIBRARY = torch.library.Library("rope_dispatch_compat", "DEF")


def register_store(name: str, parameters: str, store: Callable[..., Any], results: str = "()") -> Any:
    """`store` takes the parameters and then a backend. On fake tensors it only validates."""
    cache_places = [place for place, parameter in enumerate(parameters.split(",")) if "!" in parameter]

    def caches(arguments: tuple[Any, ...]) -> list[Tensor]:
        return [arguments[place] for place in cache_places if isinstance(arguments[place], Tensor)]

    def fake(*arguments: Any) -> Any:
        refuse_bare_layers(caches(arguments))
        return store(*arguments)

    op = register(f"{name}({parameters}, str? backend) -> {results}", store, fake, _LIBRARY)

    def call(*arguments: Any) -> Any:
        # With dynamic shapes, Inductor (2.9 to 2.16) loses V's storage offset and writes V over K.
        if is_dynamo_compiling():
            for cache in caches(arguments):
                mark_static_while_compiling(cache)
        return op(*arguments, override.order)

    return call
