"""Finds the compilers, and says how to call them."""

import ctypes
import os
import shutil
from pathlib import Path

import torch

from .._native.runtime_compiler import RuntimeCompiler
from .._support.build import BuildError, Toolchain


def nvrtc(library: ctypes.CDLL, target: str) -> RuntimeCompiler:
    """For a target such as "90". Machine code loads on any driver of the same major release, where PTX would not."""
    options = "-std=c++17", "--minimal", "-default-device"  # NVRTC 12.6 and 13.0 take a generic lambda for host code
    return RuntimeCompiler(library, "nvrtc", "CUBIN", [f"-arch=sm_{target}", *options])


def nvcc_toolchain() -> Toolchain:
    capabilities = {torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())}
    targets = [f"{major}{minor}" for major, minor in sorted(capabilities)]
    flags = ("-O3", "--split-compile=8", *(f"-gencode=arch=compute_{target},code=sm_{target}" for target in targets))
    label = "general CUDA kernels for " + ", ".join(f"sm_{target}" for target in targets)
    return Toolchain(label, find_nvcc(), flags, runtime="cudart")


def find_nvcc() -> Path:
    """The nvcc that `load_inline` will pick. Asking it would cost every process a slow import."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    on_path = shutil.which("nvcc")
    nvcc = Path(on_path) if on_path and not home else Path(home or "/usr/local/cuda", "bin", "nvcc")
    if not nvcc.is_file():
        raise BuildError(f"there is no nvcc at {nvcc}; install the CUDA toolkit, or set CUDA_HOME to it")
    return nvcc
