"""The public docstrings are complete, and their examples run."""

import doctest
import inspect
import re

import pytest
import torch

import rope_dispatch as rd

from .test_docs import public_callables

PUBLIC = {it.__qualname__: it for it in public_callables()}
NEVER_RAISE = {"BackendUnavailableError", "HeadNorm", "Patch", "Patch.undo"}


def sections_of(value):
    return dict(re.findall(r"^(\w+):\n((?:    .*\n?)+)", inspect.cleandoc(value.__doc__), re.M))


@pytest.mark.parametrize("name", PUBLIC)
def test_each_docstring_is_complete(name):
    value, sections = PUBLIC[name], sections_of(PUBLIC[name])
    assert ">>> " in sections["Example"]
    assert ("Raises" in sections) == (name not in NEVER_RAISE)
    if value is rd.BackendUnavailableError:  # it has no signature
        return
    signature = inspect.signature(value)
    assert ("Returns" in sections) == (inspect.isroutine(value) and signature.return_annotation is not None)
    described = re.findall(r"^    (\w[\w, ]*):", sections.get("Args", ""), re.M)
    assert {it for names in described for it in names.split(", ")} == signature.parameters.keys() - {"self"}


@pytest.mark.parametrize("name", PUBLIC)
def test_each_example_runs(name):
    docstring = PUBLIC[name].__doc__
    if "transformers import" in docstring:
        pytest.importorskip("transformers")
        if "cpu" not in rd.available_backends("cpu"):
            pytest.skip("the patch needs the CPU kernels")
    example = doctest.DocTestParser().get_doctest(docstring, {"torch": torch, "rd": rd}, name, None, None)
    report = []
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert attempted and not failed, "".join(report)
