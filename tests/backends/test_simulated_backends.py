"""The conformance suite on backends whose simulation takes over a whole process."""

import importlib
import inspect
import re

import pytest

from ..support.processes import ROOT, run_pytest

FILES = sorted(path.name for path in ROOT.glob("tests/conformance/test_*.py"))
CORE = ["test_generated.py", "test_known_faults.py", "test_missing_memory.py"]
SPECIAL = ["test_apply_cos_sin.py", "test_bad_indices.py", "test_fp8.py", "test_gradients.py"]  # what CORE hardly draws
PARTS = {"core": CORE, "special": SPECIAL, "rest": [name for name in FILES if name not in CORE + SPECIAL]}

TARGETS = {"triton": ["triton-interpreted"], "ascend": ["ascend-modelled", "torch-modelled"]}


def due_on(target, file, is_full):
    """The tests in a file that take a target, but for those whose own marks keep them from this one."""
    module = importlib.import_module(f"..conformance.{file.removesuffix('.py')}", __package__)
    module_marks = getattr(module, "pytestmark", [])
    module_marks = module_marks if isinstance(module_marks, list) else [module_marks]
    for name, test in inspect.getmembers(module, inspect.isfunction):
        if not name.startswith("test_") or "target" not in inspect.signature(test).parameters:
            continue
        marks = [*module_marks, *getattr(test, "pytestmark", [])]
        limits = [mark.args for mark in marks if mark.name in ("backends", "places", "targets")]
        is_allowed = all({target, *target.split("-")} & set(limit) for limit in limits)
        if is_allowed and (is_full or not any(mark.name in ("ci", "full") for mark in marks)):
            yield name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "part"),
    [
        ("triton", "core"),
        pytest.param("triton", "special", marks=pytest.mark.ci),
        pytest.param("triton", "rest", marks=pytest.mark.full),
        pytest.param("ascend", "core", marks=pytest.mark.npu_model),
        *(pytest.param("ascend", it, marks=[pytest.mark.npu_model, pytest.mark.ci]) for it in ("special", "rest")),
    ],
)
def test_conformance(backend, part, request):
    if backend == "triton":
        pytest.importorskip("triton")
    is_full, targets = request.config.getoption("--full"), TARGETS[backend]
    options = ["-rp", "--full"] if is_full else ["-rp", "--cases", "28"]
    if part == "rest" and not is_full:  # `torch-deferred` runs these, and the other parts keep both
        options, targets = [*options, "-k", "not torch-modelled"], targets[:1]
    code, output = run_pytest(*(f"tests/conformance/{name}" for name in PARTS[part]), "--simulate", backend, *options)
    assert code == 0, output[-8000:]
    assert not re.search(r"\d+ (skipped|xfailed)", output)
    due = {(file, name, target) for file in PARTS[part] for target in targets for name in due_on(target, file, is_full)}
    passed = re.findall(rf"^PASSED tests/conformance/(\S+)::(\w+)\[.*?({'|'.join(targets)})", output, re.MULTILINE)
    assert due and set(passed) == due
