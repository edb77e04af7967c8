"""Replays a function on its caller's own tensors, so that its checks and its views are made once for each signature.

A signature's first call runs the function. Its second runs it under observation. If all that the function did was one
launch, on views of its arguments, on constants and on new results, later calls are that launch alone.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from .._base.tracing import needs_grad
from .._dispatch import override
from .._ops import run
from ..backends.base import Backend, CallKey, Outputs, Prepared
from ..backends.job import Job
from .router import Request

# The results of the two plans that launch nothing.
OBSERVE, CALL = "observe the function", "call the function"
_ops: list["ObservedOp"] = []  # a signature holds an op's address, so none may be freed


class ObservedOp:
    """Stands for one function in its signatures.

    Args:
        numbers: The places of the options that the function would read on the host if they were tensors.
        is_constant: Whether a tensor that the function launches with is one that it keeps for good.
    """

    def __init__(self, numbers: Collection[int] = (), is_constant: Callable[[Tensor], bool] = lambda _: False) -> None:
        self.numbers, self.is_constant = numbers, is_constant
        self.results: Any = None  # where the result lies among a replay's outputs, which end in its constants
        _ops.append(self)


def without_launch(key: CallKey, outputs: Any, call: Callable[[], Any]) -> Any:
    """Serves a call for which the first replayer launched nothing, and gave these `outputs`."""
    if outputs is None and len(run.replays) > 1 and type(outputs := run.replayed(*key)) is tuple:
        return outputs[key[0].results]
    if outputs is OBSERVE:
        return _observed(key, call)
    result = call()
    if outputs is None:
        # A function's own autograd Function makes a launch that looks like any other.
        step = CALL if needs_grad(value for value in key[2] if isinstance(value, Tensor)) else OBSERVE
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
    run.remember_route(key, lambda *_: CALL)
    if len(launches) == 1 and launches[0] is not None and not _may_read_values(op, options, activations[0].device):
        backend, (job,) = launches[0]
        results, place = (result, slice(len(result))) if isinstance(result, tuple) else ((result,), 0)
        op.results = place if op.results is None else op.results  # results of another form are never replayed
        kept = [tensor for tensor in job.tensors() if op.is_constant(tensor)]
        if op.results == place and (allocate := _allocator(results, key, job, kept)) is not None:
            run.remember(backend, key, Prepared((job,), (*results, *kept), allocate))
    return result


def _may_read_values(op: ObservedOp, options: tuple[Any, ...], device: torch.device) -> bool:
    """A function may read a scale that is on the host, or a tensor that was passed for a number."""
    tensors = {place: value for place, value in enumerate(options) if isinstance(value, Tensor)}
    return any(tensor.device != device or place in op.numbers for place, tensor in tensors.items())


def _allocator(results: Outputs, key: CallKey, job: Job, kept: list[Tensor]) -> Callable[..., Outputs] | None:
    """Makes the results and the job's constants. None unless each result is an activation, or is new and filled."""
    _, _, activations, _, slots, _ = key
    given, alike, fixed, new = [], [], [], []
    for at, result in enumerate(results):
        if result is None:
            continue
        places = [place for place, activation in enumerate(activations) if activation is result]
        if len(places) == 1:
            given.append((at, places[0]))
        elif not _is_new_and_filled(result, activations, job):
            return None
        elif at < len(activations) and isinstance(own := activations[at], Tensor) and _is_like(result, own):
            alike.append(at)  # `empty_like` takes half the time
        elif slots is None and activations[0].ndim > 3:  # the signature holds every size
            form: Any = {"dtype": result.dtype, "device": result.device}
            fixed.append((at, functools.partial(torch.empty_strided, result.shape, result.stride(), **form)))
        else:
            new.append((at, tuple(result.shape[1:]), result.stride(), result.dtype))
    if alike == [0, 1] and len(results) == 2 and not kept:  # a layer's q and k, in every step
        return lambda q, k, *_: (torch.empty_like(q), torch.empty_like(k))
    blank = [None] * len(results) + kept

    def allocate(*activations: Any) -> Outputs:
        outputs, leader = blank.copy(), activations[0]
        for at, place in given:
            outputs[at] = activations[place]
        for at in alike:
            outputs[at] = torch.empty_like(activations[at])
        for at, make in fixed:
            outputs[at] = make()
        for at, sizes, strides, dtype in new:
            outputs[at] = leader.new_empty_strided((leader.shape[0], *sizes), strides, dtype=dtype)
        return tuple(outputs)

    return allocate


def _is_like(result: Tensor, activation: Tensor) -> bool:
    like = torch.empty_like(activation, device="meta")
    return (result.shape, result.stride(), result.dtype) == (like.shape, like.stride(), like.dtype)


def _is_new_and_filled(result: Tensor, activations: tuple[Any, ...], job: Job) -> bool:
    """Its first dimension must also be the leader's, and be outermost, so that its strides suit any token count."""
    storages = {tensor.untyped_storage().data_ptr() for tensor in activations if isinstance(tensor, Tensor)}
    if result.untyped_storage().data_ptr() in storages or len(result) != len(activations[0]):
        return False
    is_filled = (result.data_ptr(), result.nbytes) in {(tensor.data_ptr(), tensor.nbytes) for tensor in job.written()}
    return result.numel() == 0 or (is_filled and (len(result) == 1 or len(result) * result.stride(0) == result.numel()))
