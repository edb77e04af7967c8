"""Turns a call of a probed rotation function into a call of `apply_cos_sin`."""

from typing import Any

import torch
from torch import Tensor

from .._api import apply_cos_sin
from .._base.checks import FLOAT_DTYPES
from .._norm import HeadNorm
from ._deferred import Deferred, Normed, Part, computed
from ._plan import Plan
from ._variant import Variant, one_column_a_pair

Heads = Tensor | Deferred


class Rotator:
    def __init__(self, variant: Variant, keep_dtype: bool) -> None:
        self.variant, self._keep_dtype = variant, keep_dtype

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

    def plan(self, q: Heads, k: Heads | None, cos: Tensor, sin: Tensor, dim: int | None = None) -> Plan | None:
        """None if `variant` does not describe the call. `dim` is its `unsqueeze_dim`."""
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
