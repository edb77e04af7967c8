"""Finds hipcc, and says how to call it."""

from pathlib import Path

import torch

from ..extension.build import BuildError, Toolchain


def hipcc_toolchain() -> Toolchain:
    # A name such as "gfx90a:sramecc+:xnack-" ends in settings; code built without them runs under any.
    names = (torch.cuda.get_device_properties(index).gcnArchName for index in range(torch.cuda.device_count()))
    targets = sorted({name.partition(":")[0] for name in names})
    # load_inline adds any --offload-arch to its own targets. Without HIP_PLATFORM, hipcc may pick nvcc.
    environment = (("PYTORCH_ROCM_ARCH", ";".join(targets)), ("HIP_PLATFORM", "amd"))
    return Toolchain(f"HIP kernels for {', '.join(targets)}", find_hipcc(), ("-O3",), environment, runtime="amdhip64")


def find_hipcc() -> Path:
    """The hipcc that `load_inline` will pick. Where it looks changes with torch's release, so it is asked."""
    from torch.utils import cpp_extension

    hipcc = Path(cpp_extension.ROCM_HOME or "/opt/rocm", "bin", "hipcc")
    if not hipcc.is_file():
        raise BuildError(f"there is no hipcc at {hipcc}; install ROCm's HIP compiler, or set ROCM_HOME to it")
    return hipcc
