"""The gate's flags. Most go through `report`, which needs no torch."""

import dataclasses
import json

import pytest
from cli.command_line import MODEL, assert_refused, command, rows, write
from markdown_it import MarkdownIt

from compile_safe_log import GraphBreakReport
from compile_safe_log._breaks.entries import FrameEvent, GraphBreak

GATE = "--baseline", "base.json"
UPDATE = *GATE, "--update-baseline"
OLD = GraphBreak(filename="model.py", lineno=5, function="f", source="old()", reason="why")
NEW = dataclasses.replace(OLD, lineno=9, source="new()")
EAGER = FrameEvent(filename="model.py", lineno=2, function="f", cause="a graph break in a loop")


def judge(folder, *words, graphs=1, **fields):
    write(folder / "r.json", GraphBreakReport(graphs, **fields).to_json())
    return command(folder, "report", *words, "r.json")


def sources(folder):
    return [entry["source"] for entry in json.loads((folder / "base.json").read_text())["entries"]]


@pytest.fixture
def project(tmp_path):
    assert judge(tmp_path, *UPDATE, breaks=[OLD]).returncode == 0
    assert sources(tmp_path) == ["old()"]
    return tmp_path


def test_a_swapped_break_fails_until_it_is_accepted(project):
    result = judge(project, *GATE, "--max-breaks=1", breaks=[NEW])
    assert result.returncode == 3
    assert {"model.py:9 f break new()", "model.py f break old()"} <= set(rows(result.stdout))
    assert "1 added, 1 removed" in judge(project, *UPDATE, breaks=[NEW]).stdout
    assert sources(project) == ["new()"]


def test_a_mended_break_passes_with_a_hint(project):
    result = judge(project, *GATE)
    assert result.returncode == 0
    assert "1 finding mended. Run with --update-baseline" in result.stdout


@pytest.mark.parametrize("fields", [{"unfinished": True}, {"fallbacks": [EAGER]}])
def test_a_break_that_was_not_reached_is_not_mended(project, fields):
    assert "mended" not in judge(project, *GATE, **fields).stdout.lower()


def test_an_empty_run_fails_and_says_so_in_an_annotation(project):
    result = judge(project, *GATE, "--output-format=github", graphs=0)
    assert result.returncode == 3
    assert result.stdout == (
        "::error title=Graph breaks::The baseline does not pass, because nothing was compiled.\n"
    )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"graphs": 0}, "nothing was compiled"),
        ({"unfinished": True}, "the program did not end with status 0"),
        ({"rank": 0, "world_size": 2}, "not every rank has reported"),
        ({"fallbacks": [EAGER]}, "the budget is not met"),
    ],
)
@pytest.mark.slow
def test_a_doubtful_run_never_overwrites(project, fields, cause):
    result = judge(project, *UPDATE, "--max-fallbacks=0", **fields)
    assert result.returncode == 3
    assert f"base.json was not written, because {cause}." in result.stdout
    assert sources(project) == ["old()"]


def test_a_bad_baseline_is_refused_before_the_program_starts(tmp_path):
    script = write(tmp_path / "train.py", "open('started', 'w')")
    for words, variables, phrase in (
        (GATE, {}, "'base.json' does not exist"),
        (UPDATE[2:], {}, "Add --baseline FILE"),
        (("--baseline", "train.py", UPDATE[2]), {}, "another kind of file"),
        (("--baseline", "train.py/b.json", UPDATE[2]), {}, "Not a directory"),
        (UPDATE, {"RANK": "1", "WORLD_SIZE": "2"}, "one rank of a job"),
    ):
        assert_refused(command(tmp_path, "run", *words, "train.py", **variables), phrase)
    assert list(tmp_path.iterdir()) == [script]


@pytest.mark.slow
def test_a_program_that_fails_keeps_its_status_and_the_baseline(project):
    write(project / "train.py", MODEL, "step(torch.ones(2)); raise SystemExit(7)")
    assert command(project, "run", *UPDATE, "--json", "run.json", "train.py").returncode == 7
    assert command(project, "report", *UPDATE, "run.json").returncode == 3
    assert sources(project) == ["old()"]


