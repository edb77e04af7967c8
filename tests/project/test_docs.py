"""The manual: its samples run, its signatures and messages are the real ones, and its links lead somewhere."""

import ast
import inspect
import re

import pytest

import rope_dispatch as rd
from rope_dispatch._cli import main

from ..support.processes import ROOT

PATTERNS = "README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/*.md", "contributing/*.md", "benchmarks/*.md"
PAGES = {path: path.read_text(encoding="utf-8") for pattern in PATTERNS for path in sorted(ROOT.glob(pattern))}
REFERENCE = PAGES[ROOT / "docs/api.md"]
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
    """Each one's code, and what it prints, which is the `output` block after it."""
    found = []
    for kind, text in FENCE.findall(PAGES[page]):
        if kind == "python" and found and page.name in TUTORIALS:
            found[-1][0] += text
        elif kind == "python":
            found.append([text, ""])
        elif kind == "output":
            found[-1][1] += text
    return found


@pytest.mark.parametrize(
    ("code", "output"), [pytest.param(*sample, id=page.name) for page in PAGES for sample in samples(page)]
)
def test_each_sample_runs(code, output, capsys):
    names = {}
    exec(code, names)
    assert "rd" in names, "a sample must stand alone"
    assert capsys.readouterr().out == output


def printed_signatures():
    """Each one's name, the callable of that name, and its parameters as printed."""
    for name, parameters in SIGNATURE.findall(REFERENCE):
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
    index = REFERENCE.partition("\n## ")[0]
    assert set(rd.__all__) - set(re.findall(r"`(\w+)", index)) == set()


def quoted_names(text):
    return set(re.findall(r"`([\w-]+)`", FENCE.sub("", text)))


def test_each_argument_is_described_beside_its_signature():
    sections = re.split(r"^#+ ", REFERENCE, flags=re.M)
    (common,) = (quoted_names(section) for section in sections if section.startswith("Common arguments"))
    missing = [
        f"{name}: {argument}"
        for section in sections
        for name, _ in SIGNATURE.findall(section)
        for argument in without_annotations(eval(name, dict(OWNERS))).parameters
        if argument not in common | quoted_names(section)
    ]
    assert missing == []


def test_each_property_is_in_the_reference():
    members = (member for owner in (rd.RopeTable, rd.hf.Patch) for member in vars(owner).items())
    names = [name for name, value in members if isinstance(value, property) and name[0] != "_"]
    assert names and [name for name in names if f"`.{name}`" not in REFERENCE] == []


def test_each_command_option_and_variable_is_in_the_reference(capsys):
    for command in ([], ["bench"]):
        with pytest.raises(SystemExit):
            main([*command, "--help"])
    usage = capsys.readouterr().out
    names = {*re.search(r"{(.*?)}", usage)[1].split(","), *re.findall(r"--\w[\w-]+", usage)} - {"--help"}
    for path in (*ROOT.glob("rope_dispatch/**/*.py"), *ROOT.glob("backends/**/*.py")):
        names.update(re.findall(r"ROPE_DISPATCH_\w+", path.read_text(encoding="utf-8")))
    assert [name for name in names if f"`{name}" not in REFERENCE] == []


def test_each_adapter_is_in_the_migration_guide():
    guide = PAGES[ROOT / "docs/migration.md"]
    libraries = "flash_attn", "flashinfer", "liger", "megatron", "sglang", "vllm"
    names = {name.removesuffix("_inplace") for library in libraries for name in getattr(rd.compat, library).__all__}
    assert [name for name in names if f"`{name}" not in guide] == []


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


@pytest.mark.parametrize(("index", "folder"), [("README.md", "docs"), ("CONTRIBUTING.md", "contributing")])
def test_each_page_is_in_an_index(index, folder):
    assert [
        page.name for page in ROOT.glob(f"{folder}/*.md") if f"]({folder}/{page.name})" not in PAGES[ROOT / index]
    ] == []
