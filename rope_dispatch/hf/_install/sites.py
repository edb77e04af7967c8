"""Makes the objects that a rewritten method calls in place of its rotations."""

from .._probes.methods import RotatingMethod
from .._run.call_site import CallSite
from .._run.own_code import NarrowingSite


def serving_sites(method: RotatingMethod, keep_dtype: bool) -> list[CallSite]:
    return [CallSite(call, keep_dtype) for call in method.calls]


def narrowing_sites(method: RotatingMethod) -> list[NarrowingSite]:
    return [NarrowingSite(call.name) for call in method.calls]
