"""A stand-in CUDA toolkit that compiles the real sources for the CPU.

With it, a machine without a GPU runs the `cuda` backend's build, binding, launcher and kernel. It
says nothing about speed, streams, graphs, or the NVIDIA-only instructions in platform.cuh.
"""

import os
import shutil
from pathlib import Path
from unittest import mock

from rope_dispatch import _dispatch, _registry, _run
from rope_dispatch.backends import faults
from rope_dispatch.backends.cuda.native import NativeBackend
from rope_dispatch.backends.cuda.toolchain import find_nvcc
from rope_dispatch.backends.extension.build import Toolchain

HERE = Path(__file__).parent


def make_toolkit(home):
    shutil.copytree(HERE / "include", home / "include")
    (home / "bin").mkdir()
    shutil.copy2(HERE / "nvcc", home / "bin")
    (home / "lib64").mkdir()
    for library in ("cudart", "c10_cuda", "torch_cuda"):
        (home / "lib64" / f"lib{library}.a").write_text("!<arch>\n")
    return home


class EmulatedBackend(NativeBackend):
    def __init__(self, home):
        super().__init__(
            lambda: Toolchain("emulated kernels", find_nvcc(), ("-DROPE_PORTABLE", "-arch=host"), runtime="cudart")
        )
        self.home = str(home)

    def unavailable(self, device):
        from torch.utils import cpp_extension

        with (
            mock.patch.dict(os.environ, CUDA_HOME=self.home),
            mock.patch.object(cpp_extension, "CUDA_HOME", self.home),
            mock.patch.dict(os.environ, TORCH_EXTENSION_SKIP_NVCC_GEN_DEPENDENCIES="1"),
        ):
            return super().unavailable(device)


def treat_cpu_as_accelerator(monkeypatch):
    monkeypatch.setattr(faults, "checked_on_host", lambda device: False)
    monkeypatch.setattr(_run, "replays", ())


def install(monkeypatch, backend):
    """Make CPU tensors behave as if they were on an NVIDIA GPU that `backend` serves."""
    treat_cpu_as_accelerator(monkeypatch)
    monkeypatch.setitem(_registry._loaded, "cuda", backend)
    monkeypatch.setattr(_dispatch, "platform_of", lambda device: "NVIDIA")
