"""Following, tails, searches, JSON, single and compressed files, and the limits."""

import gzip
import json
import logging
import os
import random
import signal
import time
import tracemalloc

import pytest
from ranks.rank_jobs import become, command, started
from ranks.reading.test_logs_command import START, record, short, write

from compile_safe_log._ranks import formats
from compile_safe_log._ranks.reading import text
from compile_safe_log._settings.ranks import parse_moment
from compile_safe_log.handlers import RankFileHandler


def shown(capsys, *words):
    return short(command(capsys, "logs", *words)[1])


@pytest.fixture(scope="module", params=["text", "json"])
def long_run(request, tmp_path_factory):
    """Shared, repeated, own and many-line records, over several parts."""
    folder, chance = tmp_path_factory.mktemp("long"), random.Random(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", dict(os.environ))
        for rank in range(4):
            records = []
            for step in range(400):
                records += [(step + rank / 100, f"step {step} é"), (step + 0.1, "tick")]
                if chance.random() < 0.2:
                    lines = "\n  line" * chance.randrange(30)
                    records.append((step + 0.5 + rank / 100, f"bad {rank}{lines}", logging.ERROR))
            write(folder, rank, records, format=request.param, max_bytes="70kB")
    return folder


@pytest.mark.parametrize("options", [[], ["--level=error"], ["--grep=step 1"], ["--ranks=local:1"]])
def test_a_tail_is_the_end_of_the_whole(long_run, capsys, options):
    def entries(*more):
        out = command(capsys, "logs", long_run, *options, *more)[1]
        return out.replace("\n  | ", " ").splitlines()

    whole = entries("--no-collapse")
    for count in (0, 1, 150, 99999):
        assert entries("--no-collapse", "--tail", count) == whole[max(0, len(whole) - count) :]
    assert entries("--tail=40") == entries()[-40:]


@pytest.mark.parametrize("option", ["--tail=100", "--since=2027-01-15T19:06:30Z"])
def test_the_end_of_a_large_file_is_found_without_reading_it(tmp_path, capsys, monkeypatch, option):
    stamps = formats.Timestamps()
    lines = (f"{stamps.format(START + n)} INFO [rank 0] job job.py:1: {n}\n" for n in range(40_000))
    (tmp_path / "rank0.run0.a.log").write_text("".join(lines))
    sizes, read = [], text._read
    monkeypatch.setattr(text, "_read", lambda *args: sizes.append(args[2]) or read(*args))
    assert shown(capsys, tmp_path, option)[-10:] == [
        f"INFO [rank 0] {n}" for n in range(39990, 40000)
    ]
    assert sum(sizes) < 100_000


def test_grep_and_since_keep_whole_records(tmp_path, capsys):
    write(tmp_path, 0, [(0, "old NaN"), (60, "failed\nNaN here"), (61, "fine")])
    assert shown(capsys, tmp_path, "--grep", "^NaN|nothing") == [
        "INFO [rank 0] failed",
        "  | NaN here",
    ]
    assert shown(capsys, tmp_path, "--since", "2027-01-15 08:01:01") == ["INFO [rank 0] fine"]


@pytest.mark.parametrize(
    ("when", "offset"),
    [
        *(("10min", -600), ("1h30m", -5400), (" 2 Hours ago", -7200), ("1.5d", -129600)),
        *(
            ("2027-01-15", -8 * 3600),
            ("2027-01-15 8:01", 60),
            ("2027-01-15T08:00:00.250000Z", 0.25),
        ),
        *(("2027-01-15T13:30+0530", 0), ("2027-01-15 03:00:00 -05", 0)),
    ],
)
def test_times_as_people_type_them(when, offset):
    assert parse_moment("--since", when, START) == START + offset


@pytest.mark.parametrize(
    "option",
    [
        "--since=01/02/2027",
        "--since=30",
        "--since=2027-02-30",
        "--grep=loss(",
        "--tail=-1",
        "--run=new",
    ],
)
def test_a_bad_option_is_named_in_one_line(tmp_path, capsys, option):
    name, value = option.split("=")
    status, _, err = command(capsys, "logs", tmp_path, option)
    assert status == 2 and err.startswith(f"compile-safe-log: {name}={value!r}")
    assert err.count("\n") == 1


def test_json_has_each_ranks_record_with_the_keys_of_a_json_log(tmp_path, capsys):
    write(tmp_path, 0, [(0, "é\ntwo", 25)], format="text")
    handler = (become(1, 4), RankFileHandler(tmp_path, run_id="a", format="json"))[1]
    made = record(1, "é\x1b", 25)
    made.step = 3
    handler.handle(made)
    out = command(capsys, "logs", tmp_path, "--json", "--run", "latest")[1]
    first, second = map(json.loads, out.splitlines())
    assert first == {
        "version": 1,
        "time": "2027-01-15T08:00:00.000000Z",
        "level": "LEVEL",
        "levelno": 25,
        "rank": 0,
        "local_rank": 0,
        "world_size": 4,
        "logger": "job",
        "file": "job.py",
        "line": 1,
        "message": "é\ntwo",
    }
    assert (second["rank"], second["message"], second["extra"]) == (1, "é\x1b", {"step": 3})
    (tmp_path / "saved.jsonl").write_text(out.replace(": 1,", ": 1.0,"))  # as pandas saves it
    assert shown(capsys, tmp_path / "saved.jsonl") == shown(capsys, tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_compressed_and_single_files(tmp_path, capsys, encoding):
    for rank in range(4):
        write(tmp_path, rank, [(rank, f"from {rank}"), (9, "end")])
    whole = shown(capsys, tmp_path)
    for rank in (1, 2):
        [path] = tmp_path.glob(f"rank{rank}.*")
        packed = path.with_name(f"{path.name}.gz")
        packed.write_bytes(gzip.compress(path.read_text().encode(encoding)))
    path.unlink()  # rank 1 keeps both
    assert shown(capsys, tmp_path) == whole and shown(capsys, tmp_path, "--tail=2") == whole[-2:]
    for single in (packed, packed.rename(tmp_path / "from a colleague.GZ")):
        single.write_bytes((tmp_path / "from a colleague.GZ").read_bytes())
        status, out, err = command(capsys, "logs", single)
        assert (status, short(out), err) == (0, ["INFO [rank 2] from 2", "INFO [rank 2] end"], "")
    packed.write_bytes(packed.read_bytes()[:-12])
    status, out, err = command(capsys, "logs", tmp_path)
    assert status == 1 and "from 3" in out and f"{packed} is not a whole gzip file" in err


@pytest.mark.parametrize(
    ("ranks", "said"),
    [
        ("all", "ranks 1,3"),
        ("0-1", "rank 1"),
        ("-1,2", "rank 3"),
        ("0,2-999999999", "ranks 3-999999999"),
        ("2", None),
    ],
)
def test_a_rank_without_a_file_is_pointed_out(tmp_path, capsys, ranks, said):
    for rank in (0, 2):
        write(tmp_path, rank, [(0, "start")])
    status, _, err = command(capsys, "logs", tmp_path, f"--ranks={ranks}")
    assert (status, err) == (
        0,
        f"compile-safe-log: run 0 has no file for {said}.\n" if said else "",
    )


def test_a_line_past_the_limit_is_refused_in_bounded_memory(tmp_path, capsys):
    for rank in range(4):
        write(tmp_path, rank, [(0, "start")])
    [path] = tmp_path.glob("rank1.*")
    os.truncate(path, 1 << 30)
    tracemalloc.start()
    status, out, err = command(capsys, "logs", tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (status, short(out), err.count("\n")) == (1, ["INFO [ranks 0-3] start"], 1)
    assert "more than 16,000,000 characters" in err and peak < 100e6


def test_a_record_past_the_limit_costs_no_other(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(formats, "MAX_LINE", 500)
    write(tmp_path, 0, [(0, "before"), (1, "x" * 600), (2, "after")])
    assert shown(capsys, tmp_path) == ["INFO [rank 0] before", "INFO [rank 0] after"]


def test_following_through_rotation_late_ranks_renames_and_a_new_run(tmp_path):
    logs = tmp_path / "logs"

    def expect(*lines):
        assert sorted(short(follower.stdout.readline())[0] for _ in lines) == sorted(lines)

    with started(tmp_path, "-m", "compile_safe_log", "logs", "logs", "--follow") as follower:
        assert "Waiting" in follower.stderr.readline()
        become(0, 4)
        handler = RankFileHandler(logs, run_id="a", max_bytes=300)
        for step in range(20):
            handler.handle(record(step, f"step {step}"))
            if step % 10 == 9:
                expect(*(f"INFO [rank 0] step {n}" for n in range(step - 9, step + 1)))

        line = "2027-01-15T08:00:00.000000Z INFO [rank ?] job job.py:1: café\n".encode()
        late = logs / "rankX.run0.0123456789ab.log"
        with late.open("ab", buffering=0) as file:
            file.write(line + line[:-2])
            expect("INFO [rank ?] café")
            late.rename(logs / "rank3.run0.0123456789ab.log")
            handler.handle(record(30, "seen the new name"))
            expect("INFO [rank 0] seen the new name")
            time.sleep(0.3)
            file.write(line[-2:])
            assert follower.stdout.readline().endswith(": café\n")

        write(logs, 1, [(40, "again")], run_id="b")
        expect("INFO [rank 1] again")
        follower.send_signal(signal.SIGINT)
        out, err = follower.communicate()
    assert (out, err) == ("", "compile-safe-log: run 1 has begun, and is followed from here on.\n")


def test_following_one_file_from_its_tail(tmp_path):
    handler = RankFileHandler(tmp_path, max_bytes=400)
    for step in range(3):
        handler.handle(record(step, str(step)))
    [path] = tmp_path.glob("*.log")
    with started(tmp_path, "-m", "compile_safe_log", "logs", path.name, "-f", "-n1") as follower:
        seen = [follower.stdout.readline()]
        for step in range(3, 20):
            handler.handle(record(step, str(step)))
        seen += [follower.stdout.readline() for _ in range(3, 20)]
    assert [line.split()[-1] for line in seen] == [str(step) for step in range(2, 20)]
