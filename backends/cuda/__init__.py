"""The `cuda` backend: the kernel in `csrc/`, built on first use."""

import torch

from .native import NativeBackend
from .toolchain import nvcc_toolchain


class CudaBackend(NativeBackend):
    def unavailable(self, device: torch.device) -> str | None:
        if device.type != "cuda" or torch.version.cuda is None:
            return f"it needs an NVIDIA GPU, and the device is {device}"
        if not torch.cuda.is_available():
            return "PyTorch finds no NVIDIA GPU"
        return super().unavailable(device)


backend = CudaBackend(nvcc_toolchain)
