"""Each kind of finding, from rings that real processes wrote."""

import json
import os
import struct

import pytest
from ranks.rank_jobs import command, python, script, started, wait_until

from compile_safe_log._recorder.ring import layout

# Forks a process for each rank. The test's `work` runs in each, and `stay()` holds a rank alive.
JOB = """
    import ctypes, socket
    def stay():
        Path(f"ready.{{RANK}}").touch()
        wait_for("never")
    def sleep():
        Path(f"ready.{{RANK}}").touch()
        time.sleep(600)
    def die():
        os.kill(os.getpid(), signal.SIGKILL)
    def steps(count):
        for step in range(count):
            log.info("step %d", step)
            with recorder.span("all_reduce", step=step):
                pass
    def work():
        {work}
    children = []
    for RANK in {ranks}:
        os.environ.update(RANK=str(RANK), WORLD_SIZE="4")
        children.append(os.fork())
        if not children[-1]:
            {before}
            compile_safe_log.setup_logging("logs", run_id="a", flight_recorder=20, console_ranks=3)
            recorder = compile_safe_log.get_flight_recorder()
            work()
            sys.exit()
    signal.signal(signal.SIGTERM, lambda *_: [os.kill(child, 9) for child in children])
    while children:
        children.remove(os.wait()[0])
"""

HOLD_THE_GIL = "ctypes.PyDLL(None).sleep(600)"


def job(folder, *work, ranks=range(4), before="pass"):
    return script(folder, JOB.format(work="\n        ".join(work), ranks=ranks, before=before))


@pytest.fixture
def diagnose(tmp_path, capsys):
    def run(*options):
        status, out, _ = command(capsys, "diagnose", tmp_path / "logs", "--json", *options)
        report = json.loads(out)
        assert status == bool(report["findings"])
        return [(finding["kind"], finding["ranks"]) for finding in report["findings"]]

    return run


@pytest.fixture
def diagnose_live(tmp_path, diagnose):
    def run(name, staying=4, stalled_after="0.2"):
        with started(tmp_path, name):
            wait_until(lambda: len(list(tmp_path.glob("ready.*"))) == staying)
            return diagnose(*(["--stalled-after", stalled_after] if stalled_after else []))

    return run


@pytest.fixture
def text_live(tmp_path, capsys):
    def run(name):
        with started(tmp_path, name):
            wait_until(lambda: len(list(tmp_path.glob("ready.*"))) == 4)
            return command(capsys, "diagnose", tmp_path / "logs", "--stalled-after=1")[1]

    return run


def test_ranks_that_exit_cleanly_may_do_unequal_work(tmp_path, diagnose):
    python(tmp_path, job(tmp_path, "steps(2 + RANK)", "recorder.record('never retired')"))
    assert diagnose() == []


def test_a_missing_rank(tmp_path, diagnose):
    python(tmp_path, job(tmp_path, "steps(2)", ranks=[0, 1, 3]))
    assert diagnose() == [("missing", [2])]


def test_the_report_leads_with_the_finding_and_groups_the_rest(tmp_path, capsys):
    work = ("steps(30)", "if RANK == 2: log.warning('last \\x1b[2J words'); die()", "steps(1)")
    python(tmp_path, job(tmp_path, *work))
    status, out, _ = command(capsys, "diagnose", tmp_path / "logs")
    findings, _, victim, others = out.split("\n\n")
    assert status == 1
    assert findings.startswith("Rank 2 ended without a clean exit")
    assert 'behind: reached span "all_reduce" 30 times, against 31 on ranks 0-1,3.' in findings
    assert victim.startswith("Rank 2: no clean exit") and victim.endswith(r"last \x1b[2J words")
    assert others.startswith("Ranks 0-1,3: exited (they agree")


def test_the_odd_exception_comes_before_the_one_that_it_caused(tmp_path, diagnose):
    work = "raise RuntimeError('out of memory' if RANK == 3 else f'peer {RANK} hung up')"
    python(tmp_path, job(tmp_path, work))
    assert diagnose() == [("failed", [3]), ("failed", [0, 1, 2])]


