"""The dtype of q and k under autocast."""

from typing import Any

import torch
from torch import Tensor


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype that projections have on the device, if autocast decides it."""
    is_on = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def narrowed(rotated: Any) -> Any:
    """For `keep_dtype`: a tensor, or several, back in the dtype that a norm's weight or a table widened them from."""
    if isinstance(rotated, tuple):
        return tuple([narrowed(heads) for heads in rotated])
    if not isinstance(rotated, Tensor) or rotated.dtype != torch.float32:
        return rotated
    return rotated.to(narrowed_dtype(rotated.dtype, rotated.device))


def narrowed_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    return (autocast_dtype(device) or dtype) if dtype == torch.float32 else dtype
