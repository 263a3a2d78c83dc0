"""Rings made to order, for jobs that are too large or too odd to run, or that need a GPU."""

import json
import time
from zlib import crc32

import pytest
from ranks.rank_jobs import command

from compile_safe_log._ranks.identity import processes
from compile_safe_log._ranks.writing.folder import Folder, OwnFile
from compile_safe_log._recorder.diagnosis import process
from compile_safe_log._recorder.ring import layout
from compile_safe_log._recorder.ring.writer import RingWriter

TORCH = "/venv/lib/python3.11/site-packages/torch"


def at(function, line, *inside):
    return [["/job/train.py", 200, "<module>"], ["/job/train.py", line, function], *inside]


def c10d(name, line=120):
    return at("train", line, [f"{TORCH}/distributed/distributed_c10d.py", 3000, name])


ALL_REDUCE, BARRIER, RECV, SEND = map(c10d, ("all_reduce", "barrier", "recv", "send"))
LOAD, EVALUATE = at("load_batch", 88), at("evaluate", 40)


def rank(
    frames, counts=None, *, exact=False, quiet=20.0, calls=None, beat=None, end=None, **status
):
    """`beat` has more keys for the beat. `end` is the stack at SIGTERM, or the text of a crash."""
    counts = {"0": counts} if isinstance(counts, int) else counts or {}
    held = [quiet - 2] * len(frames)
    thread = {"name": "MainThread", "frames": frames, "held": held, "stayed": held, "calls": calls}
    seen = {
        "changes": 1,
        "quiet": quiet,
        "usual": 0.0,
        "last": "failure" in status,
        "collectives": [[f"{name}@0", count, exact] for name, count in counts.items()],
        "threads": [thread],
    }
    return seen | (beat or {}), frames if end is None else end, status


def nccl(frames, counts, pending=None, **more):
    """`pending` is the number and the kind of an unfinished operation."""
    beat = {"pending": [["0", *pending]]} if pending else more.pop("beat", None)
    return rank(frames, counts, exact=True, beat=beat, **more)


def dumped(frames):
    return "".join(f'  File "{file}", line {n} in {name}\n' for file, n, name in reversed(frames))


def write_at(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def write_beat(path, seen, number, when):
    text = json.dumps(seen).encode()
    block = layout.BEAT.pack(number, when, len(text)) + text
    write_at(path, layout.watch_at(1), layout.CHECKSUM.pack(crc32(block)) + block)


def write_rings(directory, ranks, *, is_live=False, host=None):
    folder, paths, own = Folder(str(directory), "a"), [], processes.identify()
    for number, (seen, end, changes) in enumerate(ranks):
        identity = own._replace(host=host or own.host, boot="earlier", pid=10 + number)
        status = {
            "rank": number,
            "local_rank": number,
            "world_size": len(ranks),
            "host": "node",
            "process": str(identity),
            "parent_pid": 1,
            "started": 1.0,
            "epoch": 0,
            "state": "failed" if "failure" in changes else "running",
            "failure": None,
            **changes,
        }
        paths.append(path := RingWriter(OwnFile.new(folder, number, "ring"), 1, status).file.path)
        # A beat from the future stays fresh, however slow the machine is.
        write_beat(path, seen, 1, time.time() + 600 if is_live else changes.get("beat_time", 100.0))
        if isinstance(end, str):
            write_at(path, layout.file_size(1), end.encode())
        elif not is_live:
            write_at(
                path, layout.STACK_AT, f"Stack (most recent call first):\n{dumped(end)}".encode()
            )
    return paths


@pytest.fixture
def report(tmp_path, capsys):
    """Diagnose a job that has hung, and has then been cancelled."""

    def write_and_diagnose(*ranks, options=("--json",), is_live=False):
        write_rings(tmp_path, ranks, is_live=is_live)
        out = command(capsys, "diagnose", tmp_path, *options)[1]
        return json.loads(out) if options else out

    return write_and_diagnose


@pytest.fixture
def live_report(report, monkeypatch):
    """Diagnose a job whose processes all still run on this host."""

    def beat_again(ring):
        return ring.activity, ring.beat._replace(number=ring.beat.number + 1)

    monkeypatch.setattr(processes, "is_running", lambda *_: True)
    monkeypatch.setattr(process, "read_signs_of_life", beat_again)
    return lambda *ranks, options=(): report(*ranks, options=("--json", *options), is_live=True)


def first(found):
    return next(((each["kind"], each["ranks"]) for each in found["findings"]), None)
