"""Makes the objects that a rewritten method calls in place of its rotations."""

import ast
import functools
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from .._common.dependencies import Dependencies
from .._common.findings import UnprovenError
from .._probes.methods import RotatingMethod
from .._read.files import syntax_of
from .._read.holders import NAMES_THAT_NEED_STRIDES, Places, ignores_strides, takers_of_results
from .._read.rewrite import HELPER
from .._run.call_site import CallSite
from .._run.fusion import Fusion
from .._run.own_code import NarrowingSite

# Every model of these libraries calls them, with heads in any order.
_TAKE_ANY_STRIDES = "transformers.integrations.", "diffusers.models.attention_dispatch"


def serving_sites(method: RotatingMethod, keep_dtype: bool) -> list[Any]:
    needs_strides = _stride_test(method)
    return [CallSite(call, keep_dtype, needs_strides) for call in method.calls] + list(method.extras)


def narrowing_sites(method: RotatingMethod) -> list[Any]:
    return [NarrowingSite(call.name) for call in method.calls] + list(method.extras)


def _stride_test(method: RotatingMethod) -> Callable[[Any], bool]:
    """Of an attention module: whether code that was not rewritten may rely on the strides of a rotation's results."""
    if (source := method.source) is None or (takers := takers_of_results(source.definition)) is None:
        return lambda attention: True
    parameters, scope = f"{source.vocabulary.owner}, {HELPER}", source.function.__globals__
    finders = [(eval(f"lambda {parameters}: {ast.unparse(taker)}", scope), places) for taker, places in takers]
    helper = Fusion({}, method.extras)

    def needs_strides(attention: Any) -> bool:
        for finder, places in finders:
            try:
                if _may_need_strides(finder(attention, helper), places):
                    return True
            except (KeyError, AttributeError):  # the method fails here too, or takes another branch
                pass
            except Exception:  # it names a local variable
                return True
        return False

    return needs_strides


def _may_need_strides(taker: Any, places: Places) -> bool:
    if isinstance(taker, nn.Module):
        classes: list[Any] = [type(module) for module in taker.modules()]
        return any(_reaches_strides(cls.forward, cls, places) for cls in classes)
    if isinstance(taker, MethodType):
        owner: Any = type(taker.__self__)
        return _reaches_strides(taker.__func__, owner, places)
    return _reaches_strides(taker, None, places)


@functools.lru_cache(maxsize=256)
def _reaches_strides(function: Any, cls: Any, places: Places) -> bool:
    """Beyond the function's own source, it goes by the names in all that the function may call."""
    if str(getattr(function, "__module__", "")).startswith(_TAKE_ANY_STRIDES):
        return False
    try:
        dependencies = Dependencies(function)
        if cls is not None:
            dependencies.follow_class(cls, frozenset(dependencies.names))
        if dependencies.names.isdisjoint(NAMES_THAT_NEED_STRIDES):
            return False
        return not (
            isinstance(function, FunctionType) and ignores_strides(syntax_of(function), places, cls is not None)
        )
    except UnprovenError:
        return True
