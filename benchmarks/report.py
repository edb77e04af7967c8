"""Where a suite puts what it measures. Each item is printed as it comes, and kept for the results file."""

from collections.abc import Mapping, Sequence

from . import markdown
from .results import Run, Verdict


class Report:
    def __init__(self, run: Run | None = None) -> None:
        self.run = run or Run(suite="", backend="")

    def table(self, title: str, columns: Mapping[str, Mapping[str, float]]) -> None:
        self.run.tables[title] = {
            heading: {name: _rounded(value) for name, value in column.items()} for heading, column in columns.items()
        }
        print(f"\n{markdown.table(title, self.run.tables[title])}", flush=True)

    def note(self, sentence: str) -> None:
        if sentence not in self.run.notes:
            self.run.notes.append(sentence)
            print(f"\n{sentence}", flush=True)

    def skip(self, name: str, error: Exception) -> None:
        """Only the kind of error is kept, since its message may have this machine's paths."""
        self.note(f"{name} was skipped, after {type(error).__name__}.")
        print(error, flush=True)

    def target(self, what: str, value: float, limit: float) -> None:
        self.run.verdicts.append(Verdict(what, _rounded(value), _rounded(limit)))

    def worst(self, what: str, values: Sequence[float], limit: float) -> None:
        beyond = sum(value > limit for value in values)
        self.target(f"{what}, worst of {len(values)} ({beyond} beyond)", max(values), limit)

    @property
    def missed(self) -> list[str]:
        return [verdict.what for verdict in self.run.verdicts if not verdict.is_met]


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")
