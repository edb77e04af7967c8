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

pytestmark = [pytest.mark.slow, pytest.mark.ci]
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


def test_load_inline_builds_once_for_the_visible_gpus_with_16_byte_accesses(built):
    home, cache, first = built
    # The real HIP runtime is asked to launch, and there is no AMD GPU.
    assert first.stdout.startswith("['torch'] its kernels were built, but cuda:0 cannot launch them: hipError")
    assert "rope_dispatch: compiling the HIP kernels for gfx90a " in first.stderr
    (library,) = cache.glob("*/*.so")
    assert set(re.findall(rb"amdgcn-amd-amdhsa-+(gfx\w+)", library.read_bytes())) == {b"gfx90a"}
    second = rehearse(home, cache)
    assert (second.stdout, "compiling" in second.stderr) == (first.stdout, False)
    (assembly,) = (home / "kept").glob("*gfx90a.s")
    check_assembly(assembly.read_text(), lanes=64)


def test_a_missing_hipcc_is_named(tmp_path):
    assert rehearse(tmp_path, tmp_path).stdout.startswith(f"['torch'] there is no hipcc at {tmp_path}/bin/hipcc")


@pytest.mark.parametrize("variables", [{"ROCM_PATH": "{}"}, pytest.param({}, marks=pytest.mark.full)])
def test_the_hipcc_is_the_one_that_torch_builds_with(tmp_path, variables):
    if not shutil.which("hipcc"):
        pytest.skip("no hipcc")
    program = """
        from tests.rocm_rehearsal import pretend_to_be_rocm
        pretend_to_be_rocm(None, "gfx90a")
        from torch.utils import cpp_extension
        from rope_dispatch.backends.hip.toolchain import hipcc_toolchain
        assert str(hipcc_toolchain().compiler) == cpp_extension._join_rocm_home("bin", "hipcc")
    """
    home = make_rocm_home(tmp_path)
    run_python(program, {"ROCM_HOME": None} | {name: value.format(home) for name, value in variables.items()})


def test_forcing_hip_on_another_build_of_torch_says_so():
    with pytest.raises(rd.BackendUnavailableError, match="hip: it needs an AMD GPU and a ROCm build of torch"):
        rd.rotary_embedding(torch.ones(1, 1, 2), None, rd.RopeTable.build(2, 2), layout="thd", backend="ROCm")


def device_libraries():
    """Debian's lack the part for later chips, so they are named one by one. Left out, they would become calls."""
    paths = [path for name in ("ocml", "ockl") for path in Path("/usr/lib").glob(f"*/amdgcn/bitcode/{name}.bc")]
    return [flag for path in paths for flag in ("-Xclang", "-mlink-builtin-bitcode", "-Xclang", str(path))]


@pytest.mark.full
@pytest.mark.parametrize(("gpu", "lanes"), [("gfx942", 64), ("gfx1100", 32)])
def test_the_same_on_chips_that_debians_hipcc_does_not_know(built, gpu, lanes):
    if not shutil.which("clang++-19"):
        pytest.skip("no clang++-19")
    compiler, folder = ["clang++-19", "-xhip", "-nogpulib", "--rocm-path=/usr", *device_libraries()], built[0] / "kept"
    flags = ["-O3", "-std=c++17", f"--offload-arch={gpu}", "--cuda-device-only", "-S", "-o", f"{gpu}.s", "hip.hip"]
    subprocess.run([*compiler, *flags], cwd=folder, env=os.environ | {"HIP_PLATFORM": "amd"}, check=True)
    check_assembly((folder / f"{gpu}.s").read_text(), lanes)


def check_assembly(assembly, lanes):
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
