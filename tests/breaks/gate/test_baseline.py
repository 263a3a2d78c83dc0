"""What is new, what is mended, and the file that says so."""

import json
import shutil
import unicodedata

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from compile_safe_log import count_graph_breaks
from compile_safe_log._breaks.gate.baseline import Baseline, BaselineError, dumps
from compile_safe_log._breaks.gate.findings import TITLES, Finding, Key, compare, findings_in
from compile_safe_log._breaks.job_reports import Job
from compile_safe_log._cli.baseline_update import update

MODEL = """\
import torch

class First:
    def forward(self, x):
        {first}
        return x + 1

class Second:
    @torch.no_grad()
    def forward(self, x):
        {second}
        return x + 2

def main():
    for layer in First(), Second():
        torch.compile(layer.forward, backend="eager")(torch.ones(2))
"""
BRANCH = "if x.sum() > 0: x = x * 2"
LOOP = f"for _ in range(2):\n            {BRANCH}"


def report_on(path, *, first="pass", second="pass", header=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(header + MODEL.format(first=first, second=second))
    scope = {}
    exec(compile(path.read_text(), str(path), "exec"), scope)
    with count_graph_breaks() as report:
        scope["main"]()
    return report


def keys_of(report):
    return [finding.key for finding in findings_in(report)]


@pytest.fixture
def accepted(tmp_path, monkeypatch):
    """A baseline with one break, written from a folder below the top of a checkout."""
    (tmp_path / "one/.git").mkdir(parents=True)
    (tmp_path / "one/scripts").mkdir()
    monkeypatch.chdir(tmp_path / "one/scripts")
    keys = keys_of(report_on(tmp_path / "one/src/lib/model.py", first=BRANCH))
    assert keys == [Key("src/lib/model.py", "First.forward", "break", BRANCH)]
    (tmp_path / "two").mkdir()
    monkeypatch.chdir(tmp_path / "two")
    (tmp_path / "two/breaks.json").write_text(dumps(keys, version=1))
    shutil.rmtree(tmp_path / "one")
    return "breaks.json"


@pytest.mark.parametrize("folder", ["two/src", "venv/lib/site-packages", "on_the_path"])
def test_moved_lines_match_wherever_the_file_is(accepted, folder, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "on_the_path")
    report = report_on(tmp_path / folder / "lib/model.py", first=BRANCH, header="\n\n")
    assert report.breaks[0].path == ("src/" if folder == "two/src" else "") + "lib/model.py"
    report.assert_within(baseline=accepted)


@pytest.mark.parametrize(
    ("file", "change", "row"),
    [
        ("lib", {"second": BRANCH}, r"model.py:11 +Second.forward +break"),
        ("other", {"first": BRANCH}, r"model.py:5 +First.forward +break"),
        ("lib", {"first": f"{BRANCH}\n        {BRANCH}"}, r"model.py:6 +First.forward +break"),
        ("lib", {"first": LOOP}, r"model.py:4 +First.forward +fallback +a graph break in a loop"),
    ],
    ids=["another class", "another file", "the same line twice", "into a loop"],
)
def test_the_same_text_can_be_new(accepted, file, change, row, tmp_path):
    report = report_on(tmp_path / "two/src" / file / "model.py", **change)
    with pytest.raises(AssertionError, match=rf"(?s)\A1 new finding.*{row}"):
        report.assert_within(baseline=accepted)


def test_the_recompile_limit_is_a_finding_of_its_own():
    def scale(x, name):
        return x * len(name)

    with torch._dynamo.config.patch(cache_size_limit=2), count_graph_breaks() as report:
        for name in ("a", "bb", "ccc"):
            torch.compile(scale, backend="eager")(torch.ones(2), name)
    ((_, function, kind, _),) = keys_of(report)
    assert function == "test_the_recompile_limit_is_a_finding_of_its_own.scale"
    assert kind == "recompile-limit"
    report.assert_within(max_fallbacks=1, max_recompilations=1)
    with pytest.raises(AssertionError, match=r"1 frame left to eager, at most 0.*\n.*1 recompil"):
        report.assert_within(max_fallbacks=0, max_recompilations=0)


def scale(x, name):
    return x * len(name)


def report_on_names(*names):
    with count_graph_breaks() as report:
        for name in names:
            torch.compile(scale, backend="eager")(torch.ones(2), name)
    return report


def test_a_storm_below_the_limit_is_new_unless_the_baseline_is_old(tmp_path):
    baseline = Baseline.at(tmp_path / "b.json", "--update")
    calm = report_on_names("a", "bb", "a", "bb")
    torch.compiler.reset()
    storm = report_on_names("a", "bb", "ccc", "dddd")

    baseline.path.write_text(dumps([], version=1))
    assert update(baseline, Job({"": calm}), only_add=True).endswith("is up to date.")
    storm.assert_within(baseline=baseline.path)

    assert "1 added" in update(baseline, Job({"": calm}))
    calm.assert_within(baseline=baseline.path)
    with pytest.raises(AssertionError, match=r"(?s)\A1 new.*scale +recompilation +3 times, last"):
        storm.assert_within(baseline=baseline.path)


def test_a_block_that_stayed_warm_has_no_recompilations():
    with pytest.raises(AssertionError, match="nothing was compiled"):
        report_on_names().assert_within(max_recompilations=0)
    report_on_names("a")
    warm = report_on_names("a")
    warm.assert_within(max_recompilations=0)
    with pytest.raises(AssertionError, match="nothing was compiled"):
        warm.assert_within(max_recompilations=0, max_breaks=0)
    with pytest.raises(AssertionError, match="1 recompilation, at most 0"):
        report_on_names("bb").assert_within(max_recompilations=0)


@pytest.mark.parametrize(("ours", "theirs"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_names_match_across_normal_forms(ours, theirs):
    def spelt(form, folder):
        name = unicodedata.normalize(form, "caf\u00e9")
        return Key(f"{folder}{name}/{name}.py", name, "break", f"{name}()")

    assert compare([Finding(spelt(ours, "src/"), None)], [spelt(theirs, "")]) == ([], [])


def test_a_budget_that_passes_mentions_a_fallback(tmp_path, capsys):
    report = report_on(tmp_path / "model.py", first=LOOP)
    report.assert_within(max_breaks=1, max_fallbacks=1)
    assert "left to eager" not in capsys.readouterr().err
    report.assert_within(max_breaks=1)
    assert "1 function left to eager" in capsys.readouterr().err


def test_an_exact_path_is_matched_before_a_longer_one():
    inner, top = (Key(path, "f", "break", "g()") for path in ("lib/model.py", "model.py"))
    assert compare([Finding(inner, None), Finding(top, None)], [top]) == ([(inner, None)], [])


text = st.text(max_size=8) | st.just("\udc80")


@settings(max_examples=40)
@given(
    st.lists(
        st.builds(Key, text, text, st.sampled_from(list(TITLES)), text).map(Key.tidied), max_size=4
    )
)
def test_any_entries_come_back_sorted_one_to_a_line(tmp_path_factory, keys):
    path = tmp_path_factory.getbasetemp() / "baseline.json"
    path.write_bytes(dumps(keys).encode())
    assert Baseline.at(path, "--update").read().keys == sorted(keys)
    assert dumps(keys).count("\n") == 6 + len(keys)


KEY = Key("model.py", "step", "break", "caf\u00e9()")
FROZEN = """\
{
  "format": "compile-safe-log/baseline",
  "version": 1,
  "entries": [
    {"path": "model.py", "function": "step", "kind": "break", "source": "caf\u00e9()"}
  ]
}
"""


def test_the_format_is_frozen():
    assert dumps([KEY], version=1) == FROZEN
    assert dumps([KEY]) == FROZEN.replace('"version": 1', '"version": 2')


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_other_tools_save_it(encoding, tmp_path):
    saved = json.dumps({**json.loads(FROZEN), "note": "x"}, indent="\t", sort_keys=True)
    (tmp_path / "b.json").write_bytes(saved.replace("\n", "\r\n").encode(encoding))
    assert Baseline.at(tmp_path / "b.json", "--update").read() == ([KEY], 1)


@pytest.mark.parametrize(
    ("old", "new", "message", "may_be_replaced"),
    [
        ("[\n", "[\n<<<<<<< HEAD\n=======\n>>>>>>> main\n", "merge conflict", True),
        ("  ]\n}", "", "is damaged", True),
        (FROZEN, "", "is empty", True),
        ('"break"', '"brake"', "entry 1 needs", True),
        ('"step"', "7", "entry 1 needs", True),
        ('"entries"', '"other"', "lacks", True),
        ('"version": 1', '"version": 3', "version 3.*Upgrade", False),
        ("/baseline", "/graph-breaks", "another kind of file", False),
        (FROZEN, "import torch", "another kind of file", False),
        pytest.param("[\n", "[" + " " * 16_000_000, "limit of 16 MB", False, id="huge"),
    ],
)
def test_a_bad_file_names_its_cause(old, new, message, may_be_replaced, tmp_path):
    (tmp_path / "b.json").write_text(FROZEN.replace(old, new), "utf-8")
    baseline = Baseline.at(tmp_path / "b.json", "--update")
    with pytest.raises(BaselineError, match=message):
        baseline.read()
    if may_be_replaced:
        assert baseline.read_before_update() is None
    else:
        with pytest.raises(BaselineError, match=message):
            baseline.read_before_update()
