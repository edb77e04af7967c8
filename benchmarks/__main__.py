"""Runs the suites, and writes the results file."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch

from . import machine, markdown, results
from .bench import Bench
from .report import Report
from .suites import ON_CPU, SUITES, in_running_order
from .workloads import Model


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Check each contestant's result, time it, and save the figures. Exits with 1 on a wrong result.",
    )
    parser.add_argument(
        "--suites", nargs="+", choices=SUITES, default=list(SUITES), metavar="SUITE", help="%(choices)s"
    )
    parser.add_argument("--backend", default="cuda", help="ours to measure on a GPU (default: %(default)s)")
    parser.add_argument("--skip", nargs="+", default=[], metavar="PEER", help="for example torch.compile")
    parser.add_argument("--tokens", nargs="+", type=int, default=[2048, 16384])
    parser.add_argument("--heads", nargs=2, type=int, default=[32, 8], metavar=("Q", "KV"))
    parser.add_argument("--head-size", type=int, default=128)
    parser.add_argument("--style", choices=("half", "interleaved"), default="half")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("build/results.json"),
        help="the results file, which keeps the other suites and backends that it has (default: %(default)s)",
    )
    parser.add_argument("--commit", default=machine.commit(), help="of this code, if git cannot tell")
    parser.add_argument("--fail-on-miss", action="store_true", help="also exit with 1 on a missed target")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    if min(*options.tokens, *options.heads, options.head_size) < 1:
        parser.error("--tokens, --heads and --head-size must be at least 1")
    if not set(options.suites) <= ON_CPU and not torch.cuda.is_available():
        parser.error(f"PyTorch finds no GPU; these suites need none: --suites {' '.join(sorted(ON_CPU))}")
    saved = results.load(options.output) if options.output.exists() else {}
    try:  # now, and not after minutes of timing
        results.save(options.output, saved)
    except OSError as error:
        parser.error(f"cannot write {options.output}: {error}")

    misses = 0
    for suite in in_running_order(options.suites):
        report = _measured(suite, options)
        saved[suite, report.run.backend] = report.run
        results.save(options.output, saved)
        misses += len(report.missed)
    print(f"\nTargets missed: {misses}. The figures are in {options.output}.")
    if misses and options.fail_on_miss:
        raise SystemExit(1)


def _measured(suite: str, options: argparse.Namespace) -> Report:
    model, on_gpu = Model(options.heads[0], options.heads[1], options.head_size, options.style), suite not in ON_CPU
    heads = f"{model.q_heads}/{model.kv_heads} heads of {model.head_size}"
    run = results.Run(
        suite,
        backend=options.backend if on_gpu else "cpu",
        shape=f"{heads}, {model.style}, {' and '.join(map(str, options.tokens))} tokens",
        commit=options.commit or "unknown",
        hardware=torch.cuda.get_device_name() if on_gpu else machine.processor(),
    )
    print(f"\n## {suite}, on {run.backend}: {run.hardware}", flush=True)
    report = Report(run)
    torch.manual_seed(0)  # so that a wrong result comes back when its suite is run alone
    SUITES[suite](Bench(model, options.tokens, run.backend, set(options.skip), report))
    run.software = machine.software(on_gpu)
    if run.verdicts:
        print(f"\n{markdown.targets(run.verdicts)}", flush=True)
    return report


if __name__ == "__main__":
    main()
