import contextlib
import gc
import os
import shutil
import sys

import pytest
import torch

import rope_dispatch as rd
from rope_dispatch._dispatch import registry
from rope_dispatch._ops import run as running
from rope_dispatch.backends.cuda import CudaBackend
from rope_dispatch.backends.cuda.toolchain import nvcc_toolchain

from .support import emulator, lanes, peers
from .support.harness import Target

pytest_addoption = lanes.add_options
pytest_sessionstart = lanes.start
pytest_collection_modifyitems = lanes.select
pytest_runtest_setup = lanes.skip_what_cannot_run
pytest_runtest_makereport = lanes.refuse_skips
pytest_sessionfinish = peers.report

# Each is a backend and a place, with the markers of the hardware that it needs.
TARGETS = {
    "cpu-cpu": (),
    "torch-cpu": (),
    "torch-deferred": (),  # the accelerator path of the torch backend, on CPU tensors
    "cuda-emulated": (),
    "cuda-python": (),  # emulated too, and launched from Python, as on a machine with no compiler
    "torch-gpu": ("gpu",),
    "triton-gpu": ("gpu",),
    "cuda-gpu": ("gpu", "nvidia"),
    "cuda-general": ("gpu", "nvidia"),  # the general form, which serves without a run-time compiler
    "cuda-portable": ("gpu", "nvidia"),  # the general form of the code path that HIP takes, built by nvcc
    "hip-gpu": ("gpu", "amd"),
    "torch-npu": ("npu",),
    "ascend-npu": ("npu",),
}
SIMULATED_TARGETS = {"triton": ["triton-interpreted"], "ascend": ["ascend-modelled", "torch-modelled"]}
_DEVICES = {"gpu": "cuda", "general": "cuda", "portable": "cuda", "npu": "npu", "modelled": "npu"}


def pytest_collection_finish():
    gc.freeze()  # each later collection of garbage would walk every module and test again


def pytest_generate_tests(metafunc):
    if "target" not in metafunc.fixturenames:
        return
    names = SIMULATED_TARGETS.get(metafunc.config.getoption("--simulate"), TARGETS)
    for part, marker in enumerate(("backends", "places")):
        if limit := metafunc.definition.get_closest_marker(marker):
            names = [name for name in names if name.split("-")[part] in limit.args]
    if limit := metafunc.definition.get_closest_marker("targets"):
        names = [name for name in names if name in limit.args]
    marked = [pytest.param(name, marks=[getattr(pytest.mark, it) for it in TARGETS.get(name, ())]) for name in names]
    metafunc.parametrize("target", marked, indirect=True)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """One for all of a run's workers."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if own.name.startswith("popen-") else own


@pytest.fixture(scope="session")
def emulated_toolkit(tmp_path_factory, shared_folder):
    if sys.platform != "linux" or not shutil.which(os.environ.get("CXX", "c++")):
        pytest.skip("the CUDA emulator needs Linux and a C++ compiler")
    with contextlib.suppress(OSError):  # another worker was first
        emulator.make_toolkit(tmp_path_factory.mktemp("toolkit")).rename(shared_folder / "toolkit")
    return shared_folder / "toolkit"


def started(backend, device, **variables):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, str(value))
        failure = backend.unavailable(torch.device(device))
    assert failure is None, failure
    return backend


@pytest.fixture(scope="session")
def emulated_backend(emulated_toolkit, shared_folder):
    return started(emulator.EmulatedBackend(emulated_toolkit), "cpu", ROPE_DISPATCH_CACHE_DIR=shared_folder / "builds")


@pytest.fixture(scope="session")
def python_backend(emulated_toolkit, emulated_backend, shared_folder):
    backend = emulator.EmulatedBackend(emulated_toolkit)
    backend.extension = None
    return started(backend, "cpu", ROPE_DISPATCH_CACHE_DIR=shared_folder / "builds")


@pytest.fixture(scope="session")
def copy_launcher(emulated_backend, shared_folder):
    """Puts the built launcher in another cache, which saves building it there."""
    name = emulated_backend.extension.__name__
    return lambda cache: shutil.copytree(shared_folder / "builds" / name, cache / name).parent


# These two have caches of their own. A launcher from the same file would share its replays with `cuda-gpu`'s.
@pytest.fixture(scope="session")
def general_backend(shared_folder):
    return started(CudaBackend(), "cuda", ROPE_DISPATCH_JIT=0, ROPE_DISPATCH_CACHE_DIR=shared_folder / "general")


@pytest.fixture(scope="session")
def portable_backend(shared_folder):
    backend, toolchain = CudaBackend(), nvcc_toolchain()
    backend.toolchain = lambda: toolchain._replace(flags=(*toolchain.flags, "-DROPE_PORTABLE"))
    return started(backend, "cuda", ROPE_DISPATCH_JIT=0, ROPE_DISPATCH_CACHE_DIR=shared_folder / "portable")


@pytest.fixture
def target(request, monkeypatch):
    backend, place = request.param.split("-")
    if place in ("emulated", "python"):
        emulator.install(monkeypatch, request.getfixturevalue(f"{place}_backend"))
    elif place in ("general", "portable"):
        monkeypatch.setitem(registry._loaded, "cuda", request.getfixturevalue(f"{place}_backend"))
        monkeypatch.setattr(running, "replays", ())
    elif place in ("deferred", "interpreted"):
        emulator.treat_cpu_as_accelerator(monkeypatch)
    yield Target(backend, _DEVICES.get(place, "cpu"), defers_faults=place != "cpu")
    rd.check_indices()  # an unclaimed fault fails the test
