"""One patched method: its copies, and the choice between them at each call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling, is_exporting

from ...backends._torch.internals import in_autocast, untraced
from .._common.dependencies import Dependencies
from .._common.findings import UnprovenError
from .._common.functions import copied, decorator_chain
from .._common.norm_kind import NormKind
from .._probes.methods import RotatingMethod
from .._probes.norm_proofs import NormProofs
from .._read.attention_flow import readers_of_results
from .._read.rewrite import HELPER, rewritten
from .._run.callee_guard import CalleeGuard
from .._run.fusion import Fusion
from .._run.own_code import why_own_code, why_own_code_runs
from .._run.record import Call, LastCalls, current, record_trace
from .._traced.choice import why_too_small
from .._traced.helper import TracedHelper
from .narrowing import Narrowing
from .sites import narrowing_sites, serving_sites

_METHOD_CHANGED = "its method's code has changed since it was probed; patch again"
_UNWATCHED = "a norm relies on a value whose changes cannot be seen; use torch.nn.RMSNorm or LayerNorm"
_NO_SOURCE = "its method's source cannot be read, which torch.compile needs; keep the model's .py file unchanged"


class PatchedMethod:
    """What runs in the place of one of a class's methods.

    Args:
        unfused: Why there are no norms to fuse, for a module that has q and k norms.
        last_calls: Where it keeps its record.
    """

    def __init__(
        self,
        base: type,
        name: str,
        method: RotatingMethod,
        norms: dict[str, NormKind],
        keep_dtype: bool | None,
        unfused: str | None,
        last_calls: LastCalls,
    ) -> None:
        self._plain, self._is_processor, self._last_calls = getattr(base, name), name == "__call__", last_calls
        self._method, self._dependencies = method, _dependencies_of_copies(self._plain)
        copies = functools.partial(_Copies, self._plain, method, norms, NormProofs(norms), last_calls, bool(keep_dtype))
        self._usual = self._under_autocast = copies(bool(keep_dtype))
        self._narrowing: Narrowing | None = None
        self._unfused = self._usual.unfused or unfused
        if (
            keep_dtype is None
            and method.source is not None
            and (readers := readers_of_results(method.source, frozenset(self._usual.fusion.norms)))
        ):
            self._narrowing = Narrowing(method.source, readers)
            self._under_autocast = copies(keep_dtype=True)
        if self._usual.fusion.norms and not self._is_processor:
            self._dependencies.watch_class(base, self._usual.fusion.norms)

    def first_call(self, attention: nn.Module) -> Call:
        """What a call would do, as far as that is known without its arguments."""
        if not self._method.may_rotate(attention):
            return Call(skipped=self._method.why_idle)
        copies = self._usual
        reasons = why_own_code(attention), *(site.why_skipped(attention) for site in copies.sites)
        if skipped := next(filter(None, reasons), None) if self._dependencies.hold() else _METHOD_CHANGED:
            return Call(skipped=skipped)
        unfused = copies.fusion.why_unfused(attention) if copies.fusion.norms else self._unfused
        guards = (site for site in copies.sites if isinstance(site, CalleeGuard) and copies.fusion.norms)
        of_callees = next(filter(None, (guard.why_unfused(attention) for guard in guards)), None)
        return Call(is_served=True, unfused=of_callees or unfused)

    def run(self, instance: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """This runs in every layer of every step, so it keeps the record without a call of its own."""
        attention: Any = instance if not self._is_processor else args[0] if args else None
        outer, call = current.call, self._last_calls.get(key := id(attention))
        if call is None or call.traced_for:
            call = Call()
            if key in self._last_calls:
                self._last_calls[key] = call
        if call is not outer:  # one patched method may call another
            call.is_served, call.skipped, call.unfused = False, None, self._unfused
            call.wrapper = id(state["forward"]) if "forward" in (state := instance.__dict__) else 0
        copies, chosen = self._usual, self._plain
        if not self._dependencies.hold():
            call.skipped = _METHOD_CHANGED
        elif (reason := why_own_code_runs(args, kwargs)) is not None:
            call.skipped, chosen = reason, copies.own
        else:
            if in_autocast() and self._may_narrow(attention, args, kwargs):
                copies = self._under_autocast
            if not copies.fusion.norms or (self._is_processor and not isinstance(attention, nn.Module)):
                chosen = copies.rotating
            elif copies.fusion.is_allowed(attention):
                chosen = copies.fused
            elif (reason := copies.fusion.why_not_allowed(attention)) is None:
                chosen = copies.adapted
            else:
                call.unfused, chosen = reason, self._usual.rotating  # a norm may follow the rotation
        current.call = call
        try:
            return chosen(instance, *args, **kwargs)
        finally:
            current.call = outer

    def _may_narrow(self, attention: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return self._narrowing is not None and self._narrowing.is_unseen(attention, args, kwargs)

    def trace(self, instance: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For a compiler or an exporter."""
        if is_dynamo_compiling():
            choice = untraced(PatchedMethod._choose_for_dynamo, self, instance, args, kwargs)
        else:
            choice = "own" if self._dependencies.hold() else "plain"
        if choice in ("plain", None):
            return self._plain(instance, *args, **kwargs)
        copies = self._under_autocast if choice == "narrow" else self._usual
        return (copies.own if choice == "own" else copies.traced)(instance, *args, **kwargs)

    def _choose_for_dynamo(self, instance: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        attention = instance if not self._is_processor else args[0] if args else None
        holds = self._dependencies.hold()
        if is_exporting() or not isinstance(attention, nn.Module):
            return "own" if holds else "plain"
        if not holds:
            record_trace(self._last_calls, attention, Call(skipped=_METHOD_CHANGED))
            return "plain"
        reason = why_too_small((*args, *kwargs.values())) or why_own_code_runs(args, kwargs)
        reason = reason or (_NO_SOURCE if self._method.source is None else None)
        record_trace(self._last_calls, attention, Call(skipped=reason, unfused=self._unfused))
        if reason is not None:
            return "own"
        return "narrow" if in_autocast() and self._may_narrow(attention, args, kwargs) else "usual"


class _Copies:
    """A method's code, with each set of helpers.

    Args:
        narrows_own: Whether the user has asked for narrow results, even of the model's own function.
        keep_dtype: Whether those of our launches are narrow.

    Attributes:
        fused: Rotates through rope_dispatch, and runs the norms in the same launch.
        adapted: The same, for norms that are not as they were probed.
        rotating: Leaves the norms to the model.
        own: Leaves everything to the model, but for `narrows_own`.
        traced: For Dynamo.
        unfused: Why the norms that were found cannot be fused.
    """

    fused: Callable[..., Any]
    adapted: Callable[..., Any]
    rotating: Callable[..., Any]

    def __init__(
        self,
        plain: Any,
        method: RotatingMethod,
        norms: dict[str, NormKind],
        proofs: NormProofs,
        last_calls: LastCalls,
        narrows_own: bool,
        keep_dtype: bool,
    ) -> None:
        self.sites, self.unfused = serving_sites(method, keep_dtype), None
        self.fusion = Fusion({}, self.sites)
        if (source := method.source) is None:
            self.fused = self.adapted = self.rotating = functools.partial(_without_source, plain, self.sites)
            self.own = functools.partial(_without_source, plain, narrowing_sites(method)) if narrows_own else plain
            self.traced = plain
            return
        code = rewritten(source, frozenset()).code
        self.rotating = copied(plain, code, {HELPER: self.fusion})
        self.own = copied(plain, code, {HELPER: Fusion({}, narrowing_sites(method))}) if narrows_own else plain
        code, defers_norms, unless, site_norms = rewritten(source, frozenset(norms))
        try:
            self.fusion = Fusion(norms if defers_norms else {}, self.sites, unless, site_norms, proofs)
        except UnprovenError:
            self.unfused = _UNWATCHED
        self.fused = copied(plain, code, {HELPER: self.fusion})
        self.adapted = copied(plain, code, {HELPER: self.fusion.adapted()})
        traced = TracedHelper(self.fusion, list(norms), site_norms, last_calls, narrows_own)
        self.traced = copied(plain, code, {HELPER: traced})


def _dependencies_of_copies(method: Any) -> Dependencies:
    """A copy shares the method's globals and closure, but not its code or what its decorators wrap."""
    dependencies = Dependencies()
    for function, cell in decorator_chain(method):
        dependencies.watch_definition(function)
        if cell is not None:
            dependencies.watch(cell, "cell_contents")
    # Rewritten code joins tensors by itself.
    if "cat" in function.__code__.co_names and dependencies.watch_global(function, "torch") is torch:
        dependencies.watch(torch, "cat")
    return dependencies


def _without_source(plain: Any, sites: Sequence[Any], module: object, /, *args: Any, **kwargs: Any) -> Any:
    """The method's own code on a copy of its globals, with call sites under the rotation functions' names."""
    if torch.compiler.is_compiling():  # Dynamo cannot trace the copying
        return plain(module, *args, **kwargs)
    scope = decorator_chain(plain)[-1][0].__globals__
    present = (site for site in sites if site.name in scope)
    bound = {site.name: functools.partial(site.call, None, None, module, scope[site.name]) for site in present}
    return copied(plain, scope=scope | bound)(module, *args, **kwargs)