def test_a_rank_that_exits_and_so_brings_the_others_down(tmp_path, diagnose):
    work = ("if RANK == 2: sys.exit(1)", "assert RANK", "signal.raise_signal(signal.SIGTERM)")
    python(tmp_path, job(tmp_path, *work))
    assert diagnose() == [("failed", [0]), ("exited", [2]), ("terminated", [1, 3])]


def test_an_exception_under_the_run_command(tmp_path, diagnose):
    flags = ("--log-dir=logs", "--flight-recorder=5")
    name = script(tmp_path, "raise KeyError")
    python(tmp_path, "-m", "compile_safe_log", "run", *flags, name, status=1)
    assert diagnose() == [("failed", [0])]


def test_a_replaced_excepthook_does_not_hide_the_exception(tmp_path, diagnose):
    python(tmp_path, job(tmp_path, "sys.excepthook = print", "assert RANK != 1"))
    assert diagnose() == [("failed", [1])]


def test_a_death_after_dict_config_is_still_seen(tmp_path, diagnose):
    work = ("import logging.config as c", "c.dictConfig({'version': 1})", "if RANK == 1: die()")
    python(tmp_path, job(tmp_path, *work))
    assert diagnose() == [("killed", [1])]


def test_an_exception_in_a_child_of_mp_spawn(tmp_path, capsys):
    body = """
        def work(index):
            compile_safe_log.setup_logging("logs", flight_recorder=5)
            raise KeyError("lr")
        import torch.multiprocessing as mp
        compile_safe_log.setup_logging("silent", flight_recorder=5)
        mp.start_processes(lambda index: None, nprocs=2, start_method="fork")
        compile_safe_log.teardown_logging()
        mp.start_processes(work, start_method="fork")
    """
    python(tmp_path, script(tmp_path, body), status=1)
    assert "ranks 0-1: exited" in command(capsys, "diagnose", tmp_path / "silent")[1]
    out = command(capsys, "diagnose", tmp_path / "logs")[1]
    assert out.startswith("Rank 0 ended with an uncaught exception: KeyError: 'lr'.")


def test_progress_is_compared_by_count_whatever_the_clocks_and_rank_0s_chatter(tmp_path, diagnose):
    clock = "real = time.time; time.time = lambda: real() + 3600 * (RANK == 1)"
    work = ("steps(5 if RANK == 1 else 6)", "for _ in range(9 * (RANK == 0)): log.info('chat')")
    python(tmp_path, job(tmp_path, *work, "die()", before=clock))
    assert diagnose() == [("behind", [1]), ("killed", [0, 1, 2, 3])]


def test_a_rank_that_has_missed_a_reset_is_behind(tmp_path, diagnose):
    python(tmp_path, job(tmp_path, "steps(5)", "if RANK: recorder.reset(); steps(1)", "die()"))
    assert diagnose()[0] == ("behind", [0])


def test_a_process_that_has_been_several_ranks(tmp_path, capsys):
    body = """
        for rank in "012":
            os.environ.update(RANK=rank, WORLD_SIZE="3")
            compile_safe_log.FlightRecorder("logs", run_id="a").close()
    """
    python(tmp_path, script(tmp_path, body))
    out = command(capsys, "diagnose", tmp_path / "logs")[1]
    assert out.startswith("No fault found (ranks 0-2: recorder closed)")


def test_a_worker_does_not_stand_in_for_its_rank(tmp_path, capsys, diagnose):
    work = (
        "steps(3)",
        "if RANK == 1 and not os.fork(): log.info('w'); die()",
        "if RANK == 1: os.wait()",
    )
    python(tmp_path, job(tmp_path, *work))
    assert diagnose() == []
    assert "a child of rank 1, ended" in command(capsys, "diagnose", tmp_path / "logs")[1]


def test_a_rank_that_never_enters_the_first_collective(tmp_path, diagnose_live):
    name = job(tmp_path, "if RANK != 2: recorder.record('all_reduce')", "stay()")
    assert diagnose_live(name) == [("behind", [2]), ("open_span", [0, 1, 3])]


def test_ranks_whose_stacks_agree_may_have_logged_unequally(tmp_path, text_live):
    name = job(tmp_path, "for step in range(3 - (RANK == 2)): log.info('step')", "sleep()")
    assert text_live(name).startswith("The ranks agree: all stand in sleep (job.py:")


