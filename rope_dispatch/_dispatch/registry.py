"""Which backends exist. Each is imported when it is first needed."""

import importlib
from typing import NamedTuple

import torch

from ..backends.base import Backend


class Entry(NamedTuple):
    package: str  # has a `backend` attribute
    platforms: tuple[str, ...] | None  # where "auto" tries it; None is everywhere
    alias: str | None = None


# Best first.
BACKENDS = {
    "cuda": Entry("..backends.cuda", ("NVIDIA",)),
    "hip": Entry("..backends.hip", ("AMD",), alias="rocm"),
    "triton": Entry("..backends.triton", ("NVIDIA", "AMD")),
    "ascend": Entry("..backends.ascend", ("Ascend",), alias="npu"),
    "cpu": Entry("..backends.cpu", ("cpu",)),
    "torch": Entry("..backends.pytorch", None, alias="pytorch"),
}

_loaded: dict[str, Backend] = {}


def load_backend(name: str) -> Backend:
    if name not in _loaded:
        _loaded[name] = importlib.import_module(BACKENDS[name].package, __package__).backend
    return _loaded[name]


def platform_of(device: torch.device) -> str:
    if device.type == "cuda":
        return "AMD" if torch.version.hip else "NVIDIA"
    return "Ascend" if device.type == "npu" else device.type
