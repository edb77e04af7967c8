"""The real NVRTC compiles the kernels for each generation of NVIDIA's chips, with no GPU and no toolkit."""

import ctypes
import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rope_dispatch.backends import cuda
from rope_dispatch.backends._abi.structs import SHARED_HEADERS
from rope_dispatch.backends._build.build import BuildError
from rope_dispatch.backends._gpu.forms import SOURCES, compiled, kernel_name
from rope_dispatch.backends.cuda.toolchain import nvcc_toolchain, nvrtc, nvrtc_for, target_for

from ..support.covering import only_in_full, widths_in_turn
from ..support.processes import run_python
from ..support.sample_kinds import sample_tilings

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("chip", only_in_full(["75", "80", "89", "90", "100", "120"], but=["75", "90"]))
@pytest.mark.ci
def test_each_kind_compiles(nvrtc_library, chip, monkeypatch, tmp_path, request):
    monkeypatch.setenv("ROPE_DISPATCH_CACHE_DIR", str(tmp_path))
    for tiling in itertools.chain(*widths_in_turn(sample_tilings(), request)):
        image = compiled(nvrtc(nvrtc_library, chip), tiling)
        assert image.startswith(b"\x7fELF")
        assert f".text.{kernel_name(tiling)}".encode() in image


@pytest.mark.ci
@pytest.mark.parametrize("path", sorted(Path(sys.prefix).glob("older-nvrtc/**/libnvrtc.so.*")), ids=lambda it: it.name)
def test_each_kind_compiles_with_the_older_release_that_ci_installs(path, monkeypatch, tmp_path):
    monkeypatch.setenv("ROPE_DISPATCH_CACHE_DIR", str(tmp_path))
    ctypes.CDLL(str(next(path.parent.glob("libnvrtc-builtins.so.*"))))  # NVRTC looks for it by name alone
    for tilings in sample_tilings():
        assert all(
            compiled(nvrtc(ctypes.CDLL(str(path)), "90"), tiling).startswith(b"\x7fELF") for tiling in tilings[:2]
        )


@pytest.mark.parametrize("place", ["torch's link", "pip", "torch's folder", "the loader's path"])
@pytest.mark.ci
def test_nvrtc_is_found_with_its_builtins(nvrtc_library, tmp_path, place):
    """Each place has links to the library. The older release that CI installs cannot find its builtins by itself."""
    library = next(Path(sys.prefix).glob("older-nvrtc/**/libnvrtc.so.*"), Path(nvrtc_library._name))
    folder = tmp_path / {"pip": "nvidia/cuda_nvrtc/lib", "the loader's path": "system"}.get(place, "torch/lib")
    folder.mkdir(parents=True)
    for file in library.parent.glob("libnvrtc*"):
        is_renamed = file == library and place == "torch's link"
        (folder / ("libcaffe2_nvrtc.so" if is_renamed else file.name)).symlink_to(file)
    program = f"""
        import sys
        from rope_dispatch.backends.cuda.toolchain import find_nvrtc, nvrtc
        torch.__file__, torch.version.cuda = "{tmp_path}/torch/__init__.py", "{library.suffix[1:]}.0"
        sys.path[:] = ["{tmp_path}"]
        print(find_nvrtc()._name, nvrtc(find_nvrtc(), 90).compile("__global__ void f() {{}}", {{}})[1:4].decode())
    """
    is_searched = place in ("torch's link", "the loader's path")
    found, image = run_python(program, {"LD_LIBRARY_PATH": folder if is_searched else None}).stdout.split()
    expected = {"torch's link": folder / "libcaffe2_nvrtc.so", "the loader's path": library.name}
    assert (found, image) == (str(expected.get(place, folder / library.name)), "ELF")


def test_the_nvrtc_of_another_cuda_is_not_taken(nvrtc_library, monkeypatch, tmp_path):
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "__init__.py"))
    monkeypatch.setattr(torch.version, "cuda", "99.0")
    with pytest.raises(BuildError, match=r"no libnvrtc\.so\.99 can be loaded"):
        cuda.find_nvrtc()


# What the NVRTC of torch's CUDA 12.8 builds knows.
KNOWN_TO_12_8 = 50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120


@pytest.mark.parametrize(
    ("chip", "code"),
    [(90, "sm_90"), (87, "sm_87"), (88, "sm_86"), (103, "sm_100"), (121, "sm_120"), (110, "compute_100"), (37, "None")],
)
def test_a_chip_gets_code_that_it_can_run(chip, code):
    assert str(target_for(chip, KNOWN_TO_12_8)) == code


def test_a_tegra_chip_gets_no_machine_code_of_another():
    assert str(target_for(87, [80, 86, 90])) == "compute_86"


@pytest.mark.parametrize(("capability", "mark"), [((9, 7), b"\x7fELF"), ((99, 0), b"\n.target sm_")], ids=str)
def test_a_chip_that_nvrtc_does_not_know_gets_a_kernel(nvrtc_library, capability, mark, monkeypatch, tmp_path):
    monkeypatch.setenv("ROPE_DISPATCH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cuda, "find_nvrtc", lambda: nvrtc_library)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    tiling = sample_tilings()[0][0]
    image = compiled(cuda.CudaBackend().runtime_compiler(torch.device("cuda:0")), tiling)
    assert mark in image
    assert kernel_name(tiling).encode() in image


def test_a_chip_that_nvrtc_has_dropped_is_told_what_to_install(nvrtc_library):
    with pytest.raises(BuildError, match="sm_35; install a torch built for an earlier CUDA"):
        nvrtc_for(nvrtc_library, 35)


def test_nvcc_builds_for_each_chip_that_it_can_serve(monkeypatch, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").write_text("#!/bin/sh\nprintf 'sm_75\\nsm_90\\nsm_100\\nsm_101\\n'\n")
    (tmp_path / "bin/nvcc").chmod(0o755)
    capabilities = [(6, 1), (9, 0), (10, 3), (12, 1)]
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
    assert [flag for flag in nvcc_toolchain().flags if flag.startswith("-gencode")] == [
        "-gencode=arch=compute_90,code=sm_90",
        "-gencode=arch=compute_100,code=sm_100",
        "-gencode=arch=compute_100,code=compute_100",
    ]
    del capabilities[1:]
    with pytest.raises(BuildError, match="set CUDA_HOME to an earlier toolkit"):
        nvcc_toolchain()


@pytest.mark.parametrize(("architecture", "is_annotated"), [(610, False), (700, True)])
def test_only_chips_from_sm_70_on_get_grid_constants(architecture, is_annotated):
    """NVRTC 13 knows no earlier chip, so the preprocessor stands in for one that does."""
    command = ["c++", "-xc++", "-E", "-dM", f"-D__CUDA_ARCH__={architecture}", f"-I{SHARED_HEADERS[0].parent}"]
    macros = subprocess.check_output([*command, SOURCES / "device/platform.h"], text=True)
    assert ("#define ROPE_GRID_CONSTANT __grid_constant__" in macros) == is_annotated


def test_a_failure_gives_the_compilers_words(nvrtc_library):
    with pytest.raises(BuildError, match=r"NVRTC_ERROR_COMPILATION.*out of cheese"):
        nvrtc(nvrtc_library, "90").compile("#error out of cheese", {})
    with pytest.raises(BuildError, match=r"NVRTC_ERROR_INVALID_OPTION.*-arch"):
        nvrtc(nvrtc_library, "999").compile("", {})
