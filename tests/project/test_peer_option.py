"""A run cannot go green without the libraries that `--peers` demands."""

import pytest

from ..support.processes import ROOT, run_pytest

pytestmark = pytest.mark.slow
_TESTS = """
import pytest

@pytest.mark.peer("vllm.ops", "built")
def test_with_a_function_that_is_there():
    assert __import__("vllm.ops").ops.built == 1

@pytest.mark.peer("vllm.ops", "left_out")
def test_with_a_function_that_is_missing():
    raise AssertionError

@pytest.mark.peer("sglang.no_such_module")
def test_with_a_module_that_is_missing():
    raise AssertionError
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/__init__.py").touch()
    (tmp_path / "vllm/ops.py").write_text("built = 1")
    (tmp_path / "test_some.py").write_text(_TESTS)
    settings = "-c", str(ROOT / "pyproject.toml"), "-p", "tests.conftest"
    return lambda *options: run_pytest(*settings, *options, str(tmp_path / "test_some.py"))


def test_a_missing_library_shows_as_a_skip(run):
    code, output = run("-rs")
    assert (code, "1 passed, 2 skipped" in output, "not installed: vllm.ops.left_out" in output) == (0, True, True)


def test_a_lane_counts_the_passes_of_a_demanded_library(run):
    code, output = run("--lane=cpu", "--peers=vllm")
    assert (code, "sglang: 0, vllm: 1" in output, "1 passed, 2 deselected" in output) == (0, True, True)


def test_a_demanded_library_without_a_pass_fails_the_run(run):
    code, output = run("--peers=vllm,sglang")
    assert (code, "--peers demands sglang, but" in output) == (1, True)


def test_an_unknown_library_is_refused(run):
    code, output = run("--peers=vlm")
    assert (code, "must be 'all', or some of" in output) == (pytest.ExitCode.USAGE_ERROR, True)
