"""The rules that contributing/internals.md gives for the tree."""

import ast
import dataclasses
import importlib.util
import re

import pytest
import torch

from rope_dispatch._dispatch.registry import BACKENDS, load_backend
from rope_dispatch.backends.job import ABSENT, Job, Operand, Segment, Sink, Source

from ..support.processes import ROOT

# A part may import those in earlier rows, and no other.
LAYERS = [
    {"backends._torch"},
    {"backends.job", "backends.faults", "backends.index_jobs"},
    {"backends.features"},
    {"backends.base"},
    {"backends._build", "backends._abi"},
    {"backends._replay"},
    {"backends._reference", "backends._gpu"},
    {"backends.pytorch"},
    {"backends.cpu", "backends.cuda", "backends.hip", "backends.triton", "backends.ascend"},
    {"_base"},
    {"_dispatch", "_config"},
    {"_compile.library", "_compile.copied_caches"},
    {"_compile.pool", "_compile.graph_inputs", "_compile.index_ops", "_compile.saved_copy"},
    {"_paging"},
    {"_ops"},
    {"_compile"},
    {"_routes"},
    {"_table", "_scales", "_norm", "_packing"},
    {"_cache"},
    {"_api", "_move"},
    {"_explain"},
    {"hf", "compat"},
    {"__init__"},
    {"_cli"},
    {"__main__"},
]
ROW = {part: row for row, parts in enumerate(LAYERS) for part in parts}
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("rope_dispatch."): ast.parse(path.read_bytes())
    for folder in ("rope_dispatch", "backends")
    for path in (ROOT / folder).rglob("*.py")
    if not path.is_relative_to(ROOT / "rope_dispatch/backends")
}


def part_of(name):
    return max((part for part in ROW if f"{name}.".startswith(f"{part}.")), key=len, default="__init__")


def names_imported(module, tree):
    package = f"rope_dispatch.{module}".rpartition(".")[0]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{origin}.{alias.name}" for alias in node.names)


def test_each_part_imports_only_from_the_layers_below_it():
    assert {module for module in SOURCES if part_of(module) == "__init__"} == {"__init__", "backends.__init__"}
    imports = {
        (part_of(module), part_of(name.removeprefix("rope_dispatch.")))
        for module, tree in SOURCES.items()
        for name in names_imported(module, tree)
        if name.startswith("rope_dispatch")
    }
    assert ("_api", "_routes") in imports
    assert {(part, used) for part, used in imports if part != used and ROW[used] >= ROW[part]} == set()


def test_private_names_of_torch_stand_in_one_module():
    members = {name for cls in (torch.Tensor, torch.nn.Module()) for name in dir(cls) if re.match("_[a-z]", name)}
    members -= {"_apply"}  # a module overrides it to follow `.to()`

    def uses_private_names(module, tree):
        attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        names = [*names_imported(module, tree), *map(ast.unparse, attributes)]
        own = {it.attr for it in attributes if isinstance(it.ctx, ast.Store) and ast.unparse(it.value) == "self"}
        own |= {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
        borrowed = {it.attr for it in attributes} - own
        return any(re.match(r"torch\b[\w.]*\._[^_]", it) for it in names) or members & borrowed

    assert [module for module, tree in SOURCES.items() if uses_private_names(module, tree)] == [
        "backends._torch.internals"
    ]


@pytest.mark.parametrize("name", BACKENDS)
def test_a_new_option_is_declined_until_a_backend_lists_it(name):
    @dataclasses.dataclass(slots=True, eq=False)
    class NewSink(Sink):
        is_negated: bool = False

    source, output = (Operand(torch.ones(1, 1, 2), (ABSENT, 0, 1)) for _ in range(2))
    segment = Segment(1, 2, Source(source), (NewSink(output, is_negated=True),))
    job = Job(torch.device("cpu"), torch.float32, 1, 1, (segment,))
    assert load_backend(name).declines(job) == "it does not support NewSink.is_negated"


# Within `hf/` too, a part may import those in earlier rows, and no other.
HF_LAYERS = [
    {"_common"},
    {"_read", "_run"},
    {"_probes", "_traced"},
    {"_install"},
    {"_survey", "_pickles"},
    {"_patch", "_old_pickles"},
    {"__init__"},
]


def test_each_phase_of_the_patch_imports_only_from_those_below_it():
    row = {part: place for place, parts in enumerate(HF_LAYERS) for part in parts}
    modules = {module: tree for module, tree in SOURCES.items() if module.startswith("hf.")}
    assert {module.split(".")[1] for module in modules} == row.keys()
    imports = {
        (module.split(".")[1], name.split(".")[2])
        for module, tree in modules.items()
        for name in names_imported(module, tree)
        if name.startswith("rope_dispatch.hf.")
    }
    assert ("_install", "_run") in imports
    assert {(part, used) for part, used in imports if part != used and row[used] >= row[part]} == set()
