"""Makes the objects that a rewritten method calls in place of its rotations."""

from typing import Any

from .._probes.methods import RotatingMethod
from .._run.call_site import CallSite
from .._run.own_code import NarrowingSite


def serving_sites(method: RotatingMethod, keep_dtype: bool) -> list[Any]:
    returns_results = method.source is None or method.source.returns_results
    return [CallSite(call, keep_dtype, returns_results) for call in method.calls] + list(method.extras)


def narrowing_sites(method: RotatingMethod) -> list[Any]:
    return [NarrowingSite(call.name) for call in method.calls] + list(method.extras)
