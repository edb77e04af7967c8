"""Loads a launcher that is built on `csrc/replay.h`."""

from pathlib import Path
from types import ModuleType

import torch

from .._build.build import Toolchain, load_extension

HEADERS = sorted((Path(__file__).parent / "csrc").glob("*.h"))


def load_replaying_extension(toolchain: Toolchain, sources: list[Path]) -> ModuleType:
    """Builds a binding and its headers, which need only the host's C++ compiler."""
    extension = load_extension(toolchain, [*HEADERS, *sources])
    extension.initialize(torch.Tensor, torch.nn.Parameter, torch.dtype)
    return extension
