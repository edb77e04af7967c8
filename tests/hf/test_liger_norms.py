"""Liger's own norms are fused, whether it swaps their class or binds its `forward` to each instance."""

import pytest

from ..support.processes import run_forked

pytestmark = [pytest.mark.slow, pytest.mark.peer("liger_kernel")]


def test_in_the_interpreter():
    pytest.importorskip("triton")
    run_forked("from tests.hf.liger_cases import main; main('cpu')", {"TRITON_INTERPRET": 1})


@pytest.mark.gpu
@pytest.mark.nvidia
def test_on_a_gpu():
    """Each model is patched on the CPU, where Liger's kernels cannot run."""
    run_forked("from tests.hf.liger_cases import main; main('cuda')", {"TRITON_INTERPRET": None})
