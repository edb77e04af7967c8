"""Tells a kernel where each layer of a move lies, so that one launch serves them all."""

import functools

import torch
from torch import Tensor

from .._torch import devices
from ..job import Job

_Offsets = tuple[tuple[tuple[int, ...], ...], ...]
# A graph copies its table from the host at each replay, and nothing says when it is gone.
_captured: dict[_Offsets, Tensor] = {}


def layer_table(job: Job) -> Tensor | None:
    """int64 [layer, segment, 3] on the job's device: the bytes from the first layer's `LayerTensors` to each one's."""
    by_segment = [segment.layers for segment in job.segments if segment.layers is not None]
    if not by_segment:
        return None
    addresses = [[[0 if it is None else it.data_ptr() for it in layer] for layer in layers] for layers in by_segment]
    offsets = tuple(
        tuple(tuple(own - first for own, first in zip(it[index], it[0], strict=True)) for it in addresses)
        for index in range(job.batch)
    )
    if job.device.type == "cpu":
        return torch.tensor(offsets, device="cpu")
    pinned = _pinned(offsets, job.device)
    if devices.is_capturing(job.device):
        pinned = _captured.setdefault(offsets, pinned)
    return pinned.to(job.device, non_blocking=True)


def launch_tensors(job: Job) -> tuple[tuple[Tensor, ...], Tensor | None]:
    """All that a launch of the job reads or writes, and the `layer_table` among them."""
    layers = layer_table(job)
    return tuple(job.tensors()) if layers is None else (*job.tensors(), *job.written(), layers), layers


@functools.lru_cache(maxsize=64)
def _pinned(offsets: _Offsets, device: torch.device) -> Tensor:
    with devices.beside_captures(device):
        return torch.tensor(offsets, device="cpu").pin_memory()
