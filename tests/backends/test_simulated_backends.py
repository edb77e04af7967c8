"""The conformance suite on backends whose simulation takes over a whole process."""

import re

import pytest

from ..support.processes import ROOT, run_pytest

FILES = sorted(path.name for path in ROOT.glob("tests/conformance/test_*.py"))
CORE = ["test_generated.py", "test_known_faults.py", "test_missing_memory.py"]
SPECIAL = ["test_apply_cos_sin.py", "test_bad_indices.py", "test_fp8.py", "test_gradients.py"]  # what CORE hardly draws
PARTS = {"core": CORE, "special": SPECIAL, "rest": [name for name in FILES if name not in CORE + SPECIAL]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "part"),
    [
        ("triton", "core"),
        pytest.param("triton", "special", marks=pytest.mark.ci),
        pytest.param("triton", "rest", marks=pytest.mark.full),
        pytest.param("ascend", "core", marks=pytest.mark.npu_model),
        *(pytest.param("ascend", it, marks=[pytest.mark.npu_model, pytest.mark.ci]) for it in ("special", "rest")),
    ],
)
def test_conformance(backend, part, request):
    if backend == "triton":
        pytest.importorskip("triton")
    options = ["--full"] if request.config.getoption("--full") else ["--cases", "28"]
    if part == "rest" and "--full" not in options:  # `torch-deferred` runs these, and the other parts keep both
        options += ["-k", "not torch-modelled"]
    code, output = run_pytest(*(f"tests/conformance/{name}" for name in PARTS[part]), "--simulate", backend, *options)
    assert code == 0, output[-8000:]
    assert re.search(r"\b\d{2,} passed", output)
    assert "skipped" not in output
