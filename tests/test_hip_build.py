"""The `hip` backend, as far as it goes without an AMD GPU: hipify, compile, link, load, and read the assembly."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import rope_dispatch as rd

from .processes import run_python
from .rocm_rehearsal import make_rocm_home

pytestmark = pytest.mark.slow
KERNELS = 4 * (2 * 9 + 3) + 3 * 2  # by style, 9 for each 16-bit dtype and 3 for fp32; and 2 scalar ones by dtype


def rehearse(home, cache):
    program = f"""
        import sys
        from tests.rocm_rehearsal import pretend_to_be_rocm
        sys.modules["triton"] = None
        pretend_to_be_rocm({str(home)!r}, "gfx90a:sramecc+:xnack-", "gfx90a:sramecc+:xnack+")
        print(rd.available_backends("cuda:0"), rd._dispatch.auto_rejection("hip", torch.device("cuda:0")))
    """
    return run_python(program, {"ROPE_DISPATCH_CACHE_DIR": cache})


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    if not shutil.which("hipcc"):
        pytest.skip("no hipcc")
    home, cache = make_rocm_home(tmp_path_factory.mktemp("rocm")), tmp_path_factory.mktemp("cache")
    return home, cache, rehearse(home, cache)


def test_load_inline_builds_once_for_the_visible_gpus(built):
    home, cache, first = built
    assert first.stdout == "['hip', 'torch'] None\n"
    assert "rope_dispatch: compiling the HIP kernels for gfx90a " in first.stderr
    (library,) = cache.glob("*/*.so")
    assert set(re.findall(rb"amdgcn-amd-amdhsa-+(gfx\w+)", library.read_bytes())) == {b"gfx90a"}
    second = rehearse(home, cache)
    assert (second.stdout, "compiling" in second.stderr) == (first.stdout, False)


def test_a_missing_hipcc_is_named(tmp_path):
    assert rehearse(tmp_path, tmp_path).stdout.startswith(f"['torch'] there is no hipcc at {tmp_path}/bin/hipcc")


def test_forcing_hip_on_another_build_of_torch_says_so():
    with pytest.raises(rd.BackendUnavailableError, match="hip: it needs an AMD GPU and a ROCm build of torch"):
        rd.rotary_embedding(torch.ones(1, 1, 2), None, rd.RopeTable.build(2, 2), layout="thd", backend="ROCm")


def device_libraries():
    """Debian's lack the part for later chips, so they are named one by one. Left out, they would become calls."""
    paths = [path for name in ("ocml", "ockl") for path in Path("/usr/lib").glob(f"*/amdgcn/bitcode/{name}.bc")]
    return [flag for path in paths for flag in ("-Xclang", "-mlink-builtin-bitcode", "-Xclang", str(path))]


# Debian's hipcc knows no later chip than gfx90a.
@pytest.mark.parametrize(
    ("gpu", "lanes", "compiler"),
    [
        ("gfx90a", 64, ["hipcc"]),
        ("gfx942", 64, ["clang++-19", "-xhip", "-nogpulib", "--rocm-path=/usr", *device_libraries()]),
        ("gfx1100", 32, ["clang++-19", "-xhip", "-nogpulib", "--rocm-path=/usr", *device_libraries()]),
    ],
)
def test_the_hipified_kernels_keep_their_16_byte_accesses(built, gpu, lanes, compiler):
    if not shutil.which(compiler[0]):
        pytest.skip(f"no {compiler[0]}")
    flags = ["-O3", "-std=c++17", f"--offload-arch={gpu}", "--cuda-device-only", "-S", "-o", f"{gpu}.s", "hip.hip"]
    folder = built[0] / "kept"
    subprocess.run([*compiler, *flags], cwd=folder, env=os.environ | {"HIP_PLATFORM": "amd"}, check=True)
    assembly = (folder / f"{gpu}.s").read_text()

    kernels = re.findall(r"^_ZN4rope\w+_kernelI\w+?DtypeE(\d)ELi(\d)E\w+:(.*?)^\.Lfunc_end", assembly, re.M | re.S)
    assert len(kernels) == KERNELS
    for dtype, channels_per_chunk, body in kernels:
        if channels_per_chunk != "1":
            is_vector = int(channels_per_chunk) * (4 if dtype == "0" else 2) == 16
            width = "dwordx4|b128" if is_vector else "dwordx2|b64"
            for access in ("load", "store"):  # a thread moves two chunks
                assert len(re.findall(rf"(?:global|flat)_{access}_(?:{width})", body)) >= 2
    assert set(re.findall(r"\.wavefront_size:\s+(\d+)", assembly)) == {str(lanes)}
    assert set(re.findall(r"\.private_segment_fixed_size:\s+(\d+)", assembly)) == {"0"}, (
        "the kernel uses scratch memory"
    )
