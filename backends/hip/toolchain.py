"""Finds hipcc, and says how to call it."""

import importlib.util
import os
import shutil
from pathlib import Path

import torch

from ..extension.build import BuildError, Toolchain


def hipcc_toolchain() -> Toolchain:
    # A name such as "gfx90a:sramecc+:xnack-" ends in settings; code built without them runs under any.
    names = (torch.cuda.get_device_properties(index).gcnArchName for index in range(torch.cuda.device_count()))
    targets = sorted({name.partition(":")[0] for name in names})
    # load_inline adds any --offload-arch to its own targets. Without HIP_PLATFORM, hipcc may pick nvcc.
    environment = (("PYTORCH_ROCM_ARCH", ";".join(targets)), ("HIP_PLATFORM", "amd"))
    return Toolchain(f"HIP kernels for {', '.join(targets)}", find_hipcc(), ("-O3",), environment)


def find_hipcc() -> Path:
    """The hipcc that `load_inline` will pick. Asking it would cost every process a slow import."""
    hipcc = _rocm_home() / "bin" / "hipcc"
    if not hipcc.is_file():
        raise BuildError(f"there is no hipcc at {hipcc}; install ROCm's HIP compiler, or set ROCM_HOME to it")
    return hipcc


def _rocm_home() -> Path:
    if home := os.environ.get("ROCM_HOME") or os.environ.get("ROCM_PATH"):
        return Path(home)
    if (package := importlib.util.find_spec("_rocm_sdk_core")) and package.origin:
        return Path(package.origin).parent
    if on_path := shutil.which("hipcc"):
        root = Path(on_path).resolve().parents[1]
        return root.parent if root.name == "hip" else root
    return Path("/opt/rocm")
