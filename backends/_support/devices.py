"""What a device is doing, and how to use it without disturbing that."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from .torch_internals import FakeTensor

_pools: list[Any] = []  # those that hold a `lasting_zero`


def has_values(tensor: Tensor) -> bool:
    return not tensor.is_meta and not isinstance(tensor, FakeTensor)


def is_capturing(device: torch.device) -> bool:
    if device.type not in ("cuda", "npu"):
        return False
    if device.type == "cuda" and device.index == torch.cuda.current_device():
        return torch.cuda.is_current_stream_capturing()
    module = torch.get_device_module(device)
    with module.device(device):
        return bool(module.is_current_stream_capturing())


def read(values: Tensor) -> list[int]:
    """Waits for the current stream."""
    return values.tolist()


def synchronize(device: torch.device) -> None:
    """Wait for every stream of the device."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is not None and accelerator.type == device.type:
        torch.accelerator.synchronize(device)


def lasting_zero(device: torch.device) -> Tensor:
    """An int64 scalar that any later call may write, whatever the mode or the graph in which this one runs."""
    with torch.inference_mode(False):
        if device.type == "cuda":
            return _zero_outside_graphs(device)
        return torch.zeros((), dtype=torch.int64, device=device)


def _zero_outside_graphs(device: torch.device) -> Tensor:
    """Every replay would overwrite memory from a graph's pool, and would repeat a captured zeroing."""
    stream = torch.cuda.Stream(device)

    def allocate() -> Tensor:
        return torch.empty((), dtype=torch.int64, device=device)

    if capturing := is_capturing(device):
        with torch.cuda.device(device):
            _pools.append(torch.cuda.MemPool())
            with torch.cuda.use_mem_pool(_pools[-1]):
                zero = allocate()
    else:  # before it captures, "reduce-overhead" warms up with this thread's allocations sent to its pool
        with ThreadPoolExecutor(1) as thread:
            zero = thread.submit(allocate).result()
        stream.wait_stream(torch.cuda.default_stream(device))  # the memory's last user may still run there
    with torch.cuda.stream(stream):
        zero.zero_()
    if not capturing:
        torch.cuda.current_stream(device).wait_stream(stream)
    return zero
