"""The `cuda` backend: the kernels of `_gpu`, on NVIDIA GPUs."""

import ctypes
import sys

import torch

from .._build.build import Toolchain
from .._gpu.backend import NativeBackend
from .._gpu.driver import Driver
from .._gpu.runtime_compiler import RuntimeCompiler
from .._torch.internals import bundled_library
from .driver import CudaDriver
from .toolchain import architecture, find_nvrtc, nvcc_toolchain, nvrtc_for


class CudaBackend(NativeBackend):
    def unavailable(self, device: torch.device) -> str | None:
        if device.type != "cuda" or torch.version.cuda is None:
            return f"it needs an NVIDIA GPU, and the device is {device}"
        if not torch.cuda.is_available():
            return "PyTorch finds no NVIDIA GPU"
        return super().unavailable(device)

    def driver(self, device: torch.device) -> Driver:
        current_stream = bundled_library("torch_cuda").aoti_torch_get_current_cuda_stream
        has_pdl = torch.cuda.get_device_capability(device) >= (9, 0)
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        return CudaDriver(library, device.index, current_stream, has_pdl)

    def runtime_compiler(self, device: torch.device) -> RuntimeCompiler:
        return nvrtc_for(find_nvrtc(), architecture(device))

    def toolchain(self) -> Toolchain:
        return nvcc_toolchain()


backend = CudaBackend()
