"""The manual: its samples run, its signatures are the real ones, and its links lead somewhere."""

import ast
import inspect
import re

import pytest

import rope_dispatch as rd

from ..support.processes import ROOT

PATTERNS = "README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/*.md", "contributing/*.md"
PAGES = {path: path.read_text(encoding="utf-8") for pattern in PATTERNS for path in sorted(ROOT.glob(pattern))}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)
# Each sample of these pages continues the one before.
TUTORIALS = {"getting-started.md"}
# The names that a signature starts with. It stands at the start of a line, in a `text` block.
OWNERS = {"rd": rd, "cache": rd.KVCache, "table": rd.RopeTable, "handle": rd.hf.Patch}
SIGNATURE = re.compile(rf"^((?:{'|'.join(OWNERS)})(?:\.\w+)+)(\(.*?\))$", re.M | re.S)
# Users receive these, and never call them.
NOT_CALLED = {rd.BackendUnavailableError, rd.hf.Patch}


def blocks(page, language):
    return [code for kind, code in FENCE.findall(PAGES[page]) if kind == language]


def samples(page):
    return ["\n".join(blocks(page, "python"))] if page.name in TUTORIALS else blocks(page, "python")


@pytest.mark.parametrize("code", [pytest.param(code, id=page.name) for page in PAGES for code in samples(page)])
def test_each_sample_runs(code):
    names = {}
    exec(code, names)
    assert "rd" in names, "a sample must stand alone"


def printed_signatures():
    """Each one's name, the callable of that name, and its parameters as printed."""
    for block in (block for page in PAGES for block in blocks(page, "text")):
        for name, parameters in SIGNATURE.findall(block):
            yield name, eval(name, dict(OWNERS)), parameters


def public_callables():
    exported = [getattr(module, name) for module in (rd, rd.hf) for name in module.__all__]
    for value in filter(callable, exported):
        yield value
        if inspect.isclass(value):
            foreign = {name for base in value.__mro__ if not is_ours(base) for name in dir(base)}
            members = (getattr(value, name) for name in dir(value) if name[0] != "_" and name not in foreign)
            yield from filter(inspect.isroutine, members)


def is_ours(cls):
    return cls.__module__.startswith("rope_dispatch")


def without_annotations(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([it.replace(annotation=it.empty) for it in parameters if it.name != "self"])


def normalised(parameters):
    return ast.unparse(ast.parse(f"def f{parameters}: ..."))


def test_each_printed_signature_is_the_real_one():
    for name, function, parameters in printed_signatures():
        assert normalised(parameters) == normalised(without_annotations(function)), name


def test_each_public_name_has_a_signature_and_is_in_the_index():
    printed = {function for _, function, _ in printed_signatures()}
    assert {it.__qualname__ for it in set(public_callables()) - printed - NOT_CALLED} == set()
    index = PAGES[ROOT / "docs/api.md"].partition("\n## ")[0]
    assert set(rd.__all__) - set(re.findall(r"`(\w+)", index)) == set()


def prose(page):
    return FENCE.sub("", PAGES[page])


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)$", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_each_relative_link_resolves():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            if not target.exists() or (anchor and (target not in PAGES or anchor not in anchors(target))):
                broken.append(f"{page.name}: {link}")
    assert broken == []


@pytest.mark.parametrize(("index", "folder"), [("README.md", "docs"), ("README.md", "contributing")])
def test_each_page_is_in_an_index(index, folder):
    assert [
        page.name for page in ROOT.glob(f"{folder}/*.md") if f"]({folder}/{page.name})" not in PAGES[ROOT / index]
    ] == []
