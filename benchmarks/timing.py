"""Timers. Each takes all contestants at once and interleaves them, so that drift hits them alike."""

import functools
import itertools
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch

Step = Callable[[], object]
Key = TypeVar("Key")
ROUNDS = 15
ROUNDS_IN_LAYERS = 34
CAPTURES = 3


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _device_microseconds(step: Step) -> float:
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    step()  # keeps the device busy while the host queues the timed run
    start.record()
    step()
    stop.record()
    stop.synchronize()
    return 1e3 * float(start.elapsed_time(stop))


def _medians(timers: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in timers}


def _drift_free_medians(timers: Mapping[str, Callable[[], float]], count: int) -> dict[str, float]:
    """A host's speed drifts by more than the contestants differ, so each time counts against its own round's total."""
    rounds = [{name: timers[name]() for name in random.sample(list(timers), len(timers))} for _ in range(count)]
    total = statistics.median(sum(times.values()) for times in rounds)
    return {name: total * statistics.median(times[name] / sum(times.values()) for times in rounds) for name in timers}


def layer_count(bytes_moved: int) -> int:
    return min(64, max(4, 2**30 // bytes_moved))


def _captured(steps: Sequence[Step]) -> tuple[torch.cuda.CUDAGraph, list[object]]:
    """The graph, and the steps' outputs. While those are held, no two steps share an output buffer."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_capture_stream()):  # torch.cuda.graph would empty the allocator's cache each time
        torch.cuda.synchronize()
        steps[0]()
        torch.cuda.synchronize()
        graph.capture_begin()
        outputs = [step() for step in steps]
        graph.capture_end()
    return graph, outputs


def added_microseconds(baseline: Sequence[Step], contestants: Mapping[Key, Sequence[Step]]) -> dict[Key, float]:
    """The GPU time that each contestant's step takes beyond the baseline's, from replaying each as one graph."""
    added: dict[Key, list[float]] = {key: [] for key in contestants}
    for _ in range(CAPTURES):
        graphs = [(key, _captured(steps)[0]) for key, steps in [(None, baseline), *contestants.items()]]
        events = [torch.cuda.Event(enable_timing=True) for _ in range(len(graphs) + 1)]
        for _ in range(ROUNDS_IN_LAYERS):
            random.shuffle(graphs)
            graphs[-1][1].replay()  # keeps the device busy while the host queues the timed runs
            events[0].record()
            for (_, graph), event in zip(graphs, events[1:], strict=True):
                graph.replay()
                event.record()
            events[-1].synchronize()
            spans = (1e3 * start.elapsed_time(stop) for start, stop in itertools.pairwise(events))
            times = dict(zip((key for key, _ in graphs), spans, strict=True))
            for key, values in added.items():
                values.append((times[key] - times[None]) / len(baseline))
    return {key: statistics.median(values) for key, values in added.items()}


def graph_microseconds(contestants: Mapping[str, Sequence[Step]]) -> dict[str, float]:
    """GPU time per step, from replaying each contestant's steps as one CUDA graph."""

    def timer(steps: Sequence[Step]) -> Callable[[], float]:
        graph, outputs = _captured(steps)
        return lambda: _device_microseconds(graph.replay) / len(outputs)

    # A graph of short kernels can be slow for as long as it lives, so each contestant is captured several times.
    captures = [_medians({name: timer(steps) for name, steps in contestants.items()}) for _ in range(CAPTURES)]
    return {name: statistics.median(times[name] for times in captures) for name in contestants}


def eager_microseconds(
    contestants: Mapping[str, Step], calls: int, waits: bool, more_rounds: int = 1
) -> dict[str, float]:
    """Time per call, back to back: the host's alone, or if it `waits` for the device at the end, wall time.

    `more_rounds` multiplies the count of rounds.
    """

    def timer(step: Step) -> Callable[[], float]:
        def measure() -> float:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                step()
            if waits:
                torch.cuda.synchronize()
            return 1e6 * (time.perf_counter() - start) / calls

        return measure

    return _drift_free_medians({name: timer(step) for name, step in contestants.items()}, more_rounds * ROUNDS)


def kernels(step: Step, calls: int) -> list[float]:
    """The µs of each kernel that the profiler sees in some steps. The device is idle before each step."""
    step()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            step()
            torch.cuda.synchronize()
    return [event.device_time for event in profile.events() if event.device_type.name == "CUDA"]


def kernel_microseconds(step: Step, calls: int = 10) -> float:
    return sum(kernels(step, calls)) / calls


def peak_bytes(step: Step) -> int:
    """The most that a step allocates at once, its results included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def copy_bytes_per_microsecond() -> float:
    """Bytes read plus written by a 1 GiB copy. It runs outside a graph, where a copy is slower."""
    source = torch.randint(256, (2**30,), dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    return 2**31 / _medians({"copy": lambda: _device_microseconds(lambda: target.copy_(source))})["copy"]
