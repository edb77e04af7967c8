"""Chooses the work that the compiler gets our op for. This runs on fake tensors while Dynamo traces, and is not traced.

The compiler fuses its own ops with their neighbours, and ours with nothing. So ours pays only where it reads q and k
once and the compiler twice, as with a norm over each head, and for complex numbers, for which Inductor has no code.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...backends._torch.internals import FakeTensor, example_value, without_dispatch_modes
from .._common.findings import HEADLESS, UnprovenError
from .._run.call_site import CallSite, refusal
from .._run.forms import form_of
from .._run.fusion import Fusion
from .._run.plans import Plan
from .._run.record import Call, LastCalls
from .values import tensors_among

_MOST_DECODED_TOKENS = 16  # in a sequence, as when a draft is checked
# Our op costs the host more than the compiler's launches do, and less work than this on a GPU does not hide that.
_FEWEST_GPU_ELEMENTS = 2**23
_TOO_SMALL = "torch.compile's own kernels are as fast for so few tokens, so it gets the model's ops"
_NO_GAIN = "torch.compile's own kernels are as fast for such a layer, so it gets the model's ops"
_OWN_NORMS = "torch.compile's own kernels are as fast for such norms, so it gets the model's"


def why_too_small(arguments: Iterable[object]) -> str | None:
    """For a call of an attention method. It goes by the size that the hidden states have in this trace."""
    hidden = next((value for value in arguments if isinstance(value, Tensor) and value.ndim > 1), None)
    if hidden is None:
        return _NO_GAIN
    sizes = [example_value(size) for size in hidden.shape]
    is_enough = hidden.device.type == "cpu" or math.prod(sizes) >= _FEWEST_GPU_ELEMENTS
    return None if is_enough and sizes[-2] > _MOST_DECODED_TOKENS else _TOO_SMALL


class Planner:
    """For one call site."""

    def __init__(self, site: CallSite, fusion: Fusion, last_calls: LastCalls) -> None:
        self._site, self._fusion, self._last_calls = site, fusion, last_calls

    def plan(
        self, attention: nn.Module, function: Any, args: Sequence[Any], kwargs: dict[str, Any], normed: Sequence[Any]
    ) -> tuple[Any, ...] | None:
        """The fields of a `Reading` and of a `LaunchSpec`, and each rotated tensor's norm. None for the model's ops.

        Args:
            normed: For each of the first two arguments that a norm has made: that norm's input, key and module.
        """
        call = self._last_calls.get(id(attention)) or Call()
        tensors = tensors_among((*args, *kwargs.values()))
        try:
            if not (any(normed) or any(tensor.is_complex() for tensor in tensors)):
                raise UnprovenError(_NO_GAIN)
            plan = self._proven(function, args, kwargs, tensors)
            if self._site.makes_contiguous(plan, attention):
                raise UnprovenError(_NO_GAIN)
            norms, why_unfused = self._norms(attention, plan, normed)
            if plan.reading.packing != "complex" and not all(norms):
                raise UnprovenError(why_unfused or _NO_GAIN)
        except UnprovenError as reason:
            call.skipped = str(reason)
            return None
        call.is_served, call.unfused = True, call.unfused or why_unfused
        return tuple(plan.reading), tuple(plan.spec), norms

    def _proven(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]) -> Plan:
        try:
            if not callable(function) or (isinstance(function, nn.Module) and "forward" in vars(function)):
                raise UnprovenError("cannot be probed while it is being compiled")
            form = form_of(_examples(args), dict(zip(kwargs, _examples([*kwargs.values()]), strict=True)), [])
            plan = self._site.plan_for(function, form, tensors[0].device)
        except UnprovenError as reason:
            raise UnprovenError(refusal(self._site.name, function, reason)) from None
        reading = plan.reading
        tables = [tensors[place] for place in reading.tables]
        if any(table.is_conj() or (table.requires_grad and torch.is_grad_enabled()) for table in tables):
            raise UnprovenError(f"{self._site.name} is given a table that needs a gradient, or is lazily conjugated")
        are_first = reading.heads == tuple(range(len(reading.heads))) and not isinstance(args[0], tuple)
        if reading.layout == HEADLESS or reading.dtype is not plan.spec.dtype or not are_first:
            raise UnprovenError(_NO_GAIN)
        return plan

    def _norms(self, attention: nn.Module, plan: Plan, normed: Sequence[Any]) -> tuple[tuple[Any, ...], str | None]:
        """Those of all the rotated tensors or of none, and why none of a module that has norms."""
        count, fusion = len(plan.reading.heads), self._fusion
        if fusion.norms and not fusion.is_allowed(attention):
            return (None,) * count, fusion.why_changed(attention)
        norms = tuple(normed[at] and self._norm(plan, *normed[at]) for at in range(count))
        return (norms, None) if all(norms) else ((None,) * count, _OWN_NORMS if fusion.norms else None)

    def _norm(self, plan: Plan, heads: Tensor, key: str, module: Any) -> tuple[Any, ...] | None:
        """None unless the launch can read these heads as they are, and run the norm over each."""
        if (norm := self._fusion.norms.get(key)) is None or norm.why_unreadable(module) is not None:
            return None
        kind, shape = norm.kind, (example_value(heads.shape[-1]),)
        weights = [getattr(module, name) for name in kind.parameter_names]
        fits = all((weight.shape, weight.device) == (shape, heads.device) for weight in weights)
        if not fits or kind.shape not in ((), shape) or plan.spec.working_dtype(heads) is not heads.dtype:
            return None
        return kind.weight, kind.eps or kind.fixed_eps, kind.weight_offset, kind.bias, kind.centered


def _examples(value: Any) -> Any:
    """With a tensor of the sizes in this trace for each fake one."""
    if isinstance(value, tuple | list):
        return tuple(map(_examples, value))
    if not isinstance(value, Tensor):
        return value
    if type(value) is not FakeTensor:
        raise UnprovenError(f"is given a {type(value).__name__}, which the patch takes only outside torch.compile")
    with without_dispatch_modes():
        return torch.empty([example_value(size) for size in value.shape], dtype=value.dtype, device="meta")