@pytest.mark.parametrize(
    "host", ["pass", "socket.gethostname = lambda: 'far'"], ids=["here", "far"]
)
def test_a_rank_in_a_loop_of_its_own(tmp_path, text_live, host):
    work = (
        "def spin():",
        "    Path('ready.1').touch()",
        "    while True:",
        "        time.sleep(0.01)",
        "spin() if RANK == 1 else sleep()",
    )
    first, own, others = text_live(job(tmp_path, *work, before=host)).splitlines()[:3]
    assert first.startswith("Rank 1 is not where the others are: ranks 0,2-3 stopped in sleep")
    assert own.startswith("Rank 1 has been in spin (job.py:")
    assert others.startswith("Ranks 0,2-3 have been in sleep (job.py:")


@pytest.mark.parametrize(
    ("freeze", "cause"),
    [
        (HOLD_THE_GIL, "as when a C call holds the GIL."),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "such as SIGSTOP, or by a debugger."),
    ],
    ids=["gil", "sigstop"],
)
def test_a_frozen_rank(tmp_path, text_live, freeze, cause):
    work = (
        "ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0)  # py-spy may read it",
        f"def decode(): Path('ready.2').touch(); {freeze}",
        "decode() if RANK == 2 else sleep()",
    )
    first, own = text_live(job(tmp_path, *work)).splitlines()[:2]
    assert first.startswith("Rank 2 is frozen: no sign of life for ") and first.endswith(cause)
    assert own.startswith("Rank 2 is in decode (job.py:")


def test_a_rank_that_freezes_just_after_a_checkpoint_needs_no_py_spy(
    tmp_path, text_live, monkeypatch
):
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    work = (
        "def save_checkpoint():",
        "    while b'save_checkpoint' not in next(Path('logs').glob('rank2*ring')).read_bytes():",
        "        time.sleep(0.05)",
        f"if RANK == 2: save_checkpoint(); Path('ready.2').touch(); {HOLD_THE_GIL}",
        "sleep()",
    )
    name = job(tmp_path, *work)
    assert text_live(name).startswith("Rank 2 is frozen")


def test_ranks_that_learn_their_rank_and_never_record_again(tmp_path, diagnose):
    body = """
        compile_safe_log.setup_logging("logs", run_id="a", flight_recorder=5)
        os.environ.update(RANK="1", WORLD_SIZE="2")
        wait_for("logs/rank1.*.ring")
        compile_safe_log.get_flight_recorder().acquire()  # until the status is written
        os._exit(0)
    """
    python(tmp_path, script(tmp_path, body))
    assert ("killed", [1]) in diagnose()


def test_open_spans_with_different_fields_do_not_agree(tmp_path, text_live):
    out = text_live(job(tmp_path, "recorder.record('sync', step=7 + (RANK != 1))", "sleep()"))
    assert "with different fields: step=7 on rank 1; step=8 on ranks 0,2-3." in out
    assert "Ranks 0,2-3: running (they agree" in out and "Rank 1: running" in out


@pytest.mark.parametrize("variables", ["", "env -u RANK -u WORLD_SIZE"])
def test_a_helper_script_does_not_hide_its_ranks_death(tmp_path, diagnose, variables):
    script(
        tmp_path, "compile_safe_log.setup_logging('logs', run_id='a', flight_recorder=5)", "h.py"
    )
    helper = f"os.system(f'{variables} {{sys.executable}} h.py; true')"
    python(tmp_path, job(tmp_path, f"if RANK == 1: {helper}; die()"))
    assert diagnose() == [("killed", [1])]


def test_an_exit_status_under_the_run_command(tmp_path, capsys):
    flags = ("--log-dir=logs", "--flight-recorder=5")
    name = script(tmp_path, "def check(): sys.exit('the checkpoint is corrupt')\ncheck()")
    python(tmp_path, "-m", "compile_safe_log", "run", *flags, name, status=1)
    first, place = command(capsys, "diagnose", tmp_path / "logs")[1].splitlines()[:2]
    assert first == "Rank 0 exited with status 1: the checkpoint is corrupt."
    assert place.startswith("Rank 0 was in check (job.py:")


