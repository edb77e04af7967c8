"""Decides, at each call of an attention method, whether its norms may run inside the rotation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.modules import module as all_modules
from torch.utils._python_dispatch import _disable_current_modes

from .._checks import FLOAT_DTYPES, is_dtensor
from .._norm import HeadNorm
from . import _deferred
from ._dtypes import autocast_dtype
from ._norm_probe import NormKind

_PLAIN = (Tensor, nn.Parameter)
_ABSENT = object()


class Fusion:
    """What a rewritten method calls. `kinds` has each norm by its attribute on the attention module."""

    computed = staticmethod(_deferred.computed)
    cat = staticmethod(_deferred.cat)

    def __init__(self, kinds: Mapping[str, NormKind], sites: Sequence[Callable[..., Any]] = ()) -> None:
        self.kinds, self.sites = kinds, sites
        self._proven = [(attribute, kind, kind.cls.forward) for attribute, kind in kinds.items()]
        self._dtypes: dict[tuple[object, ...], torch.dtype] = {}

    def is_allowed(self, attention: nn.Module, sharded: bool = False) -> bool:
        """Whether each norm is still what was probed, and nothing is there to see that it is never called.

        Args:
            sharded: Accept weights that are DTensors now. FSDP makes them whole for the forward pass.
        """
        if not self._proven or _has_global_hooks():
            return False
        for attribute, kind, forward in self._proven:
            norm = attention._modules.get(attribute)
            if type(norm) is not kind.cls or kind.cls.forward is not forward or _is_watched(norm):
                return False
            state, weight = vars(norm), norm._parameters.get(kind.weight)
            if (
                not (type(weight) in _PLAIN or (sharded and weight is not None and is_dtensor(weight)))
                or type(state.get(kind.eps)) is not float
            ):
                return False
            if kind.settings and any(state.get(name, _ABSENT) != value for name, value in kind.settings):
                return False
        return True

    def defer(self, attribute: str, norm: Any, heads: Any) -> Any:
        kind = self.kinds.get(attribute)
        if kind is None or type(heads) is not Tensor or is_compiling():
            return norm(heads)
        weight, dtype = norm._parameters[kind.weight], heads.dtype
        if heads.shape[-1:] != weight.shape or heads.device != weight.device or dtype not in FLOAT_DTYPES:
            return norm(heads)
        if weight.dtype is not dtype or torch._C._is_any_autocast_enabled():
            dtype = self._result_dtype(attribute, norm, heads, weight)
            if torch.promote_types(dtype, heads.dtype) != dtype or weight.dtype not in FLOAT_DTYPES:
                return norm(heads)
        return _deferred.Normed(heads, norm, HeadNorm(weight, vars(norm)[kind.eps], kind.weight_offset), dtype)

    def _result_dtype(self, attribute: str, norm: nn.Module, heads: Tensor, weight: Tensor) -> torch.dtype:
        """Each model promotes in its own way, and each device's autocast too, so the norm is asked once."""
        key = attribute, heads.dtype, weight.dtype, heads.device.type, autocast_dtype(heads.device)
        if key not in self._dtypes:
            with torch.no_grad(), _disable_current_modes():  # a checkpoint must see the same ops when it is recomputed
                self._dtypes[key] = norm(torch.ones(1, 1, 1, len(weight), dtype=heads.dtype, device=heads.device)).dtype
        return self._dtypes[key]


def _is_watched(norm: nn.Module) -> bool:
    hooks = norm._forward_hooks or norm._forward_pre_hooks or norm._backward_hooks or norm._backward_pre_hooks
    is_wrapped = "forward" in vars(norm) or type(norm).__call__ is not nn.Module.__call__
    return bool(hooks) or is_wrapped or norm._compiled_call_impl is not None


def _has_global_hooks() -> bool:
    forward = all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks
    return bool(forward or all_modules._global_backward_hooks or all_modules._global_backward_pre_hooks)
