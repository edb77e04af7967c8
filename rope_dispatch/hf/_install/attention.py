"""The subclass for an attention module or an attention processor. It runs their own methods, compiled again."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .._common.dependencies import Dependencies
from .._common.findings import UnprovenError
from .._common.functions import copied, decorator_chain
from .._common.norm_kind import NormKind
from .._probes.methods import RotatingMethod
from .._read.rewrite import HELPER, rewritten
from .._run.call_site import CallSite
from .._run.fusion import Fusion
from .._run.own_code import NarrowingSite, why_own_code, why_own_code_runs
from .._run.record import Call, note_skipped, note_unfused, recorded
from .sites import narrowing_sites, serving_sites
from .switch import Replacement, Switch

_METHOD_CHANGED = "its method's code has changed since it was probed; patch again"
_UNWATCHED = "a norm relies on a value whose changes cannot be seen; use torch.nn.RMSNorm or LayerNorm"


class AttentionSwitch(Switch):
    """Patches the methods that rotate.

    Args:
        norms: The norms to fuse, by their attributes on the attention module.
        unfused: Why there are none, for a module that has q and k norms.
    """

    def __init__(
        self,
        base: type,
        methods: Mapping[str, RotatingMethod],
        norms: dict[str, NormKind],
        keep_dtype: bool,
        unfused: str | None = None,
    ) -> None:
        self.norms, self.keep_dtype, self._unfused = norms, keep_dtype, unfused
        self._fusions: list[Fusion] = []
        self._sites: list[CallSite] = []
        replacements = {name: self._replacement(base, name, method) for name, method in methods.items()}
        super().__init__(base, replacements)

    def first_call(self, attention: nn.Module) -> Call:
        """What a call would do, as far as that is known without its arguments."""
        reasons = why_own_code(attention), *(site.why_skipped(attention) for site in self._sites)
        if (skipped := next(filter(None, reasons), None)) is not None:
            return Call(skipped=skipped)
        of_norms = (fusion.why_unfused(attention) for fusion in self._fusions if fusion.norms)
        return Call(True, None, next(filter(None, of_norms), self._unfused))

    def _replacement(self, base: type, name: str, method: RotatingMethod) -> Replacement:
        plain, sites = getattr(base, name), serving_sites(method, self.keep_dtype)
        dependencies = _dependencies_of_copies(plain)
        narrowing = narrowing_sites(method) if self.keep_dtype else None
        self._sites += sites
        if (source := method.source) is None:
            return _recording(plain, dependencies, functools.partial(_without_source, plain, sites, narrowing))
        unfused_code = rewritten(source, frozenset()).code
        unfused = copied(plain, unfused_code, {HELPER: Fusion({}, sites)})
        own = plain if narrowing is None else copied(plain, unfused_code, {HELPER: Fusion({}, narrowing)})
        code, defers_norms, unless, site_norms = rewritten(source, frozenset(self.norms))
        try:
            fusion = Fusion(self.norms if defers_norms else {}, sites, unless, site_norms)
        except UnprovenError:
            fusion, self._unfused = Fusion({}, sites), _UNWATCHED
        if fusion.norms and not source.is_processor:
            dependencies.watch_class(base, fusion.norms)
        fused = copied(plain, code, {HELPER: fusion})
        self._fusions.append(fusion)

        def choose(attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any]:
            if (reason := why_own_code_runs(args, kwargs)) is not None:
                note_skipped(reason)
                return own
            if fusion.norms and isinstance(attention, nn.Module):
                if fusion.is_allowed(attention):
                    return fused
                note_unfused(fusion.why_not_allowed(attention))
            elif self._unfused is not None:
                note_unfused(self._unfused)
            return unfused

        return _recording(plain, dependencies, choose, source.is_processor, None if narrowing is None else own)


def _recording(
    plain: Any,
    dependencies: Dependencies,
    choose: Callable[..., Callable[..., Any]],
    is_processor: bool = False,
    compiled: Callable[..., Any] | None = None,
) -> Replacement:
    """`choose` gives the function for a call's attention module, args and kwargs."""

    def call(instance: object, attention: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if dependencies.hold():
            return choose(attention, args, kwargs)(instance, *args, **kwargs)
        note_skipped(_METHOD_CHANGED)
        return plain(instance, *args, **kwargs)

    def run(instance: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        attention = instance if not is_processor else args[0] if args else None
        return recorded(attention, call, instance, attention, args, kwargs)

    return Replacement(run, dependencies, compiled)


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


def _without_source(
    plain: Any,
    sites: Sequence[CallSite | NarrowingSite],
    narrowing: Sequence[NarrowingSite] | None,
    module: object,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """The method's own code on a copy of its globals, with call sites under the rotation functions' names."""
    if (reason := why_own_code_runs(args, kwargs)) is not None:
        note_skipped(reason)
        if narrowing is None:
            return plain
        sites = narrowing
    scope = decorator_chain(plain)[-1][0].__globals__
    present = (site for site in sites if site.name in scope)
    bound = {site.name: functools.partial(site.call, None, None, module, scope[site.name]) for site in present}
    return copied(plain, scope=scope | bound)
