"""The `hip` backend, as far as it goes without an AMD GPU: compile both forms, load, and read the assembly."""

import ctypes
import ctypes.util
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import rope_dispatch as rd
from rope_dispatch.backends._abi.describe import ELEMENT_BYTES
from rope_dispatch.backends._abi.structs import SHARED_HEADERS, Kind
from rope_dispatch.backends._gpu.forms import SOURCES, compiled, kernel_name, specialized_source
from rope_dispatch.backends._gpu.tiling import moves_whole_vectors
from rope_dispatch.backends.hip.driver import HipDriver
from rope_dispatch.backends.hip.toolchain import hiprtc

from ..support.covering import widths_in_turn
from ..support.processes import run_forked
from ..support.rocm_rehearsal import make_rocm_home
from ..support.sample_kinds import sample_tilings

pytestmark = [pytest.mark.slow, pytest.mark.ci]
needs_hipcc = pytest.mark.skipif(not shutil.which("hipcc"), reason="no hipcc")
LATER_CHIPS = [("gfx942", 64), ("gfx1100", 32)]


def rehearse(home, cache):
    program = f"""
        import sys
        from tests.support.rocm_rehearsal import pretend_to_be_rocm
        sys.modules["triton"] = None
        pretend_to_be_rocm({str(home)!r}, "gfx90a:sramecc+:xnack-", "gfx90a:sramecc+:xnack+")
        print(rd.available_backends("cuda:0"), rd._dispatch.auto_rejection("hip", torch.device("cuda:0")))
    """
    return run_forked(program, {"ROPE_DISPATCH_CACHE_DIR": cache})


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    home, cache = make_rocm_home(tmp_path_factory.mktemp("rocm")), tmp_path_factory.mktemp("cache")
    return home, cache, rehearse(home, cache)


@pytest.fixture
def runtime():
    return ctypes.CDLL(ctypes.util.find_library("amdhip64"))


@needs_hipcc
def test_both_forms_are_built_once_for_the_visible_gpus(built):
    home, cache, first = built
    # The real HIP runtime is asked to load or launch each form, and there is no AMD GPU.
    refusal = "its kernels were built, but cuda:0 cannot launch them: hipError"
    assert re.match(rf"\['torch'\] with the run-time compiler: {refusal}.* Without it: {refusal}", first.stdout)
    assert "rope_dispatch: compiling the general HIP kernels for gfx90a, " in first.stderr
    (specialized,) = cache.glob("kernels/*")
    for images in ([specialized], cache.glob("*/*.so")):
        targets = re.findall(rb"amdgcn-amd-amdhsa-+(gfx\w+)", b"".join(it.read_bytes() for it in images))
        assert set(targets) == {b"gfx90a"}
    second = rehearse(home, cache)
    assert (second.stdout, "compiling" in second.stderr) == (first.stdout, False)
    (assembly,) = (home / "kept").glob("*gfx90a.s")
    check_general_form(assembly.read_text(), lanes=64)


@needs_hipcc
def test_hiprtc_compiles_each_kind(runtime, monkeypatch, tmp_path):
    monkeypatch.setenv("ROPE_DISPATCH_CACHE_DIR", str(tmp_path))
    for tiling, *_ in sample_tilings():  # `test_each_kind_on_later_chips` also compiles the narrower chunks
        assert f"{kernel_name(tiling)}.kd".encode() in compiled(hiprtc(runtime, "gfx90a"), tiling)


@needs_hipcc
def test_the_runtime_has_every_function_that_the_driver_names(runtime):
    assert [name for name in HipDriver.names.values() if not hasattr(runtime, name)] == []


@needs_hipcc
def test_a_missing_hipcc_is_named(built, tmp_path):
    home, cache, _ = built
    shutil.copy(home / "stand_in.so", tmp_path)
    assert f"Without it: there is no hipcc at {tmp_path}/bin/hipcc" in rehearse(tmp_path, cache).stdout


@needs_hipcc
@pytest.mark.parametrize("variables", [{"ROCM_PATH": "{}"}, pytest.param({}, marks=pytest.mark.full)])
def test_the_hipcc_is_the_one_that_torch_builds_with(tmp_path, variables):
    program = """
        from tests.support.rocm_rehearsal import pretend_to_be_rocm
        pretend_to_be_rocm(None, "gfx90a")
        from torch.utils import cpp_extension
        from rope_dispatch.backends.hip.toolchain import hipcc_toolchain
        assert str(hipcc_toolchain().compiler) == cpp_extension._join_rocm_home("bin", "hipcc")
    """
    home = make_rocm_home(tmp_path)
    run_forked(program, {"ROCM_HOME": None} | {name: value.format(home) for name, value in variables.items()})


