"""What Linux can check of Windows: the width of integers, and which DLL each function is asked of."""

import ctypes
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

from rope_dispatch.backends import cpu, cuda, hip
from rope_dispatch.backends._abi import structs
from rope_dispatch.backends._build import compilers
from rope_dispatch.backends._gpu.driver import address_of
from rope_dispatch.backends._torch import devices

from ..support.processes import ROOT

PLATFORM = """
#pragma once
#include "job.h"
#define ROPE_DEVICE inline
unsigned __umulhi(unsigned, unsigned), __float_as_uint(float);
float __uint_as_float(unsigned), unpack_float16(unsigned short);
float fminf(float, float), fmaxf(float, float), fabsf(float), rintf(float);
float copysignf(float, float), fmaf(float, float, float);
"""


@pytest.mark.skipif(not shutil.which("clang++-19"), reason="no clang++-19")
@pytest.mark.parametrize(
    "system", ["x86_64-pc-windows-msvc", "x86_64-linux-gnu", "aarch64-linux-gnu", "arm64-apple-macos"]
)
def test_the_shared_headers_have_the_systems_integers_and_pythons_layout(tmp_path, system):
    (tmp_path / "platform.h").write_text(PLATFORM)
    lines = [f'#include "{path.name}"' for path in structs.SHARED_HEADERS]
    lines += ["static_assert(__is_same(rope::int64_t, __INT64_TYPE__) && __is_same(rope::uint64_t, __UINT64_TYPE__));"]
    for struct in (structs.Kind, type(structs.UnboundJob().job)):
        name = f"rope::{struct.__name__}"
        lines.append(f"static_assert(sizeof({name}) == {ctypes.sizeof(struct)});")
        for member, _ in struct._fields_:
            lines.append(f"static_assert(__builtin_offsetof({name}, {member}) == {getattr(struct, member).offset});")
    flags = f"--target={system}", "-std=c++17", "-fsyntax-only", "-Werror", f"-I{structs.SHARED_HEADERS[0].parent}"
    command = ["clang++-19", *flags, f"-I{tmp_path}", "-xc++", "-"]
    result = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_no_source_depends_on_the_width_of_long():
    uses = []
    for path in (ROOT / "backends").rglob("*"):
        if path.suffix in (".h", ".cuh", ".cu", ".cpp"):
            code = re.sub(r"//.*|long long", "", path.read_text())
            uses += re.findall(r"(?i:\b(?:0x[\da-f]+|\d+)u?lu?\b)|\blong\b", code)
        elif path.suffix == ".py":
            uses += re.findall(r"\bc_u?long\b", path.read_text())
    assert uses == []


# What each DLL exports itself. Unlike on Linux, its handle finds nothing else.
EXPORTS = {
    "torch_cuda.dll": "aoti_",
    "torch_hip.dll": "aoti_",
    "caffe2_nvrtc.dll": "load_nvrtc",
    "nvcuda.dll": "cu[A-Z]",
    "cudart64_12.dll": "cuda",
    "nvrtc64_120_0.dll": "nvrtc",
    "amdhip64_6.dll": "hip[A-Z]",
    "hiprtc0604.dll": "hiprtc",
}


class Dll:
    def __init__(self, path):
        self.name = Path(path).name
        if self.name not in EXPORTS:
            raise FileNotFoundError(path)

    def __getattr__(self, function):
        if not re.match(EXPORTS[self.name], function):
            raise AttributeError(function)
        return vars(self).setdefault(function, ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0))

    __getitem__ = __getattr__


@pytest.mark.parametrize(
    ("backend", "versions", "find_compiler", "dlls"),
    [
        (cuda.CudaBackend, ("12.8", None), cuda.find_nvrtc, ("nvcuda.dll", "nvrtc64_120_0.dll")),
        (hip.HipBackend, (None, "6.4.50101-9a6572ae7"), hip.find_hiprtc, ("amdhip64_6.dll", "hiprtc0604.dll")),
    ],
    ids=["cuda", "hip"],
)
def test_each_function_is_asked_of_its_own_dll(monkeypatch, backend, versions, find_compiler, dlls):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(ctypes, "CDLL", Dll)
        patch.setattr(torch.version, "cuda", versions[0])
        patch.setattr(torch.version, "hip", versions[1])
        patch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
        driver = backend().driver(torch.device("cuda:0"))
        assert (driver.library.name, find_compiler().name) == dlls
        assert driver.functions().current_stream == address_of(driver._current_stream)
        assert devices._capture_mode_exchange.__wrapped__() is not None


def test_the_compiler_is_msvcs(monkeypatch, tmp_path):
    (tmp_path / "cl").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(compilers, "sys", types.SimpleNamespace(platform="win32"))
    assert compilers.host_compiler() == str(tmp_path / "cl")


def test_the_cpu_kernels_are_neither_built_nor_offered(monkeypatch):
    monkeypatch.setattr(cpu.toolchain, "sys", types.SimpleNamespace(platform="win32"))
    assert cpu.build_kernels() == []
    assert "outside Windows" in cpu.CpuBackend().unavailable(torch.device("cpu"))
