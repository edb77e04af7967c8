"""The real NVRTC compiles the kernels for each generation of NVIDIA's chips, with no GPU and no toolkit."""

import ctypes
import importlib.metadata
import itertools
import sys
from pathlib import Path

import pytest

from rope_dispatch.backends._native.forms import compiled, kernel_name
from rope_dispatch.backends._support.build import BuildError
from rope_dispatch.backends.cuda.toolchain import nvrtc

from .covering import widths_in_turn
from .sample_kinds import sample_plans

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def library():
    try:
        files = importlib.metadata.files("nvidia-cuda-nvrtc")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("no nvidia-cuda-nvrtc")
    return ctypes.CDLL(str(next(it for it in files if it.name.startswith("libnvrtc.so")).locate()))


@pytest.mark.parametrize(
    "chip",
    [
        pytest.param("75", marks=pytest.mark.ci),
        "90",
        *(pytest.param(it, marks=pytest.mark.full) for it in ("80", "89", "100", "120")),
    ],
)
def test_each_kind_compiles(library, chip, monkeypatch, tmp_path, request):
    monkeypatch.setenv("ROPE_DISPATCH_CACHE_DIR", str(tmp_path))
    for plan in itertools.chain(*widths_in_turn(sample_plans(), request)):
        image = compiled(nvrtc(library, chip), plan)
        assert image.startswith(b"\x7fELF")
        assert f".text.{kernel_name(plan)}".encode() in image


@pytest.mark.ci
@pytest.mark.parametrize("path", sorted(Path(sys.prefix).glob("older-nvrtc/**/libnvrtc.so.*")), ids=lambda it: it.name)
def test_each_kind_compiles_with_the_older_release_that_ci_installs(path, monkeypatch, tmp_path):
    monkeypatch.setenv("ROPE_DISPATCH_CACHE_DIR", str(tmp_path))
    ctypes.CDLL(str(next(path.parent.glob("libnvrtc-builtins.so.*"))))  # NVRTC looks for it by name alone
    for plans in sample_plans():
        assert all(compiled(nvrtc(ctypes.CDLL(str(path)), "90"), plan).startswith(b"\x7fELF") for plan in plans[:2])


def test_a_failure_gives_the_compilers_words(library):
    with pytest.raises(BuildError, match=r"NVRTC_ERROR_COMPILATION.*out of cheese"):
        nvrtc(library, "90").compile("#error out of cheese", {})
    with pytest.raises(BuildError, match=r"NVRTC_ERROR_INVALID_OPTION.*-arch"):
        nvrtc(library, "999").compile("", {})
