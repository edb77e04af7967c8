"""A call in transformers' manner: its parameters' names tell their roles, and its tables are read where they lie."""

from typing import Any

import torch
from torch import Tensor

from ..backends._torch.internals import in_forward_ad
from ._deferred import Normed, computed
from ._dtypes import narrowed
from ._pending import Angles, Pending
from ._plan import Plan
from ._rotator import Heads, Rotator, as_source
from ._table_memory import memory_of
from ._variant import REPEATED_COLUMNS, Variant


class NamedCall:
    def __init__(self, variant: Variant, keep_dtype: bool = False) -> None:
        self._variant, self._keep_dtype, self._rotator = variant, keep_dtype, Rotator(variant, keep_dtype)
        names = variant.parameters
        self._takes_usual_order = names.in_order[:4] == (names.q, names.k, names.cos, names.sin)
        self._unsqueeze_dim = names.default_unsqueeze_dim

    def rotate(self, pending: Pending | None, attention: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """None if the call is not for us."""
        q, k, cos, sin, unsqueeze_dim = self._bind(args, kwargs)
        if not (isinstance(cos, Tensor) and isinstance(sin, Tensor) and isinstance(q, Heads)):
            return None
        if not (k is None or isinstance(k, Heads)):
            return None
        if (plan := self._plan(attention, q, k, cos, sin, unsqueeze_dim)) is None:
            return None
        if pending is not None and (k is not None or self._variant.parameters.k is None):
            angles, launch = Angles((cos, sin), self._variant), self._rotator.launch
            waiting = [pending.rotate(launch, plan, angles, as_source(heads)) for heads in (q, k) if heads is not None]
            return waiting[0] if k is None else tuple(waiting)
        q, q_norm = (q.heads, q.norm) if isinstance(q, Normed) and q.fits(plan.layout) else (computed(q), None)
        k, k_norm = (k.heads, k.norm) if isinstance(k, Normed) and k.fits(plan.layout) else (computed(k), None)
        results = self._rotator.launch(plan, q, k, q_norm, k_norm)
        rotated = results[0] if k is None else results
        return narrowed(rotated) if self._keep_dtype else rotated

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """q, k, cos, sin and unsqueeze_dim, or Nones if there are arguments besides."""
        if self._takes_usual_order and len(args) == 4 and not kwargs:
            return *args, self._unsqueeze_dim
        names = self._variant.parameters
        given = {**dict(zip(names.in_order, args, strict=False)), **kwargs}
        is_well_formed = len(given) == len(args) + len(kwargs)
        q, k = given.pop(names.q, None), None if names.k is None else given.pop(names.k, None)
        cos = given.pop(names.cos, None)
        sin = cos if names.sin is None else given.pop(names.sin, None)
        unsqueeze_dim = given.pop("unsqueeze_dim", self._unsqueeze_dim)
        if self._variant.ignores_position_ids:
            given.pop("position_ids", None)
        return (q, k, cos, sin, unsqueeze_dim) if is_well_formed and not given else (None,) * 5

    def _plan(
        self, attention: object, q: Heads, k: Heads | None, cos: Tensor, sin: Tensor, dim: int | None
    ) -> Plan | None:
        memory = memory_of(cos, sin, (id(attention), id(self)))
        # A checkpoint must record the same ops when it is recomputed, so training remembers no plan.
        if torch.is_grad_enabled() or in_forward_ad() or not memory.has_addresses:
            plan = self._rotator.plan(q, k, cos, sin, dim)
        else:
            key = (self, dim, q.shape, q.dtype, q.device, None if k is None else (k.shape, k.dtype))
            if key not in memory.plans:
                memory.plans[key] = self._rotator.plan(q, k, cos.detach(), sin.detach(), dim)
            plan = memory.plans[key]
        columns = self._variant.columns
        return None if plan and columns in REPEATED_COLUMNS and not memory.has_repeats(cos, sin, columns) else plan
