"""The conformance suite on backends whose simulation takes over a whole process."""

import re

import pytest

from .processes import run_pytest


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["triton", "ascend"])
def test_conformance(backend):
    if backend == "triton":
        pytest.importorskip("triton")
    code, output = run_pytest("tests/conformance", "--simulate", backend, "-n", "2", "--dist", "worksteal")
    assert code == 0, output[-8000:]
    assert re.search(r"\b\d{4,} passed", output)
    assert "skipped" not in output
