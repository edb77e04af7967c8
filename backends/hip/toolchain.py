"""Finds the compilers, and says how to call them."""

import ctypes
import sys
from pathlib import Path

import torch

from .._build.build import BuildError, Toolchain
from .._gpu.runtime_compiler import RuntimeCompiler, find_compiler
from .._torch.devices import gpu_release

_OPTIONS = "-O3", "-ffp-contract=off"  # see `platform.h`


def architecture(index: int) -> str:
    """A name such as "gfx90a:sramecc+:xnack-" ends in settings. Code built without them runs under any."""
    return str(torch.cuda.get_device_properties(index).gcnArchName).partition(":")[0]


def find_hiprtc() -> ctypes.CDLL:
    major, minor = gpu_release()
    if sys.platform == "win32":
        return find_compiler("hiprtc", f"hiprtc{major:02}{minor:02}.dll")
    # Before ROCm 7, HIP's runtime has hipRTC's functions too.
    return find_compiler("hiprtc", f"libhiprtc.so.{major}", f"libamdhip64.so.{major}")


def hiprtc(library: ctypes.CDLL, target: str) -> RuntimeCompiler:
    return RuntimeCompiler(library, "hiprtc", "Code", [f"--gpu-architecture={target}", "-std=c++17", *_OPTIONS])


def hipcc_toolchain() -> Toolchain:
    targets = sorted({architecture(index) for index in range(torch.cuda.device_count())})
    # load_inline adds any --offload-arch to its own targets. Without HIP_PLATFORM, hipcc may pick nvcc.
    environment = (("PYTORCH_ROCM_ARCH", ";".join(targets)), ("HIP_PLATFORM", "amd"))
    label = f"general HIP kernels for {', '.join(targets)}"
    return Toolchain(label, find_hipcc(), _OPTIONS, environment, runtime="amdhip64")


def find_hipcc() -> Path:
    """The hipcc that `load_inline` will pick. Where it looks changes with torch's release, so it is asked."""
    from torch.utils import cpp_extension

    hipcc = Path(cpp_extension.ROCM_HOME or "/opt/rocm", "bin", "hipcc.exe" if sys.platform == "win32" else "hipcc")
    if not hipcc.is_file():
        raise BuildError(f"there is no hipcc at {hipcc}; install ROCm's HIP compiler, or set ROCM_HOME to it")
    return hipcc
