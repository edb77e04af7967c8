"""A lane of the CI matrix cannot go green without its device, its backends, or by skipping."""

import pytest

from ..support.covering import only_in_full
from ..support.processes import run_pytest, start_python

pytestmark = [pytest.mark.slow, pytest.mark.ci]
_ON_ANOTHER_PROCESSOR = "import platform, rope_dispatch as rd; rd.warmup('cpu'); platform.machine = lambda: 'riscv64'"


@pytest.mark.parametrize("lane", only_in_full(["cuda", "rocm", "ascend"], but=["cuda"]))
def test_a_lane_fails_without_its_device(lane, monkeypatch):
    for variable in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "TORCH_DEVICE_BACKEND_AUTOLOAD"):
        monkeypatch.setenv(variable, "0" if "AUTOLOAD" in variable else "")
    # Not forked, since torch looks for an NPU as it is imported.
    process = start_python(
        f"sys.exit(pytest.main(['--lane={lane}', 'tests/api/test_slots.py']))", imports="import sys, pytest"
    )
    output, code = "".join(process.communicate()), process.returncode
    assert (code, f"the {lane} lane has no device" in output) == (1, True)


@pytest.mark.npu_model
def test_a_lane_fails_without_its_backend():
    code, output = run_pytest("--lane", "ascend", prelude="from tests.support import npu; npu.install(soc_version=999)")
    assert (code, "needs ['ascend', 'torch'], and has ['torch']" in output) == (1, True)


@pytest.mark.npu_model
def test_a_lane_runs_its_own_targets():
    test = "tests/conformance/test_mla_rope.py::test_zero_tokens"
    code, output = run_pytest("--lane", "ascend", "-rp", test, prelude="from tests.support import npu; npu.install()")
    assert (code, "[ascend-npu]" in output, "2 passed" in output) == (0, True, True)


def test_a_lane_fails_without_a_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("ROPE_DISPATCH_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    code, output = run_pytest("--lane", "cpu", "tests/api/test_slots.py")
    assert (code, "needs ['cpu', 'torch'], and has ['torch']" in output) == (1, True)


def test_a_lane_fails_on_a_skip():
    test, prelude = (
        "tests/backends/test_cpu_backend.py::test_each_instruction_set_has_a_build_of_its_own",
        _ON_ANOTHER_PROCESSOR,
    )
    assert run_pytest(test, prelude=prelude)[0] == 0
    code, output = run_pytest("--lane", "cpu", test, prelude=prelude)
    assert (code, "a lane may not skip" in output) == (1, True)
