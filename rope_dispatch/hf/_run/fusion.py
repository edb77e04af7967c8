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
from .._common.dependencies import Dependencies
from .._common.findings import OF_EVERY_MODULE, NormKind
from . import joins
from .deferred import KeptNorm, Normed, computed
from .launch import autocast_dtype
from .pending import Pending, inputs_of


class Fusion:
    """What a rewritten method calls.

    Args:
        kinds: Each norm by its attribute on the attention module.
        unless: A test of the attention module. While it is true, the method does more with the norms' results.
    """

    computed = staticmethod(computed)
    cat = staticmethod(joins.cat)
    pending = Pending

    def __init__(
        self,
        kinds: Mapping[str, NormKind],
        sites: Sequence[Callable[..., Any]],
        unless: Callable[[Any], object] | None = None,
    ) -> None:
        self.sites, self._unless, self._dependencies = sites, unless, Dependencies()
        for cls, names in {(kind.cls, (kind.eps, *kind.parameter_names)) for kind in kinds.values()}:
            self._dependencies.follow_class(cls)
            self._dependencies.watch_class(cls, names)
        self.norms = {attribute: FusedNorm(kind, self._dependencies.names) for attribute, kind in kinds.items()}

    def __getitem__(self, index: Any) -> Any:
        """Turns the index of a subscript into a value that a function can take."""
        return index

    def is_allowed(self, attention: nn.Module, sharded: bool = False) -> bool:
        """Whether each norm is still what was probed, and no hook or wrapper would miss its call.

        Args:
            sharded: Accept weights that are DTensors now. FSDP makes them whole for the forward pass.
        """
        if not self.norms or has_global_hooks():
            return False
        modules, members = own_modules(attention), attention.__dict__
        try:
            if self._unless is not None and self._unless(attention):
                return False
            for attribute, norm in self.norms.items():
                module: Any = modules.get(attribute)
                if type(module) is not norm.cls or attribute in members:
                    return False
                if norm.pattern != module.__dict__ and not norm.accepts(module, sharded):
                    return False
        except (AttributeError, TypeError, RuntimeError, ValueError):  # a setting is absent, or has become a tensor
            return False
        return self._dependencies.hold()


class FusedNorm:
    """One of an attention module's norms.

    Args:
        names: All the names in the norm's code.

    Attributes:
        pattern: Equals the `__dict__` of a module only if `accepts` would, so most calls need just one comparison.
    """

    def __init__(self, kind: NormKind, names: set[str]) -> None:
        self.cls, self._kind, self._settings = kind.cls, kind, dict(kind.settings)
        self.pattern: dict[str, object] | None = None
        # The attributes that the norm's code could read, and that the probed instance did not have.
        self._lacked = {*names, "forward"} - {kind.eps, *self._settings, *OF_EVERY_MODULE}
        self._weight, self._bias, self._eps, self._shape = kind.weight, kind.bias, kind.eps, kind.shape
        self._kept = WeakKeyDictionary[nn.Module, KeptNorm]()
        self._dtypes: dict[tuple[object, ...], torch.dtype | None] = {}

    def accepts(self, module: nn.Module, sharded: bool) -> bool:
        """Whether a module of the probed class is in the probed state. Each test here must show in `pattern`."""
        state, parameters, kind = vars(module), own_parameters(module), self._kind
        if has_hooks_or_is_compiled(module) or own_buffers(module) or own_modules(module):
            return False
        if type(state.get(kind.eps)) is not float or not state.keys().isdisjoint(self._lacked):
            return False
        if not self._settings.items() <= state.items() or parameters.keys() != {*kind.parameter_names, *kind.unset}:
            return False
        if any(parameters[name] is not None for name in kind.unset):
            return False
        others = [parameters[name] for name in kind.parameter_names if type(parameters[name]) not in PLAIN_TENSORS]
        if others:
            return sharded and all(map(is_dtensor, others))
        self.pattern = _pattern_of(state) | self._settings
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
        if dtype not in FLOAT_DTYPES or not shape or sizes[-len(shape) :] != shape:
            return None
        parameters, eps = own_parameters(module), module.__dict__[self._eps]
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


def _pattern_of(value: object, depth: int = 2) -> Any:
    """Equals whatever has the value's keys and types. It keeps none of the value's contents alive."""
    if isinstance(value, dict) and depth:
        return {key: _pattern_of(entry, depth - 1) for key, entry in value.items()}
    if isinstance(value, set) and not value:
        return set()
    return value if value is None or isinstance(value, bool) else _OfType(type(value))


class _OfType:
    def __init__(self, cls: type) -> None:
        self._cls = cls

    def __eq__(self, other: object) -> bool:
        return type(other) is self._cls
