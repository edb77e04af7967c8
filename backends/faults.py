"""Bad indices met on an accelerator, where they cannot be raised at once."""

import enum
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from ._support.torch_internals import FakeTensor


class Fault(enum.IntFlag):
    POSITION = 1
    SLOT = 2
    PAGE = 4
    BOUNDS = 8

    def describe(self) -> str:
        causes = {
            Fault.POSITION: "a position below -1, past the table or not finite (that token's rotated channels "
            "are NaN, and nothing was stored for it), or a shift as long as the table (that token was not moved)",
            Fault.SLOT: "a slot past the cache (nothing was stored for that token, its rotated channels are NaN, and "
            "gather read it as NaN)",
            Fault.PAGE: "a position with no page behind it in slots() (it got a slot past the cache)",
            Fault.BOUNDS: "cu_seqlens that are not cumulative lengths within total_tokens (every token got a bad "
            "position)",
        }
        found = " and ".join(cause for fault, cause in causes.items() if fault in self)
        return f"rope_dispatch met {found}"


_flags: dict[torch.device, Tensor] = {}
_host_copies: dict[torch.device, Tensor] = {}  # of the flags, as they were at the last `send_to_host`
_pools: list[Any] = []  # those that hold flags


def checked_on_host(device: torch.device) -> bool:
    """Whether index values can be read, and so refused, without stalling a device."""
    return device.type == "cpu"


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


def record(fault: Fault, bad: Tensor) -> None:
    """Note the fault if any element of `bad` is set, without reading it on the host."""
    if has_values(bad):
        flags_on(bad.device).bitwise_or_((bad.any() if bad.ndim else bad) * fault.value)


def send_to_host(device: torch.device) -> None:
    """Lets `has_reached_host` see what the device's stream has recorded so far. It does not wait."""
    if device.type not in ("cuda", "cpu") or device not in _flags or is_capturing(device):
        return
    if device not in _host_copies:
        with torch.inference_mode(False):
            zero = torch.zeros((), dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
        _host_copies.setdefault(device, zero)
    _host_copies[device].copy_(_flags[device], non_blocking=True)


def has_reached_host() -> bool:
    return any(copy.tolist() for copy in list(_host_copies.values()))


def flags_on(device: torch.device) -> Tensor:
    if device not in _flags:
        with torch.inference_mode(False):
            if device.type == "cuda":
                flags = _zero_outside_graphs(device)
            else:
                flags = torch.zeros((), dtype=torch.int64, device=device)
        _flags.setdefault(device, flags)
    return _flags[device]


def _zero_outside_graphs(device: torch.device) -> Tensor:
    """Every replay would overwrite memory from a graph's pool, and would repeat a captured zeroing."""
    stream = torch.cuda.Stream(device)

    def allocate() -> Tensor:
        return torch.empty((), dtype=torch.int64, device=device)

    if capturing := is_capturing(device):
        with torch.cuda.device(device):
            _pools.append(torch.cuda.MemPool())
            with torch.cuda.use_mem_pool(_pools[-1]):
                flags = allocate()
    else:  # before it captures, "reduce-overhead" warms up with this thread's allocations sent to its pool
        with ThreadPoolExecutor(1) as thread:
            flags = thread.submit(allocate).result()
        stream.wait_stream(torch.cuda.default_stream(device))  # the memory's last user may still run there
    with torch.cuda.stream(stream):
        flags.zero_()
    if not capturing:
        torch.cuda.current_stream(device).wait_stream(stream)
    return flags


def take_recorded() -> Fault:
    found = Fault(0)
    for device, flags in list(_flags.items()):
        synchronize(device)
        if raised := int(flags):
            found |= Fault(raised)
            flags.zero_()
            synchronize(device)
        if device in _host_copies:
            _host_copies[device].zero_()
    return found


def synchronize(device: torch.device) -> None:
    """Wait for every stream of the device."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is not None and accelerator.type == device.type:
        torch.accelerator.synchronize(device)
