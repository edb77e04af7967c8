"""The peers' cache writes, as the compiler must see them: one op each, which takes the caller's own tensors.

Given a view of a cache that was made in the graph, Inductor (2.9 to 2.16) copies the cache, or misplaces
the view if the cache does not start its buffer. So the op makes the views, where Inductor does not look.
Inductor also loses the offsets of other views that an op writes, so an op returns those results as new tensors.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._base.checks import check_device, check_tensor
from ..._compile.graph_inputs import refuse_bare_layers
from ..._compile.library import register
from ..._dispatch import override
from ...backends._torch.internals import mark_static_while_compiling

LIBRARY = torch.library.Library("rope_dispatch_compat", "DEF")


def register_call(name: str, parameters: str, kernel: Callable[..., Any], results: str = "()") -> Any:
    """Defines an op, and returns a function that calls it on the backend that `use_backend` chose.

    `kernel` takes the parameters and then a backend. On fake tensors it must only validate.
    The parameters that the schema marks as written must be caches, each K followed by its V if it has one.
    """
    places = [place for place, parameter in enumerate(parameters.split(",")) if "!" in parameter]
    pairs = [places[first : first + 2] for first in range(0, len(places), 2)]

    def caches(arguments: tuple[Any, ...], places: list[int]) -> list[Tensor]:
        return [arguments[place] for place in places if isinstance(arguments[place], Tensor)]

    def fake(*arguments: Any) -> Any:
        for pair in pairs:
            if tensors := caches(arguments, pair):
                refuse_bare_layers(tensors)
        return kernel(*arguments)

    op = register(f"{name}({parameters}, str? backend) -> {results}", kernel, fake, LIBRARY)

    def call(*arguments: Any) -> Any:
        # With dynamic shapes, Inductor (2.9 to 2.16) loses V's storage offset and writes V over K.
        if is_dynamo_compiling():
            for cache in caches(arguments, places):
                mark_static_while_compiling(cache)
        return op(*arguments, override.order)

    return call


def copied_to(names: tuple[str, ...], outputs: tuple[Any, ...], results: tuple[Tensor, ...]) -> tuple[Any, ...]:
    """Copies each of an op's results to the caller's output for it, if there is one, and returns what holds it."""
    for name, output, result in zip(names, outputs, results, strict=True):
        if output is not None:
            check_output(name, output, result, result.dtype)
    pairs = zip(outputs, results, strict=True)
    return tuple(result if output is None else output.copy_(result) for output, result in pairs)


def check_output(name: str, output: object, like: Tensor, dtype: torch.dtype) -> Tensor:
    tensor = check_tensor(name, output, [dtype])
    check_device(name, tensor, "its input", like.device)
    if tensor.shape != like.shape:
        raise ValueError(f"{name} must have shape {list(like.shape)}, got {list(tensor.shape)}")
    return tensor
