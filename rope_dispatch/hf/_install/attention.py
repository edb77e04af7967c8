"""The subclass for an attention module or an attention processor. It runs their own methods, compiled again."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .._common.dependencies import Dependencies
from .._common.findings import NormKind, UnprovenError
from .._common.functions import copied, decorator_chain
from .._probes.methods import RotatingMethod
from .._read.rewrite import HELPER, rewritten
from .._run.call_site import CallSite
from .._run.fusion import Fusion
from .._run.own_code import NarrowingSite, runs_own_code
from .switch import Replacement, Switch


class AttentionSwitch(Switch):
    """`norms` has the norms to fuse, by their attributes on the attention module."""

    def __init__(
        self, base: type, methods: Mapping[str, RotatingMethod], norms: dict[str, NormKind], keep_dtype: bool
    ) -> None:
        self.norms, self.keep_dtype = norms, keep_dtype
        self._fusions: list[Fusion] = []
        replacements = {name: self._replacement(base, name, method) for name, method in methods.items()}
        super().__init__(base, replacements)

    def fuses(self, attention: nn.Module) -> bool:
        return any(fusion.fuses(attention) for fusion in self._fusions)

    def _replacement(self, base: type, name: str, method: RotatingMethod) -> Replacement:
        plain, sites = getattr(base, name), [CallSite(call, self.keep_dtype) for call in method.calls]
        dependencies = _dependencies_of_copies(plain)
        narrowing = [NarrowingSite(call.name) for call in method.calls] if self.keep_dtype else None
        if (source := method.source) is None:
            return Replacement(functools.partial(_without_source, plain, sites, narrowing), dependencies)
        unfused_code = rewritten(source, frozenset()).code
        unfused = copied(plain, unfused_code, {HELPER: Fusion({}, sites)})
        own = plain if narrowing is None else copied(plain, unfused_code, {HELPER: Fusion({}, narrowing)})
        code, defers_norms, unless, site_norms = rewritten(source, frozenset(self.norms))
        try:
            fusion = Fusion(self.norms if defers_norms else {}, sites, unless, site_norms)
        except UnprovenError:  # a norm relies on something that cannot be watched
            fusion = Fusion({}, sites)
        if fusion.norms and not source.is_processor:
            dependencies.watch_class(base, fusion.norms)
        fused = copied(plain, code, {HELPER: fusion})
        self._fusions.append(fusion)

        def choose(instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any]:
            if runs_own_code(args, kwargs):
                return own
            attention = instance if not source.is_processor else args[0] if args else None
            return fused if isinstance(attention, nn.Module) and fusion.is_allowed(attention) else unfused

        return Replacement(choose, dependencies, None if narrowing is None else own)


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
    if runs_own_code(args, kwargs):
        if narrowing is None:
            return plain
        sites = narrowing
    scope = decorator_chain(plain)[-1][0].__globals__
    present = (site for site in sites if site.name in scope)
    bound = {site.name: functools.partial(site.call, None, None, module, scope[site.name]) for site in present}
    return copied(plain, scope=scope | bound)
