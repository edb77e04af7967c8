"""Turns a call of a probed rotation function into a call of the op behind `apply_cos_sin`.

Each launch reads the very columns of cos and sin that the model's function would, as they are at that moment. So no
value of a table is checked or remembered.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._base.checks import FLOAT_DTYPES, is_dtensor
from ..._base.options import own_angles
from ..._ops import APPLY_COS_SIN
from ..._ops.call import OWN_ANGLES
from ..._routes.router import execute
from ...backends._torch.internals import PLAIN_TENSORS, in_tracer_or_dispatch_mode
from .._common.findings import Columns, Variant
from .deferred import Heads, KeptNorm, differ_only_along

Planes = tuple[Tensor, Tensor]  # cos and sin, as a launch reads them
_Form = tuple[torch.Size, torch.dtype]
_PARTS = {torch.complex64: torch.float32, torch.complex128: torch.float64}


class LaunchSpec(NamedTuple):
    """How to rotate heads of one shape and dtype. It holds no tensor."""

    layout: str
    style: str
    rotary_dim: int
    by_channel: bool
    offset: int
    dtype: torch.dtype  # of the model's own result
    keep_dtype: bool

    def launch(
        self,
        planes: Planes,
        q: Tensor,
        k: Tensor | None,
        q_norm: KeptNorm | None,
        k_norm: KeptNorm | None,
        outputs: tuple[Tensor | None, ...] = (),
    ) -> Any:
        layout, style, rotary_dim, by_channel, offset, dtype, _ = self
        if q.dtype is not dtype or (k is not None and k.dtype is not dtype):
            dtype = self.working_dtype(q) if k is None or k.dtype == q.dtype else dtype
            q, k = q.to(dtype), None if k is None else k.to(dtype)
        table = own_angles(*planes, style, rotary_dim, by_channel)
        options = table, layout, offset, False, False, None, q_norm and q_norm.group, k_norm and k_norm.group
        return execute(APPLY_COS_SIN, None, (q, k, *outputs), OWN_ANGLES, None, options)

    def working_dtype(self, heads: Tensor) -> torch.dtype:
        """The dtype that the launch reads and writes."""
        return heads.dtype if self.keep_dtype and heads.dtype == autocast_dtype(heads.device) else self.dtype


class Planner:
    """Serves one probed function, and keeps the specs of its latest shapes."""

    def __init__(self, variant: Variant, keep_dtype: bool) -> None:
        self.reading = variant.columns, variant.negates_sin  # as `planes_of` takes them
        self._new_spec = functools.partial(_spec_of, variant, keep_dtype)
        self._kept_spec = functools.lru_cache(64)(self._new_spec)

    def spec(self, q: Heads, k: Heads | None, cos: Tensor, sin: Tensor, dim: int | None = None) -> LaunchSpec | None:
        """None if the probes did not cover the call. `dim` is its `unsqueeze_dim`."""
        table = cos.shape, cos.dtype
        if not (_is_usable(cos, q.device) and _is_usable(sin, q.device)) or (sin.shape, sin.dtype) != table:
            return None
        spec_of = self._new_spec if in_tracer_or_dispatch_mode() else self._kept_spec  # sizes may be symbolic
        return spec_of((q.shape, q.dtype), None if k is None else (k.shape, k.dtype), table, dim)


def planes_of(cos: Tensor, sin: Tensor, columns: Columns, negates_sin: bool, dtype: torch.dtype) -> Planes:
    """For a call that has a spec, with this dtype."""
    cos, sin = _columns_read(columns, cos, sin)
    # Kernels read strided tables slowly, but a decoding step would lose more by the copy.
    if cos.stride(-1) != 1 and cos.shape[-2] > 1:
        cos, sin = torch.stack((cos, sin)).unbind()
    if cos.dtype is torch.float64 and dtype is not torch.float64:  # no kernel reads it
        cos, sin = cos.float(), sin.float()
    return cos, -sin if negates_sin else sin


def _columns_read(columns: Columns, cos: Tensor, sin: Tensor) -> Planes:
    if columns == "complex":
        return cos.real, sin.imag
    if columns == "even and odd":
        return cos[..., ::2], sin[..., 1::2]
    if columns == "first half":
        return cos[..., : cos.shape[-1] // 2], sin[..., : sin.shape[-1] // 2]
    return cos, sin


def _is_usable(table: Any, device: torch.device) -> bool:
    """A learned table's gradient would take us no less time than it takes the model."""
    if table.device != device or (table.requires_grad and torch.is_grad_enabled()) or table.is_conj():
        return False
    return type(table) in PLAIN_TENSORS or (is_dtensor(table) and all(own.is_replicate() for own in table.placements))


def _spec_of(
    variant: Variant, keep_dtype: bool, q: _Form, k: _Form | None, table: _Form, dim: int | None
) -> LaunchSpec | None:
    (q_shape, q_dtype), (k_shape, k_dtype), (shape, table_dtype) = q, k or q, table
    layout = variant.layout_of(len(q_shape), shape, dim)
    if layout is None or not _share_tokens(layout, q_shape, k_shape, shape) or not (k or variant.takes_q_alone):
        return None

    rotary_dim = 2 * shape[-1] if variant.columns in ("single", "complex") else shape[-1]
    unrotated = q_shape[-1] - rotary_dim
    if rotary_dim == 0 or rotary_dim % 2 or unrotated < 0 or (unrotated > 0 and variant.partial is None):
        return None
    real_dtype: Any = _PARTS.get(table_dtype) if variant.columns == "complex" else table_dtype
    if not {q_dtype, k_dtype, real_dtype}.issubset(FLOAT_DTYPES):
        return None
    dtype = torch.promote_types(q_dtype, real_dtype) if variant.promotes else q_dtype
    if dtype != (torch.promote_types(k_dtype, real_dtype) if variant.promotes else k_dtype):
        return None
    offset = unrotated if variant.partial == "trailing" else 0
    return LaunchSpec(layout, variant.style, rotary_dim, variant.columns == "each channel", offset, dtype, keep_dtype)


def _share_tokens(layout: str, q: torch.Size, k: torch.Size, table: torch.Size) -> bool:
    """transformers broadcasts along any axis, and `apply_cos_sin` only a table along the batch."""
    if not differ_only_along(layout.index("h"), q, k) or table[-2] != q[0 if layout == "thd" else layout.index("s")]:
        return False
    return len(table) == 2 or table[0] == q[0] or table[0] == 1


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
