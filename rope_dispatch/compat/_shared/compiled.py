"""The peers' cache writes, as the compiler must see them: one op each, which takes the caller's own tensors.

Given a view of a cache that was made in the graph, Inductor (2.9 to 2.16) copies the cache, or misplaces
the view if the cache does not start its buffer. So the op makes the views, where Inductor does not look.
Inductor also loses the offsets of other views that an op writes, so an op returns those results as new tensors.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from ..._base.checks import check_device, check_tensor
from ..._base.tracing import is_traced_for_onnx
from ..._compile.graph_inputs import refuse_bare_layers
from ..._compile.library import register
from ..._dispatch import override, use_backend
from ...backends._torch.internals import mark_static_while_compiling

LIBRARY = torch.library.Library("rope_dispatch_compat", "DEF")
Kernel = TypeVar("Kernel", bound=Callable[..., Any])


def as_op(
    name: str, parameters: str, results: str = "()", when: Callable[[], bool] = is_compiling, later: str = ""
) -> Callable[[Kernel], Kernel]:
    """Makes a function the kernel of an op, and calls it through that op `when` a tracer needs to see one.

    On fake tensors the function must only validate. The parameters that the schema marks as written must be caches,
    each K followed by its V if it has one. Keywords are an output or None for each result. The op passes it none, and
    its results are copied to them. `later` has the function's last parameters, which a released schema has gained.
    """
    places = [place for place, parameter in enumerate(parameters.split(",")) if "!" in parameter]
    count, tail = len(parameters.split(",")), later and f", {later}"
    pairs = [places[first : first + 2] for first in range(0, len(places), 2)]

    def caches(arguments: tuple[Any, ...], places: list[int]) -> list[Tensor]:
        return [arguments[place] for place in places if isinstance(arguments[place], Tensor)]

    def decorate(kernel: Kernel) -> Kernel:
        def on_backend(*arguments: Any) -> Any:
            own, backend = arguments[:count] + arguments[count + 1 :], arguments[count]
            if backend is None:
                return kernel(*own)
            with use_backend(backend):
                return kernel(*own)

        def fake(*arguments: Any) -> Any:
            for pair in pairs:
                if tensors := caches(arguments, pair):
                    refuse_bare_layers(tensors)
            return on_backend(*arguments)

        op = register(f"{name}({parameters}, str? backend{tail}) -> {results}", on_backend, fake, LIBRARY)

        def call(*arguments: Any, **outputs: Any) -> Any:
            if not when() or is_traced_for_onnx():  # that exporter would drop the op, but the kernel refuses it
                return kernel(*arguments, **outputs)
            # With dynamic shapes, Inductor (2.9 to 2.16) loses V's storage offset and writes V over K.
            if is_dynamo_compiling():
                for cache in caches(arguments, places):
                    mark_static_while_compiling(cache)
            new = op(*arguments[:count], override.order, *arguments[count:])
            return copied_to(new, **outputs) if outputs else new

        return cast(Kernel, call)

    return decorate


def copied_to(results: tuple[Tensor, ...], **outputs: Any) -> tuple[Any, ...]:
    """Copies each result to the caller's output for it, if there is one, and returns what holds it."""
    for (name, output), result in zip(outputs.items(), results, strict=True):
        if output is not None:
            check_output(name, output, result, result.dtype)
    pairs = zip(outputs.values(), results, strict=True)
    return tuple(result if output is None else output.copy_(result) for output, result in pairs)


def check_output(name: str, output: object, like: Tensor, dtype: torch.dtype) -> Tensor:
    tensor = check_tensor(name, output, [dtype])
    check_device(name, tensor, "its input", like.device)
    if tensor.shape != like.shape:
        raise ValueError(f"{name} must have shape {list(like.shape)}, got {list(tensor.shape)}")
    return tensor
