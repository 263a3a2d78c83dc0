"""The two commands that show the package at work."""

from pathlib import Path

import torch
from cli.command_line import MODEL, command, rows, write

EXAMPLE = Path(__file__).parents[3] / "examples" / "train.py"


def test_compare_on_the_example(tmp_path):
    result = command(tmp_path, "compare", EXAMPLE, "--steps", "3", DISABLE_LOGS_WHILE_COMPILING="1")

    assert result.returncode == 0, result.stdout
    table = {row.rsplit(" ", 3)[0]: row.split()[-3:] for row in rows(result.stdout)[1:8]}
    assert rows(result.stdout)[0] == "native drop defer"
    assert int(table["graphs"][0]) > 1 and table["graphs"][1:] == ["1", "1"]
    assert table["graph breaks"] == table["from logging"] == ["3", "0", "0"]
    assert table["log records"] == ["6", "0", "6"]
    assert "largest activation" in result.stdout.partition("Breaks that defer removes")[2]
    assert "Breaks that remain" not in result.stdout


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
    result = command(tmp_path, "doctor", **settings)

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


def test_doctor_reports_every_problem(tmp_path):
    result = command(tmp_path, "doctor", COMPILE_SAFE_LOG_LEVEL="loud", TORCHDYNAMO_DISABLE="1")

    assert result.returncode == 1
    assert "COMPILE_SAFE_LOG_LEVEL='loud'" in result.stdout
    assert any(line.startswith("defer FAILED") for line in rows(result.stdout))
    assert "Traceback" not in result.stderr
