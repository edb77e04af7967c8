"""Adds runs to the published results, and rewrites every figure in the README and the docs from them."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from . import pages, results
from .machine import ROOT
from .suites import SUITES

PUBLISHED = "benchmarks/results.json"


def main(arguments: Sequence[str] | None = None, root: Path = ROOT) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="results files; each run replaces that of its suite")
    merged = results.load(root / PUBLISHED)
    for path in parser.parse_args(arguments).files:
        for (suite, backend), run in results.load(path).items():
            if suite not in SUITES:
                parser.error(f"{path} has a suite that does not exist: {suite}")
            if run.shape != results.USUAL_SHAPE:
                parser.error(f"{suite} in {path} is for {run.shape}, and the pages are for {results.USUAL_SHAPE}")
            merged[suite, backend] = run
    try:
        texts = pages.written(merged, root)
    except LookupError as error:
        parser.error(f"nothing was written: the pages need a figure that is missing, perhaps a peer's: {error!r}")
    results.save(root / PUBLISHED, merged)
    for path, text in texts.items():
        path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
