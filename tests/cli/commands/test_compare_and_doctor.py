"""The two commands that show the package at work."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from cli.command_line import MODEL, command, rows, write

from compile_safe_log._cli import folder_test

EXAMPLE = Path(__file__).parents[3] / "examples" / "train.py"


@pytest.mark.slow
def test_compare_on_the_example(tmp_path):
    words = "compare", "--check", EXAMPLE, "--steps", "3"
    result = command(tmp_path, *words, DISABLE_LOGS_WHILE_COMPILING="1")

    assert result.returncode == 0, result.stdout
    table = {row.rsplit(" ", 3)[0]: row.split()[-3:] for row in rows(result.stdout)[1:8]}
    assert rows(result.stdout)[0] == "native drop defer"
    assert int(table["graphs"][0]) > 1 and table["graphs"][1:] == ["1", "1"]
    assert table["graph breaks"] == table["from logging"] == ["3", "0", "0"]
    assert table["log records"] == ["6", "0", "6"]
    assert "largest activation" in result.stdout.partition("Breaks that defer removes")[2]
    assert "Breaks that remain" not in result.stdout
    assert rows(result.stdout)[-1] == "defer logs the same 6 records as native, in the same order."


@pytest.mark.slow
def test_compare_lists_what_remains_and_shows_a_failure(tmp_path):
    source = """
        import os
        step(torch.ones(2))
        if os.environ["COMPILE_SAFE_LOG_MODE"] == "drop":
            raise SystemExit("no records")
        """
    write(tmp_path / "train.py", MODEL, source)
    result = command(tmp_path, "compare", "-m", "train")

    assert result.returncode == 1
    assert "exit status 0 1 0" in rows(result.stdout)
    removed, _, remaining = result.stdout.partition("Breaks that remain")
    assert "train.py:9" in removed and "train.py:11" not in removed
    assert "train.py:11" in remaining and "train.py:9" not in remaining
    assert rows(remaining)[-1] == "no records"
    assert "The program failed in drop mode" in remaining


def test_compare_refuses_a_missing_module(tmp_path):
    result = command(tmp_path, "compare", "-m", "absent")
    assert (result.returncode, result.stdout) == (2, "")
    assert "cannot run 'absent'" in result.stderr.splitlines()[-1]


def test_doctor_on_a_healthy_install(tmp_path):
    settings = {"COMPILE_SAFE_LOG_MODE": "drop", "LOGGER_METHODS_TO_EXCLUDE_FROM_DISABLE": "info"}
    result = command(tmp_path, "doctor", "--log-dir=new/logs", **settings)

    assert result.returncode == 0, result.stdout
    lines = rows(result.stdout)
    assert {"Versions", "Settings", "Seams", "Self-test"} <= set(lines)
    inactive = {line.split()[0] for line in lines if line.split()[1:2] == ["inactive"]}
    lacking = {"function_outputs": "2.13", "generators": "2.9"}
    assert inactive == {name for name, since in lacking.items() if torch.__version__ < since}
    assert (lines[-1] == "All is well.") is not bool(inactive)
    assert any(line.startswith(f"torch {torch.__version__}") for line in lines)
    assert any("drop" in line and "COMPILE_SAFE_LOG_MODE" in line for line in lines)
    assert "defer ok one graph, no break, 2 of 2 records" in lines
    assert any(line.startswith(f"folder ok {tmp_path}/new/logs can be made") for line in lines)
    assert not (tmp_path / "new").exists()


def test_doctor_reports_every_problem(tmp_path):
    settings = {"COMPILE_SAFE_LOG_LEVEL": "loud", "COMPILE_SAFE_LOG_DIR": f"{__file__}/logs"}
    result = command(tmp_path, "doctor", TORCHDYNAMO_DISABLE="1", **settings)

    assert result.returncode == 1
    assert "COMPILE_SAFE_LOG_LEVEL='loud'" in result.stdout
    assert any(line.startswith("defer FAILED") for line in rows(result.stdout))
    assert "folder FAILED" in " ".join(rows(result.stdout)) and "a file stands" in result.stdout
    assert "Traceback" not in result.stderr


def test_a_folder_is_tried_and_left_as_it_was(tmp_path, monkeypatch):
    write(tmp_path / ".launches/0/id", "a")
    write(tmp_path / "rank0.run0.0123456789ab.log", "earlier")
    before = sorted(tmp_path.rglob("*"))
    monkeypatch.setenv("COMPILE_SAFE_LOG_FLIGHT_RECORDER", "on")

    def passed():
        return [is_ok for _, is_ok, _ in folder_test.try_folder(str(tmp_path))]

    assert passed() == [True, True, True]
    monkeypatch.setattr(Path, "rename", lambda *_: os.close(-1))  # as in some object stores
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    assert passed() == [True, False, False]
    assert sorted(tmp_path.rglob("*")) == before
