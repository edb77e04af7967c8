"""Runs `torch_npu_cases.py` under the real torch_npu, once for each chip."""

import re

import pytest

from ..support.npu import cann
from ..support.processes import start_python

pytestmark = [pytest.mark.slow, pytest.mark.ci, pytest.mark.torch_npu]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    if not (cann.SITE / "torch_npu").is_dir():
        pytest.skip(f"no torch_npu in {cann.SITE}; ci/install puts it there")
    return cann.build(tmp_path_factory.mktemp("cann"))


@pytest.mark.parametrize(("chip", "has_nnal"), [("A2", True), ("A5", False), ("310P", False)])
def test_under_the_real_torch_npu(home, chip, has_nnal):
    arguments = ["-q", "-s", "-p", "no:cacheprovider", "--full", "tests/backends/torch_npu_cases.py"]
    environment = cann.environment(home, chip, has_nnal)
    process = start_python(f"sys.exit(pytest.main({arguments}))", environment, imports="import sys, pytest")
    output = "".join(process.communicate(timeout=600))
    assert process.returncode == 0, output[-8000:]
    print("", *re.findall(rf"^{chip}, .*", output, re.MULTILINE), sep="\n")
    assert re.search(r"^\d+ passed(, \d+ warnings?)? in ", output, re.MULTILINE), output[-8000:]
