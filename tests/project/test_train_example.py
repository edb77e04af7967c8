import subprocess
import sys

import pytest

from ..support.processes import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_loss_falls_as_in_plain_pytorch(device):
    command = [sys.executable, ROOT / "examples/train_mla.py", "--steps", "30", "--device", device]
    rows = [line.split() for line in subprocess.check_output(command, text=True).splitlines()[1:-1]]
    fused, plain = ([float(row[column]) for row in rows] for column in (1, 2))
    assert fused == pytest.approx(plain, abs=1e-3)
    assert fused[-1] < fused[0] / 2
