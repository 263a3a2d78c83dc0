import codecs
import json
import logging
import sys
import tempfile
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks.rank_jobs import become, command, python, started

from compile_safe_log._ranks.reading import merge, runs
from compile_safe_log._terminal import UNSAFE
from compile_safe_log.handlers import RankFileHandler, RankFormatter

START = 1_800_000_000


def record(second, message, level=logging.INFO):
    made = logging.LogRecord("job", level, "job.py", 1, message, None, None)
    made.created = START + second
    return made


def write(folder, rank, records, run_id="a", **options):
    become(rank, 4, local_rank=rank % 2)
    handler = RankFileHandler(folder, run_id=run_id, **options)
    for each in records:
        handler.handle(record(*each))
    handler.close()


def short(out):
    return [
        line.partition("Z ")[2].replace(" job job.py:1:", "") or line for line in out.splitlines()
    ]


@pytest.fixture(params=["text", "json"])
def folder(request, tmp_path):
    for rank in range(4):
        records = [(rank / 10, "start"), (2 - rank / 10, f"loss {rank}"), (3 + rank, "end")]
        if rank == 2:
            records.insert(2, (2.5, "failed\nTraceback:\n\n  here", logging.ERROR))
        write(tmp_path, rank, records, format=request.param)
    return tmp_path


MERGED = [
    "INFO [ranks 0-3] start",
    *(f"INFO [rank {rank}] loss {rank}" for rank in (3, 2, 1, 0)),
    *("ERROR [rank 2] failed", "  | Traceback:", "  | ", "  |   here"),
    "INFO [ranks 0-3 over 3s] end",
]


def test_merges_by_time_and_collapses_shared_lines(folder, capsys):
    status, out, err = command(capsys, "logs", folder)
    assert (status, short(out), err) == (0, MERGED, "")


@pytest.mark.parametrize(
    ("options", "first", "count"),
    [
        (["--ranks", "0,2-3"], "INFO [ranks 0,2-3] start", 9),
        (["--ranks", "-1"], "INFO [rank 3] start", 3),
        (["--ranks", "local:1"], "INFO [ranks 1,3] start", 4),
        (["--level", "warning"], "ERROR [rank 2] failed", 4),
        (["--no-collapse"], "INFO [rank 0] start", 16),
    ],
)
def test_selecting(folder, capsys, options, first, count):
    lines = short(command(capsys, "logs", folder, *options)[1])
    assert (lines[0], len(lines)) == (first, count)


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: codecs.BOM_UTF8 + data,
        lambda data: data.decode().encode("utf-16"),
        lambda data: codecs.BOM_UTF16_BE + data.decode().replace("\n", "\r\n").encode("utf-16-be"),
        lambda data: bytes(300) + data,
        lambda data: data.replace(b" \n", b"\n") + b"\n\n",
        lambda data: data + bytes(300),
        lambda data: data.rstrip(),
    ],
    ids=["crlf", "bom", "utf-16", "utf-16-be", "zeros first", "editor", "zeros", "no line end"],
)
def test_files_as_they_get_saved(folder, capsys, resave):
    for path in folder.glob("*.log"):
        path.write_bytes(resave(path.read_bytes()))
    assert short(command(capsys, "logs", folder)[1]) == MERGED


@pytest.mark.parametrize("format", ["text", "json"])
def test_a_torn_last_line_is_shown_and_pointed_out(tmp_path, capsys, format):
    write(tmp_path, 0, [(0, "whole"), (1, "torn é")], format=format)
    [path] = tmp_path.glob("*.log")
    data = path.read_bytes()
    path.write_bytes(data[: data.index("é".encode()) + 1])
    status, out, err = command(capsys, "logs", tmp_path)
    assert (status, short(out)[0]) == (0, "INFO [rank 0] whole")
    assert out.endswith("torn \\xc3\n")
    assert f"{path} ends in the middle of a line" in err


