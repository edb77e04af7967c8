"""The `cuda` backend: the kernels of `_gpu`, on NVIDIA GPUs."""

import ctypes

import torch

from .._build.build import Toolchain
from .._gpu.backend import NativeBackend
from .._gpu.driver import Driver
from .._gpu.runtime_compiler import RuntimeCompiler
from .._torch.internals import bundled_library
from .driver import CudaDriver
from .toolchain import architecture, nvcc_toolchain, nvrtc_for


class CudaBackend(NativeBackend):
    def unavailable(self, device: torch.device) -> str | None:
        if device.type != "cuda" or torch.version.cuda is None:
            return f"it needs an NVIDIA GPU, and the device is {device}"
        if not torch.cuda.is_available():
            return "PyTorch finds no NVIDIA GPU"
        return super().unavailable(device)

    def driver(self, device: torch.device) -> Driver:
        current_stream = bundled_library("libtorch_cuda.so").aoti_torch_get_current_cuda_stream
        has_pdl = torch.cuda.get_device_capability(device) >= (9, 0)
        return CudaDriver(ctypes.CDLL("libcuda.so.1"), device.index, current_stream, has_pdl)

    def runtime_compiler(self, device: torch.device) -> RuntimeCompiler:
        return nvrtc_for(bundled_library("libcaffe2_nvrtc.so"), architecture(device))

    def toolchain(self) -> Toolchain:
        return nvcc_toolchain()


backend = CudaBackend()