@pytest.mark.slow
def test_run_annotates_on_a_line_of_its_own(project):
    write(project / "train.py", MODEL, "import os; os.chdir('/'); step(torch.ones(2))\n")
    write(project / "main.py", "import train; print('50%', end='')")
    result = command(project, "run", *GATE, "--output-format", "github", "main.py")
    assert result.returncode == 3
    progress, annotation = result.stdout.splitlines()
    assert progress == "50%"
    assert annotation.startswith(
        "::error file=train.py,line=11,title=Graph break in step::if x.sum() > 0:%0APyTorch: Data-"
    )


def test_a_passing_budget_warns_and_mentions_fallbacks(tmp_path):
    result = judge(tmp_path, "--max-breaks=0", "--output-format=github", fallbacks=[EAGER])
    assert result.returncode == 0
    assert result.stdout.startswith("::warning file=model.py,line=2,title=Left to eager in f::")
    assert "1 function left to eager" in result.stderr.splitlines()[-1]


def test_recompilations_are_not_multiplied_by_the_ranks(tmp_path):
    for rank in range(2):
        again = [dataclasses.replace(EAGER, cause=f"size {rank}", count=2)]
        report = GraphBreakReport(3, recompilations=again, rank=rank, world_size=2)
        write(tmp_path / f"r.rank{rank}.json", report.to_json())
    assert command(tmp_path, "report", "--max-recompilations=2", "r.json").returncode == 0
    result = command(tmp_path, "report", "--max-recompilations=1", "r.json")
    assert result.stdout.endswith("Over budget: 2 recompilations, at most 1 allowed.\n")
    assert "2 added" in command(tmp_path, "report", *UPDATE, "r.json").stdout


def test_an_old_baseline_says_that_it_allows_a_storm_until_it_is_updated(project):
    path = project / "base.json"
    path.write_text(path.read_text().replace('"version": 2', '"version": 1'))
    storm = {"breaks": [OLD], "recompilations": [dataclasses.replace(EAGER, cause="n", count=5)]}
    result = judge(project, *GATE, **storm)
    assert result.returncode == 0 and "allows any number of recompilations" in result.stdout
    assert "0 added" in judge(project, *UPDATE, breaks=[OLD]).stdout
    result = judge(project, *GATE, "--output-format=github", **storm)
    assert result.returncode == 3
    assert result.stdout == (
        "::error file=model.py,line=2,title=Recompilation in f::5 times, last cause: n\n"
    )


@pytest.mark.parametrize(("count", "ending"), [(10, "why"), (13, "log for 3 more.")])
def test_past_ten_annotations_the_rest_are_counted(tmp_path, count, ending):
    breaks = [dataclasses.replace(OLD, lineno=line) for line in range(count)]
    output = judge(tmp_path, "--output-format=github", breaks=breaks).stdout
    assert output.count("::error ") == count and output.endswith(f"{ending}\n")


ODD = "a | b \\| `c` ``d`` <b>e</b> [f](g) *h* &amp; 100%0A ##[group]i"


def test_the_users_text_stays_text_in_an_annotation(tmp_path):
    item = dataclasses.replace(OLD, filename="::a,b::\n.py", source=ODD, reason="x\ry")
    result = judge(tmp_path, "--output-format=github", breaks=[item])
    assert result.stdout == (
        "::error file=%3A%3Aa%2Cb%3A%3A\\n.py,line=5,title=Graph break in f::"
        f"{ODD.replace('%', '%25')}%0APyTorch: x\\ry\n"
    )
    assert "##[" not in result.stderr
    assert not [row for row in rows(result.stderr) if row.startswith("::")]


def test_the_users_text_stays_text_in_a_summary(project):
    item = dataclasses.replace(NEW, function="<lambda>", source=ODD, advice="`")
    result = judge(project, *GATE, "--output-format=markdown", breaks=[item])
    assert result.stdout.startswith("## Graph breaks: failed\n")
    blocks = MarkdownIt().enable("table").parse(result.stdout)
    spans = [span for block in blocks for span in block.children or ()]
    assert {ODD, "<lambda>", "`"} <= {span.content for span in spans if span.type == "code_inline"}
    assert {span.content for span in spans if span.type not in ("text", "code_inline")} == {"<br>"}
