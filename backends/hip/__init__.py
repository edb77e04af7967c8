"""The `hip` backend: the kernels of `_gpu`, on AMD GPUs."""

import sys

import torch

from .._build.build import Toolchain
from .._gpu.backend import NativeBackend
from .._gpu.driver import Driver
from .._gpu.runtime_compiler import RuntimeCompiler
from .._torch.devices import runtime_dll
from .._torch.internals import bundled_library
from .driver import HipDriver
from .toolchain import architecture, find_hiprtc, hipcc_toolchain, hiprtc


class HipBackend(NativeBackend):
    def unavailable(self, device: torch.device) -> str | None:
        if device.type != "cuda" or torch.version.hip is None:
            return f"it needs an AMD GPU and a ROCm build of torch; this is torch {torch.__version__} on {device}"
        if not torch.cuda.is_available():
            return "PyTorch finds no AMD GPU"
        return super().unavailable(device)

    def driver(self, device: torch.device) -> Driver:
        library = bundled_library("torch_hip")
        runtime = runtime_dll() if sys.platform == "win32" else library
        return HipDriver(runtime, device.index, library.aoti_torch_get_current_cuda_stream)

    def runtime_compiler(self, device: torch.device) -> RuntimeCompiler:
        return hiprtc(find_hiprtc(), architecture(device.index))

    def toolchain(self) -> Toolchain:
        return hipcc_toolchain()


backend = HipBackend()
