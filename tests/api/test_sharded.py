"""DTensors, on two gloo processes over loopback."""

import sys

import pytest

from ..support.processes import finish, start_python
from .sharded_cases import CASES


@pytest.mark.slow
@pytest.mark.ci
def test_two_ranks(tmp_path, request):
    env = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": 1}
    env["TEST_FULL"] = int(request.config.getoption("--full"))
    program, imports = "main({}, {!r})", "from tests.api.sharded_cases import main"
    # PyTorch keys a compiled graph by global shapes, so with uneven shards one rank could load the other's.
    envs = [env | {"TORCHINDUCTOR_CACHE_DIR": tmp_path / f"rank{rank}"} for rank in range(2)]
    ranks = [start_python(program.format(rank, str(tmp_path / "store")), envs[rank], imports) for rank in range(2)]
    for result in map(finish, ranks):
        passed = [line for line in result.stdout.splitlines() if line.startswith("passed")]
        assert passed == [f"passed {name}" for name in CASES], result.stderr
