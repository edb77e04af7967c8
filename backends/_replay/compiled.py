"""Loads a launcher that is built on `csrc/replay.h`."""

from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch

from .._build.build import BuildError, NoCompilerError, Toolchain, load_extension
from .._torch.notices import warn_caller

HEADERS = sorted((Path(__file__).parent / "csrc").glob("*.h"))


def load_replaying_extension(toolchain: Toolchain, sources: list[Path]) -> ModuleType:
    """Builds a binding and its headers, which need only the host's C++ compiler."""
    extension = load_extension(toolchain, [*HEADERS, *sources])
    extension.initialize(torch.Tensor, torch.nn.Parameter, torch.dtype)
    return extension


def unless_left_to_python(load: Callable[[], ModuleType], work: str) -> ModuleType | None:
    """The launcher, or None if Python must do its `work`. Having no compiler is usual, so only other causes warn."""
    try:
        return load()
    except BuildError as error:
        if not isinstance(error, NoCompilerError):
            warn_caller(f"rope_dispatch {work}, which takes the host longer: {error}")
        return None
