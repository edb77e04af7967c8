"""The benchmarks' results file, and the pages that are written from it. Nothing is timed."""

import codecs
import dataclasses
import re
import shutil
from xml.etree import ElementTree

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import markdown, pages, publish, results
from benchmarks.contestants import OURS, SGLANG
from benchmarks.suites import SUITES

from ..support.processes import ROOT


def published():
    return results.load(ROOT / publish.PUBLISHED)


def test_the_pages_have_the_published_figures():
    texts = pages.written(published(), ROOT)
    stale = [path.name for path, text in texts.items() if path.read_text(encoding="utf-8") != text]
    assert stale == [], "run `python -m benchmarks.publish`"
    assert ElementTree.fromstring(texts[ROOT / "docs/speed.svg"]).tag.endswith("svg")


def test_each_suite_is_described():
    assert set(SUITES) - set(re.findall(r"`(\w+)`", (ROOT / "benchmarks/README.md").read_text("utf-8"))) == set()


@pytest.mark.parametrize(
    ("value", "text"),
    [(0.0312, "0.03"), (1.5, "1.50"), (9.996, "10.0"), (99.96, "100"), (1537.4, "1537"), (-5.3, "-5.30")],
)
def test_a_figure(value, text):
    assert markdown.figure(value) == text


def slow_suite(bench):
    bench.report.table("times", {"µs": {OURS: 3.0, SGLANG: 2.0}})
    bench.report.target("over the peer", 1.5, 1.1)


def wrong_suite(bench):
    bench.report.table("times", {"µs": {OURS: 1.0}})
    raise SystemExit(f"{OURS} gives a wrong result")


@pytest.fixture
def output(tmp_path, monkeypatch):
    monkeypatch.setitem(SUITES, "autograd", slow_suite)
    monkeypatch.setitem(SUITES, "cpu", wrong_suite)
    return tmp_path / "new folder/results.json"


def test_a_missed_target_fails_only_when_asked_to(output):
    arguments = ["--suites", "autograd", "--output", str(output), "--commit", "abc"]
    command.main(arguments)
    (run,) = results.load(output).values()
    assert (run.suite, run.backend, run.commit, run.shape) == ("autograd", "cpu", "abc", results.USUAL_SHAPE)
    assert (run.tables, run.verdicts) == ({"times": {"µs": {OURS: 3.0, SGLANG: 2.0}}}, [("over the peer", 1.5, 1.1)])
    with pytest.raises(SystemExit, match=r"^1$"):
        command.main([*arguments, "--fail-on-miss"])


def test_a_suite_has_the_same_data_alone_as_after_others(output, monkeypatch):
    seen = []
    for suite in ("autograd", "cpu"):
        monkeypatch.setitem(SUITES, suite, lambda bench: seen.append(torch.randn(8)))
    command.main(["--suites", "autograd", "cpu", "--output", str(output)])
    command.main(["--suites", "cpu", "--output", str(output)])
    assert torch.equal(seen[1], seen[2])


def test_the_profiler_runs_after_the_suites_that_it_would_slow(output, monkeypatch):
    ran, asked = [], ["fusion", "generation", "fallback", "host"]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a GPU")
    for suite in asked:
        monkeypatch.setitem(SUITES, suite, lambda bench: ran.append(bench.report.run.suite))
    command.main(["--suites", *asked, "--output", str(output)])
    assert ran == ["generation", "host", "fallback", "fusion"]


def test_a_wrong_result_fails_and_keeps_only_the_other_suites(output):
    results.save(output, {("host", "cuda"): results.Run("host", "cuda")})
    with pytest.raises(SystemExit, match="wrong result"):
        command.main(["--suites", "autograd", "cpu", "--output", str(output)])
    assert set(results.load(output)) == {("autograd", "cpu"), ("host", "cuda")}


@pytest.mark.parametrize("text", ["", "notes", '{"suite": 1}', '[{"name": "other"}]'])
def test_another_kind_of_file_is_left_alone(text, output):
    output.parent.mkdir()
    output.write_text(text)
    with pytest.raises(SystemExit, match="cannot read results"):
        command.main(["--suites", "autograd", "--output", str(output)])
    assert output.read_text() == text


@pytest.fixture
def clone(tmp_path):
    for path in (*pages.written(published(), ROOT), ROOT / publish.PUBLISHED):
        (copy := tmp_path / path.relative_to(ROOT)).parent.mkdir(exist_ok=True)
        shutil.copy(path, copy)
    return tmp_path


def publish_run(run, clone):
    results.save(path := clone / "new.json", {(run.suite, run.backend): run})
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))  # as an editor may save it
    publish.main([str(path)], clone)


def test_a_new_run_reaches_each_page_and_a_loss_is_listed(clone):
    run = published()["serving", "cuda"]
    run.table("`append_kv`")["2048"] |= {OURS: 87.6, SGLANG: 20.0}
    publish_run(run, clone)
    for name in ("README.md", "docs/speed.svg", "benchmarks/RESULTS.md"):
        assert "87.6" in (clone / name).read_text("utf-8")
    assert "| `append_kv` | 2048 | 4.38 |" in (clone / "docs/benchmarks.md").read_text("utf-8")
    assert results.load(clone / publish.PUBLISHED) == published() | {("serving", "cuda"): run}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shape": "4/4 heads of 64"}, "the pages are for"),
        ({"tables": {}}, "a figure that is missing"),
        ({"suite": "other"}, "does not exist"),
    ],
)
def test_a_run_that_does_not_fit_changes_nothing(changes, message, clone, capsys):
    before = {path: path.read_bytes() for path in clone.rglob("*.*")}
    with pytest.raises(SystemExit):
        publish_run(dataclasses.replace(published()["serving", "cuda"], **changes), clone)
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in before} == before
