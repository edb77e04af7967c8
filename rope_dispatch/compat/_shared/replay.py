"""Replays an adapter on the caller's own tensors, so that its checks and its views are made once for each signature.

A signature's first call runs the adapter. Its second runs it under observation. If all that the adapter did was one
launch, on views of its arguments, on constants and on new results, later calls are that launch alone.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._dispatch import override
from ..._ops import run
from ..._routes import Request
from ...backends._torch.internals import in_forward_ad
from ...backends.base import Backend, CallKey, Outputs, Prepared
from ...backends.job import Job
from . import constants

Adapter = TypeVar("Adapter", bound=Callable[..., Any])
# The results of the two plans that launch nothing.
_OBSERVE, _CALL = "observe the adapter", "call the adapter"


class _Spelling:
    """One way to pass an adapter's arguments, by place and by keyword. It is the op of their signatures."""

    def __init__(self, names: Sequence[str], with_tokens: Sequence[str]) -> None:
        places = [names.index(name) for name in with_tokens if name in names]
        others = [place for place in range(len(names)) if place not in places]
        # The values end in a None. Picking that twice makes a tuple of any pick, and no signature counts it.
        self.activations = operator.itemgetter(*places, -1, -1)
        self.options = operator.itemgetter(*others, -1, -1)
        self.result_count: int | None = None  # for an adapter that returns a tuple


def replayed(*with_tokens: str) -> Callable[[Adapter], Adapter]:
    """For an adapter that writes tensors only through our ops, and that reads no values on their device.

    Args:
        with_tokens: The parameters whose first dimension follows the token count. The first must have just that count.
    """

    def decorate(function: Adapter) -> Adapter:
        parameters, spellings = tuple(inspect.signature(function).parameters), dict[tuple[Any, ...], _Spelling]()

        def adapter(*arguments: Any, **keywords: Any) -> Any:
            if is_dynamo_compiling() or in_forward_ad():
                return function(*arguments, **keywords)
            if (spelling := spellings.get(form := (len(arguments), *keywords))) is None:
                result = function(*arguments, **keywords)  # Python refuses a wrong spelling
                spellings.setdefault(form, _Spelling((*parameters[: len(arguments)], *keywords), with_tokens))
                return result
            values = *arguments, *keywords.values(), None
            key = spelling, override.order, spelling.activations(values), None, None, spelling.options(values)
            outputs = run.replayed(*key)
            if type(outputs) is tuple:
                count = spelling.result_count
                return outputs[0] if count is None else outputs[:count]
            if outputs is _OBSERVE:
                return _observed(key, functools.partial(function, *arguments, **keywords))
            result = function(*arguments, **keywords)
            if outputs is None:
                run.remember_route(key, lambda *_: _OBSERVE)
            return result

        # Dynamo limits how often one code object is compiled.
        adapter.__code__ = adapter.__code__.replace(co_name=function.__name__)
        return cast(Adapter, functools.update_wrapper(adapter, function))

    return decorate


def _observed(key: CallKey, call: Callable[[], Any]) -> Any:
    spelling, order, activations, _, _, options = key
    launches: list[tuple[Backend, tuple[Job, ...]] | None] = []
    override.order = Request(order, launches=launches)  # type: ignore[assignment]
    try:
        result = call()
    finally:
        override.order = order
    run.remember_route(key, lambda *_: _CALL)
    if len(launches) == 1 and launches[0] is not None and _are_on(activations[0].device, options):
        backend, (job,) = launches[0]
        results = result if isinstance(result, tuple) else (result,)
        spelling.result_count = len(result) if isinstance(result, tuple) else None
        kept = [tensor for tensor in job.tensors() if constants.is_kept(tensor)]
        if (allocate := _allocator(results, activations, job, kept)) is not None:
            run.remember(backend, key, Prepared((job,), (*results, *kept), allocate))
    return result


def _are_on(device: torch.device, options: tuple[Any, ...]) -> bool:
    """An adapter may read the value of a scale that is on the host."""
    return all(value.device == device for value in options if isinstance(value, Tensor))


def _allocator(results: Outputs, activations: Outputs, job: Job, kept: list[Tensor]) -> Callable[..., Outputs] | None:
    """Makes the results and the job's constants. None unless each result is an activation, or is new and filled."""
    filled = {(tensor.data_ptr(), tensor.nbytes) for tensor in job.written()}
    given = {tensor.untyped_storage().data_ptr() for tensor in activations if tensor is not None}
    sources: list[Any] = []  # for each result: its place among the activations, or its sizes after the first and dtype
    for result in results:
        places = [place for place, activation in enumerate(activations) if activation is result]
        if result is None or len(places) == 1:
            sources.append(-1 if result is None else places[0])
            continue
        is_new = result.untyped_storage().data_ptr() not in given and result.is_contiguous()
        is_filled = result.numel() == 0 or (result.data_ptr(), result.nbytes) in filled
        if not (is_new and is_filled and len(result) == job.sequence):
            return None
        sources.append((result.shape[1:], result.dtype))

    def allocate(*activations: Any) -> Outputs:
        leader = activations[0]
        tokens = len(leader)
        made = [
            activations[source] if type(source) is int else leader.new_empty((tokens, *source[0]), dtype=source[1])
            for source in sources
        ]
        return *made, *kept

    return allocate
