"""What a patched module calls in place of its rotation function. It runs in every layer of every step."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._api import apply_cos_sin
from .._base.checks import FLOAT_DTYPES
from .._norm import HeadNorm
from ..backends._support.torch_internals import in_forward_ad
from ._deferred import Deferred, Normed, Part, computed
from ._dtypes import narrowed
from ._pending import Angles, Pending
from ._plan import Plan
from ._variant import Variant, one_column_a_pair

# The layers of one forward pass share a cos tensor. Plans are kept on it, so they die with it, and
# threads and models share nothing.
_PLANS = "_rope_dispatch_plans"

Heads = Tensor | Deferred


class _Plans(dict[object, tuple[Tensor | None, Plan | None]]):
    """For each kind of call, the sin that came with cos, and the plan."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A saved cos holds nothing of ours, so `torch.load` takes it as weights."""
        return OrderedDict, ()


class StandIn:
    """Takes `original`'s arguments, and leaves to it any call that `variant` does not describe."""

    def __init__(self, original: Callable[..., Any], variant: Variant, keep_dtype: bool = False) -> None:
        self.original = original
        self.variant = variant
        self._keep_dtype = keep_dtype
        names = variant.parameters
        self._takes_usual_order = names.in_order[:4] == (names.q, names.k, names.cos, names.sin)
        self._unsqueeze_dim = names.default_unsqueeze_dim

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        q, k, cos, sin, unsqueeze_dim = self._bind(args, kwargs)
        if (plan := self.plan(q, k, cos, sin, unsqueeze_dim)) is None:
            return self._left_to_the_model(args, kwargs)
        q, q_norm = (q.heads, q.norm) if isinstance(q, Normed) and q.fits(plan.layout) else (computed(q), None)
        k, k_norm = (k.heads, k.norm) if isinstance(k, Normed) and k.fits(plan.layout) else (computed(k), None)
        results = self.launch(plan, q, k, q_norm, k_norm)
        rotated = results[0] if k is None else results
        return narrowed(rotated) if self._keep_dtype else rotated

    def later(self, pending: Pending, /, *args: Any, **kwargs: Any) -> Any:
        """As a call, but its results may be waiting."""
        q, k, cos, sin, unsqueeze_dim = self._bind(args, kwargs)
        q, k = as_source(q), as_source(k)
        plan = self.plan(q, k, cos, sin, unsqueeze_dim)
        if plan is None or (k is None and self.variant.parameters.k is not None):
            return self(*[computed(it) for it in args], **kwargs)
        angles = Angles((cos, sin), self)
        rotated = [pending.rotate(self.launch, plan, angles, it) for it in (q, k) if it is not None]
        return rotated[0] if k is None else tuple(rotated)

    def plan(self, q: Any, k: Any, cos: Any, sin: Any, unsqueeze_dim: int | None = None) -> Plan | None:
        """None if the call is not for us."""
        # The compiler fuses the model's own ops with their neighbours, which it could not do with ours.
        if is_compiling() or not (isinstance(cos, Tensor) and isinstance(sin, Tensor)):
            return None
        if not isinstance(q, Heads) or not (k is None or isinstance(k, Heads)):
            return None
        # A checkpoint must record the same ops when it is recomputed, so training remembers nothing.
        if torch.is_grad_enabled() or in_forward_ad():
            return self._plan(q, k, cos, sin, unsqueeze_dim)
        return self._remembered_plan(q, k, cos, sin, unsqueeze_dim)

    def launch(
        self,
        plan: Plan,
        q: Tensor,
        k: Tensor | None,
        q_norm: HeadNorm | None,
        k_norm: HeadNorm | None,
        q_out: Tensor | None = None,
        k_out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        cos, sin, layout, offset, dtype, packs_tables, _ = plan
        if q.dtype is not dtype or (k is not None and k.dtype is not dtype):
            dtype = plan.working_dtype(q) if k is None or k.dtype == q.dtype else dtype
            q, k = q.to(dtype), None if k is None else k.to(dtype)
        if packs_tables:
            cos, sin = cos.contiguous(), sin.contiguous()
        if self.variant.negates_sin:
            sin = -sin
        return apply_cos_sin(
            q,
            k,
            cos,
            sin,
            layout=layout,
            style=self.variant.style,
            rotary_dim=2 * cos.shape[-1],
            rotary_offset=offset,
            q_norm=q_norm,
            k_norm=k_norm,
            q_out=q_out,
            k_out=k_out,
        )

    def layout_of(self, q_rank: int, cos: Tensor, unsqueeze_dim: int | None) -> str | None:
        if cos.ndim not in (2, 3):
            return None
        return self.variant.layouts.get(
            (unsqueeze_dim, q_rank, "s" if cos.ndim == 2 else "1s" if len(cos) == 1 else "bs")
        )

    def _left_to_the_model(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        rotated = self.original(*[computed(it) for it in args], **kwargs)
        return narrowed(rotated) if self._keep_dtype else rotated

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """q, k, cos, sin and unsqueeze_dim, or Nones if there are arguments besides."""
        if self._takes_usual_order and len(args) == 4 and not kwargs:
            return *args, self._unsqueeze_dim
        names = self.variant.parameters
        given = {**dict(zip(names.in_order, args, strict=False)), **kwargs}
        is_well_formed = len(given) == len(args) + len(kwargs)
        q, k = given.pop(names.q, None), None if names.k is None else given.pop(names.k, None)
        cos = given.pop(names.cos, None)
        sin = cos if names.sin is None else given.pop(names.sin, None)
        unsqueeze_dim = given.pop("unsqueeze_dim", self._unsqueeze_dim)
        if self.variant.ignores_position_ids:
            given.pop("position_ids", None)
        return (q, k, cos, sin, unsqueeze_dim) if is_well_formed and not given else (None,) * 5

    def _remembered_plan(self, q: Heads, k: Heads | None, cos: Tensor, sin: Tensor, dim: int | None) -> Plan | None:
        key = (self, dim, q.shape, q.dtype, q.device, None if k is None else (k.shape, k.dtype))
        plans = cos.__dict__.get(_PLANS)
        if not isinstance(plans, _Plans):
            plans = cos.__dict__[_PLANS] = _Plans()
        # Nothing kept on cos may refer to cos, as a view does: it would never be freed.
        partner = None if sin is cos else sin
        known = plans.get(key)
        if known is None or known[0] is not partner:
            known = plans[key] = partner, self._plan(q, k, cos.detach(), sin.detach(), dim)
        return known[1]

    def _plan(self, q: Heads, k: Heads | None, cos: Tensor, sin: Tensor, dim: int | None) -> Plan | None:
        variant = self.variant
        layout = self.layout_of(q.ndim, cos, dim)
        if layout is None or not are_usable_tables(variant, cos, sin, q) or not _share_tokens(layout, q, k, cos):
            return None
        if k is None and not variant.takes_q_alone:
            return None

        cos, sin = one_column_a_pair(variant.columns, cos, sin)
        unrotated = q.shape[-1] - 2 * cos.shape[-1]
        if unrotated < 0 or (unrotated > 0 and variant.partial is None):
            return None
        q_dtype, k_dtype = q.dtype, q.dtype if k is None else k.dtype
        if q_dtype not in FLOAT_DTYPES or k_dtype not in FLOAT_DTYPES:
            return None
        result = torch.promote_types(q_dtype, cos.dtype) if variant.promotes else q_dtype
        if result != (torch.promote_types(k_dtype, cos.dtype) if variant.promotes else k_dtype):
            return None

        offset = unrotated if variant.partial == "trailing" else 0
        # Kernels read strided tables slowly, but a decoding step would lose more by two copies.
        packs_tables = cos.stride(-1) != 1 and cos.shape[-2] > 1
        return Plan(cos, sin, layout, offset, result, packs_tables, self._keep_dtype)


def as_source(value: Any) -> Any:
    """Computes a deferred result unless a rotation can run its norm."""
    return value if isinstance(value, Normed | Part) else computed(value)


def are_usable_tables(variant: Variant, cos: Tensor, sin: Tensor, q: Tensor | Deferred) -> bool:
    if cos.shape != sin.shape or cos.dtype != sin.dtype or cos.device != q.device or sin.device != q.device:
        return False
    # A learned table's gradient must reach each of its columns.
    if cos.requires_grad or sin.requires_grad or cos.shape[-1] == 0:
        return False
    if variant.columns == "complex":
        return cos.dtype in (torch.complex64, torch.complex128) and not cos.is_conj()
    return cos.dtype in FLOAT_DTYPES and (variant.columns == "single" or cos.shape[-1] % 2 == 0)


def _share_tokens(layout: str, q: Heads, k: Heads | None, cos: Tensor) -> bool:
    """transformers broadcasts along any axis, and `apply_cos_sin` only a table along the batch."""
    if k is not None and (
        k.ndim != q.ndim or any(q.shape[axis] != k.shape[axis] for axis in range(q.ndim) if layout[axis] != "h")
    ):
        return False
    if cos.shape[-2] != q.shape[0 if layout == "thd" else layout.index("s")]:
        return False
    return cos.ndim == 2 or cos.shape[0] == q.shape[0] or cos.shape[0] == 1
