"""A norm whose kind is known, and the calls of it that can wait for a rotation."""

from collections.abc import Callable, Sequence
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
    in_autocast,
    own_parameters,
    without_dispatch_modes,
)
from .._common.norm_kind import OF_EVERY_MODULE, NormKind
from .._common.origins import origin_of
from .deferred import KeptNorm, Normed, computed
from .launch import autocast_dtype
from .pending import inputs_of
from .record import note_unfused

_OTHER_PARAMETERS = "a norm's eps or parameters are not of the kinds that were probed; patch again"
_NOT_ALONG_HEADS = "a norm takes another axis for the heads than the rotation does"
_ROTATION_HAS_RUN = "the rotation had to run before the norm that follows it"


def why_not_plain(what: str, tensor: object) -> str:
    if isinstance(tensor, Tensor) and is_dtensor(tensor):
        return f"a norm's {what} is a DTensor; give the layer local tensors, as transformers' tp_plan does"
    return f"a norm's {what} is {origin_of(tensor)}, and not a plain tensor"


class FusedNorm:
    """One of an attention module's norms. Its callers have made sure that no hook needs the module's call.

    Args:
        names: All the names in the norm's code.
        weights_of: Finds a module's weight and bias.

    Attributes:
        settings: What `settings_in` must find in a module's `__dict__`: the probed settings, and no hook or child.
        lacked: The attributes that a call could read, and that the probed instance did not have.
    """

    def __init__(
        self, kind: NormKind, names: set[str], weights_of: Callable[[Any], dict[str, Any]] = own_parameters
    ) -> None:
        self.cls, self.eps, self.kind, self._weights_of = kind.cls, kind.eps, kind, weights_of
        settings: dict[str, Any] = dict(kind.settings) | {name: {} for name in (*HOOK_ATTRIBUTES, *MEMBER_ATTRIBUTES)}
        self.settings_in, self.settings = itemgetter(*settings), tuple(settings.values())
        self.lacked = {*names, *CALL_ATTRIBUTES} - {kind.eps, *settings, *dict(kind.methods), *OF_EVERY_MODULE}
        self._weight, self._bias, self._shape = kind.weight, kind.bias, kind.shape
        self._is_unset = dict.fromkeys(kind.parameter_names, False) | dict.fromkeys(kind.unset, True)
        unproven = {torch.float64} if kind.eps is None else set()
        self._float_dtypes = {torch.float32} if kind.is_fp32_only else set(FLOAT_DTYPES) - unproven
        self._is_fp32_only = kind.is_fp32_only
        self._kept = WeakKeyDictionary[Any, KeptNorm]()
        self._dtypes: dict[tuple[object, ...], torch.dtype | None] = {}

    def why_unreadable(self, module: Any, sharded: bool = False) -> str | None:
        """None if the module's eps and parameters are of the probed kinds."""
        parameters = self._weights_of(module)
        if (self.eps and type(module.__dict__.get(self.eps)) is not float) or len(parameters) != len(self._is_unset):
            return _OTHER_PARAMETERS
        for name, parameter in parameters.items():
            if self._is_unset.get(name) is not (parameter is None):
                return _OTHER_PARAMETERS
            if not (parameter is None or type(parameter) in PLAIN_TENSORS or (sharded and is_dtensor(parameter))):
                return why_not_plain(name, parameter)
            if self._is_fp32_only and parameter is not None and parameter.dtype is not torch.float32:
                return f"a norm's {name} is in {parameter.dtype}, for which it has not been proven"
        return None

    def defer(self, module: Any, heads: Any, *axes: int) -> Any:
        """`module(heads)`, left for the rotation if possible. `axes` are two of the first three, to transpose."""
        if is_dynamo_compiling():
            return module(heads).transpose(*axes) if axes else module(heads)
        found = self._norm_of(module, heads, heads.dtype) if type(heads) is Tensor else why_not_plain("input", heads)
        if isinstance(found, str):
            note_unfused(found)
            return self._own(module, heads).transpose(*axes) if axes else self._own(module, heads)
        norm, head_axis, dtype = found
        # The cast is for a method that has left autocast by the time that the result is needed.
        if axes and head_axis is None and heads.ndim > 3:
            own = self._own
            return Normed(
                heads.transpose(*axes), norm, None, dtype, lambda: own(module, heads).to(dtype).transpose(*axes)
            )
        normed = Normed(heads, norm, head_axis, dtype, lambda: self._own(module, heads).to(dtype))
        return normed.transpose(*axes) if axes else normed

    def after_rotation(self, module: Any, rotated: Any) -> Any:
        """`module(rotated)`, added to that rotation if it is still waiting."""
        found: Any = _ROTATION_HAS_RUN
        if (inputs := inputs_of(rotated)) and type(inputs.argument) is not Tensor:
            found = why_not_plain("input", inputs.argument) if isinstance(inputs.argument, Tensor) else found
        elif inputs and inputs.norm is None:
            found = self._norm_of(module, inputs.heads, inputs.spec.dtype)
            if type(found) is tuple and found[1] in (None, inputs.spec.layout.index("h")):
                return rotated.replaced(norm=found[0].behind_rotation, spec=inputs.spec._replace(dtype=found[2]))
        if not is_dynamo_compiling():
            note_unfused(found if isinstance(found, str) else _NOT_ALONG_HEADS)
        return self._own(module, computed(rotated))

    def _own(self, module: Any, heads: Any) -> Any:
        return module.forward(heads)

    def _norm_of(
        self, module: Any, heads: Tensor, dtype: torch.dtype
    ) -> tuple[KeptNorm, int | None, torch.dtype] | str:
        """What the module does to such heads in `dtype`: the norm, the axis it takes for heads, its result's dtype."""
        sizes, device = heads.shape, heads.device
        shape = self._shape or sizes[-1:]
        if dtype not in self._float_dtypes:
            return f"a norm's input is in {dtype}, for which it has not been proven"
        if not shape or sizes[-len(shape) :] != shape:
            return f"a norm's input does not end in the shape that was probed, {list(shape)}"
        if (reason := self.why_unreadable(module)) is not None:
            return reason
        parameters = self._weights_of(module)
        eps = self.kind.fixed_eps if self.eps is None else module.__dict__[self.eps]
        weight = None if self._weight is None else parameters[self._weight]
        bias = None if self._bias is None else parameters[self._bias]
        may_promote = in_autocast()
        for parameter in (weight, bias):
            if parameter is not None:
                if parameter.shape != shape:
                    return f"a norm's weight no longer has the shape {list(shape)}; patch again"
                if parameter.device != device:
                    return "a norm's weight is not on its input's device"
                may_promote |= parameter.dtype is not dtype
        if may_promote and (dtype := self._result_dtype(module, shape, dtype, device)) is None:
            return "a norm's weight has a dtype that narrows the result, or is no float; give it the input's dtype"
        norm = self._kept.get(module)
        if norm is None or norm.weight is not weight or norm.bias is not bias or norm.eps != eps:
            offset, centered, across_heads = self.kind.weight_offset, self.kind.centered, self.kind.across_heads
            norm = KeptNorm(weight, eps, offset, bias=bias, centered=centered, across_heads=across_heads)
            # A tensor that stands in for a parameter, as in `functional_call`, would keep its graph alive.
            if Tensor not in (type(weight), type(bias)):
                self._kept[module] = norm
        return norm, len(sizes) - 2 if len(shape) == 2 else None, dtype

    def _result_dtype(self, module: nn.Module, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
        """None if the norm narrows. Each model and each device's autocast promotes in its own way, so it is asked."""
        dtypes = [parameter.dtype for parameter in self._weights_of(module).values() if parameter is not None]
        if (key := (dtype, device.type, autocast_dtype(device), *dtypes)) not in self._dtypes:
            if not set(dtypes).issubset(FLOAT_DTYPES):
                return None
            with torch.no_grad(), without_dispatch_modes():  # a recomputed checkpoint must see the same ops
                result = self._own(module, torch.ones((1, 1, 1, *shape)[-4:], dtype=dtype, device=device)).dtype
                self._dtypes[key] = result if torch.promote_types(result, dtype) == result else None
        return self._dtypes[key]


class FusedFunction(FusedNorm):
    """A norm that is a function of the method's file. It takes the module's place in each call."""

    def __init__(self, kind: NormKind) -> None:
        super().__init__(kind, set(), lambda function: {})

    def why_unreadable(self, module: Any, sharded: bool = False) -> str | None:
        is_same = module is self.kind.function
        return None if is_same else f"a norm has been replaced by {origin_of(module)}; patch again"

    def _own(self, module: Any, heads: Any) -> Any:
        return module(heads)
