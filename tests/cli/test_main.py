import importlib.metadata
import logging
import os
import subprocess
from unittest import mock

import pytest
from cli.command_line import COMMAND

from compile_safe_log import FlightRecorder, GraphBreakReport, __version__
from compile_safe_log._cli import main
from compile_safe_log.handlers import RankFileHandler


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    version = importlib.metadata.version("compile-safe-log")
    assert capsys.readouterr().out == f"compile-safe-log {version}\n"
    assert __version__ == version


@pytest.mark.parametrize(
    "words", [["logs", "a", "b\x1b[2J"], ["report", "--x\x9b\x07", "a"], ["\x1b"]]
)
def test_no_argument_drives_the_terminal(capsys, words):
    with pytest.raises(SystemExit, match="2"):
        main(words)
    err = capsys.readouterr().err
    assert err.replace("\n", "").isprintable() and "\\x" in err


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "breaks.json").write_text(GraphBreakReport(graphs=3).to_json(), encoding="utf-16")
    return tmp_path


def test_other_files_in_a_folder_of_reports_are_passed_over(folder, capsys):
    quotes = b'{"tool": {"format": "compile-safe-log/graph-breaks"}}'
    for number, content in enumerate(
        [b"", b'{"a": 1}\n{"a": 2}\n', b"\xff\0", b"[" * 9999, quotes]
    ):
        (folder / f"{number}.json").write_bytes(content)
    (folder / "folder.json").mkdir()
    (folder / "link.json").symlink_to("nowhere")
    (folder / "data.json").touch()
    os.truncate(folder / "data.json", 1 << 30)
    assert main(["report", str(folder)]) == 0
    assert "3 graphs" in capsys.readouterr().out


@pytest.mark.parametrize(("size", "cause"), [(200, "is damaged"), (1 << 30, "16,000,000 bytes")])
def test_a_report_that_is_cut_short_or_too_large_is_not(folder, capsys, size, cause):
    os.truncate(folder / "breaks.json", size)
    assert main(["report", str(folder)]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize(
    ("word", "redirection", "cause"),
    [
        ("logs", ">/dev/full", "No space left"),
        ("diagnose", ">/dev/full", "No space left"),
        ("report", ">&-", "it is closed"),
        ("logs", ">/dev/full 2>&1", None),
    ],
)
def test_output_that_cannot_be_written(folder, word, redirection, cause):
    with mock.patch.dict(os.environ):
        for handler in (RankFileHandler(folder), FlightRecorder(folder)):
            handler.handle(logging.makeLogRecord({"msg": "step", "levelno": logging.INFO}))
            handler.close()
    words = ["sh", "-c", f'"$@" {redirection}', "sh", *COMMAND, word, folder]
    result = subprocess.run(words, capture_output=True, text=True)
    assert result.returncode == 2, result.stderr
    assert [cause in line for line in result.stderr.splitlines()] == [True] * bool(cause)
