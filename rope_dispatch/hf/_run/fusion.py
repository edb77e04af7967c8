"""Decides, at each call of an attention method, whether its norms may run inside the rotation."""

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..._base.checks import FLOAT_DTYPES, is_dtensor
from ...backends._torch.internals import (
    CALL_ATTRIBUTES,
    HOOK_ATTRIBUTES,
    MEMBER_ATTRIBUTES,
    PLAIN_TENSORS,
    has_global_hooks,
    in_autocast,
    own_modules,
    own_parameters,
    without_dispatch_modes,
)
from .._common.dependencies import Dependencies
from .._common.norm_kind import OF_EVERY_MODULE, NormKind
from . import joins
from .deferred import KeptNorm, Normed, computed
from .launch import autocast_dtype
from .pending import Pending, inputs_of


class Fusion:
    """What a rewritten method calls.

    Args:
        kinds: Each norm by its attribute on the attention module.
        unless: A test of the attention module. While it is true, the method does more with the norms' results.
        site_norms: By a site's place, the two norms that it applies itself, and the axes to transpose.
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
    ) -> None:
        self.sites, self._unless, self._dependencies = sites, unless, Dependencies()
        for cls, names in {(kind.cls, (kind.eps, *kind.parameter_names)) for kind in kinds.values()}:
            self._dependencies.follow_class(cls)
            self._dependencies.watch_class(cls, ("__getattribute__", *names))
        self.norms = {attribute: FusedNorm(kind, self._dependencies.names) for attribute, kind in kinds.items()}
        self.site_norms = {place: SiteNorms(self.norms, *own) for place, own in (site_norms or {}).items()}

    def __getitem__(self, index: Any) -> Any:
        """Turns the index of a subscript into a value that a function can take."""
        return index

    def is_allowed(self, attention: nn.Module) -> bool:
        """Whether each norm is still what was probed, and no hook or wrapper would miss its call."""
        if not self.norms or has_global_hooks():
            return False
        modules, members = own_modules(attention), attention.__dict__
        try:
            if self._unless is not None and self._unless(attention):
                return False
            for attribute, norm in self.norms.items():
                state = (module := modules[attribute]).__dict__
                if type(module) is not norm.cls or attribute in members:
                    return False
                if norm.settings_in(state) != norm.settings or not norm.lacked.isdisjoint(state):
                    return False
        except (AttributeError, KeyError, TypeError, RuntimeError, ValueError):  # a setting is gone, or is a tensor
            return False
        return self._dependencies.hold()

    def why_not_allowed(self, attention: nn.Module) -> str:
        return "a norm has changed since it was probed; patch again"

    def why_unfused(self, attention: nn.Module) -> str | None:
        """What a call would do, before any has been made. FSDP makes DTensor weights whole for the forward pass."""
        if not self.is_allowed(attention):
            return self.why_not_allowed(attention)
        can_read = all(norm.can_read(getattr(attention, name), True) for name, norm in self.norms.items())
        return None if can_read else "a norm's parameters are not plain tensors"


class FusedNorm:
    """One of an attention module's norms.

    Args:
        names: All the names in the norm's code.

    Attributes:
        settings: What `settings_in` must find in a module's `__dict__`: the probed settings, and no hook or child.
        lacked: The attributes that a call could read, and that the probed instance did not have.
    """

    def __init__(self, kind: NormKind, names: set[str]) -> None:
        self.cls, self.eps, self._kind = kind.cls, kind.eps, kind
        settings: dict[str, Any] = dict(kind.settings) | {name: {} for name in (*HOOK_ATTRIBUTES, *MEMBER_ATTRIBUTES)}
        self.settings_in, self.settings = itemgetter(*settings), tuple(settings.values())
        self.lacked = {*names, *CALL_ATTRIBUTES} - {kind.eps, *settings, *OF_EVERY_MODULE}
        self._weight, self._bias, self._shape = kind.weight, kind.bias, kind.shape
        self._is_unset = dict.fromkeys(kind.parameter_names, False) | dict.fromkeys(kind.unset, True)
        self._kept = WeakKeyDictionary[nn.Module, KeptNorm]()
        self._dtypes: dict[tuple[object, ...], torch.dtype | None] = {}

    def can_read(self, module: nn.Module, sharded: bool = False) -> bool:
        """Whether the module's eps and parameters are of the probed kinds."""
        parameters = own_parameters(module)
        if type(module.__dict__.get(self.eps)) is not float or len(parameters) != len(self._is_unset):
            return False
        for name, parameter in parameters.items():
            if self._is_unset.get(name) is not (parameter is None):
                return False
            if not (parameter is None or type(parameter) in PLAIN_TENSORS or (sharded and is_dtensor(parameter))):
                return False
        return True

    def defer(self, module: Any, heads: Any, *axes: int) -> Any:
        """`module(heads)`, left for the rotation if possible. `axes` are two of the first three, to transpose."""
        is_plain = type(heads) is Tensor and not is_dynamo_compiling()
        if not is_plain or (found := self._norm_of(module, heads, heads.dtype)) is None:
            return module(heads).transpose(*axes) if axes else module(heads)
        norm, head_axis, dtype = found
        # The cast is for a method that has left autocast by the time that the result is needed.
        if axes and head_axis is None and heads.ndim > 3:
            return Normed(heads.transpose(*axes), norm, None, dtype, lambda: module(heads).to(dtype).transpose(*axes))
        normed = Normed(heads, norm, head_axis, dtype, lambda: module(heads).to(dtype))
        return normed.transpose(*axes) if axes else normed

    def after_rotation(self, module: Any, rotated: Any) -> Any:
        """`module(rotated)`, added to that rotation if it is still waiting."""
        if (inputs := inputs_of(rotated)) and type(inputs.argument) is Tensor and inputs.norm is None:
            found = self._norm_of(module, inputs.heads, inputs.spec.dtype)
            if found is not None and found[1] in (None, inputs.spec.layout.index("h")):
                return rotated.replaced(norm=found[0].behind_rotation, spec=inputs.spec._replace(dtype=found[2]))
        return module(computed(rotated))

    def _norm_of(
        self, module: Any, heads: Tensor, dtype: torch.dtype
    ) -> tuple[KeptNorm, int | None, torch.dtype] | None:
        """What the module does to such heads in `dtype`: the norm, the axis it takes for heads, its result's dtype."""
        sizes, device = heads.shape, heads.device
        shape = self._shape or sizes[-1:]
        if dtype not in FLOAT_DTYPES or not shape or sizes[-len(shape) :] != shape or not self.can_read(module):
            return None
        parameters, eps = own_parameters(module), module.__dict__[self.eps]
        weight = None if self._weight is None else parameters[self._weight]
        bias = None if self._bias is None else parameters[self._bias]
        may_promote = in_autocast()
        for parameter in (weight, bias):
            if parameter is not None:
                if parameter.shape != shape or parameter.device != device:
                    return None
                may_promote |= parameter.dtype is not dtype
        if may_promote and (dtype := self._result_dtype(module, shape, dtype, device)) is None:
            return None
        norm = self._kept.get(module)
        if norm is None or norm.weight is not weight or norm.bias is not bias or norm.eps != eps:
            offset, centered, across_heads = self._kind.weight_offset, self._kind.centered, self._kind.across_heads
            norm = KeptNorm(weight, eps, offset, bias=bias, centered=centered, across_heads=across_heads)
            # A tensor that stands in for a parameter, as in `functional_call`, would keep its graph alive.
            if Tensor not in (type(weight), type(bias)):
                self._kept[module] = norm
        return norm, len(sizes) - 2 if len(shape) == 2 else None, dtype

    def _result_dtype(self, module: nn.Module, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
        """None if the norm narrows. Each model and each device's autocast promotes in its own way, so it is asked."""
        dtypes = [parameter.dtype for parameter in own_parameters(module).values() if parameter is not None]
        if (key := (dtype, device.type, autocast_dtype(device), *dtypes)) not in self._dtypes:
            if not set(dtypes).issubset(FLOAT_DTYPES):
                return None
            with torch.no_grad(), without_dispatch_modes():  # a recomputed checkpoint must see the same ops
                result = module(torch.ones((1, 1, 1, *shape)[-4:], dtype=dtype, device=device)).dtype
                self._dtypes[key] = result if torch.promote_types(result, dtype) == result else None
        return self._dtypes[key]


class SiteNorms:
    """The norms of a call's q and k, where the method does nothing with their results but pass them to that call."""

    def __init__(self, norms: Mapping[str, FusedNorm], q: str, k: str, axes: tuple[int, ...]) -> None:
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
