"""A stand-in CUDA toolkit, driver and run-time compiler, which compile the real sources for the CPU.

With them, a machine without a GPU runs the `cuda` backend's builds, launcher and kernels. They say
nothing about speed, streams, graphs, or the NVIDIA-only instructions in platform.h.
"""

import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from rope_dispatch import _dispatch
from rope_dispatch._dispatch import index_jobs, registry
from rope_dispatch._ops import run as running
from rope_dispatch.backends import faults
from rope_dispatch.backends._build.build import BuildError, Toolchain
from rope_dispatch.backends._gpu.backend import NativeBackend
from rope_dispatch.backends._replay.python import replayer_of
from rope_dispatch.backends.cuda.driver import CudaDriver
from rope_dispatch.backends.cuda.toolchain import find_nvcc

HERE = Path(__file__).parent
_SHARED_LIBRARY = "-shared", "-fPIC", "-Wl,-Bsymbolic"


def make_toolkit(home):
    shutil.copytree(HERE / "include", home / "include")
    (home / "bin").mkdir()
    shutil.copy2(HERE / "nvcc", home / "bin")
    (home / "lib64").mkdir()
    for library in ("cudart", "c10_cuda", "torch_cuda"):
        (home / "lib64" / f"lib{library}.a").write_text("!<arch>\n")
    subprocess.run(["c++", *_SHARED_LIBRARY, HERE / "driver.cpp", "-o", home / "driver.so"], check=True)
    return home


class EmulatedCompiler:
    """Stands in for NVRTC. A misaligned access traps, as on a GPU."""

    name = "emulated nvrtc"
    options = ("-std=c++17", "-fno-strict-aliasing", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error")

    def compile(self, source, headers):
        print("emulated nvrtc compiles", file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder:
            for name, text in (headers | {"main.cpp": source}).items():
                Path(folder, name).write_text(text)
            command = ["c++", *self.options, *_SHARED_LIBRARY, "-I.", "main.cpp"]
            subprocess.run([*command, "-include", HERE / "include/cuda_runtime.h"], cwd=folder, check=True)
            library = Path(folder, "a.out").read_bytes()
        return len(library).to_bytes(8, sys.byteorder) + library


class EmulatedDriver(CudaDriver):
    def torch_getters(self):
        return int, lambda index: 0


class EmulatedBackend(NativeBackend):
    """By default it has the general form alone, which is compiled once for the whole suite."""

    def __init__(self, home, has_jit=False):
        super().__init__()
        self.home, self.has_jit = str(home), has_jit

    def driver(self, device):
        library = ctypes.CDLL(f"{self.home}/driver.so")
        return EmulatedDriver(library, 0, library.aoti_torch_get_current_cuda_stream, has_pdl=True)

    def runtime_compiler(self, device):
        if os.environ.get("EMULATE_NO_NVRTC"):
            raise BuildError("there is no NVRTC")
        return EmulatedCompiler()

    def toolchain(self):
        return Toolchain("emulated kernels", find_nvcc(), ("-arch=host",), runtime="cudart")

    def _start(self, device):
        from torch.utils import cpp_extension

        variables = {"CUDA_HOME": self.home, "TORCH_EXTENSION_SKIP_NVCC_GEN_DEPENDENCIES": "1"}
        with (
            mock.patch.dict(os.environ, variables | ({} if self.has_jit else {"ROPE_DISPATCH_JIT": "0"})),
            mock.patch.object(cpp_extension, "CUDA_HOME", self.home),
        ):
            return super()._start(device)


def treat_cpu_as_accelerator(monkeypatch):
    monkeypatch.setattr(faults, "checked_on_host", lambda device: False)
    monkeypatch.setattr(running, "replays", ())
    monkeypatch.setattr(index_jobs, "_chosen", {})
    monkeypatch.setattr(replayer_of(registry.load_backend("torch")), "_plans", {})  # a tape defers its faults


def install(monkeypatch, backend):
    """Make CPU tensors behave as if they were on an NVIDIA GPU that `backend` serves."""
    treat_cpu_as_accelerator(monkeypatch)
    monkeypatch.setitem(registry._loaded, "cuda", backend)
    monkeypatch.setattr(_dispatch, "platform_of", lambda device: "NVIDIA")
