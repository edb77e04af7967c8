"""What the suites share: the options, the report, and timing only what has been checked."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from . import timing
from .contestants import FLOOR, OURS, Contestants
from .report import Report
from .verify import verify_serving
from .workloads import Layer, Model, Step

Contestant = TypeVar("Contestant")


@dataclass
class Bench:
    model: Model
    tokens: list[int]
    backend: str
    skipped: set[str]
    report: Report = field(default_factory=Report)

    @functools.cached_property
    def bandwidth(self) -> float:
        rate = timing.copy_bytes_per_microsecond()
        self.report.note(f"A 1 GiB copy moves {rate / 1e6:.2f} TB/s, read plus written.")
        return rate

    def graph_times(self, contestants: Contestants, step: Step, bytes_moved: int) -> dict[str, float]:
        """Each contestant's GPU µs for one layer of the step, and the floor."""
        contestants = self.verified(contestants, functools.partial(verify_serving, step=step))
        # Many layers, so that from a few hundred tokens up the data does not sit in L2.
        layers = [Layer(step) for _ in range(timing.layer_count(bytes_moved))]
        steps = {name: [make(layer).run for layer in layers] for name, make in contestants.items()}
        return timing.graph_microseconds(steps) | {FLOOR: bytes_moved / self.bandwidth}

    def verified(
        self, contestants: Mapping[str, Contestant], verify: Callable[[str, Contestant], None]
    ) -> dict[str, Contestant]:
        for name, make in contestants.items():
            try:
                if name not in self.skipped:
                    verify(name, make)
            except Exception as error:  # absent, or without a kernel for this model
                if name.startswith(OURS):
                    raise
                self.report.skip(name, error)
                self.skipped.add(name)
        return {name: make for name, make in contestants.items() if name not in self.skipped}
