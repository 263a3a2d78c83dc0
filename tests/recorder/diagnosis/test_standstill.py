"""A job that stands still is a finding, however it is read and wherever its ranks are."""

import json
import time
import types

import pytest
from ranks.rank_jobs import command
from recorder.made_up_rings import (
    ALL_REDUCE,
    EVALUATE,
    LOAD,
    at,
    first,
    rank,
    write_beat,
    write_rings,
)

from compile_safe_log._ranks.reading.runs import StoredFile
from compile_safe_log._recorder.diagnosis import examination, job, process
from compile_safe_log._recorder.diagnosis.process import Process

POLL, IDLE = at("wait_for_batch", 7), at("idle", 5)


@pytest.mark.parametrize(
    ("places", "expected"),
    [
        ([LOAD, POLL, POLL], ("apart", [0])),
        ([LOAD, IDLE, IDLE], ("apart", [0])),
        ([POLL, LOAD], ("apart", [1])),
        ([POLL, LOAD, LOAD], ("apart", [1, 2])),
        ([LOAD, EVALUATE], ("stalled", [0, 1])),
        ([LOAD, LOAD, LOAD], ("stalled", [0, 1, 2])),
        ([LOAD], ("stalled", [0])),
    ],
)
@pytest.mark.parametrize(("quiet", "options"), [(301, []), (20, ["--stalled-after=15"])])
def test_past_the_limit(live_report, places, expected, quiet, options):
    ranks = [rank(frames, 9, quiet=quiet, beat={"usual": 400}) for frames in places]
    assert first(live_report(*ranks, options=options)) == expected


@pytest.mark.parametrize(
    ("options", "expected"), [([], None), (["--stalled-after=15"], ("behind", [0]))]
)
def test_a_checkpoint_is_excused_unless_a_limit_is_given(live_report, options, expected):
    ranks = rank(at("save_checkpoint", 3), 8), rank(ALL_REDUCE, 9)
    assert first(live_report(*ranks, options=options)) == expected


def test_a_beat_from_before_the_first_look_convicts_nobody(live_report, monkeypatch):
    looks = []

    def has_gone_on(ring):
        looks.append(ring)
        later = ring.beat._replace(number=len(looks), changes=len(looks), quiet=0.0)
        return ring.activity, later if len(looks) > len(HUNG) else ring.beat

    monkeypatch.setattr(process, "read_signs_of_life", has_gone_on)
    assert first(live_report(*HUNG)) is None


def test_before_the_limit_a_job_in_which_nobody_waits_is_merely_quiet(live_report):
    assert first(live_report(*(rank(each, 9, quiet=290) for each in (LOAD, POLL, POLL)))) is None


@pytest.mark.parametrize(
    ("places", "expected"),
    [
        ([LOAD, None, None], ("apart", [0])),
        ([LOAD, None], ("apart", [0])),
        ([None, LOAD, LOAD, None], ("apart", [1, 2])),
        ([POLL, None, None], None),
        ([ALL_REDUCE, None, None], None),
        ([None, IDLE], None),
        ([IDLE, None, IDLE], None),
    ],
)
@pytest.mark.parametrize("count", [9, None])
def test_while_the_others_only_log(live_report, monkeypatch, places, expected, count):
    look = Process.look_again
    monkeypatch.setattr(Process, "look_again", lambda each: look(each) or not places[each.rank])
    ranks = [rank(each or IDLE, count, quiet=301 if each else 0) for each in places]
    assert first(live_report(*ranks)) == expected


@pytest.fixture
def from_afar(tmp_path, capsys, monkeypatch):
    """Diagnose ranks on another host. Only sleeping and reading take time, and beats go on."""

    def diagnose(ranks, *, per_read=0.0, silent=(), has_had_sigterm=False):
        paths = write_rings(tmp_path, ranks, is_live=not has_had_sigterm, host="far")
        now, plain_open = [1000.0], StoredFile.open

        def sleep(seconds):
            now[0] += seconds

        def open_slowly(file):
            sleep(per_read)
            number = file.name.rank
            when = 1000.0 if number in silent else now[0]
            write_beat(paths[number], ranks[number][0], int(when), when)
            return plain_open(file)

        clock = types.SimpleNamespace(time=lambda: now[0], monotonic=lambda: now[0], sleep=sleep)
        monkeypatch.setattr(StoredFile, "open", open_slowly)
        for module in (examination, job):
            monkeypatch.setattr(module, "time", clock)
        return json.loads(command(capsys, "diagnose", tmp_path, "--json")[1])

    return diagnose


HUNG = [rank(ALL_REDUCE, 9), rank(LOAD, 8), rank(ALL_REDUCE, 9)]


@pytest.mark.parametrize("per_read", [0, 2, 60])
@pytest.mark.parametrize(("silent", "kind"), [((), "behind"), ((1,), "no_exit")])
def test_the_speed_of_reading_changes_nothing(from_afar, per_read, silent, kind):
    found = from_afar(HUNG, per_read=per_read, silent=silent)
    assert [(each["kind"], each["ranks"]) for each in found["findings"]] == [(kind, [1])]


@pytest.mark.parametrize(("silent", "state"), [((), "running"), ((0, 1, 2), "terminated")])
def test_beats_show_that_a_sigterm_was_handled(from_afar, silent, state):
    found = from_afar(HUNG, silent=silent, has_had_sigterm=True)
    assert first(found) == ("behind", [1])
    assert {each["state"] for each in found["ranks"]} == {state}


def test_a_rank_that_ends_in_its_handler_is_judged_as_it_was_at_the_signal(report):
    handling = rank(at("on_sigterm", 3), 9, quiet=0, beat={"at_sigterm": HUNG[1][0]}, end=LOAD)
    assert first(report(HUNG[0], handling, HUNG[2])) == ("behind", [1])


@pytest.mark.parametrize("second_fails", [True, False])
def test_the_failure_before_a_restart_is_told(tmp_path, capsys, second_fails):
    write_rings(tmp_path, [rank(LOAD, quiet=0), rank(LOAD, failure="MemoryError: the cause")])
    end = {"failure": "FileExistsError"} if second_fails else {"state": "exited", "end": ""}
    again = [rank(LOAD, started=time.time(), process=f"h-b-n-{n}-1", **end) for n in (21, 22)]
    write_rings(tmp_path, again)
    status, out, _ = command(capsys, "diagnose", tmp_path)
    told = "Before a restart, rank 1 ended with an uncaught exception: MemoryError: the cause."
    assert status == second_fails and told in out.split("\n\n")[0].splitlines()
    assert told in json.loads(command(capsys, "diagnose", tmp_path, "--json")[1])["notes"]
