"""What a figure was measured on."""

import platform
import re
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]


def commit() -> str | None:
    """None outside a clone. Changes that are not committed show as "-dirty"."""
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def processor() -> str:
    listing = Path("/proc/cpuinfo")
    named = re.search(r"^model name\s*: (.*)", listing.read_text(), re.M) if listing.exists() else None
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{named[1] if named else platform.machine()} ({capability}, {torch.get_num_threads()} threads)"


def software(on_gpu: bool) -> dict[str, str]:
    """The versions of torch, and of the libraries that the suites have imported."""
    versions = {"torch": torch.__version__.partition("+")[0]}
    modules = {"transformers": "transformers", "diffusers": "diffusers"}
    if on_gpu:
        versions |= {"ROCm": torch.version.hip} if torch.version.hip else {"CUDA": str(torch.version.cuda)}
        modules["Triton"] = "triton"
    return versions | {name: sys.modules[it].__version__ for name, it in modules.items() if it in sys.modules}