def test_lines_in_no_known_format_are_shown_and_do_not_upset_the_order(folder, capsys):
    [path] = folder.glob("rank3.*")
    infinite = '{"version": 1, "time": "", "levelno": Infinity}'
    path.write_text(f"a note\n{infinite}\n{path.read_text()}")
    status, out, err = command(capsys, "logs", folder)
    assert short(out) == ["? ? [rank 3] a note", f"? ? [rank 3] {infinite}", *MERGED]
    assert (status, err.count("no known format")) == (0, 1)


@pytest.mark.parametrize("token", ["0123456789ab", "from-node_7"])
def test_files_are_read_whatever_their_token(folder, capsys, token):
    for rank in range(4):
        next(folder.glob(f"rank{rank}.*")).rename(folder / f"rank{rank}.run0.{token}.log")
    assert short(command(capsys, "logs", folder)[1]) == MERGED


@pytest.mark.parametrize(
    "time", ["2027-01-15 08:00:00Z", "2027-01-15T08:00:00.000+00:00", "2027-01-15T13:30:00+0530"]
)
def test_json_times_as_other_tools_write_them(tmp_path, capsys, time):
    write(tmp_path, 0, [(0, "start")], format="json")
    [path] = tmp_path.glob("*.log")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"time": time}) + "\n")
    out = "2027-01-15T08:00:00.000000Z INFO [rank 0] job job.py:1: start\n"
    assert command(capsys, "logs", path) == (0, out, "")


def test_repeats_are_counted_for_each_rank(tmp_path, capsys):
    write(tmp_path, 0, [(0, "tick"), (0.1, "tick"), (0.2, "tick")])
    write(tmp_path, 1, [(0.3, "tick"), (0.4, "tick"), (100, "tick")])
    assert short(command(capsys, "logs", tmp_path)[1]) == [
        f"INFO [{who}] tick" for who in ("ranks 0-1", "ranks 0-1", "rank 0", "rank 1")
    ]


def test_rotated_parts_are_read_in_order_and_custom_levels_keep_their_number(tmp_path, capsys):
    write(tmp_path, 0, [(0, str(step), 20 + step) for step in range(12)], max_bytes=1)
    out = command(capsys, "logs", tmp_path, "--level", "22")[1]
    assert [line.split()[-1] for line in out.splitlines()] == [str(n) for n in range(2, 12)]


def test_choosing_a_run(tmp_path, capsys):
    for run_id in "abc":
        write(tmp_path, 0, [(0, run_id)], run_id=run_id)
    write(tmp_path, 1, [(1, "straggler")], run_id="a")
    _, out, err = command(capsys, "logs", tmp_path)
    assert short(out) == ["INFO [rank 0] c"] and "use --run 0" in err
    assert short(command(capsys, "logs", tmp_path / "run_1")[1]) == ["INFO [rank 0] b"]
    out = command(capsys, "logs", tmp_path, "--run", "run_0")[1]
    assert short(out) == ["INFO [rank 0] a", "INFO [rank 1] straggler"]
    status, _, err = command(capsys, "logs", tmp_path, "--run", "7")
    assert status == 2 and "has no run 7. Its runs are: 0-2" in err


def test_a_folder_without_logs_is_a_clear_error(tmp_path, capsys):
    assert "holds no log files" in command(capsys, "logs", tmp_path)[2]
    status, _, err = command(capsys, "logs", tmp_path / "typo")
    assert status == 2 and "typo': No such file or directory" in err


def test_a_newer_file_is_named_and_the_rest_are_read(folder, capsys):
    [path] = folder.glob("rank2.*")
    path.write_text(path.read_text().replace("version=1", "version=2").replace('on": 1', 'on": 2'))
    status, out, err = command(capsys, "logs", folder)
    assert (status, short(out)[0]) == (1, "INFO [ranks 0-1,3] start")
    assert f"{path} has format version 2" in err