def test_forcing_hip_on_another_build_of_torch_says_so():
    with pytest.raises(rd.BackendUnavailableError, match="hip: it needs an AMD GPU and a ROCm build of torch"):
        rd.rotary_embedding(torch.ones(1, 1, 2), None, rd.RopeTable.build(2, 2), layout="thd", backend="ROCm")


def device_libraries():
    """Debian's lack the part for later chips, so they are named one by one. Left out, they would become calls."""
    paths = [path for name in ("ocml", "ockl") for path in Path("/usr/lib").glob(f"*/amdgcn/bitcode/{name}.bc")]
    return [flag for path in paths for flag in ("-Xclang", "-mlink-builtin-bitcode", "-Xclang", str(path))]


def assembly_by_clang(source, gpu):
    """Debian's hipcc and hipRTC are older than these chips."""
    if not shutil.which("clang++-19"):
        pytest.skip("no clang++-19")
    compiler = ["clang++-19", "-xhip", "-nogpulib", "--rocm-path=/usr", *device_libraries()]
    flags = ["-O3", "-std=c++17", f"--offload-arch={gpu}", "--cuda-device-only", "-S", "-o", "-", source]
    environment = os.environ | {"HIP_PLATFORM": "amd"}
    includes = [f"-I{folder}" for folder in (SOURCES / "device", SHARED_HEADERS[0].parent)]
    return subprocess.check_output([*compiler, *includes, *flags], env=environment, text=True)


@needs_hipcc
@pytest.mark.parametrize(
    ("gpu", "lanes"), [LATER_CHIPS[0], *(pytest.param(*it, marks=pytest.mark.full) for it in LATER_CHIPS[1:])]
)
def test_each_kind_on_later_chips(tmp_path, gpu, lanes, request):
    source = tmp_path / "kind.hip"
    for tilings in widths_in_turn(sample_tilings(), request):
        source.write_text("#include <hip/hip_runtime.h>\n" + "".join(map(specialized_source, tilings)))
        bodies = checked_kernels(assembly_by_clang(source, gpu), lanes)
        assert set(bodies) == set(map(kernel_name, tilings))
        assert moves_whole_vectors(tilings[0])
        if not tilings[0].reads_cache:  # those move codes both ways
            assert moves_whole_chunks(bodies[kernel_name(tilings[0])], stored_bytes_of_a_chunk(tilings[0]))


@needs_hipcc
@pytest.mark.full
@pytest.mark.parametrize(("gpu", "lanes"), LATER_CHIPS)
def test_the_general_form_on_later_chips(built, gpu, lanes):
    check_general_form(assembly_by_clang(built[0] / "kept/hip.hip", gpu), lanes)


def check_general_form(assembly, lanes):
    # With every branch kept, some locals may lie in scratch memory. A copy of either parameter would take more.
    bodies = checked_kernels(assembly, lanes, most_scratch_bytes=ctypes.sizeof(Kind) - 1)
    assert len(bodies) == 3 * 4 + 2 * 2 + 3  # three kernels for four chunks, two of them plain for two, and index jobs
    assert [moves_whole_chunks(body) for name, body in bodies.items() if "ILi8E" in name] == [True] * 5


def stored_bytes_of_a_chunk(tiling):
    """In the widest sink. That is 8 where a job writes only one-byte codes."""
    sinks = [sink for own in tiling.segments[: tiling.segment_count] for sink in (own.output, own.cache) if sink.units]
    return min(16, tiling.chunk * max(ELEMENT_BYTES[sink.dtype] for sink in sinks))


def moves_whole_chunks(body, stored_bytes=16):
    """A thread moves two chunks, each in one access."""
    accesses = [rf"{it}_(?:dwordx{size // 4}|b{size * 8})" for it, size in (("load", 16), ("store", stored_bytes))]
    return all(len(re.findall(f"(?:global|flat)_{access}", body)) >= 2 for access in accesses)


def checked_kernels(assembly, lanes, most_scratch_bytes=0):
    """Each kernel's body by its name."""
    assert set(re.findall(r"\.wavefront_size:\s+(\d+)", assembly)) == {str(lanes)}
    assert max(map(int, re.findall(r"\.private_segment_fixed_size:\s+(\d+)", assembly))) <= most_scratch_bytes
    return dict(re.findall(r"^(\w+_kernel\w*):(.*?)^\.Lfunc_end", assembly, re.M | re.S))
