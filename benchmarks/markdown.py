"""Figures and tables as Markdown."""

import textwrap
from collections.abc import Iterable, Sequence

from .results import Table, Verdict


def figure(value: float) -> str:
    """Three digits, or all of a longer whole part."""
    size = abs(float(f"{value:.3g}"))
    return f"{value:.{2 if size < 10 else 1 if size < 100 else 0}f}"


def span(values: Sequence[float], unit: str = "") -> str:
    return " to ".join(dict.fromkeys(f"{value:.2f}{unit}" for value in (min(values), max(values))))


def listed(items: Iterable[str]) -> str:
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def paragraph(text: str) -> str:
    return textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False)


def grid(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    """The columns after those of text are aligned right."""
    rule = "|" + "---|" * text_columns + "--:|" * (len(header) - text_columns)
    first, *others = (f"| {' | '.join(cells)} |" for cells in (header, *rows))
    return "\n".join([first, rule, *others])


def table(title: str, columns: Table) -> str:
    names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = ([name, *(figure(it[name]) if name in it else "" for it in columns.values())] for name in names)
    return grid([title, *columns], rows)


def targets(verdicts: Iterable[Verdict]) -> str:
    rows = ([it.what, "met" if it.is_met else "missed", f"{it.value:.4g}", f"{it.limit:.4g}"] for it in verdicts)
    return grid(["Target", "Result", "Measured", "At most"], rows, text_columns=2)
