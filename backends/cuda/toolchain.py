"""Finds the compilers, and says how to call them."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import torch

from .._build.build import BuildError, Toolchain
from .._build.plain_paths import plain_alias
from .._gpu.runtime_compiler import RuntimeCompiler, find_compiler
from .._torch.devices import gpu_release

# Tegra chips neither run the machine code of other chips of their major release, nor lend them their own.
_TEGRA = {53, 62, 72, 87, 101}
_UNFUSED = "-fmad=false"  # see `platform.h`


class Target(NamedTuple):
    architecture: int  # such as 90
    is_ptx: bool = False

    def __str__(self) -> str:
        return f"{'compute' if self.is_ptx else 'sm'}_{self.architecture}"


def architecture(device: torch.device | int) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def target_for(chip: int, known: Collection[int]) -> Target | None:
    """The best code for a chip, from a compiler that knows these architectures. None if they are all later ones.

    Machine code runs on the later chips of its major release, and loads on any driver of the compiler's major release.
    PTX runs on every later chip, but needs a driver as new as the compiler, which that of an unknown chip is.
    """
    if chip in known:
        return Target(chip)
    earlier = [number for number in known if number < chip and number not in _TEGRA]
    if not earlier:
        return None
    return Target(max(earlier), is_ptx=max(earlier) // 10 != chip // 10 or chip in _TEGRA)


def find_nvrtc() -> ctypes.CDLL:
    major, _ = gpu_release()
    return find_compiler("nvrtc", f"nvrtc64_{major}0_0.dll" if sys.platform == "win32" else f"libnvrtc.so.{major}")


def nvrtc_for(library: ctypes.CDLL, chip: int) -> RuntimeCompiler:
    count = ctypes.c_int()
    library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    known = (ctypes.c_int * count.value)()
    library.nvrtcGetSupportedArchs(known)
    if (target := target_for(chip, list(known))) is None:
        raise BuildError(f"torch's NVRTC no longer compiles for sm_{chip}; install a torch built for an earlier CUDA")
    return nvrtc(library, *target)


def nvrtc(library: ctypes.CDLL, architecture: int, is_ptx: bool = False) -> RuntimeCompiler:
    options = "-std=c++17", "--minimal", "-default-device"  # NVRTC 12.6 and 13.0 take a generic lambda for host code
    image = "PTX" if is_ptx else "CUBIN"
    return RuntimeCompiler(library, "nvrtc", image, [f"-arch={Target(architecture, is_ptx)}", _UNFUSED, *options])


def nvcc_toolchain() -> Toolchain:
    nvcc, chips = find_nvcc(), {architecture(index) for index in range(torch.cuda.device_count())}
    known = _architectures_of(nvcc) or chips  # if it cannot list them, the build will say what is wrong with it
    targets = sorted({target for chip in chips if (target := target_for(chip, known))})
    if not targets:
        raise BuildError(f"{nvcc} no longer compiles for these GPUs; set CUDA_HOME to an earlier toolkit")
    codes = [f"-gencode=arch=compute_{target.architecture},code={target}" for target in targets]
    label = f"general CUDA kernels for {', '.join(map(str, targets))}"
    return Toolchain(label, nvcc, ("-O3", _UNFUSED, "--split-compile=8", *codes), runtime="cudart")


def _architectures_of(nvcc: Path) -> set[int]:
    listing = subprocess.run([plain_alias(nvcc), "--list-gpu-code"], capture_output=True).stdout
    return {int(number) for number in re.findall(rb"sm_(\d+)", listing)}


def find_nvcc() -> Path:
    """The nvcc that `load_inline` will pick. Asking it would cost every process a slow import."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    on_path, name = shutil.which("nvcc"), "nvcc.exe" if sys.platform == "win32" else "nvcc"
    nvcc = Path(on_path) if on_path and not home else Path(home or "/usr/local/cuda", "bin", name)
    if not nvcc.is_file():
        raise BuildError(f"there is no nvcc at {nvcc}; install the CUDA toolkit, or set CUDA_HOME to it")
    return nvcc
