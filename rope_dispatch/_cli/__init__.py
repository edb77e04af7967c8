"""The commands of `python -m rope_dispatch`."""

import argparse
import importlib.metadata
import math
import os
import platform
import subprocess
import textwrap
from collections.abc import Sequence
from pathlib import Path

import torch

from .. import __version__
from .._dispatch import auto_rejection, available_backends
from .._dispatch.registry import BACKENDS, load_backend
from ..backends._build.cache_files import cache_folder
from ..backends._build.compilers import host_compiler
from . import bench, selfcheck
from .prebuild import build

# Prefixes. A report is often public, and a wider one, such as TRITON_, could catch a password.
_VARIABLES = "ROPE_DISPATCH_", "CXX", "ATEN_CPU_", "CUDA_HOME", "ROCM_HOME", "TRITON_CACHE_DIR", "TRITON_INTERPRET"


def _devices() -> list[torch.device]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return [torch.device("cpu")]
    return [*(torch.device(accelerator.type, i) for i in range(torch.accelerator.device_count())), torch.device("cpu")]


def _installed_version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _first_line(*command: str) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return "unknown"
    return (result.stdout + result.stderr).strip().partition("\n")[0]


def _gpu_versions() -> dict[str, object]:
    if torch.version.hip:
        driver = Path("/sys/module/amdgpu/version")
        return {"ROCm": torch.version.hip, "driver": driver.read_text().strip() if driver.exists() else "unknown"}
    if torch.version.cuda:
        query = "nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"
        return {"CUDA": torch.version.cuda, "driver": _first_line(*query)}
    return {}


def _title(device: torch.device) -> str:
    get_name = getattr(torch.get_device_module(device), "get_device_name", None)
    return f"{device} ({platform.machine() if get_name is None else get_name(device)})"


def info() -> int:
    compiler = host_compiler()
    facts = {
        "rope_dispatch": __version__,
        "Python": platform.python_version(),
        "OS": platform.platform(),
        "torch": torch.__version__,
        **_gpu_versions(),
        **{name: _installed_version(name) for name in ("triton", "torch-npu", "transformers", "diffusers")},
        "C++ compiler": f"{compiler}, {_first_line(compiler, '--version')}" if compiler else "none",
        "build cache": cache_folder(),
        **{name: value for name, value in sorted(os.environ.items()) if name.startswith(_VARIABLES)},
    }
    # What follows may build, hang or crash, and a bug report needs these lines most then.
    print(*(f"{name}: {value}" for name, value in facts.items()), sep="\n", flush=True)
    print("devices:", ", ".join(map(_title, _devices())), flush=True)
    for device in _devices():
        reasons = {name: auto_rejection(name, device) for name in BACKENDS}
        print(f"\nBackends for {device}")
        for name, reason in sorted(reasons.items(), key=lambda entry: entry[1] is not None):
            details = load_backend(name).details(device) if reason is None else None
            verdict = f"not usable: {reason}" if reason else f"usable, with {details}" if details else "usable"
            print(f"  {name:<7}{textwrap.indent(verdict, ' ' * 9).lstrip()}", flush=True)
    return 0


def check() -> int:
    print("Worst error against float64, in ulp of the rotated pair's length")
    print("Rows with no figure are checked against bounds of their own\n")
    print(f"{'device':<8}{'backend':<9}{'op':<18}" + "".join(f"{name:>14}" for name in selfcheck.DTYPES))
    failures = []
    for device in _devices():
        for backend in available_backends(device):
            for op in selfcheck.OPS:
                cells = []
                for dtype_name, dtype in selfcheck.DTYPES.items():
                    is_wide = dtype == torch.float32
                    bound = selfcheck.fp32_bound(op) if is_wide else load_backend(backend).half_precision_ulps
                    cell, failure = _cell(op, backend, device, dtype, bound)
                    cells.append(cell)
                    if failure is not None:
                        failures.append(f"{op} in {dtype_name} on {backend} ({device}): {failure}")
                print(f"{device!s:<8}{backend:<9}{op:<18}" + "".join(f"{cell:>14}" for cell in cells), flush=True)
    print("", *(failures or ["Every result is within its bound."]), sep="\n")
    return 1 if failures else 0


def _cell(op: str, backend: str, device: torch.device, dtype: torch.dtype, bound: int) -> tuple[str, str | None]:
    """The table's entry, and what went wrong, if anything did."""
    try:
        error = selfcheck.worst_error(op, backend, device, dtype)
    except Exception as failure:  # the other rows are still worth having
        return "FAILED", f"{type(failure).__name__}: {failure}"
    if error is None:
        return "unsupported", None
    if error <= bound:
        return f"{error:.2f} ok" if error else "ok", None
    if math.isinf(error):  # a NaN, or a failure in a row that has no figure
        return "WRONG", "a result is not what it should be"
    return f"{error:.3g} WRONG", f"off by {error:.3g} ulp, and the bound is {bound}"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m rope_dispatch")
    parser.add_argument("--version", action="version", version=f"rope_dispatch {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="versions, devices, and why each backend is or is not usable")
    commands.add_parser("check", help="compare every op on every usable backend with float64; exit with 1 if wrong")
    commands.add_parser("build", help="compile the host code into the build cache, for machines with no compiler")
    bench.add_arguments(commands.add_parser("bench", help="time a transformers model with and without the patch"))
    options = parser.parse_args(arguments)
    if options.command == "bench":
        return bench.bench(options)
    return {"info": info, "check": check, "build": build}[options.command]()
