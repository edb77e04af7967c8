"""Each call of `rope_dispatch.compat` beside its original, on the same arguments."""

import functools
import importlib
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

import rope_dispatch as rd
from rope_dispatch.compat import megatron

from .. import timing
from ..bench import Bench
from ..contestants import OURS
from ..report import Report
from ..results import Table
from ..workloads import Model, Step
from .adapters_calls import ADAPTERS, Adapter, Arguments

Functions = dict[str, Callable[..., Any]]  # ours, then the original
ORIGINAL = "original"
# Megatron's kernels autotune at the first size that they see, and keep that choice. At a short one, noise decides it.
TOKENS = [16384, 2048, 256, 32, 1]
_MOST_DIFFERENT_BYTES = 0.02  # FlashInfer's NVFP4 rounds ties in another way


def adapters(bench: Bench) -> None:
    gpu: Table = {str(tokens): {} for tokens in sorted(TOKENS)}
    host: Table = {}
    with rd.use_backend(bench.backend):
        for adapter, functions in _prepared(bench):
            torch.cuda.empty_cache()  # the pools of earlier graphs, which no capture may free
            ratios = {}
            for tokens in TOKENS:
                times = _gpu_times(adapter, functions, Step(adapter.model(bench.model), tokens))
                gpu[str(tokens)] |= {f"{adapter.label}: {name}": time for name, time in times.items()}
                ratios[tokens] = times[OURS] / times[ORIGINAL]
            if adapter.limit is not None:
                what = f"{adapter.label} over the original, worst at {max(ratios, key=ratios.__getitem__)} tokens"
                bench.report.target(what, max(ratios.values()), adapter.limit)
            arguments = adapter.arguments(Step(adapter.model(bench.model), 1))
            steps = {name: _step(adapter, function, arguments) for name, function in functions.items()}
            for name, time in timing.eager_microseconds(steps, calls=50, waits=False).items():
                host.setdefault(name, {})[adapter.label] = time
            if len(timing.kernels(steps[OURS], 1)) == 1:
                ratio = host[OURS][adapter.label] / host[ORIGINAL][adapter.label]
                bench.report.target(f"{adapter.label}, host time over the original", ratio, 1.3)
    bench.report.table("GPU µs by token count", gpu)
    bench.report.table("host µs per eager one-token call", host)


def _prepared(bench: Bench) -> list[tuple[Adapter, Functions]]:
    """Importing the peers takes about as long as compiling Megatron's kernels, so other processes do that meanwhile."""
    slow = [place for place, adapter in enumerate(ADAPTERS) if adapter.ours is megatron]
    with (
        ProcessPoolExecutor(len(slow), multiprocessing.get_context("spawn")) as processes,
        ThreadPoolExecutor(1) as thread,
    ):
        jobs = [processes.submit(_compile_original, place, bench.model, bench.skipped) for place in slow]
        jobs.append(thread.submit(rd.use_backend(bench.backend)(rd.warmup)))
        found = [(adapter, _functions(adapter, bench.skipped, bench.report)) for adapter in ADAPTERS]
        for job in jobs:
            job.result()
    return [(adapter, functions) for adapter, functions in found if functions is not None]


def _compile_original(place: int, model: Model, skipped: set[str]) -> None:
    """Fills Triton's cache on disk."""
    if (functions := _functions(adapter := ADAPTERS[place], skipped, Report())) is not None:
        _step(adapter, functions[ORIGINAL], adapter.arguments(Step(adapter.model(model), TOKENS[0])))()


def _functions(adapter: Adapter, skipped: set[str], report: Report) -> Functions | None:
    """None if the original is absent, or is to be skipped."""
    if adapter.ours.__name__.rpartition(".")[2] in map(str.lower, skipped):
        return None
    try:
        original = getattr(importlib.import_module(adapter.peer), adapter.name)
    except (ImportError, AttributeError) as error:
        report.skip(adapter.label, error)
        return None
    return {OURS: getattr(adapter.ours, adapter.name), ORIGINAL: original}


def _gpu_times(adapter: Adapter, functions: Functions, step: Step) -> dict[str, float]:
    first = adapter.arguments(step)  # also makes what the layers share, before `_verify` sets its seed
    _step(adapter, functions[ORIGINAL], first)()  # autotuning repeats its writes in place
    _verify(adapter, functions, step)
    own_bytes = sum(tensor.nbytes for tensor in _tensors(first) if tensor.shape != step.cos_sin.shape)
    layers = [adapter.arguments(step) for _ in range(min(32, timing.layer_count(own_bytes)))]
    return timing.graph_microseconds(
        {name: [_step(adapter, function, one) for one in layers] for name, function in functions.items()}
    )


def _step(adapter: Adapter, function: Callable[..., Any], arguments: Arguments) -> timing.Step:
    if not adapter.learned:
        return functools.partial(function, **arguments)
    with torch.no_grad():
        copies = {name: arguments[name].clone() for name in adapter.learned}
        incoming = [torch.randn_like(output) for output in _tensors(function(**arguments | copies))]

    def both_passes() -> list[Tensor]:
        leaves = {name: arguments[name].detach().requires_grad_() for name in adapter.learned}
        outputs = _tensors(function(**arguments | leaves))
        return [
            tensor.detach() for tensor in (*outputs, *torch.autograd.grad(outputs, list(leaves.values()), incoming))
        ]

    return both_passes


def _verify(adapter: Adapter, functions: Functions, step: Step) -> None:
    """Compares all that the two return and write. A call with a gradient is judged by what it returns."""
    results = []
    for function in functions.values():
        torch.manual_seed(0)
        arguments = adapter.arguments(step)
        results.append(_tensors([_step(adapter, function, arguments)(), None if adapter.learned else arguments]))
    for ours, theirs in zip(*results, strict=True):
        if ours is not theirs and ours.numel() and not _agree(ours, theirs):
            raise SystemExit(f"{adapter.label} and its original differ in a {ours.dtype} {list(ours.shape)}")


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    if ours.dtype == torch.uint8:
        return bool((ours != theirs).sum() <= _MOST_DIFFERENT_BYTES * theirs.count_nonzero())
    if not ours.is_floating_point():
        return torch.equal(ours, theirs)
    # Row by row, so that one wrong token cannot hide in an average. A peer may round three times, and we round once.
    errors, sizes = (ours.float() - theirs.float()).norm(dim=-1), theirs.float().norm(dim=-1)
    return bool((errors <= (2 if ours.element_size() > 1 else 0.5) * torch.finfo(ours.dtype).eps * sizes).all())


def _tensors(value: object) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    members = value.values() if isinstance(value, dict) else value if isinstance(value, (tuple, list)) else ()
    return [tensor for member in members for tensor in _tensors(member)]
