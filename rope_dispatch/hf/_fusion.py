"""Decides, at each call of an attention method, whether its norms may run inside the rotation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._base.checks import FLOAT_DTYPES, is_dtensor
from .._norm import HeadNorm
from ..backends._support.torch_internals import (
    PLAIN_TENSORS,
    has_global_hooks,
    has_hooks_or_is_compiled,
    in_autocast,
    own_modules,
    own_parameters,
    without_dispatch_modes,
)
from . import _deferred
from ._dtypes import autocast_dtype
from ._norm_probe import NormKind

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
        if not self._proven or has_global_hooks():
            return False
        for attribute, kind, forward in self._proven:
            norm = own_modules(attention).get(attribute)
            if type(norm) is not kind.cls or kind.cls.forward is not forward or _is_watched(norm):
                return False
            state, weight = vars(norm), own_parameters(norm).get(kind.weight)
            if (
                not (type(weight) in PLAIN_TENSORS or (sharded and weight is not None and is_dtensor(weight)))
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
        weight: Any = own_parameters(norm)[kind.weight]
        dtype = heads.dtype
        if heads.shape[-1:] != weight.shape or heads.device != weight.device or dtype not in FLOAT_DTYPES:
            return norm(heads)
        if weight.dtype is not dtype or in_autocast():
            dtype = self._result_dtype(attribute, norm, heads, weight)
            if torch.promote_types(dtype, heads.dtype) != dtype or weight.dtype not in FLOAT_DTYPES:
                return norm(heads)
        return _deferred.Normed(heads, norm, HeadNorm(weight, vars(norm)[kind.eps], kind.weight_offset), dtype)

    def _result_dtype(self, attribute: str, norm: nn.Module, heads: Tensor, weight: Tensor) -> torch.dtype:
        """Each model promotes in its own way, and each device's autocast too, so the norm is asked once."""
        key = attribute, heads.dtype, weight.dtype, heads.device.type, autocast_dtype(heads.device)
        if key not in self._dtypes:
            with torch.no_grad(), without_dispatch_modes():  # a recomputed checkpoint must see the same ops
                self._dtypes[key] = norm(torch.ones(1, 1, 1, len(weight), dtype=heads.dtype, device=heads.device)).dtype
        return self._dtypes[key]


def _is_watched(norm: nn.Module) -> bool:
    return has_hooks_or_is_compiled(norm) or "forward" in vars(norm) or type(norm).__call__ is not nn.Module.__call__
