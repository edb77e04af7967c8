"""Where figures were measured, and on which code."""

from collections.abc import Iterable

from ..markdown import listed, paragraph
from ..results import Results, Run
from ..suites import ON_CPU


def gpu(results: Results) -> str:
    return " or ".join(sorted({run.hardware for run in results.values() if run.suite not in ON_CPU}))


def machine(runs: Iterable[Run]) -> str:
    runs = list(runs)
    versions = dict.fromkeys(f"{name} {version}" for run in runs for name, version in run.software.items())
    return f"{' or '.join(sorted({run.hardware for run in runs}))}, with {listed(versions)}"


def measured_on(results: Results) -> str:
    on_cpu = [run for run in results.values() if run.suite in ON_CPU]
    on_gpu = [run for run in results.values() if run.suite not in ON_CPU]
    commits = sorted({run.commit for run in results.values()})
    code = (
        f"All figures are from commit {commits[0]}."
        if len(commits) == 1
        else "The figures are from several commits, and [the full results](../benchmarks/RESULTS.md) give each suite's."
    )
    return paragraph(f"The GPU is an {machine(on_gpu)}. The CPU is an {machine(on_cpu)}. {code}")
