"""Decides, at each call of an attention method, whether its norms may run inside the rotation."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from ...backends._torch.internals import HOOK_ATTRIBUTES, has_global_hooks, own_modules, own_parameters
from .._common.dependencies import Dependencies
from .._common.norm_kind import UNPROVEN, NormKind, member_of
from .._common.origins import origin_of
from . import joins
from .adapted import AdaptedNorm, Prove, UnreplayedSite, why_call_is_needed
from .deferred import computed
from .fused_norm import FusedFunction, FusedNorm
from .pending import Pending

_CHANGES = AttributeError, KeyError, TypeError, RuntimeError, ValueError  # a setting is gone, or is a tensor


class Fusion:
    """What a rewritten method calls.

    Args:
        kinds: Each norm by its attribute on the attention module, which may be dotted, or as "function()".
        unless: A test of the attention module. While it is true, the method does more with the norms' results.
        site_norms: By a site's place, the two norms that it applies itself, and the axes to transpose.
        prove: Probes a norm that is not as `kinds` has it.
    """

    computed = staticmethod(computed)
    cat = staticmethod(joins.cat)
    pending = Pending

    def __init__(
        self,
        kinds: Mapping[str, NormKind],
        sites: Sequence[Any],
        unless: Callable[[Any], object] | None = None,
        site_norms: Mapping[int, tuple[str, str, tuple[int, ...]]] | None = None,
        prove: Prove | None = None,
    ) -> None:
        self.sites, self._unless, self._dependencies = sites, unless, Dependencies()
        modules = {attribute: kind for attribute, kind in kinds.items() if kind.function is None}
        for cls, names in {(kind.cls, (kind.eps or "", *kind.parameter_names)) for kind in modules.values()}:
            self._dependencies.follow_class(cls)
            self._dependencies.watch_class(cls, ("__getattribute__", *names))
        self._modules = {attribute: FusedNorm(kind, self._dependencies.names) for attribute, kind in modules.items()}
        self._functions = {key: FusedFunction(kind) for key, kind in kinds.items() if key not in modules}
        self._of_functions = Dependencies(tuple(norm.kind.function for norm in self._functions.values()))
        self.norms: dict[str, Any] = self._modules | self._functions
        self._site_norms = site_norms or {}
        self.site_norms = {place: SiteNorms(self.norms, *own) for place, own in self._site_norms.items()}
        self._adapted = {} if prove is None else {attribute: AdaptedNorm(attribute, prove) for attribute in modules}

    def __getitem__(self, index: Any) -> Any:
        """Turns the index of a subscript into a value that a function can take."""
        return index

    def adapted(self) -> "Fusion":
        """The helper for a call that `is_allowed` refuses, and for which `why_not_allowed` has no reason."""
        helper = copy.copy(self)
        helper.norms = self.norms | self._adapted
        helper.site_norms = {place: SiteNorms(helper.norms, *own) for place, own in self._site_norms.items()}
        helper.sites = [UnreplayedSite(it) if place in self._site_norms else it for place, it in enumerate(self.sites)]
        return helper

    def is_allowed(self, attention: nn.Module) -> bool:
        """Whether each norm is still what was probed, and no hook or wrapper would miss its call."""
        if not self.norms or has_global_hooks():
            return False
        modules, members = own_modules(attention), attention.__dict__
        try:
            if self._unless is not None and self._unless(attention):
                return False
            for attribute, norm in self._modules.items():
                module = modules[attribute] if "." not in attribute else member_of(attention, attribute)
                if type(module) is not norm.cls or attribute in members:
                    return False
                if norm.settings_in(state := module.__dict__) != norm.settings or not norm.lacked.isdisjoint(state):
                    return False
        except _CHANGES:
            return False
        return self._dependencies.hold() and (not self._functions or self._of_functions.hold())

    def why_not_allowed(self, attention: nn.Module, is_forecast: bool = False) -> str | None:
        """For a call that `is_allowed` refuses. None if the norms as they are now may be fused by `adapted`."""
        if not self._adapted:
            return self.why_changed(attention)
        if (reason := self._why_none_is_fused(attention)) is not None:
            return reason
        for attribute, norm in self._adapted.items():
            if (reason := norm.why_unfused(member_of(attention, attribute), is_forecast)) is not None:
                return reason
        return None

    def why_changed(self, attention: nn.Module) -> str:
        """Why `is_allowed` refuses a call. It probes nothing."""
        if (reason := self._why_none_is_fused(attention)) is not None:
            return reason
        for attribute, norm in self._modules.items():
            module = member_of(attention, attribute)
            if (reason := why_call_is_needed(module, runs_hooks=False)) is not None:
                return f"{attribute} {reason}"
            if "forward" in vars(module):
                return f"{attribute} has been given {origin_of(module.forward)}, which is fused only in eager mode"
            if norm.kind == UNPROVEN:
                return f"{attribute} is {origin_of(module)}, which is fused only in eager mode"
        return "a norm's class, settings or code have changed since it was probed; patch again"

    def why_unfused(self, attention: nn.Module) -> str | None:
        """What a call would do, before any has been made. FSDP2 makes DTensor weights whole for the forward pass."""
        if not self.is_allowed(attention):
            return self.why_not_allowed(attention, is_forecast=True)
        reasons = (norm.why_unreadable(member_of(attention, name), True) for name, norm in self._modules.items())
        return next(filter(None, reasons), None)

    def _why_none_is_fused(self, attention: nn.Module) -> str | None:
        if has_global_hooks():
            hooks = (hook for name in HOOK_ATTRIBUTES for hook in vars(nn.modules.module)[f"_global{name}"].values())
            return f"a hook on all modules, {origin_of(next(hooks))}, needs each norm to run alone; remove that hook"
        if self._unless is not None and _may_be_true(self._unless, attention):
            setting = ".".join(self._unless.__code__.co_names)
            return f"with its setting {setting}, the method does more with a norm's result than rotate it"
        if not self._of_functions.hold():
            return f"{' or '.join(self._functions)} has changed since it was probed; patch again"
        return None


def _may_be_true(test: Callable[[Any], object], attention: nn.Module) -> bool:
    try:
        return bool(test(attention))
    except _CHANGES:
        return True


class SiteNorms:
    """The norms of a call's q and k, where the method does nothing with their results but pass them to that call."""

    def __init__(self, norms: Mapping[str, Any], q: str, k: str, axes: tuple[int, ...]) -> None:
        self._q, self._k, self._axes, self._q_norm, self._k_norm = q, k, axes, norms[q], norms[k]

    def signature(self, attention: nn.Module) -> tuple[Any, ...]:
        """As a call's options: all that `defer` looks at but the heads."""
        modules = own_modules(attention)
        q, k = modules[self._q], modules[self._k]
        of_q, of_k = own_parameters(q), own_parameters(k)
        epsilons = q.__dict__.get(self._q_norm.eps), k.__dict__.get(self._k_norm.eps)
        return None, *epsilons, *of_q, *of_q.values(), *of_k, *of_k.values(), self._axes

    def deferred(self, attention: nn.Module, q: Any, k: Any, *tables: Any) -> tuple[Any, ...]:
        q = self._q_norm.defer(getattr(attention, self._q), q, *self._axes)
        return q, self._k_norm.defer(getattr(attention, self._k), k, *self._axes), *tables
