"""Decides, at each call of an attention method, whether its norms may run inside the rotation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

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
from .._common.findings import OF_EVERY_MODULE, NormKind
from . import joins
from .deferred import KeptNorm, Normed, computed
from .launch import autocast_dtype
from .pending import Pending, inputs_of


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
        self._proven = []
        for attribute, kind in kinds.items():
            settings = dict(kind.settings)
            # The attributes that the norm's code could read, and that the probed instance did not have.
            lacked = {*self._dependencies.names, "forward"} - {kind.eps, *settings, *OF_EVERY_MODULE}
            self._proven.append((attribute, kind, kind.parameter_names, settings.items(), lacked))
        self._kept = {attribute: WeakKeyDictionary[nn.Module, KeptNorm]() for attribute in kinds}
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
                parameter: Any = parameters.get(name)
                if type(parameter) not in PLAIN_TENSORS and not (sharded and is_dtensor(parameter)):
                    return False
            if len(parameters) != len(parameter_names) + len(kind.unset) or own_buffers(norm) or own_modules(norm):
                return False
            if kind.unset and any(parameters.get(name, ABSENT) is not None for name in kind.unset):
                return False
            if type(state.get(kind.eps)) is not float or not state.keys().isdisjoint(lacked):
                return False
            try:
                if settings and not settings <= state.items():
                    return False
            except (RuntimeError, ValueError):  # a setting has become a tensor or an array
                return False
        return self._dependencies.hold()

    def defer(self, attribute: str, module: Any, heads: Any, *axes: int) -> Any:
        """`module(heads)`, left for the rotation if possible. `axes` are two of the first three, to transpose."""
        is_plain = type(heads) is Tensor and not is_dynamo_compiling()
        if not is_plain or (found := self._norm_of(attribute, module, heads, heads.dtype)) is None:
            return module(heads).transpose(*axes) if axes else module(heads)
        norm, head_axis, dtype = found
        # The cast is for a method that has left autocast by the time that the result is needed.
        if axes and head_axis is None and heads.ndim > 3:
            return Normed(heads.transpose(*axes), norm, None, dtype, lambda: module(heads).to(dtype).transpose(*axes))
        normed = Normed(heads, norm, head_axis, dtype, lambda: module(heads).to(dtype))
        return normed.transpose(*axes) if axes else normed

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
        parameters, eps = own_parameters(module), vars(module)[kind.eps]
        weight = None if kind.weight is None else parameters[kind.weight]
        bias = None if kind.bias is None else parameters[kind.bias]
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
            centered, across_heads = kind.centered, kind.across_heads
            norm = KeptNorm(weight, eps, kind.weight_offset, bias=bias, centered=centered, across_heads=across_heads)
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
