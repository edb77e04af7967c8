"""Kernel time, wall time and memory of the differentiable ops."""

import functools
from collections.abc import Callable

from .. import timing, training_jobs
from ..bench import Bench
from ..contestants import FLOOR, OURS
from ..training_jobs import Forward, TrainingJob
from ..verify import verify_training


def training(bench: Bench) -> None:
    title = "q and k, forward + backward"
    columns = _measure(bench, title, training_jobs.q_and_k(bench.backend), limit=1.10)
    if "Liger" in (wall := columns["wall µs"]):
        bench.report.target(f"{title}, wall time over Liger's", wall[OURS] / wall["Liger"], 1)
    _measure(bench, "q and k with norms, forward + backward", training_jobs.normed(bench.backend), limit=None)


def mla(bench: Bench) -> None:
    for heads in ((80, 16), (128, 128)):
        for work, inplace, backward in (("", False, False), (" in place", True, False), (" + backward", False, True)):
            job = training_jobs.mla(bench.backend, *heads, inplace, backward)
            title = f"`mla_rope`, {heads[0]}/{heads[1]} heads, forward{work}"
            _measure(bench, title, job, 1.25 if inplace else 1.15, inplace)


def _measure(
    bench: Bench, title: str, job: TrainingJob, limit: float | None, in_place: bool = False
) -> dict[str, dict[str, float]]:
    def verify(name: str, contestant: Callable[[], Forward]) -> None:
        if not verify_training(name, contestant, job) and not in_place:
            if name == OURS:
                raise SystemExit(f"{name} overwrote an input or an incoming gradient")
            bench.report.note(f"{name} overwrites its inputs or its incoming gradients.")

    forwards = {name: make() for name, make in bench.verified(job.contestants, verify).items()}
    steps = {
        name: functools.partial(job.step, forward, job.inputs, job.gradients) for name, forward in forwards.items()
    }
    kernels = {name: timing.kernel_microseconds(step) for name, step in steps.items()}
    columns = {
        "kernel µs": kernels | {FLOOR: job.bytes_moved / bench.bandwidth},
        "wall µs": timing.eager_microseconds(steps, calls=10, waits=True),
        "peak MiB": {name: timing.peak_bytes(step) / 2**20 for name, step in steps.items()},
    }
    if limit is not None:
        bench.report.target(f"{title}, over the floor", kernels[OURS] / columns["kernel µs"][FLOOR], limit)
    bench.report.table(title, columns)
    return columns
