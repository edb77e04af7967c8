import subprocess
import sys

import pytest

from ..support.processes import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_mixed_and_padded_steps_fill_the_caches_as_plain_pytorch_does(device):
    command = [sys.executable, ROOT / "examples/serve_step.py", "--device", device]
    title, _, *steps, verdict = subprocess.check_output(command, text=True).splitlines()
    assert ("CUDA graph" in title) == (device == "cuda")
    assert any(all(int(count) > 0 for count in step.split()) for step in steps), "no step has all three kinds of token"
    assert verdict == "7 of 7 requests match plain PyTorch"
