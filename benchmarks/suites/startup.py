"""The time of a process's first call, with an empty build cache and with a filled one."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from ..bench import Bench

_PROGRAM = """
import time, torch, rope_dispatch as rd
q = torch.randn(1, 32, 128, dtype=torch.bfloat16, device="cuda")
table = rd.RopeTable.build(128, 16, device="cuda")
torch.cuda.synchronize()
start = time.perf_counter()
rd.rotary_embedding(q, None, table, layout="thd", backend={backend!r})
torch.cuda.synchronize()
print(time.perf_counter() - start)
"""


def startup(bench: Bench) -> None:
    command = [sys.executable, "-c", _PROGRAM.format(backend=bench.backend)]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | dict.fromkeys(["ROPE_DISPATCH_CACHE_DIR", "TRITON_CACHE_DIR"], cache)
        empty, filled = (
            float(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2])) for _ in range(2)
        )
    bench.report.target("first call with an empty build cache, seconds", empty, 30)
    bench.report.target("first call of a later process, seconds", filled, 0.5)
