"""Markdown tables of timings, and a tally of the targets."""

from collections.abc import Mapping, Sequence


class Report:
    def __init__(self) -> None:
        self.missed: list[str] = []
        self._verdicts: list[str] = []

    def table(self, title: str, columns: Mapping[str, Mapping[str, float]], decimals: int = 2) -> None:
        rows = dict.fromkeys(name for column in columns.values() for name in column)
        print(f"\n| {title} | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
        for name in rows:
            cells = (_figure(column[name], decimals) if name in column else "" for column in columns.values())
            print(f"| {name} | {' | '.join(cells)} |", flush=True)

    def target(self, what: str, value: float, limit: float) -> None:
        met = value <= limit
        self._verdicts.append(f"{'met   ' if met else 'MISSED'} {what}: {value:.3f} (at most {limit:g})")
        if not met:
            self.missed.append(what)

    def worst(self, what: str, values: Sequence[float], limit: float) -> None:
        beyond = sum(value > limit for value in values)
        self.target(f"{what}, worst of {len(values)} ({beyond} beyond)", max(values), limit)

    def summary(self) -> None:
        print("", *self._verdicts, sep="\n")


def _figure(value: float, decimals: int) -> str:
    return f"{value:.{decimals}f}" if value < 10 else f"{value:.1f}" if value < 1000 else f"{value:.0f}"
