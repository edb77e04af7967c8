"""What a patched method calls in place of one call of its rotation function."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from ..._dispatch import override
from ..._ops import run
from ..._routes.observed import ObservedOp, without_launch
from ...backends._torch.internals import in_autocast, in_forward_ad
from .._common.dependencies import ABSENT
from .._common.findings import NotNowError, UnprovenError
from .._common.origins import origin_of
from .deferred import computed
from .forms import Form, form_of, tensors_in
from .fusion import SiteNorms
from .launch import autocast_dtype, narrowed
from .pending import Pending
from .plans import Plan
from .record import current, note_skipped
from .versions import Version, Versions

_NO_OPTIONS = (None,)  # a signature's first option is a table
_MOST_PLANS = 128


@dataclasses.dataclass(frozen=True, eq=False)
class ProvenCall:
    """A call of a rotation function. Each form that it takes is proven when it first occurs.

    Attributes:
        count: How many tensors it is expected to rotate.
        doubt: Why no guess at its form could be proven.
    """

    name: str
    count: int
    doubt: str | None
    versions: Versions

    @property
    def is_expected(self) -> bool:
        return self.doubt is None


def refusal(name: str, function: object, reason: object) -> str:
    """A whole reason for the handle. It says whose function it is, if that is not the one of this name."""
    origin = origin_of(function)
    is_namesake = origin.rpartition(" ")[2] == name.rpartition(".")[2] or isinstance(function, nn.Module)
    cause = f"{name} {reason}" if is_namesake else f"{name}, which is {origin}, {reason}"
    return cause if "; " in cause else f"{cause}; it runs as before, and docs/patching.md lists what can be patched"


class _Served:
    """What one site keeps for one version of its function."""

    def __init__(self, version: Version) -> None:
        self.version, self.op, self.may_replay = version, ObservedOp(), True
        self.plain_function = ABSENT if isinstance(version.function, nn.Module) else version.function
        self.is_contiguous = False  # whether any of its plans is
        self.plans: dict[object, Plan | str] = {}  # or why there is none


class CallSite:
    """Serves each call that is proven to be a rotation, and leaves the others to the function.

    Args:
        needs_strides: Of an attention module, whether its results reach code that may need the model's own strides.
    """

    def __init__(self, call: ProvenCall, keep_dtype: bool, needs_strides: Callable[[Any], bool]) -> None:
        self.name, self._call, self._keep_dtype = call.name, call, keep_dtype
        self._needs_strides = needs_strides
        self._latest = _Served(call.versions.first)
        self._served = {call.versions.first: self._latest}

    def call(
        self,
        pending: Pending | None,
        norms: SiteNorms | None,
        attention: Any,
        function: Any,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """With `pending`, the results may be deferred. With `norms`, q and k have yet to go through them."""
        # Dynamo gets here only after a graph break. Otherwise it traces the sites of `_traced`.
        served: Any = None if is_dynamo_compiling() else self._latest
        if served and not (function is served.plain_function and served.version.dependencies.hold()):
            served = self._served_now(attention, function)
        is_plain = not (pending or kwargs) and args and type(args[0]) is Tensor and served and served.may_replay
        # A signature does not show autocast, and a call that records a gradient is more than a launch.
        if not (is_plain and run.replays) or is_grad_enabled() or in_autocast() or in_forward_ad():
            return self._rotate(served, pending, norms, attention, function, args, kwargs)
        # Where the signature is known, the host makes no view and looks at no shape.
        key = served.op, override.order, args, None, None, norms.signature(attention) if norms else _NO_OPTIONS
        if type(outputs := run.replays[0].replay(*key)) is tuple:
            current.call.is_served = True
            rotated = outputs[served.op.results]
        else:
            rotate = functools.partial(self._rotate, served, None, norms, attention, function, args, {})
            rotated = without_launch(key, outputs, rotate)
        # The launch may have been remembered while other code took its results.
        is_strided = served.is_contiguous and _is_strided(rotated)
        return _contiguous(rotated) if is_strided and self._needs_strides(attention) else rotated

    def why_skipped(self, attention: nn.Module) -> str | None:
        """What a call would do, as far as that is known without its arguments."""
        if not self._call.versions.first.dependencies.hold():
            return f"{self.name} has changed since it was probed; its next call probes it again"
        return self._call.doubt

    def plan_for(self, function: Any, form: Form, device: torch.device) -> Plan:
        """For code that makes the launch by itself. Raises `UnprovenError`."""
        return self._plan(self._served_for(function), form, device)

    def makes_contiguous(self, plan: Plan, attention: object) -> bool:
        """Whether that must be done to the plan's results, as the model's function would."""
        return plan.is_contiguous and self._needs_strides(attention)

    def _served_now(self, attention: object, function: Any) -> _Served | None:
        served = self._latest
        try:
            if function is not served.version.function or not served.version.dependencies.hold():
                served = self._served_for(function)
            if isinstance(function, nn.Module):
                _check_no_hub_kernel(attention)
        except UnprovenError as reason:
            note_skipped(refusal(self.name, function, reason))
            return None
        return served

    def _served_for(self, function: Any) -> _Served:
        version = self._call.versions.current(function)
        if version not in self._served:
            self._served[version] = _Served(version)
        self._latest = served = self._served[version]
        return served

    def _rotate(
        self,
        served: _Served | None,
        pending: Pending | None,
        norms: SiteNorms | None,
        attention: Any,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        args = norms.deferred(attention, *args) if norms else args
        if served is not None and not is_compiling():
            tensors: list[Any] = []
            try:
                form = form_of(args, kwargs, tensors)
                if not tensors:
                    raise UnprovenError("is given no tensor")
                plan = self._plan(served, form, tensors[0].device)
                makes_contiguous = self.makes_contiguous(plan, attention)
                # The method lets only the results that it expects wait.
                may_wait = len(plan.reading.heads) == self._call.count and not makes_contiguous
                rotated = plan.rotate(pending if may_wait else None, attention, tensors)
            except UnprovenError as reason:
                note_skipped(refusal(self.name, function, reason))
            else:
                current.call.is_served = True
                return _contiguous(rotated) if makes_contiguous else rotated
        if pending:
            pending.settle()  # so that nothing made from the tables outlasts this call
        rotated = function(*[computed(argument) for argument in args], **kwargs)
        return narrowed(rotated) if self._keep_dtype else rotated

    def _plan(self, served: _Served, form: Form, device: torch.device) -> Plan:
        key = form, device, autocast_dtype(device) if in_autocast() else None
        if (plan := served.plans.get(key)) is None:
            try:
                reading = self._call.versions.reading(served.version, *key)
                plan = Plan(reading, tensors_in(form), self._keep_dtype)
                served.may_replay &= plan.may_be_replayed
                served.is_contiguous |= plan.is_contiguous
            except NotNowError:
                raise
            except UnprovenError as reason:
                plan = str(reason)
            if len(served.plans) >= _MOST_PLANS:
                served.plans = {}
            served.plans[key] = plan
        if isinstance(plan, str):
            raise UnprovenError(plan)
        return plan


def _is_strided(rotated: Any) -> bool:
    if type(rotated) is tuple:
        return all(type(heads) is Tensor for heads in rotated) and not all(map(Tensor.is_contiguous, rotated))
    return type(rotated) is Tensor and not rotated.is_contiguous()


def _contiguous(rotated: Any) -> Any:
    return tuple(map(Tensor.contiguous, rotated)) if isinstance(rotated, tuple) else rotated.contiguous()


def _check_no_hub_kernel(attention: object) -> None:
    """With the `kernels` package, a layer runs its own copy of the function, which `kernelize` gives a forward."""
    for own in attention.__dict__.get("_kernel_funcs", {}).values():
        if "forward" in own.__dict__ and getattr(own.forward, "__func__", None) is not type(own).forward:
            raise UnprovenError(f"runs the hub kernel {origin_of(own.forward)}; load the model without use_kernels")
