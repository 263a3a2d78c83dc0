"""A job tells of its own hang. Its ranks are real, with made-up counts and quick watches."""

import os

import pytest
from ranks.rank_jobs import finish, records, script, started, wait_until

from compile_safe_log._ranks.writing.folder import Folder
from compile_safe_log._recorder import announcer
from compile_safe_log._settings import ranks

JOB = """
    from compile_safe_log._recorder.diagnosis import examination, process
    from compile_safe_log._recorder.watch import watch
    watch.BEAT_SECONDS = 0.05
    watch.QUIET_SECONDS = process.QUIET_SECONDS = examination._TWO_SAMPLES = 0.2
    examination.FROZEN_SECONDS = 600
    def read_batch(step):
        while not os.path.exists(f"go.{step}"): time.sleep(0.02)
    def all_reduce(step): wait_for(f"go.{step}")
    for RANK in range(4):
        if os.fork():
            continue
        os.environ.update(RANK=str(RANK), WORLD_SIZE="4")
        step = 0
        watch.count_collectives = lambda: [("0@0", step + (RANK != 2), True)]
        options = {"console_ranks": "none", "errors_from_all_ranks": False, "format": "json"}
        compile_safe_log.setup_logging("logs", run_id="a", flight_recorder=5, **options)
        Path(f"ready.{RANK}").touch()
        wait_for("ready.*", 4)
        os.environ["COMPILE_SAFE_LOG_HANG_AFTER"] = "0.5s"
        compile_safe_log.setup_logging("logs", run_id="a", flight_recorder=5, **options)
        for step in (10, 20):
            read_batch(step) if RANK == 2 else all_reduce(step)
        step = 30
        sys.exit()
    sys.exit(any(os.wait()[1] for _ in range(4)))
"""


def test_one_rank_speaks_once_for_each_stall_and_the_job_goes_on(tmp_path):
    def told(count):
        found = (
            record["message"] for each in records(tmp_path / "logs").values() for record in each
        )
        return [text for text in found if f"started {count} collectives" in text]

    def wait_for_later_turns():
        before, later = {*tmp_path.glob("logs/.launches/0/turn-*")}, set()
        wait_until(
            lambda: (
                later.update(tmp_path.glob("logs/.launches/0/turn-*")) or len(later - before) > 1
            )
        )

    with started(tmp_path, script(tmp_path, JOB)) as job:
        for step in (10, 20):
            wait_until(lambda step=step: told(step))
            wait_for_later_turns()
            (tmp_path / f"go.{step}").touch()
        stderr = finish(job).stderr
    for step in (10, 20):
        [text] = told(step)
        finding = f"Rank 2 is behind: it has started {step} collectives"
        assert text.startswith(finding) and "read_batch" in text
        assert stderr.count(f"compile-safe-log: {finding}") == 1


@pytest.mark.parametrize("has_room", [True, False])
def test_of_many_ranks_one_reads_the_rings(tmp_path, monkeypatch, has_room):
    folder, readers = Folder(str(tmp_path), "a"), []
    monkeypatch.setattr(announcer._thread, "start_new_thread", lambda run, _: run())
    monkeypatch.setattr(announcer.Announcer, "_examine", lambda self: readers.append(self))
    monkeypatch.setattr(announcer, "time", type("Clock", (), {"time": int, "sleep": int}))
    monkeypatch.setattr(os, "unlink", lambda _: None)  # the turn is not over
    folder._membership += "/nowhere" * (not has_room)
    for rank in range(100):
        place = announcer.placement.tracker.placement._replace(rank=rank)
        monkeypatch.setattr(announcer.placement.tracker, "placement", place)
        each = announcer.Announcer(folder, 300)
        for quiet in (0, 299, 300, 301):
            each.after_beat(quiet)
    announcer.Announcer(Folder(str(tmp_path / "off"), "a"), 0).after_beat(10**6)
    assert len(readers) == 1


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        (None, 300),
        ("On", 300),
        ("1", 1),
        (90, 90),
        ("'10 min'", 600),
        *((off, 0) for off in ("0", "OFF", "never", False)),
    ],
)
def test_hang_after_as_people_type_it(value, seconds):
    assert ranks.resolve_one("hang_after", value) == seconds


@pytest.mark.parametrize("value", ["-5", "soon"])
def test_a_bad_hang_after(value):
    with pytest.raises(ValueError, match=f"hang_after='{value}' is not a duration. Use"):
        ranks.resolve_one("hang_after", value)
