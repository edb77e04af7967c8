"""Everything that is written from the results file: two whole files, and the marked blocks of the manual."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

from ..results import Results
from . import chart, full, kernels, losses, models, provenance

# A block stands between `<!-- results: NAME -->` and `<!-- end -->`, each on a line of its own.
_BLOCK = re.compile(r"^(<!-- results: (\w+) -->\n).*?^(<!-- end -->)$", re.M | re.S)
_BLOCKS: Mapping[str, Callable[[Results], str]] = {
    block.__name__: block
    for block in (
        provenance.measured_on,
        models.model_headlines,
        models.real_models,
        models.shortened_models,
        models.compiled_models,
        models.model_on_cpu,
        kernels.kernel_headlines,
        kernels.in_a_layer,
        kernels.over_the_best_library,
        kernels.long_prefills,
        kernels.quantised_stores,
        kernels.host_time,
        kernels.first_calls,
        kernels.rotation_on_cpu,
        kernels.torch_backend,
        losses.slower_cases,
    )
}
_WITH_BLOCKS = "README.md", "docs/benchmarks.md", "docs/backends.md"


def written(results: Results, root: Path) -> dict[Path, str]:
    """Each file's new text."""

    def filled(block: re.Match[str]) -> str:
        return f"{block[1]}{_BLOCKS[block[2]](results)}\n{block[3]}"

    pages = {root / name: _BLOCK.sub(filled, (root / name).read_text(encoding="utf-8")) for name in _WITH_BLOCKS}
    return pages | {root / "benchmarks/RESULTS.md": full.page(results), root / "docs/speed.svg": chart.svg(results)}
