"""Replays an adapter on the caller's own tensors, so that its checks and its views are made once for each signature.

A signature's first call runs the adapter. Its second runs it under observation. If all that the adapter did was one
launch, on views of its arguments, on constants and on new results, later calls are that launch alone.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling  # noqa: F401 (`_WRAPPER` uses it)

from ..._base.tracing import needs_grad
from ..._dispatch import override
from ..._ops import run
from ..._routes import Request
from ...backends._torch.internals import in_forward_ad  # noqa: F401 (`_WRAPPER` uses it)
from ...backends.base import Backend, CallKey, Outputs, Prepared
from ...backends.job import Job
from . import constants

Adapter = TypeVar("Adapter", bound=Callable[..., Any])
# The results of the two plans that launch nothing.
_OBSERVE, _CALL = "observe the adapter", "call the adapter"

# A wrapper has its adapter's own parameters, as sorting `*args` and `**kwargs` into a key costs as much as the replay.
_WRAPPER = """
def wrap(_function, _op):
    def {name}{parameters}:
        if is_dynamo_compiling() or in_forward_ad() or not run.replays:
            return _function({arguments})
        _key = _op, override.order, ({activations},), {positions}, {slots}, ({options},)
        _outputs = run.replays[0].replay(*_key)
        if type(_outputs) is tuple:
            return _outputs[_op.results]
        if _outputs is _CALL:
            return _function({arguments})
        return _without_launch(_key, _outputs, functools.partial(_function, {arguments}))
    return {name}
"""


class _Op:
    """Stands for one adapter in its signatures."""

    def __init__(self, options: list[inspect.Parameter]) -> None:
        self.takes_tensor = ["Tensor" in str(option.annotation) for option in options]
        self.results: int | slice = 0  # where the result lies among a replay's outputs, which end in its constants


class _PageTable(tuple[Tensor, ...]):
    """`signature.h` knows a page table by its being a subclass of tuple. This is quicker to make than `PagedSlots`."""


def replayed(
    *with_tokens: str, first_position: str | None = None, grid: str | None = None, page_table: tuple[str, ...] = ()
) -> Callable[[Adapter], Adapter]:
    """For an adapter that writes tensors only through our ops, and that reads no values on their device.

    Args:
        with_tokens: The parameters whose first dimension follows the token count. The first must have just that count.
            If it has over three dimensions, the tokens are not packed, and each shape has its own plan.
        first_position: The parameter that the op gets as its positions if it is an int. One plan serves every int.
        grid: A tensor that decides instead whether the tokens are packed, as they are if it has one dimension.
        page_table: The parameters in the order of `PagedSlots`, and then any with an entry for each request.
    """

    def decorate(function: Adapter) -> Adapter:
        parameters = inspect.signature(function).parameters
        bare = [inspect.Parameter(name, parameter.kind) for name, parameter in parameters.items()]
        placed = *with_tokens, first_position, grid, *page_table
        options = [parameter for name, parameter in parameters.items() if name not in placed]
        source = _WRAPPER.format(
            name=function.__name__,
            parameters=inspect.Signature(bare),
            arguments=", ".join(f"{name}={name}" for name in parameters),
            activations=", ".join(with_tokens),
            positions=first_position,
            slots=f"_PageTable(({', '.join(page_table)}))" if page_table else grid,
            options=", ".join(option.name for option in options),
        )
        defined: dict[str, Any] = {}
        exec(compile(source, f"<replayed {function.__name__}>", "exec"), globals(), defined)
        wrapper = defined["wrap"](function, _Op(options))
        wrapper.__defaults__, wrapper.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
        return cast(Adapter, functools.update_wrapper(wrapper, function))

    return decorate


def _without_launch(key: CallKey, outputs: Any, call: Callable[[], Any]) -> Any:
    """Serves a call for which the first replayer launched nothing, and gave these `outputs`."""
    if outputs is None and len(run.replays) > 1 and type(outputs := run.replayed(*key)) is tuple:
        return outputs[key[0].results]
    if outputs is _OBSERVE:
        return _observed(key, call)
    result = call()
    if outputs is None:
        # An adapter's own autograd Function makes a launch that looks like any other.
        step = _CALL if needs_grad(value for value in key[2] if isinstance(value, Tensor)) else _OBSERVE
        run.remember_route(key, lambda *_: step)
    return result


def _observed(key: CallKey, call: Callable[[], Any]) -> Any:
    op, order, activations, _, _, options = key
    launches: list[tuple[Backend, tuple[Job, ...]] | None] = []
    override.order = Request(order, launches=launches)  # type: ignore[assignment]
    try:
        result = call()
    finally:
        override.order = order
    run.remember_route(key, lambda *_: _CALL)
    if len(launches) == 1 and launches[0] is not None and not _may_read_values(op, options, activations[0].device):
        backend, (job,) = launches[0]
        results, op.results = (result, slice(len(result))) if isinstance(result, tuple) else ((result,), 0)
        kept = [tensor for tensor in job.tensors() if constants.is_kept(tensor)]
        if (allocate := _allocator(results, activations, job, kept)) is not None:
            run.remember(backend, key, Prepared((job,), (*results, *kept), allocate))
    return result


def _may_read_values(op: _Op, options: tuple[Any, ...], device: torch.device) -> bool:
    """An adapter may read a scale that is on the host, or a tensor that was passed for a number."""
    pairs = zip(options, op.takes_tensor, strict=True)
    return any(isinstance(value, Tensor) and (value.device != device or not is_taken) for value, is_taken in pairs)


def _allocator(results: Outputs, activations: Outputs, job: Job, kept: list[Tensor]) -> Callable[..., Outputs] | None:
    """Makes the results and the job's constants. None unless each result is an activation, or is new and filled."""
    given, new = [], []
    for at, result in enumerate(results):
        if result is None:
            continue
        places = [place for place, activation in enumerate(activations) if activation is result]
        if len(places) == 1:
            given.append((at, places[0]))
        elif _is_new_and_filled(result, activations, job):
            new.append((at, tuple(result.shape[1:]), result.stride(), result.dtype))
        else:
            return None
    blank = [None] * len(results) + kept

    def allocate(*activations: Any) -> Outputs:
        outputs, leader = blank.copy(), activations[0]
        for at, place in given:
            outputs[at] = activations[place]
        for at, sizes, strides, dtype in new:
            outputs[at] = leader.new_empty_strided((leader.shape[0], *sizes), strides, dtype=dtype)
        return tuple(outputs)

    return allocate


def _is_new_and_filled(result: Tensor, activations: tuple[Any, ...], job: Job) -> bool:
    """Its first dimension must also be the leader's, and be outermost, so that its strides suit any token count."""
    storages = {tensor.untyped_storage().data_ptr() for tensor in activations if tensor is not None}
    if result.untyped_storage().data_ptr() in storages or len(result) != len(activations[0]):
        return False
    is_filled = (result.data_ptr(), result.nbytes) in {(tensor.data_ptr(), tensor.nbytes) for tensor in job.written()}
    return result.numel() == 0 or (is_filled and (len(result) == 1 or len(result) * result.stride(0) == result.numel()))
