"""`python -m rope_dispatch info` and `python -m rope_dispatch check`."""

import argparse
import importlib.metadata
import os
import platform
import textwrap
from collections.abc import Sequence

import torch

from .. import __version__
from .._dispatch import auto_rejection, available_backends
from .._dispatch.registry import BACKENDS, load_backend
from ..backends._build.cache_files import cache_folder
from . import selfcheck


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


def info() -> int:
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else torch.version.cuda and f"CUDA {torch.version.cuda}"
    facts = {
        "rope_dispatch": __version__,
        "Python": platform.python_version(),
        "torch": torch.__version__ + (f", for {toolkit}" if toolkit else ""),
        **{name: _installed_version(name) for name in ("triton", "torch-npu")},
        "build cache": cache_folder(),
        **{name: value for name, value in sorted(os.environ.items()) if name.startswith("ROPE_DISPATCH_")},
    }
    for name, value in facts.items():
        print(f"{name}: {value}")
    for device in _devices():
        get_name = getattr(torch.get_device_module(device), "get_device_name", None)
        print(f"\n{device} ({platform.machine() if get_name is None else get_name(device)})")
        for name in BACKENDS:
            reason = auto_rejection(name, device)
            details = load_backend(name).details(device) if reason is None else None
            verdict = f"not usable: {reason}" if reason else f"usable, with {details}" if details else "usable"
            print(f"  {name:<7}{textwrap.indent(verdict, ' ' * 9).lstrip()}")
    return 0


def check() -> int:
    print("Worst error against float64, in ulp of the rotated pair's length")
    print("layer_norm and cache_formats have bounds of their own, and show 0.00 if they are within them\n")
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
        return "declined", None
    if error <= bound:
        return f"{error:.2f} ok", None
    return f"{error:.3g} WRONG", f"off by {error:.3g} ulp, and the bound is {bound}"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m rope_dispatch")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="versions, devices, and why each backend is or is not usable")
    commands.add_parser("check", help="compare every op on every usable backend with float64; exit with 1 if wrong")
    return {"info": info, "check": check}[parser.parse_args(arguments).command]()
