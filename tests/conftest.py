import os
import shutil
import sys
import warnings

import pytest
import torch

import rope_dispatch as rd

from . import emulator
from .harness import Target

TARGETS = [
    "torch-cpu",
    "torch-deferred",  # the accelerator path of the torch backend, on CPU tensors
    "cuda-emulated",
    pytest.param("torch-gpu", marks=pytest.mark.gpu),
    pytest.param("cuda-gpu", marks=pytest.mark.gpu),
]


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, rather than skip, without an NVIDIA GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (torch.cuda.is_available() and torch.version.cuda):
        (pytest.fail if item.config.getoption("--require-gpu") else pytest.skip)("no NVIDIA GPU")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def emulated_toolkit(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("c++"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the CUDA emulator needs Linux and a C++ compiler")
    return emulator.make_toolkit(tmp_path_factory.mktemp("toolkit"))


@pytest.fixture(scope="session")
def emulated_backend(emulated_toolkit, tmp_path_factory):
    backend = emulator.EmulatedBackend(emulated_toolkit)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROPE_DISPATCH_CACHE_DIR", str(tmp_path_factory.mktemp("builds")))
        failure = backend.unavailable(torch.device("cpu"))
    assert failure is None, failure
    return backend


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    backend, place = request.param.split("-")
    if place == "emulated":
        emulator.install(monkeypatch, request.getfixturevalue("emulated_backend"))
    elif place == "deferred":
        emulator.treat_cpu_as_accelerator(monkeypatch)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "rope_dispatch met")  # unclaimed faults fail the test below
        yield Target(backend, "cuda" if place == "gpu" else "cpu", defers_faults=place != "cpu")
    rd.check_indices()
