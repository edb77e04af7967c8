"""Decides, at each call of an attention method, whether its norms may run inside the rotation."""

import weakref
from collections.abc import Callable, ItemsView, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..._base.checks import FLOAT_DTYPES, is_dtensor
from ...backends._torch.internals import (
    PLAIN_TENSORS,
    has_global_hooks,
    has_hooks_or_is_compiled,
    in_autocast,
    own_buffers,
    own_modules,
    own_parameters,
    without_dispatch_modes,
)
from .._common.dependencies import ABSENT, Dependencies
from .._common.norm_kind import OF_EVERY_MODULE, NormKind
from . import joins
from .deferred import KeptNorm, Normed, computed
from .dtypes import autocast_dtype
from .pending import Pending, inputs_of


class _ProvenNorm(NamedTuple):
    attribute: str
    kind: NormKind
    parameter_names: list[str]
    settings: ItemsView[str, Any]
    lacked: frozenset[str]  # the attributes that its code could read, and that the probed instance did not have

    @staticmethod
    def of(attribute: str, kind: NormKind, names_in_code: set[str]) -> "_ProvenNorm":
        settings = dict(kind.settings)
        lacked = frozenset({*names_in_code, "forward"} - {kind.eps, *settings, *OF_EVERY_MODULE})
        return _ProvenNorm(attribute, kind, kind.parameter_names, settings.items(), lacked)


class _Indices:
    """Turns the index of a subscript into a value that a function can take."""

    def __getitem__(self, index: Any) -> Any:
        return index


