"""The subclass for an attention module that calls a rotation function of its own file, as transformers' do."""

import functools
import inspect
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import is_compiling

from ._flow import norms_that_feed_rotations
from ._fusion import Fusion
from ._methods import copied, rotation_calls
from ._norm_probe import NormKind
from ._rewrite import HELPER, rewritten
from ._source import syntax_of
from ._stand_in import StandIn
from ._switch import Switch, switch_of
from ._syntax import Vocabulary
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
        self.fusion = Fusion(norms or {})
        methods: dict[str, Callable[..., Any]] = {"__reduce_ex__": _reduce}
        for name, functions in rotation_calls(base).items():
            plain = getattr(base, name)
            stand_ins = {it: StandIn(function, variants[it], keep_dtype) for it, function in functions.items()}
            routed = fused = copied(plain, stand_ins)
            if norms and (deferring := _deferring(plain, _arities(functions, variants))):
                fused = copied(plain, stand_ins, deferring.code, **{HELPER: self.fusion})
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


def norm_attributes(cls: type[nn.Module], variants: dict[str, Variant]) -> Iterable[str]:
    """The attributes whose results reach the class's rotations, and nothing else."""
    found = (
        _deferring(getattr(cls, name), _arities(functions, variants)) for name, functions in rotation_calls(cls).items()
    )
    return sorted({attribute for it in found if it is not None for attribute in it.attributes})


def _arities(functions: Iterable[str], variants: dict[str, Variant]) -> tuple[tuple[str, int], ...]:
    return tuple((name, 1 if variants[name].parameters.k is None else 2) for name in functions)


class _Deferring(NamedTuple):
    code: CodeType
    attributes: set[str]


@functools.lru_cache(maxsize=32)
def _deferring(method: Callable[..., Any], rotations: tuple[tuple[str, int], ...]) -> _Deferring | None:
    function = inspect.unwrap(method)
    code = function.__code__
    try:
        definition = syntax_of(function)
    except UnprovenError:  # the rotation alone needs no source
        return None
    vocabulary = Vocabulary(
        code.co_varnames[0], {name: arity for name, arity in rotations if name not in code.co_varnames}
    )
    if (flow := norms_that_feed_rotations(definition, vocabulary, set(code.co_cellvars))) is None:
        return None
    attributes = {str(vocabulary.norm_attribute(call)) for call in flow.norm_calls}
    return _Deferring(rewritten(function, vocabulary, flow), attributes)


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    """pickle finds a class by its name, which leads to the base."""
    return new_routed_module, (switch_of(module),), module.__getstate__()


def new_routed_module(routing: Switch) -> Any:
    """Pickles name this function, so it must stay here."""
    return object.__new__(routing.subclass)
