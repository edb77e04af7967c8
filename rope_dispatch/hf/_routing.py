"""The subclass for an attention module that calls a rotation function of its own file, as transformers' do."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from ._flow import Flow, Method
from ._fusion import Fusion
from ._methods import copied, rotation_calls
from ._norm_probe import NormKind
from ._rewrite import HELPER, conditions_of, rewritten
from ._source import syntax_of
from ._stand_in import StandIn
from ._switch import Switch, switch_of
from ._variant import UnprovenError, Variant


class Routing(Switch):
    """Pickles call this with the arguments of `__reduce__`; the oldest give only the first two.

    Args:
        variants: What each rotation function computes, by its name.
        norms: The norms to fuse, by their attributes. None if that is turned off.
    """

    def __init__(
        self,
        base: type[nn.Module],
        variants: dict[str, Variant],
        norms: dict[str, NormKind] | None = None,
        keep_dtype: bool = False,
    ) -> None:
        self._arguments, self.options = (base, variants, norms, keep_dtype), (norms is not None, keep_dtype)
        readable = readable_methods(base, variants) if norms else {}
        rewrites = {name: _rewrite(method, frozenset(norms or ())) for name, method in readable.items()}
        self.fusion = Fusion(norms or {}, (), [it for flow, _ in rewrites.values() for it in conditions_of(flow)])
        methods: dict[str, Callable[..., Any]] = {"__reduce_ex__": _reduce}
        for name, functions in rotation_calls(base).items():
            plain = getattr(base, name)
            stand_ins = {it: StandIn(function, variants[it], keep_dtype) for it, function in functions.items()}
            routed = fused = copied(plain, stand_ins)
            if name in rewrites and (code := rewrites[name][1]) is not None:
                fused = copied(plain, stand_ins, code, **{HELPER: self.fusion})
            methods[name] = self._switch(plain, routed, fused)
        super().__init__(base, methods)

    def __reduce__(self) -> tuple[Any, ...]:
        return Routing, self._arguments

    def _switch(self, plain: Callable[..., Any], routed: Callable[..., Any], fused: Callable[..., Any]) -> Any:
        compiled = routed if self.options[1] else plain

        @functools.wraps(plain)
        def method(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            # Someone may have wrapped the bound method, and still call it after an undo.
            if not isinstance(module, self.subclass):
                return plain(module, *args, **kwargs)
            if is_compiling():
                return compiled(module, *args, **kwargs)
            return (fused if self.fusion.is_allowed(module) else routed)(module, *args, **kwargs)

        return method


def readable_methods(cls: type[nn.Module], variants: dict[str, Variant]) -> dict[str, Method]:
    """The class's methods that rotate, by their names. The rotation alone needs no source, but a fused norm does."""
    methods = {}
    for name, functions in rotation_calls(cls).items():
        function = inspect.unwrap(getattr(cls, name))
        with contextlib.suppress(UnprovenError):
            syntax_of(function)
            called = (it for it in functions if it not in function.__code__.co_varnames)
            counts = tuple((it, 1 if variants[it].parameters.k is None else 2) for it in called)
            methods[name] = Method(function, 0, counts)
    return methods


@functools.lru_cache(maxsize=32)
def _rewrite(method: Method, norms: frozenset[str]) -> tuple[Flow, CodeType | None]:
    flow = method.flow(norms)
    return flow, rewritten(method.function, flow) if flow.norm_attributes else None


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    """pickle finds a class by its name, which leads to the base."""
    return new_routed_module, (switch_of(module),), module.__getstate__()


def new_routed_module(routing: Switch) -> Any:
    """Pickles name this function, so it must stay here."""
    return object.__new__(routing.subclass)
