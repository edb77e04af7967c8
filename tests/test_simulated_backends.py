"""The conformance suite on backends whose simulation takes over a whole process."""

import re
import subprocess
import sys

import pytest

from .processes import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["triton", "ascend"])
def test_conformance(backend):
    if backend == "triton":
        pytest.importorskip("triton")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "tests/conformance",
        "--simulate",
        backend,
    ]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr
    assert re.search(r"\b\d{4,} passed", result.stdout)
    assert "skipped" not in result.stdout
