"""What a device is doing, and how to use it without disturbing that."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .internals import FakeTensor, bundled_library, without_dispatch_modes, without_function_modes, without_functorch
from .threads import in_new_threads

RELAXED_CAPTURE = 2  # cudaStreamCaptureModeRelaxed, and HIP's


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
    with beside_captures(values.device):
        return values.tolist()


def synchronize(device: torch.device) -> None:
    """Wait for every stream of the device."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is not None and accelerator.type == device.type:
        torch.accelerator.synchronize(device)


@contextlib.contextmanager
def beside_captures(device: torch.device) -> Iterator[None]:
    """Lets this thread allocate memory, and wait for its own stream, while any thread captures a graph.

    By default a capture forbids that to the whole process, and is ruined by the attempt.
    """
    if device.type != "cuda" or not torch.cuda.is_initialized() or (exchange := _capture_mode_exchange()) is None:
        yield
        return
    mode = ctypes.c_int(RELAXED_CAPTURE)
    with torch.cuda.device(device):  # the runtime makes a context on whichever GPU is current
        exchange(ctypes.byref(mode))
        try:
            yield
        finally:
            exchange(ctypes.byref(mode))


def gpu_release() -> tuple[int, int]:
    """The major and minor release of the ROCm or CUDA that torch was built for."""
    major, minor, *_ = (torch.version.hip or torch.version.cuda or "0.0").split(".")
    return int(major), int(minor)


def runtime_dll() -> ctypes.CDLL:
    """HIP's or CUDA's runtime on Windows. torch has loaded it, so its name is enough."""
    return ctypes.CDLL(f"{'amdhip64' if torch.version.hip else 'cudart64'}_{gpu_release()[0]}.dll")


@functools.cache
def _capture_mode_exchange() -> Callable[[Any], int] | None:
    runtime = "hip" if torch.version.hip else "cuda"
    try:
        library = runtime_dll() if sys.platform == "win32" else bundled_library(f"c10_{runtime}")
        return library[f"{runtime}ThreadExchangeStreamCaptureMode"]
    except (OSError, AttributeError):  # a torch that was built from source may hide its runtime
        return None


def lasting(device: torch.device, make: Callable[[], Tensor]) -> Tensor:
    """Makes a plain tensor to keep, whatever the caller's modes. The current stream must not be capturing."""
    if device.type != "cuda":
        with outside_modes():
            return make()
    stream = torch.cuda.current_stream(device)

    def on_the_callers_stream() -> Tensor:
        with torch.cuda.device(device), torch.cuda.stream(stream), beside_captures(device), outside_modes():
            return make()

    # While "reduce-overhead" warms up, its pool takes all that the calling thread allocates.
    return in_new_threads(on_the_callers_stream)[0]


@contextlib.contextmanager
def outside_modes() -> Iterator[None]:
    """Within the block, ops make plain tensors, and no tracer sees them."""
    with without_dispatch_modes(), without_function_modes(), without_functorch(), torch.inference_mode(False):
        yield
