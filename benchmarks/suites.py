"""The measurements, and the target that each is held to."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from . import contestants, timing, training
from .contestants import OTHER_JOB, OURS, Entry
from .report import Report
from .startup import first_call_seconds
from .training import Forward, TrainingJob
from .verify import verify_serving, verify_training
from .workloads import Layer, Model, Step

Contestant = TypeVar("Contestant")
FLOOR = "copy-bandwidth floor"


@dataclass
class Suites:
    model: Model
    tokens: list[int]
    backend: str
    skipped: set[str]
    report: Report = field(default_factory=Report)

    @functools.cached_property
    def bandwidth(self) -> float:
        rate = timing.copy_bytes_per_microsecond()
        print(f"\nA 1 GiB copy moves {rate / 1e6:.2f} TB/s, read plus written.")
        return rate

    def serving(self) -> None:
        for op in ("rotary_embedding", "append_kv"):
            columns = {}
            for tokens in self.tokens:
                step = Step(self.model, tokens)
                size = step.bytes_moved(stores=op == "append_kv")
                # Many layers, so that from a few hundred tokens up the data does not sit in L2.
                layers = [Layer(step) for _ in range(min(64, max(4, 2**30 // size)))]
                entries = self._serving_entries(op, step)
                steps = {name: [make(layer).run for layer in layers] for name, make in entries.items()}
                times = timing.graph_microseconds(steps)
                peers = [time for name, time in times.items() if name not in (OURS, OTHER_JOB)]
                if peers and (self.backend != "triton" or tokens >= 2048):
                    self.report.target(f"{op}, {tokens} tokens, over the fastest peer", times[OURS] / min(peers), 1.10)
                columns[str(tokens)] = times | {FLOOR: size / self.bandwidth}
            self.report.table(f"`{op}`, GPU µs by token count", columns)

    def training(self) -> None:
        title = "q and k, forward + backward"
        columns = self._training_columns(title, training.q_and_k(self.backend), limit=1.10, in_place=False)
        if "Liger" in (wall := columns["wall µs"]):
            self.report.target(f"{title}, wall time over Liger's", wall[OURS] / wall["Liger"], 1)

    def mla(self) -> None:
        for heads in ((80, 16), (128, 128)):
            for work, limit in (("forward", 1.15), ("forward in place", 1.25), ("forward + backward", 1.15)):
                job = training.mla(self.backend, *heads, inplace="in place" in work, backward="backward" in work)
                self._training_columns(
                    f"`mla_rope`, {heads[0]}/{heads[1]} heads, {work}", job, limit, "in place" in work
                )

    def _training_columns(
        self, title: str, job: TrainingJob, limit: float, in_place: bool
    ) -> dict[str, dict[str, float]]:
        def verify(name: str, contestant: Callable[[], Forward]) -> None:
            if not verify_training(name, contestant, job) and not in_place:
                if name == OURS:
                    raise SystemExit(f"{name} overwrote an input or an incoming gradient")
                print(f"\n{name} overwrites its inputs or its incoming gradients.")

        forwards = {name: make() for name, make in self._verified(job.contestants, verify).items()}
        steps = {name: functools.partial(job.step, it, job.inputs, job.gradients) for name, it in forwards.items()}
        kernels = {name: timing.kernel_microseconds(step) for name, step in steps.items()}
        columns = {
            "kernel µs": kernels | {FLOOR: job.bytes_moved / self.bandwidth},
            "wall µs": timing.eager_microseconds(steps, calls=10, waits=True),
            "peak MiB": {name: timing.peak_bytes(step) / 2**20 for name, step in steps.items()},
        }
        self.report.target(f"{title}, over the floor", kernels[OURS] / columns["kernel µs"][FLOOR], limit)
        self.report.table(title, columns)
        return columns

    def host(self) -> None:
        columns = {}
        layer = Layer(Step(self.model, 1))
        for op in ("rotary_embedding", "append_kv"):
            steps = {name: make(layer).run for name, make in self._serving_entries(op, layer.step).items()}
            columns[f"`{op}`"] = timing.eager_microseconds(steps, calls=200, waits=False)
            self.report.target(f"{op} in place, bytes allocated", timing.peak_bytes(steps[OURS]), 0)
        self.report.table("host µs per eager one-token call", columns)
        if self.backend != "triton" and (flashinfer := columns["`rotary_embedding`"].get("FlashInfer")):
            for op, times in columns.items():
                self.report.target(f"{op} host time, over FlashInfer's rotation", times[OURS] / flashinfer, 1)

    def startup(self) -> None:
        empty, filled = first_call_seconds(self.backend)
        self.report.target("first call with an empty build cache, seconds", empty, 30)
        self.report.target("first call of a later process, seconds", filled, 0.5)

    def _serving_entries(self, op: str, step: Step) -> dict[str, Callable[[Layer], Entry]]:
        stores = op == "append_kv"
        entries = (contestants.for_append_kv if stores else contestants.for_rotary_embedding)(self.backend)
        return self._verified(entries, functools.partial(verify_serving, step=step, stores=stores))

    def _verified(
        self,
        entries: Mapping[str, Contestant],
        verify: Callable[[str, Contestant], None],
    ) -> dict[str, Contestant]:
        for name, make in entries.items():
            try:
                if name not in self.skipped:
                    verify(name, make)
            except Exception as error:  # absent, or without a kernel for this model
                if name == OURS:
                    raise
                print(f"Skipping {name}: {type(error).__name__}: {error}")
                self.skipped.add(name)
        return {name: make for name, make in entries.items() if name not in self.skipped}
