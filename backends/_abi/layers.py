"""Tells a kernel where each layer of a move lies, so that one launch serves them all."""

import functools

import torch
from torch import Tensor

from .._torch import devices
from ..job import Job

# A graph copies its table from the host at each replay, and nothing says when it is gone.
_captured: dict[tuple[int, tuple[int, ...]], Tensor] = {}


def tensors_of(job: Job) -> list[Tensor | None]:
    """A move's `LayerTensors`, by layer and then by segment. Any other job has none."""
    by_segment = [segment.layers for segment in job.segments if segment.layers is not None]
    return [tensor for layer in zip(*by_segment, strict=True) for tensors in layer for tensor in tensors]


def table_of(job: Job) -> Tensor | None:
    addresses = tuple(0 if tensor is None else tensor.data_ptr() for tensor in tensors_of(job))
    return table_at(job.device, len(job.segments), addresses) if addresses else None


def table_at(device: torch.device, segments: int, addresses: tuple[int, ...]) -> Tensor:
    """int64 [layer, segment, 3] on the device: the bytes from the first layer's tensors to each layer's."""
    table = _on_host(device, segments, addresses)
    if device.type == "cpu":
        return table
    if devices.is_capturing(device):
        table = _captured.setdefault((segments, addresses), table)
    return table.to(device, non_blocking=True)


def launch_arguments(job: Job) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """All that a launch of the job reads or writes, and a move's table of layers, which follows them."""
    table = table_of(job)
    return (tuple(job.tensors()), ()) if table is None else ((*job.tensors(), *job.written()), (table,))


@functools.lru_cache(maxsize=64)
def _on_host(device: torch.device, segments: int, addresses: tuple[int, ...]) -> Tensor:
    absolute = torch.tensor(addresses, device="cpu").view(-1, segments, 3)
    offsets = absolute - absolute[0]
    if device.type == "cpu":
        return offsets
    with devices.beside_captures(device):
        return offsets.pin_memory()
