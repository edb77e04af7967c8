"""The subclass for an attention module or an attention processor. It runs their own methods, compiled again."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

import torch
from torch import nn

from ._call_site import CallSite
from ._calls import RotatingMethod, rotating_methods
from ._dependencies import Dependencies
from ._flow import Flow, Method
from ._fusion import Fusion
from ._methods import copied, decorator_chain
from ._norm_probe import NormKind, recognise_again
from ._rewrite import HELPER, conditions_of, rewritten
from ._switch import Replacement, Switch, new_instance
from ._variant import UnprovenError


class AttentionSwitch(Switch):
    """`norms` has the norms to fuse, by their attributes on the attention module; or is None if that is turned off."""

    def __init__(
        self, base: type, methods: Mapping[str, RotatingMethod], norms: dict[str, NormKind] | None, keep_dtype: bool
    ) -> None:
        self._arguments, self._keep_dtype = (base, norms, keep_dtype), keep_dtype
        self._fusions: list[Fusion] = []
        replacements = {name: self._replacement(base, name, method, norms or {}) for name, method in methods.items()}
        super().__init__(base, replacements)

    def __reduce__(self) -> tuple[Any, ...]:
        return load_switch, self._arguments

    def fuses(self, attention: nn.Module) -> bool:
        return any(fusion.is_allowed(attention, sharded=True) for fusion in self._fusions)

    def _replacement(self, base: type, name: str, method: RotatingMethod, norms: dict[str, NormKind]) -> Replacement:
        plain, sites = getattr(base, name), [CallSite(call, self._keep_dtype) for call in method.calls]
        dependencies = _dependencies_of_copies(plain)
        if (source := method.source) is None:
            return Replacement(_without_source(plain, sites), dependencies)
        is_processor = source.owner_place == 1
        routed = copied(plain, _rewritten(source, frozenset())[1], {HELPER: Fusion({}, sites)})
        flow, code = _rewritten(source, frozenset(norms))
        try:
            fusion = Fusion(norms if flow.norm_attributes else {}, sites, conditions_of(flow))
        except UnprovenError:  # a norm relies on something that cannot be watched
            fusion = Fusion({}, sites)
        if fusion.kinds and not is_processor:
            dependencies.watch_class(base, fusion.kinds)
        fused = copied(plain, code, {HELPER: fusion})
        self._fusions.append(fusion)

        def eager(instance: object, /, *args: Any, **kwargs: Any) -> Any:
            attention = instance
            if is_processor:
                attention = args[0] if args else None
                sites[0].look_ahead(attention, (*args, *kwargs.values()))
            fuses = isinstance(attention, nn.Module) and fusion.is_allowed(attention)
            return (fused if fuses else routed)(instance, *args, **kwargs)

        return Replacement(eager, dependencies, routed if self._keep_dtype else None)


def load_switch(base: type, norms: dict[str, NormKind] | None, keep_dtype: bool) -> AttentionSwitch | None:
    """Pickles name this function. It probes again, since the model's code may have changed since."""
    kinds = {attribute: kind for attribute, old in (norms or {}).items() if (kind := recognise_again(old))}
    with contextlib.suppress(UnprovenError):
        methods = rotating_methods(base, is_processor=_is_processor(base))
        if methods:
            return AttentionSwitch(base, methods, norms and (kinds if len(kinds) == len(norms) else {}), keep_dtype)
    return None


def _is_processor(cls: type) -> bool:
    """An IP-Adapter's processor is a module too, but has no forward."""
    return getattr(cls, "forward", nn.Module.forward) is nn.Module.forward and cls.__call__ is not nn.Module.__call__


@functools.lru_cache(maxsize=64)
def _rewritten(method: Method, norms: frozenset[str]) -> tuple[Flow, CodeType]:
    flow = method.flow(norms)
    return flow, rewritten(method.function, flow)


def _dependencies_of_copies(method: Any) -> Dependencies:
    """A copy shares the method's globals and closure, but not its code or what its decorators wrap."""
    dependencies = Dependencies()
    for function, cell in decorator_chain(method):
        dependencies.watch_definition(function)
        if cell is not None:
            dependencies.watch(cell, "cell_contents")
    if dependencies.watch_global(function, "torch") is torch:  # rewritten code joins tensors by itself
        dependencies.watch(torch, "cat")
    return dependencies


def _without_source(plain: Any, sites: Sequence[CallSite]) -> Callable[..., Any]:
    """Runs the method's own code on each call's globals, with call sites under the rotation functions' names."""
    scope = decorator_chain(plain)[-1][0].__globals__

    def eager(module: object, /, *args: Any, **kwargs: Any) -> Any:
        bound = {
            site.name: functools.partial(site, None, module, scope[site.name]) for site in sites if site.name in scope
        }
        return copied(plain, scope=scope | bound)(module, *args, **kwargs)

    return eager


# Formats 1 and 2 name these two.


def Routing(
    base: type, variants: object, norms: dict[str, NormKind] | None = None, keep_dtype: bool = False
) -> tuple[type, AttentionSwitch | None]:
    return base, load_switch(base, norms, keep_dtype)


def new_routed_module(routing: tuple[type, Switch | None]) -> Any:
    return new_instance(*routing)
