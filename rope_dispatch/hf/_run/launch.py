"""One call of the op behind `apply_cos_sin`, and the dtypes that it has under autocast."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._base.options import own_angles
from ..._ops import APPLY_COS_SIN
from ..._ops.call import OWN_ANGLES
from ..._routes.router import execute
from .deferred import KeptNorm
from .planes import Planes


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
            q, k = self.cast(q, k)
        table = own_angles(*planes, style, rotary_dim, by_channel)
        options = table, layout, offset, False, False, None, q_norm and q_norm.group, k_norm and k_norm.group
        return execute(APPLY_COS_SIN, None, (q, k, *outputs), OWN_ANGLES, None, options)

    def cast(self, q: Tensor, k: Tensor | None) -> tuple[Tensor, Tensor | None]:
        dtype = self.working_dtype(q) if k is None or k.dtype == q.dtype else self.dtype
        return q.to(dtype), None if k is None else k.to(dtype)

    def working_dtype(self, heads: Tensor) -> torch.dtype:
        """The dtype that the launch reads and writes."""
        return heads.dtype if self.keep_dtype and heads.dtype == autocast_dtype(heads.device) else self.dtype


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
