"""The conformance suite on backends whose simulation takes over a whole process."""

import re

import pytest

from .processes import ROOT, run_pytest

FILES = sorted(path.name for path in ROOT.glob("tests/conformance/test_*.py"))
CORE = ["test_generated.py", "test_known_faults.py", "test_missing_memory.py"]
REST = [name for name in FILES if name not in CORE]
# In parts, so that workers can share them.
PARTS = {"core": CORE, "rest 1": REST[::2], "rest 2": REST[1::2]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "part"),
    [
        pytest.param(backend, part, marks=[*marks, *([] if part == "core" else [pytest.mark.ci])])
        for part in PARTS
        for backend, marks in (("triton", []), ("ascend", [pytest.mark.npu_model]))
    ],
)
def test_conformance(backend, part, request):
    if backend == "triton":
        pytest.importorskip("triton")
    options = ["--full"] if request.config.getoption("--full") else ["--cases", "42"]
    code, output = run_pytest(*(f"tests/conformance/{name}" for name in PARTS[part]), "--simulate", backend, *options)
    assert code == 0, output[-8000:]
    assert re.search(r"\b\d{2,} passed", output)
    assert "skipped" not in output
