"""The kernels of index jobs, compiled for GPUs that this machine need not have."""

import ctypes.util
import shutil

import pytest

from rope_dispatch.backends._abi.index_jobs import KINDS
from rope_dispatch.backends._gpu.forms import INDEX_KERNEL_NAMES, INDEX_SOURCE, compiled_source
from rope_dispatch.backends.cuda.toolchain import nvrtc
from rope_dispatch.backends.hip.toolchain import hiprtc

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _empty_caches(monkeypatch, tmp_path):
    monkeypatch.setenv("ROPE_DISPATCH_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("chip", ["75", "90"])
def test_nvrtc(nvrtc_library, chip):
    image = compiled_source(nvrtc(nvrtc_library, chip), INDEX_SOURCE)
    assert [name for name in INDEX_KERNEL_NAMES if f".text.{name}".encode() not in image] == []


@pytest.mark.ci
@pytest.mark.skipif(not shutil.which("hipcc"), reason="no hipcc")
def test_hiprtc():
    image = compiled_source(hiprtc(ctypes.CDLL(ctypes.util.find_library("amdhip64")), "gfx90a"), INDEX_SOURCE)
    assert [name for name in INDEX_KERNEL_NAMES if f"{name}.kd".encode() not in image] == []


@pytest.mark.parametrize("gpu", [("cuda", 90, 32), ("hip", "gfx942", 64)], ids=lambda gpu: str(gpu[1]))
@pytest.mark.parametrize("threads", [128, 1024])
def test_triton(gpu, threads):
    pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from rope_dispatch.backends.triton.index_launcher import compile_index_kernel

    for kind in KINDS:
        code = compile_index_kernel(kind, threads, GPUTarget(*gpu)).asm
        assert code["cubin" if gpu[0] == "cuda" else "hsaco"].startswith(b"\x7fELF")
        assert gpu[0] != "cuda" or code["ptx"].index("griddepcontrol.wait") < code["ptx"].index("ld.global")
