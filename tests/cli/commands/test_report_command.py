"""`report` reads what `run --json` wrote."""

import os
import pty
import subprocess

import pytest
from cli.command_line import COMMAND, assert_refused, command, environment

from compile_safe_log import GraphBreakReport
from compile_safe_log._breaks.entries import GraphBreak

BREAK = GraphBreak(filename="m\xe9.py", lineno=3, function="f", source="g()", reason="why")


@pytest.fixture
def folder(tmp_path):
    for rank in range(2):
        report = GraphBreakReport(graphs=2, breaks=[BREAK], rank=rank, world_size=2)
        (tmp_path / f"breaks.rank{rank}.json").write_text(report.to_json())
    (tmp_path / "config.json").write_text("{}")
    return tmp_path


@pytest.mark.parametrize(
    "paths",
    [
        ["."],
        ["breaks.json"],
        ["breaks*.json"],
        ["breaks.rank1.json", "breaks.rank0.json", "./breaks.rank0.json"],
    ],
)
def test_ways_to_name_the_files(paths, folder):
    result = command(folder, "report", *paths, PYTHONIOENCODING="ascii")
    assert result.returncode == 0
    assert result.stdout.startswith("ranks 0-1: 2 graphs, 1 graph break (0 from logging)")
    assert result.stdout.count("m\\xe9.py:3") == 1


def test_budgets_cover_the_whole_job(folder):
    assert command(folder, "report", "--max-breaks", "1", ".").returncode == 0
    assert command(folder, "report", "--max-breaks", "0", ".").returncode == 3
    partial = command(folder, "report", "--max-breaks", "1", "breaks.rank0.json")
    assert partial.returncode == 3
    assert "No report from rank 1, of 2." in partial.stdout


def test_an_idle_run_fails_a_budget_and_an_idle_launcher_does_not(tmp_path):
    (tmp_path / "idle.json").write_text(GraphBreakReport().to_json())
    (tmp_path / "job.json").write_text(GraphBreakReport().to_json())
    (tmp_path / "job.child1.json").write_text(GraphBreakReport(1, [BREAK]).to_json())

    job = command(tmp_path, "report", "--max-breaks=1", "job.json")
    assert (job.returncode, job.stdout[:22]) == (0, "1 graph, 1 graph break")
    both = command(tmp_path, "report", "--max-breaks=1", "job.json", "idle.json")
    assert both.returncode == 3
    assert "because idle.json compiled nothing" in both.stdout


EARLIER = ["b", "b.child1", "b.rank0.child2.1", "b.rank1", "b.rank1.child1", "b.rank2", "b.best"]


@pytest.mark.parametrize(
    ("rank", "left"),
    [
        ("", {"b"}),
        ("0", {"b.rank0", "b.rank1", "b.rank1.child1"}),
        ("1", set(EARLIER) - {"b.rank1.child1"}),
    ],
)
def test_a_run_clears_what_an_earlier_one_left(rank, left, tmp_path):
    for name in EARLIER:
        (tmp_path / f"{name}.json").write_text(GraphBreakReport(1).to_json())
    (tmp_path / "b.rank7.json").write_text('{"a file": "of the user"}')
    (tmp_path / "idle.py").touch()

    result = command(tmp_path, "run", "--json", "b.json", "idle.py", RANK=rank, WORLD_SIZE="2")
    assert result.returncode == 0
    assert {path.stem for path in tmp_path.glob("*.json")} == {*left, "b.best", "b.rank7"}


def test_bad_files_get_one_line(folder):
    whole = (folder / "breaks.rank0.json").read_text()
    (folder / "cut.json").write_text(whole[:100])
    (folder / "new.json").write_text(whole.replace('"version": 1', '"version": 9'))
    (folder / "empty.json").touch()
    (folder / "nothing").mkdir()
    for path, cause in {
        "cut.json": "damaged",
        "new.json": "version 9",
        "empty.json": "is empty",
        "config.json": "not a graph-break report",
        "absent.json": "No such file",
        "nothing": "holds no graph-break report",
    }.items():
        assert_refused(command(folder, "report", path), repr(path), cause)
    assert_refused(command(folder, "report", "."), "cut.json", "damaged")


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_colour_on_a_terminal_only(no_color, coloured, folder):
    reader, terminal = pty.openpty()
    variables = environment(NO_COLOR=no_color, TERM="xterm")
    subprocess.run([*COMMAND, "report", folder], stdout=terminal, env=variables, check=True)
    shown = os.read(reader, 65536)
    os.close(terminal)
    os.close(reader)

    assert b"graph break" in shown
    assert (b"\x1b[" in shown) is coloured
    assert "\x1b" not in command(folder, "report", ".", TERM="xterm").stdout
