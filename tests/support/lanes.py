"""Which tests run where. A plain run skips what the machine lacks; a lane of the CI matrix may not."""

import os
from typing import NamedTuple

import pytest
import torch

import rope_dispatch as rd
from rope_dispatch._dispatch import registry

from . import covering, npu, peers, triton_interpreter
from .npu import cann


class Lane(NamedTuple):
    markers: set[str]
    device: str
    backends: list[str]
    has_compiler: bool = True


LANES = {
    "cpu": Lane(set(), "cpu", ["cpu", "torch"]),
    "cuda": Lane({"gpu", "nvidia", "two_gpus"}, "cuda", ["cuda", "triton", "torch"]),
    "cuda-bare": Lane({"gpu", "nvidia", "two_gpus"}, "cuda", ["cuda", "torch"], has_compiler=False),
    "rocm": Lane({"gpu", "amd", "two_gpus"}, "cuda", ["hip", "triton", "torch"]),
    "ascend": Lane({"npu"}, "npu", ["ascend", "torch"]),
}
_PRESENT = {
    "gpu": torch.cuda.is_available,
    "nvidia": lambda: torch.cuda.is_available() and torch.version.cuda is not None,
    "amd": lambda: torch.cuda.is_available() and torch.version.hip is not None,
    "npu": lambda: hasattr(torch, "npu") and torch.npu.is_available(),
    "two_gpus": lambda: torch.cuda.device_count() >= 2,
}


def add_options(parser):
    parser.addoption("--lane", choices=LANES, help="run one kind of device's tests, and fail rather than skip any")
    parser.addoption("--full", action="store_true", help="run every combination, where a plain run takes a cover")
    parser.addoption("--cases", type=int, help="how many generated calls each target gets (112, or 280 with --full)")
    parser.addoption("--simulate", choices=("triton", "ascend"), help="test a backend on the CPU, and no other")
    parser.addoption("--peers", type=peers.parse, default=(), help="fail unless tests pass against these libraries")


def start(session):
    if hasattr(session.config, "workerinput"):  # the workers fill the cores, and OpenMP's threads would spin on them
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)
    simulated, name = session.config.getoption("--simulate"), session.config.getoption("--lane")
    if simulated == "triton":
        triton_interpreter.install(is_stock=session.config.getoption("--full"))
    elif simulated == "ascend":
        npu.install()
    if name is None:
        return
    lane = LANES[name]
    if missing := [marker for marker in sorted(lane.markers - {"two_gpus"}) if not _PRESENT[marker]()]:
        pytest.exit(f"the {name} lane has no device: {', '.join(missing)} missing", returncode=1)
    if (found := rd.available_backends(lane.device)) != lane.backends:
        pytest.exit(f"the {name} lane needs {lane.backends}, and has {found}; see `python -m rope_dispatch info`", 1)
    if (registry.load_backend(lane.backends[0]).__dict__.get("extension", True) is not None) != lane.has_compiler:
        pytest.exit(f"the {name} lane has the wrong launcher; see `python -m rope_dispatch info`", 1)


def _hardware(item):
    return {marker.name for marker in item.iter_markers()} & _PRESENT.keys()


def _runs_without_compiler(item):
    """The tests of the `cuda` backend itself, but for those of its general form, its compiled launcher and Inductor."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    is_native = parameters.get("target") == "cuda-gpu" or (
        parameters.get("backend") == "cuda" and parameters.get("jit", 1)
    )
    is_eager = item.path.parent.name in ("api", "conformance", "gpu") and not item.get_closest_marker(
        "compiled_launcher"
    )
    return is_native and is_eager


def select(config, items):
    def belongs(item):
        needs = _hardware(item)
        if item.get_closest_marker("npu_model") and not npu.device.IS_POSSIBLE:
            return False
        if item.get_closest_marker("torch_npu") and not torch.__version__.startswith(f"{cann.RELEASE}."):
            return False
        if item.get_closest_marker("ci") and not (config.getoption("--lane") or config.getoption("--full")):
            return False
        if config.getoption("--simulate"):
            return "target" in item.fixturenames and not item.get_closest_marker("skip")
        if (name := config.getoption("--lane")) is None:
            return True
        if "two_gpus" in needs and not _PRESENT["two_gpus"]():
            return False
        if not LANES[name].has_compiler and not _runs_without_compiler(item):
            return False
        return needs <= LANES[name].markers and bool(needs) == (name != "cpu") and not peers.missing(item)

    kept = list(filter(belongs, items))
    is_named = any("[" in argument for argument in config.args)
    if not config.getoption("--full") and not is_named:
        kept = covering.thinned(kept)
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept


def skip_what_cannot_run(item):
    peers.label(item)
    for marker in sorted(_hardware(item)):
        if not _PRESENT[marker]():
            pytest.skip(f"no device: {marker}")
    if name := peers.missing(item):
        pytest.skip(f"not installed: {name}")


@pytest.hookimpl(wrapper=True)
def refuse_skips(item):
    report = yield
    if report.skipped and item.config.getoption("--lane"):
        report.outcome, report.longrepr = "failed", f"a lane may not skip: {report.longrepr}"
    return report
