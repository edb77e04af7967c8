"""What a patched method calls in place of one call of its rotation function."""

import functools
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any, NamedTuple

from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from ..._base.tracing import is_traced, may_be_transformed
from ..._dispatch import override
from ..._ops import run
from ..._routes.observed import ObservedOp, without_launch
from ...backends._torch.devices import is_capturing
from ...backends._torch.internals import in_autocast, in_forward_ad, pytree
from ...backends._torch.notices import warn_caller
from .._common.dependencies import Dependencies
from .._common.findings import Variant
from .deferred import Deferred, computed
from .fusion import SiteNorms
from .launch import narrowed
from .named_call import NamedCall
from .packed_call import Convention, PackedCall
from .pending import Pending
from .record import note_served, note_skipped

_NO_OPTIONS = (None,)  # a signature's first option is a table


class ProvenCall(NamedTuple):
    """A call of a rotation function, and what the probes saw of that function."""

    name: str
    function: Callable[..., Any] | CodeType  # its code, if the method defines it anew at each call
    dependencies: Dependencies
    variants: Mapping[Convention | None, Variant]  # the key is None if parameters' names tell their roles
    is_expected: bool = True

    @property
    def count(self) -> int:  # type: ignore[override]
        return 1 if list(self.variants.values())[-1].parameters.k is None else 2


class CallSite:
    """Leaves to the function any call that no probe has covered, and every call once the function has changed."""

    def __init__(self, call: ProvenCall, keep_dtype: bool) -> None:
        self.name, self._function, self._dependencies = call.name, call.function, call.dependencies
        self._keep_dtype, self._has_reported = keep_dtype, None in call.variants
        self._is_module, self._op = isinstance(call.function, nn.Module), ObservedOp()
        self._calls = [
            NamedCall(variant, keep_dtype) if convention is None else PackedCall(convention, variant, keep_dtype)
            for convention, variant in call.variants.items()
        ]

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
        # The compiler fuses the model's own ops with their neighbours, which it could not do with ours.
        is_served = not is_dynamo_compiling() and self._is_as_probed(attention, function)
        is_plain = is_served and not (pending or kwargs) and args and type(args[0]) is Tensor and run.replays
        # A signature does not show autocast, and a call that records a gradient is more than a launch.
        if not is_plain or is_grad_enabled() or in_autocast() or in_forward_ad():
            return self._rotate(is_served, pending, norms, attention, function, args, kwargs)
        # Where the signature is known, the host makes no view and looks at no shape.
        key = self._op, override.order, args, None, None, norms.signature(attention) if norms else _NO_OPTIONS
        if type(outputs := run.replays[0].replay(*key)) is tuple:
            note_served()
            return outputs[self._op.results]
        rotate = functools.partial(self._rotate, True, None, norms, attention, function, args, {})
        return without_launch(key, outputs, rotate)

    def why_skipped(self, attention: nn.Module) -> str | None:
        """What a call would do, as far as that is known without its arguments."""
        return None if self._dependencies.hold() else f"{self.name} has changed since it was probed; patch again"

    def _rotate(
        self,
        is_served: bool,
        pending: Pending | None,
        norms: SiteNorms | None,
        attention: Any,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        args = norms.deferred(attention, *args) if norms else args
        if is_served and not is_compiling():
            for call in self._calls:
                if (rotated := call.rotate(pending, attention, args, kwargs)) is not None:
                    note_served()
                    return rotated
            if not self._has_reported:
                self._report_unserved(args)
        if not is_dynamo_compiling():
            note_skipped(self.why_skipped(attention) or f"{self.name} got tables that cannot be served")
        if pending:
            pending.settle()  # so that nothing made from the tables outlasts this call
        rotated = function(*[computed(argument) for argument in args], **kwargs)
        return narrowed(rotated) if self._keep_dtype else rotated

    def _is_as_probed(self, attention: object, function: object) -> bool:
        # With the `kernels` package, a layer runs its own copy of the function, which `kernelize` gives a forward.
        for own in attention.__dict__.get("_kernel_funcs", {}).values() if self._is_module else ():
            if "forward" in own.__dict__ and getattr(own.forward, "__func__", None) is not type(own).forward:
                return False
        is_same = function is self._function or getattr(function, "__code__", None) == self._function
        return is_same and self._dependencies.hold()

    def _report_unserved(self, args: tuple[Any, ...]) -> None:
        """`patch` cannot see a processor's tables, so it may have listed this module as patched."""
        tensors = [leaf for leaf in pytree.tree_leaves(args) if isinstance(leaf, Tensor | Deferred)]
        if tensors and not (is_capturing(tensors[0].device) or is_traced() or may_be_transformed()):
            self._has_reported = True
            shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors)
            warn_caller(
                f"rope_dispatch leaves a call of {self.name} to the model, since it cannot serve its "
                f"tables; the call's shapes are {shapes}"
            )
