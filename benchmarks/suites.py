"""The measurements, and the target that each is held to."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from . import contestants, timing
from .contestants import OTHER_JOB, OURS, Entry
from .report import Report
from .startup import first_call_seconds
from .verify import verify_mla, verify_serving
from .workloads import Layer, MlaLayer, Model, Step

AnyLayer = TypeVar("AnyLayer")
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
                if peers := [time for name, time in times.items() if name not in (OURS, OTHER_JOB)]:
                    self.report.target(f"{op}, {tokens} tokens, over the fastest peer", times[OURS] / min(peers), 1.10)
                columns[str(tokens)] = times | {FLOOR: size / self.bandwidth}
            self.report.table(f"`{op}`, GPU µs by token count", columns)

    def mla(self) -> None:
        columns = {}
        for q_heads, kv_heads, inplace in ((80, 16, False), (80, 16, True), (128, 128, False)):
            layers = [MlaLayer(q_heads, kv_heads) for _ in range(4)]
            verify = functools.partial(verify_mla, layer=layers[0])
            entries = self._verified(contestants.for_mla_rope(self.backend, inplace), verify)
            times = timing.graph_microseconds({name: [make(it).run for it in layers] for name, make in entries.items()})
            label = f"{q_heads}/{kv_heads} heads" + (", in place" if inplace else "")
            columns[label] = times | {FLOOR: layers[0].bytes_moved(inplace) / self.bandwidth}
            self.report.target(f"mla_rope, {label}, over the floor", times[OURS] / columns[label][FLOOR], 1.25)
        self.report.table("`mla_rope`, GPU µs", columns)

    def host(self) -> None:
        columns = {}
        layer = Layer(Step(self.model, 1))
        for op in ("rotary_embedding", "append_kv"):
            steps = {name: make(layer).run for name, make in self._serving_entries(op, layer.step).items()}
            columns[f"`{op}`"] = timing.host_microseconds(steps)
            self.report.target(f"{op} in place, bytes allocated", _bytes_allocated(steps[OURS]), 0)
        self.report.table("host µs per eager one-token call", columns)
        if flashinfer := columns["`rotary_embedding`"].get("FlashInfer"):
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
        entries: Mapping[str, Callable[[AnyLayer], Entry]],
        verify: Callable[[str, Callable[[AnyLayer], Entry]], None],
    ) -> dict[str, Callable[[AnyLayer], Entry]]:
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


def _bytes_allocated(step: timing.Step) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before