def test_a_threads_failure_comes_after_a_death_and_an_outlived_childs_is_a_note(tmp_path, capsys):
    work = (
        "import multiprocessing, threading",
        "if RANK == 3: die()",
        "kind = [threading.Thread, multiprocessing.get_context('fork').Process, None][RANK]",
        "fail = lambda: {}[chr(92) * 999]  # the longest text that a status can get",
        "if kind: (each := kind(target=fail, name='side')).start(); each.join()",
    )
    python(tmp_path, job(tmp_path, *work))
    lines = command(capsys, "diagnose", tmp_path / "logs")[1].splitlines()
    assert lines[0].startswith("Rank 3 ended without a clean exit")
    assert lines[1].startswith("Rank 0 had an uncaught exception in thread 'side': KeyError")
    assert "child" not in "".join(lines[: lines.index("")])
    assert ", a child of rank 1, ended: KeyError" in lines[-1]


def test_a_ring_without_a_watch_is_read_whole(tmp_path, capsys):
    python(tmp_path, job(tmp_path, "steps(2 + (RANK != 1))", "die()"))
    for path in tmp_path.glob("logs/*.ring"):
        os.truncate(path, 53248 + 20 * 512)
    report = json.loads(command(capsys, "diagnose", tmp_path / "logs", "--json")[1])
    assert report["findings"][0]["ranks"] == [1] and not report["notes"]


def test_a_heartbeat_does_not_hide_a_hang(tmp_path, diagnose):
    work = (
        "steps(2)",
        "if RANK != 2: recorder.record('all_reduce')",
        "Path(f'ready.{RANK}').touch()",
    )
    with started(tmp_path, job(tmp_path, *work, "while True: log.info('alive'); time.sleep(0.3)")):
        wait_until(lambda: len(list(tmp_path.glob("ready.*"))) == 4)
        assert wait_until(lambda: diagnose("--stalled-after=1"))[0] == ("behind", [2])


def test_a_long_step_is_no_alarm_when_the_steps_before_it_were_as_long(tmp_path, diagnose_live):
    clock = "now = [time.time() - 310]; time.time = lambda: now[0]"
    work = (
        "for _ in range(3):",
        "    with recorder.span('step'): now[0] += 90",
        "recorder.record('step')",
    )
    assert diagnose_live(job(tmp_path, *work, "stay()", before=clock), stalled_after=None) == []


def test_of_another_host_only_the_silence_is_claimed(tmp_path, capsys):
    name = job(
        tmp_path, "steps(2)", "if RANK == 3: die()", before="socket.gethostname = lambda: 'far'"
    )
    python(tmp_path, name)
    out = command(capsys, "diagnose", tmp_path / "logs", "--stalled-after=0")[1]
    assert "Rank 3 has recorded no exit: hung, busy or killed" in out


def test_damaged_and_newer_files_are_named_and_the_rest_are_read(tmp_path, capsys):
    python(tmp_path, job(tmp_path, "steps(2)"))
    _, torn, newer, junk = sorted(tmp_path.glob("logs/*.ring"))
    with torn.open("r+b") as file:
        file.seek(layout.RING_AT + layout.TEXT_AT)
        file.write(b"\xff")
        file.seek(layout.STATUS_AT[0] + 20)
        file.write(b"\xff")
    with newer.open("r+b") as file:
        file.seek(8)
        file.write(struct.pack("<I", 2))
    junk.write_text("not a ring, though named like one")
    out = command(capsys, "diagnose", tmp_path / "logs")[1]
    assert out.startswith("Nothing is known of ranks 2-3")
    assert "Ranks 0-1: exited" in out
    assert f"{torn} has 1 torn entry, skipped." in out
    assert f"{newer} has format version 2" in out
    assert f"{junk} is damaged" in out


def test_a_run_without_rings_says_how_to_get_them(tmp_path, capsys):
    python(tmp_path, script(tmp_path, "compile_safe_log.setup_logging('logs')"))
    status, _, err = command(capsys, "diagnose", tmp_path / "logs")
    assert status == 2 and "has no flight recorder files. Turn the recorder on" in err