class Fusion:
    """What a rewritten method calls.

    Args:
        kinds: Each norm by its attribute on the attention module.
        conditions: Tests of the attention module. While one is true, the method does more with the norms' results.
    """

    computed = staticmethod(computed)
    cat = staticmethod(joins.cat)
    pending = Pending
    indices = _Indices()

    def __init__(
        self,
        kinds: Mapping[str, NormKind],
        sites: Sequence[Callable[..., Any]] = (),
        conditions: Sequence[Callable[[Any], object]] = (),
    ) -> None:
        self.kinds, self.sites, self._conditions = kinds, sites, conditions
        self._dependencies = Dependencies()
        for cls, names in {(kind.cls, (kind.eps, *kind.parameter_names)) for kind in kinds.values()}:
            self._dependencies.follow_class(cls)
            self._dependencies.watch_class(cls, names)
        self._proven = [_ProvenNorm.of(attribute, kind, self._dependencies.names) for attribute, kind in kinds.items()]
        self._kept: dict[str, MutableMapping[nn.Module, KeptNorm]] = {
            name: weakref.WeakKeyDictionary() for name in kinds
        }
        self._dtypes: dict[tuple[object, ...], torch.dtype] = {}

    def is_allowed(self, attention: nn.Module, sharded: bool = False) -> bool:
        """Whether each norm is still what was probed, and no hook or wrapper would miss its call.

        Args:
            sharded: Accept weights that are DTensors now. FSDP makes them whole for the forward pass.
        """
        if not self._proven or has_global_hooks() or (self._conditions and self._meets_a_condition(attention)):
            return False
        modules, members = own_modules(attention), vars(attention)
        for attribute, kind, parameter_names, settings, lacked in self._proven:
            norm = modules.get(attribute)
            if type(norm) is not kind.cls or attribute in members or has_hooks_or_is_compiled(norm):
                return False
            state, parameters = vars(norm), own_parameters(norm)
            for name in parameter_names:
                parameter = parameters.get(name)
                if not (
                    type(parameter) in PLAIN_TENSORS or (sharded and parameter is not None and is_dtensor(parameter))
                ):
                    return False
            if len(parameters) != len(parameter_names) + len(kind.unset) or own_buffers(norm) or own_modules(norm):
                return False
            if kind.unset and any(parameters.get(name, ABSENT) is not None for name in kind.unset):
                return False
            if type(state.get(kind.eps)) is not float or not lacked.isdisjoint(state):
                return False
            if settings and not _has_settings(state, settings):
                return False
        return self._dependencies.hold()

    def defer(self, attribute: str, module: Any, heads: Any) -> Any:
        """`module(heads)`, left for the rotation if possible."""
        if type(heads) is not Tensor or is_dynamo_compiling():
            return module(heads)
        if (found := self._norm_of(attribute, module, heads, heads.dtype)) is None:
            return module(heads)
        norm, head_axis, dtype = found
        # The method may have left autocast by the time that the result is needed.
        return Normed(heads, norm, head_axis, dtype, lambda: module(heads).to(dtype))

    def after_rotation(self, attribute: str, module: Any, rotated: Any) -> Any:
        """`module(rotated)`, added to that rotation if it is still waiting."""
        if (inputs := inputs_of(rotated)) and type(inputs.argument) is Tensor and inputs.norm is None:
            found = self._norm_of(attribute, module, inputs.heads, inputs.spec.dtype)
            if found is not None and found[1] in (None, inputs.spec.layout.index("h")):
                return rotated.replaced(norm=found[0].behind_rotation, spec=inputs.spec._replace(dtype=found[2]))
        return module(computed(rotated))

    def _meets_a_condition(self, attention: nn.Module) -> bool:
        try:
            return any(condition(attention) for condition in self._conditions)
        except (AttributeError, TypeError):  # the method may test it only where it makes sense
            return True

    def _norm_of(
        self, attribute: str, module: Any, heads: Tensor, dtype: torch.dtype
    ) -> tuple[KeptNorm, int | None, torch.dtype] | None:
        """What the module does to such heads in `dtype`: the norm, the axis it takes for heads, its result's dtype."""
        kind = self.kinds.get(attribute)
        if kind is None or dtype not in FLOAT_DTYPES:
            return None
        parameters: dict[Any, Tensor] = own_parameters(module)
        weight, bias, eps = parameters.get(kind.weight), parameters.get(kind.bias), vars(module)[kind.eps]
        sizes, device = tuple(heads.shape), heads.device
        shape = kind.shape or sizes[-1:]
        if not shape or sizes[-len(shape) :] != shape:
            return None
        may_promote = in_autocast()
        for parameter in (weight, bias):
            if parameter is not None:
                if parameter.shape != shape or parameter.device != device or parameter.dtype not in FLOAT_DTYPES:
                    return None
                may_promote |= parameter.dtype is not dtype
        result = self._result_dtype(attribute, module, shape, dtype, device) if may_promote else dtype
        if result is not dtype and torch.promote_types(result, dtype) != result:
            return None
        norm = self._kept[attribute].get(module)
        if norm is None or norm.weight is not weight or norm.bias is not bias or norm.eps != eps:
            norm = KeptNorm(
                weight, eps, kind.weight_offset, bias=bias, centered=kind.centered, across_heads=kind.across_heads
            )
            # A tensor that stands in for a parameter, as in `functional_call`, would keep its graph alive.
            if Tensor not in (type(weight), type(bias)):
                self._kept[attribute][module] = norm
        return norm, len(sizes) - 2 if len(shape) == 2 else None, result

    def _result_dtype(
        self, attribute: str, module: nn.Module, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> torch.dtype:
        """Each model promotes in its own way, and each device's autocast too, so the norm is asked once."""
        dtypes = [parameter.dtype for parameter in own_parameters(module).values() if parameter is not None]
        key = attribute, dtype, device.type, autocast_dtype(device), *dtypes
        if key not in self._dtypes:
            with torch.no_grad(), without_dispatch_modes():  # a recomputed checkpoint must see the same ops
                self._dtypes[key] = module(torch.ones((1, 1, 1, *shape)[-4:], dtype=dtype, device=device)).dtype
        return self._dtypes[key]


def _has_settings(state: dict[str, Any], settings: ItemsView[str, Any]) -> bool:
    try:
        return settings <= state.items()
    except (RuntimeError, ValueError):  # a setting has become a tensor or an array
        return False
