"""Turns a call of a probed rotation function into a call of `apply_cos_sin`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._api import apply_cos_sin
from ..._base.checks import FLOAT_DTYPES
from ..._base.tracing import needs_grad
from ..._norm import HeadNorm
from .._common.findings import Columns, Variant, one_column_a_pair
from .deferred import Heads, differ_only_along


class LaunchSpec(NamedTuple):
    """How to rotate heads of one shape and dtype. It holds views of the tables, so their values cannot go stale."""

    cos: Tensor
    sin: Tensor
    columns: Columns  # of the tables that cos and sin are views of
    layout: str
    style: str
    rotary_dim: int
    offset: int
    dtype: torch.dtype  # of the model's own result
    negates_sin: bool
    packs_tables: bool
    keep_dtype: bool

    def launch(
        self,
        q: Tensor,
        k: Tensor | None,
        q_norm: HeadNorm | None,
        k_norm: HeadNorm | None,
        q_out: Tensor | None = None,
        k_out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        cos, sin, _, layout, style, rotary_dim, offset, dtype, negates_sin, packs_tables, _ = self
        if q.dtype is not dtype or (k is not None and k.dtype is not dtype):
            dtype = self.working_dtype(q) if k is None or k.dtype == q.dtype else dtype
            q, k = q.to(dtype), None if k is None else k.to(dtype)
        if packs_tables:
            cos, sin = cos.contiguous(), sin.contiguous()
        return apply_cos_sin(
            q,
            k,
            cos,
            -sin if negates_sin else sin,
            layout=layout,
            style=style,
            rotary_dim=rotary_dim,
            rotary_offset=offset,
            q_norm=q_norm,
            k_norm=k_norm,
            q_out=q_out,
            k_out=k_out,
        )

    def working_dtype(self, heads: Tensor) -> torch.dtype:
        """The dtype that the launch reads and writes."""
        return heads.dtype if self.keep_dtype and heads.dtype == autocast_dtype(heads.device) else self.dtype


def launch_spec(
    variant: Variant, keep_dtype: bool, q: Heads, k: Heads | None, cos: Tensor, sin: Tensor, dim: int | None = None
) -> LaunchSpec | None:
    """None if `variant` does not describe the call. `dim` is the call's `unsqueeze_dim`."""
    layout = variant.layout_of(q.ndim, cos, dim)
    if layout is None or not are_usable_tables(variant.columns, cos, sin, q.device):
        return None
    if not _share_tokens(layout, q, k, cos) or (k is None and not variant.takes_q_alone):
        return None

    cos, sin = one_column_a_pair(variant.columns, cos, sin)
    rotary_dim = 2 * cos.shape[-1]
    unrotated = q.shape[-1] - rotary_dim
    if unrotated < 0 or (unrotated > 0 and variant.partial is None):
        return None
    q_dtype, k_dtype = q.dtype, q.dtype if k is None else k.dtype
    if q_dtype not in FLOAT_DTYPES or k_dtype not in FLOAT_DTYPES:
        return None
    dtype = torch.promote_types(q_dtype, cos.dtype) if variant.promotes else q_dtype
    if dtype != (torch.promote_types(k_dtype, cos.dtype) if variant.promotes else k_dtype):
        return None

    offset = unrotated if variant.partial == "trailing" else 0
    # Kernels read strided tables slowly, but a decoding step would lose more by two copies.
    packs_tables = cos.stride(-1) != 1 and cos.shape[-2] > 1
    geometry = variant.columns, layout, variant.style, rotary_dim, offset
    return LaunchSpec(cos, sin, *geometry, dtype, variant.negates_sin, packs_tables, keep_dtype)


def are_usable_tables(columns: Columns, cos: Tensor, sin: Tensor, device: torch.device) -> bool:
    if cos.shape != sin.shape or cos.dtype != sin.dtype or cos.device != device or sin.device != device:
        return False
    # A learned table's gradient must reach each of its columns.
    if needs_grad((cos, sin)) or cos.shape[-1] == 0:
        return False
    if columns == "complex":
        return cos.dtype in (torch.complex64, torch.complex128) and not cos.is_conj()
    return cos.dtype in FLOAT_DTYPES and (columns == "single" or cos.shape[-1] % 2 == 0)


def _share_tokens(layout: str, q: Heads, k: Heads | None, cos: Tensor) -> bool:
    """transformers broadcasts along any axis, and `apply_cos_sin` only a table along the batch."""
    if k is not None and not differ_only_along(layout.index("h"), q.shape, k.shape):
        return False
    if cos.shape[-2] != q.shape[0 if layout == "thd" else layout.index("s")]:
        return False
    return cos.ndim == 2 or cos.shape[0] == q.shape[0] or cos.shape[0] == 1


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype that projections have on the device, if autocast decides it."""
    is_on = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def narrowed(rotated: Any) -> Any:
    """For `keep_dtype`: a tensor, or several, back in the dtype that a norm's weight or a table widened them from."""
    if isinstance(rotated, tuple):
        return tuple([narrowed(heads) for heads in rotated])
    return rotated.to(narrowed_dtype(rotated.dtype, rotated.device)) if isinstance(rotated, Tensor) else rotated


def narrowed_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    return (autocast_dtype(device) or dtype) if dtype == torch.float32 else dtype
