"""benchmarks/RESULTS.md: every table and target."""

from .. import markdown
from ..results import Results, Run
from ..suites import SUITES
from .provenance import machine


def page(results: Results) -> str:
    runs = sorted(results.values(), key=lambda run: (list(SUITES).index(run.suite), run.backend))
    rows = [[f"[{run.suite} on {run.backend}](#{run.suite}-on-{run.backend})", run.commit, _tally(run)] for run in runs]
    parts = [
        "# Full results",
        "`python -m benchmarks.publish` writes this page from `results.json`. [The suites' page](README.md) has the\n"
        "method, and the causes of the misses.",
        markdown.grid(["Suite", "Commit", "Targets met"], rows, text_columns=2),
    ]
    if absent := [f"`{suite}`" for suite in SUITES if all(run.suite != suite for run in runs)]:
        parts.append(markdown.paragraph(f"There are no figures for {markdown.listed(absent)}."))
    for run in runs:
        parts += [f"## {run.suite} on {run.backend}", markdown.paragraph(" ".join([f"{machine([run])}.", *run.notes]))]
        parts += [markdown.table(title, columns) for title, columns in run.tables.items()]
        parts += [markdown.targets(run.verdicts)] if run.verdicts else []
    return "\n\n".join(parts) + "\n"


def _tally(run: Run) -> str:
    return f"{sum(verdict.is_met for verdict in run.verdicts)} of {len(run.verdicts)}" if run.verdicts else ""
