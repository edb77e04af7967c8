"""The subclass for one of diffusers' attention processors. It runs the installed `__call__`, compiled again."""

import contextlib
import dis
import functools
import inspect
from types import CodeType, FunctionType
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from ..backends._support.torch_internals import own_modules
from ._call_site import CallSite
from ._callers import TABLE_NAME
from ._flow import Method
from ._fusion import Fusion
from ._methods import code_objects, copied, names_a_rotation
from ._norm_probe import NormKind
from ._rewrite import HELPER, conditions_of, rewritten
from ._site_probe import ProvenCall, proven_calls
from ._source import syntax_of
from ._switch import Switch, switch_of
from ._variant import UnprovenError


def processor_of(module: nn.Module) -> object | None:
    processor = vars(module).get("processor", own_modules(module).get("processor"))
    return processor if callable(processor) and isinstance(type(processor).__call__, FunctionType) else None


def rotates(cls: type) -> bool:
    """Whether a processor's class names a rotation, or does anything with a table of angles."""
    code = inspect.unwrap(cls.__call__).__code__
    names = {name for it in code_objects(code) for name in (*it.co_names, *it.co_varnames)}
    return any(map(names_a_rotation, names)) or any(TABLE_NAME.search(it) for it in _loaded_parameters(code))


def _loaded_parameters(code: CodeType) -> set[str]:
    loads = (it.argval for it in dis.get_instructions(code) if "LOAD_FAST" in it.opname or "DEREF" in it.opname)
    loaded = {name for it in loads for name in (it if isinstance(it, tuple) else (it,))}
    return loaded & set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])


def calls_of(cls: type) -> list[ProvenCall]:
    function = inspect.unwrap(cls.__call__)
    calls = proven_calls(function, syntax_of(function))
    if not calls or function.__code__.co_argcount < 2:
        raise UnprovenError(f"{function.__qualname__} rotates, but not by a call of a function that can be replaced")
    return calls


def method_of(cls: type, calls: list[ProvenCall]) -> Method:
    rotations = {it.name: way.activations for it in calls for way in it.variants}
    return Method(inspect.unwrap(cls.__call__), 1, tuple(rotations.items()))


class ProcessorRouting(Switch):
    """`norms` has the norms to fuse, by their attributes on the attention module; or is None if that is turned off."""

    def __init__(
        self, base: type, calls: list[ProvenCall], norms: dict[str, NormKind] | None, keep_dtype: bool
    ) -> None:
        self._arguments, self.options = (base, norms, keep_dtype), (norms is not None, keep_dtype)
        sites = [CallSite(it.identity, it.variants, keep_dtype) for it in calls]
        plain, method = base.__call__, method_of(base, calls)
        flow = method.flow(frozenset(norms or ()), waits=True)
        self.fusion = fusion = Fusion(norms or {}, sites, conditions_of(flow))
        code = rewritten(method.function, flow, [it.node for it in calls])
        fused, routed = (copied(plain, {}, code, **{HELPER: it}) for it in (fusion, Fusion({}, sites)))
        compiled = routed if keep_dtype else plain

        @functools.wraps(plain)
        def call(processor: object, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return compiled(processor, *args, **kwargs)
            attention = args[0] if args else None
            sites[0].look_ahead(attention, (*args, *kwargs.values()))
            fuses = isinstance(attention, nn.Module) and fusion.is_allowed(attention)
            return (fused if fuses else routed)(processor, *args, **kwargs)

        super().__init__(base, {"__call__": call, "__reduce_ex__": _reduce}, _metaclass_that_passes_for(base))

    def __reduce__(self) -> tuple[Any, ...]:
        return load_routing, self._arguments


def _metaclass_that_passes_for(base: type) -> type:
    """diffusers looks a processor's class up in registries, as for skipping layers."""
    members = {"__eq__": lambda cls, other: other is cls or other is base, "__hash__": lambda cls: hash(base)}
    return type(type(base).__name__, (type(base),), members)


def _reduce(processor: object, protocol: int) -> tuple[Any, ...]:
    """pickle finds a class by its name, which leads to the base."""
    routing = switch_of(processor)
    assert routing is not None
    state = processor.__getstate__() if hasattr(processor, "__getstate__") else vars(processor)
    return new_processor, (routing.base, routing), state


def load_routing(base: type, norms: dict[str, NormKind] | None, keep_dtype: bool) -> ProcessorRouting | None:
    """Pickles name this function. It probes again, since diffusers may be another release by now."""
    with contextlib.suppress(UnprovenError):
        return ProcessorRouting(base, calls_of(base), norms, keep_dtype)
    return None


def new_processor(base: type, routing: ProcessorRouting | None) -> object:
    """Pickles name this function, so it must stay here."""
    return object.__new__(base if routing is None else routing.subclass)
