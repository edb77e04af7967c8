"""Chooses the kernels for an index job.

The result is the same on every backend, so tensor ops serve any call that the chosen one cannot, and none is refused.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._base.tracing import has_address
from ..backends import faults
from ..backends._torch.internals import in_functorch, in_tracer_or_dispatch_mode
from ..backends.index_jobs import IndexLauncher
from . import override, resolve
from .bad_indices import check_after_call
from .registry import load_backend

Results = TypeVar("Results")
_chosen: dict[tuple[str, torch.device], str | None] = {}  # by order and device; choosing takes as long as a launch


def current_order() -> str | None:
    """That of `use_backend`. While an adapter is observed, it lies within the router's `Request`."""
    order: Any = override.order
    return order if order is None or isinstance(order, str) else order.order


def run_index_job(
    launched: Callable[..., Results | None],
    in_tensor_ops: Callable[..., Results],
    order: object,
    tensors: tuple[Any, ...],
    *arguments: object,
) -> Results:
    """For a job that may meet a bad index.

    `launched` takes a launcher, the job's `faults` and the arguments, and gives None if the launcher refuses.
    `in_tensor_ops` takes the arguments alone. `tensors` are those among them, and only the first cannot be None.
    """
    device, results = tensors[0].device, None
    is_on_host = faults.checked_on_host(device)
    if (launch := index_launcher(order, device, *tensors)) is not None:
        results = launched(launch, None if is_on_host else faults.flags_on(device), *arguments)
    if results is None:
        results = in_tensor_ops(*arguments)
    if not is_on_host:
        check_after_call(device)
    return results


def index_launcher(order: object, device: torch.device, *tensors: Tensor | None) -> IndexLauncher | None:
    """That of the first available backend, for a job on these tensors. None if tensor ops must do the job."""
    if in_functorch() or in_tracer_or_dispatch_mode():  # the job's new tensors might have no memory
        return None
    for tensor in tensors:
        if tensor is not None and not _holds_its_values(tensor):
            return None
    order = current_order() if order is None else order
    if (key := (repr(order), device)) not in _chosen:
        _chosen[key] = resolve(order, device, None).backend
    return None if (name := _chosen[key]) is None else load_backend(name).index_launcher(device)


def _holds_its_values(tensor: Tensor) -> bool:
    if not has_address(tensor) or tensor.is_meta or tensor.is_neg():
        return False
    return tensor.numel() == 0 or tensor.untyped_storage().data_ptr() != 0  # a storage may have been freed
