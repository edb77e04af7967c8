"""The time of a process's first call, with an empty build cache and with a filled one, and of a new kind of job."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from ..bench import Bench

# The second call is the largest kind that a serving step has.
PROGRAM = """
import time, torch, rope_dispatch as rd

def timed(op, *arguments, **options):
    torch.cuda.synchronize()
    start = time.perf_counter()
    op(*arguments, **options, backend={backend!r})
    torch.cuda.synchronize()
    print(time.perf_counter() - start)

q, k, v = torch.randn(1, 48, 128, dtype=torch.bfloat16, device="cuda").split([32, 8, 8], dim=1)
table, indices = rd.RopeTable.build(128, 16, device="cuda"), torch.zeros(1, dtype=torch.int64, device="cuda")
k_cache, v_cache = torch.zeros(2, 4, 16, 8, 128, device="cuda").to(torch.float8_e4m3fn)
scale, norm = torch.ones(1, device="cuda"), rd.HeadNorm(q[0, 0].clone())
cache = rd.KVCache(k_cache, v_cache, k_scale=scale, v_scale=scale)
timed(rd.rotary_embedding, q, k, table, indices, inplace=True)
timed(rd.append_kv, k, v, cache, indices, table, indices, q=q, q_norm=norm, k_norm=norm, inplace=True)
"""


def python_output(*arguments: str, cache: Path, **variables: str) -> str:
    """What a new process prints, with all its build caches in one folder."""
    # NVRTC has a cache of its own, at the last of these.
    variables |= dict.fromkeys(["ROPE_DISPATCH_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"], str(cache))
    root = Path(__file__).parents[2]
    return subprocess.check_output([sys.executable, *arguments], env=os.environ | variables, cwd=root, text=True)


def first_calls(program: str) -> list[list[float]]:
    """The seconds that the program prints with an empty build cache, and then with the cache that it filled."""
    with tempfile.TemporaryDirectory() as cache:
        outputs = [python_output("-c", program, cache=Path(cache)) for _ in range(2)]
    return [list(map(float, output.split())) for output in outputs]


def startup(bench: Bench) -> None:
    (empty, new_kind), (filled, _) = first_calls(PROGRAM.format(backend=bench.backend))
    bench.report.target("first call with an empty build cache, seconds", empty, 10)
    bench.report.target("first call of a new kind of job, seconds", new_kind, 0.5)
    bench.report.target("first call of a later process, seconds", filled, 0.1)