def test_a_file_that_is_archived_while_it_is_read(tmp_path):
    write(tmp_path, 0, [(step, "x" * 1000) for step in range(200)])
    [log] = merge.open_logs(runs.find_run(str(tmp_path), None, "log").files, pytest.fail)
    entries = iter(log)
    next(entries)
    write(tmp_path, 0, [], run_id="b")
    assert len(list(entries)) == 199


def rendered(folder):
    logs = merge.open_logs(runs.find_run(str(folder), None, "log").files, lambda note: None)
    return merge.render(merge.collapse(merge.by_time(logs)))


FORGERIES = st.sampled_from(
    [
        *("\n", "\r", "\x85", "\u2028", "\x1b[2J", "\0", "\ufeff", "\udc80"),
        "2027-01-15T08:00:00.000000Z ERROR [rank 1] job job.py:1: forged",
        "# compile-safe-log text version=9",
        '{"version": 9}',
    ]
)
HOSTILE = st.lists(FORGERIES | st.text(max_size=5)).map("".join)


@settings(max_examples=60)
@given(st.lists(st.tuples(HOSTILE, HOSTILE), max_size=4), st.sampled_from(["text", "json"]))
def test_no_message_forges_a_record_or_reaches_the_terminal(texts, format):
    with tempfile.TemporaryDirectory() as folder:
        handler = RankFileHandler(folder, format=format)
        for name, message in texts:
            made = record(0, message)
            made.name = name
            handler.handle(made)
        handler.close()
        lines = [line for text in rendered(folder) for line in text.split("\n")]
    starts = [line for line in lines if not line.startswith("  | ")]
    assert [line[28:42] for line in starts] == ["INFO [rank 0] "] * len(texts)
    assert not any(map(UNSAFE.search, lines))


@settings(max_examples=100)
@given(st.data(), st.sampled_from(["text", "json"]))
def test_no_damage_crashes_the_reader(data, format):
    content = bytearray(f"{RankFormatter(format).format(record(0, 'a'))}\n".encode() * 2)
    for _ in range(data.draw(st.integers(1, 4))):
        at = data.draw(st.integers(0, len(content)))
        junk = st.binary(max_size=4) | st.sampled_from([b"9", b"0", b"e999", b"null", b"[]"])
        content[at : at + data.draw(st.integers(0, 4))] = data.draw(junk)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, f"rank0.run0.{0:012x}.log").write_bytes(content)
        assert not any(UNSAFE.search(text.replace("\n", "")) for text in rendered(folder))


def write_plain(folder, rank, messages):
    line = "2027-01-15T08:00:00.000000Z INFO [rank 0] job job.py:1: {}\n"
    Path(folder, f"rank{rank}.run0.{rank:012x}.log").write_text("".join(map(line.format, messages)))


def test_4096_files_under_an_open_file_limit_of_1024(tmp_path):
    for rank in range(4096):
        write_plain(tmp_path, rank, ["start", f"loss {rank}", "end"])
    program = (
        "import resource, sys; from compile_safe_log._cli import main;"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024)); sys.exit(main(['logs', '.']))"
    )
    lines = short(python(tmp_path, "-c", program).stdout)
    assert len(lines) == 4098
    assert {"INFO [ranks 0-4095] start", "INFO [ranks 0-4095] end"} < set(lines)


def test_memory_does_not_grow_with_the_files(tmp_path, monkeypatch):
    monkeypatch.setattr(merge, "_WINDOW_BYTES", 1 << 20)
    peaks = []
    for count in (3000, 15000):
        write_plain(tmp_path, 0, range(count))
        tracemalloc.start()
        assert sum(1 for _ in rendered(tmp_path)) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX pipe")
def test_a_closed_pipe_and_an_ascii_terminal_are_no_errors(tmp_path):
    write(tmp_path, 0, [(step, "é" * 100) for step in range(3000)])
    with started(tmp_path, "-m", "compile_safe_log", "logs", ".", PYTHONIOENCODING="ascii") as logs:
        assert logs.stdout.readline().endswith("\\xe9\n")
        logs.stdout.close()
        assert (logs.stderr.read(), logs.wait()) == ("", 0)
        logs.stderr.close()
