"""The results file: what each suite measured, where, and on which code."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

Item = TypeVar("Item")
Table = dict[str, dict[str, float]]  # by column, then by row
USUAL_SHAPE = "32/8 heads of 128, half, 2048 and 16384 tokens"  # Llama 3 8B's, which the pages describe


class Verdict(NamedTuple):
    what: str
    value: float
    limit: float

    @property
    def is_met(self) -> bool:
        return self.value <= self.limit


@dataclass
class Run:
    """One suite on one backend."""

    suite: str
    backend: str
    shape: str = USUAL_SHAPE
    commit: str = ""
    hardware: str = ""
    software: dict[str, str] = field(default_factory=dict)  # versions, by name
    notes: list[str] = field(default_factory=list)
    tables: dict[str, Table] = field(default_factory=dict)  # by title
    verdicts: list[Verdict] = field(default_factory=list)

    def table(self, words: str = "", at_start: bool = False) -> Table:
        """The one table with these words in its title."""
        titles = [title for title in self.tables if (title.startswith(words) if at_start else words in title)]
        return self._only(f"tables named with {words!r}", [self.tables[title] for title in titles])

    def value(self, words: str) -> float:
        """Of the one target with these words in its name."""
        return self._only(f"targets named with {words!r}", [it.value for it in self.verdicts if words in it.what])

    def _only(self, what: str, found: list[Item]) -> Item:
        if len(found) != 1:
            raise LookupError(f"{self.suite} on {self.backend} has {len(found)} {what}")
        return found[0]


Results = dict[tuple[str, str], Run]  # by suite and backend


def load(path: Path) -> Results:
    try:
        runs = [Run(**fields) for fields in json.loads(path.read_bytes())]
        for run in runs:
            run.verdicts = [Verdict(*verdict) for verdict in run.verdicts]
    except (OSError, ValueError, TypeError) as error:
        raise SystemExit(f"cannot read results from {path}: {error}") from None
    return {(run.suite, run.backend): run for run in runs}


def save(path: Path, results: Results) -> None:
    """Replaces the file whole, so that an interrupted run keeps the suites that had finished."""
    runs = [dataclasses.asdict(run) for _, run in sorted(results.items())]
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.part")
    draft.write_text(json.dumps(runs, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    draft.replace(path)
