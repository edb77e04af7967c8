"""A call in transformers' manner: its parameters' names tell their roles."""

from typing import Any

from torch import Tensor

from .._common.findings import Variant
from .deferred import HEADS, Deferred, Normed
from .launch import Planner, narrowed, planes_of
from .pending import Pending


class NamedCall:
    def __init__(self, variant: Variant, keep_dtype: bool = False) -> None:
        self._variant, self._keep_dtype, names = variant, keep_dtype, variant.parameters
        self._takes_usual_order = names.in_order[:4] == (names.q, names.k, names.cos, names.sin)
        self._unsqueeze_dim, self._planner = names.default_unsqueeze_dim, Planner(variant, keep_dtype)

    def rotate(self, pending: Pending | None, attention: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """None if the call is left to the model's function."""
        if self._takes_usual_order and len(args) == 4 and not kwargs:
            (q, k, cos, sin), dim = args, self._unsqueeze_dim
        else:
            q, k, cos, sin, dim = self._bind(args, kwargs)
        if not (isinstance(cos, Tensor) and isinstance(sin, Tensor) and isinstance(q, HEADS)):
            return None
        if not (k is None or isinstance(k, HEADS)) or (spec := self._planner.spec(q, k, cos, sin, dim)) is None:
            return None
        if pending is not None and (k is not None or self._variant.parameters.k is None):
            planes = pending.shared(planes_of, (cos, sin), *self._planner.reading, spec.dtype)
            q = pending.rotate(spec, planes, q)
            return q if k is None else (q, pending.rotate(spec, planes, k))
        q_norm = k_norm = None
        if isinstance(q, Deferred):
            q, q_norm = (type(q) is Normed and q.fusable(spec.layout)) or (q.value(), None)
        if isinstance(k, Deferred):
            k, k_norm = (type(k) is Normed and k.fusable(spec.layout)) or (k.value(), None)
        results = spec.launch(planes_of(cos, sin, *self._planner.reading, spec.dtype), q, k, q_norm, k_norm)
        rotated = results[0] if k is None else results
        return narrowed(rotated) if self._keep_dtype else rotated

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """q, k, cos, sin and unsqueeze_dim, or Nones if there are arguments besides."""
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
