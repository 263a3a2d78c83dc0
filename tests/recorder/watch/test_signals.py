"""A crash or a SIGTERM leaves its stack, and the program's own arrangements stay as they were."""

import signal

import pytest
from ranks.rank_jobs import command, finish, python, script, started, wait_until
from recorder.ring_files import ring_in

SET_UP = 'compile_safe_log.setup_logging("logs", flight_recorder=5)'
PRELUDE = """\
import ctypes, faulthandler, resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
own = open("own", "w")
def décode(how):
    how()
"""


def job(folder, *lines):
    return script(folder, PRELUDE + "\n".join(lines))


def first_lines(capsys, folder):
    return command(capsys, "diagnose", folder / "logs")[1].partition("\n\n")[0].splitlines()


@pytest.mark.parametrize(
    ("how", "number", "cause"),
    [
        ("ctypes.CFUNCTYPE(None)(8)", signal.SIGSEGV, "Segmentation fault"),
        ("os.abort", signal.SIGABRT, "Aborted"),
    ],
)
def test_a_crash(tmp_path, capsys, how, number, cause):
    python(tmp_path, job(tmp_path, SET_UP, f"décode({how})"), status=-number)
    first = first_lines(capsys, tmp_path)[0]
    assert first.startswith("Rank 0 crashed in décode (job.py:") and first.endswith(f": {cause}.")


@pytest.mark.parametrize("own", ["", "faulthandler.enable(own)"])
def test_the_beat_says_whether_a_crash_would_be_seen(tmp_path, own):
    python(tmp_path, job(tmp_path, SET_UP, own))
    assert ring_in(tmp_path / "logs").beat.sees_crashes == (not own)


def test_a_forked_childs_crash_is_not_its_parents(tmp_path):
    lines = ("if not os.fork(): os.abort()", "os.wait()", "os._exit(0)")
    python(tmp_path, job(tmp_path, SET_UP, *lines))
    assert not ring_in(tmp_path / "logs").crash


@pytest.mark.parametrize("order", [1, -1], ids=["before", "after"])
@pytest.mark.parametrize("tear_down", ["", "compile_safe_log.teardown_logging()"])
def test_the_programs_own_use_of_faulthandler(tmp_path, order, tear_down):
    own = (
        "faulthandler.enable(own); faulthandler.register(signal.SIGTERM, own, all_threads=False); "
        "faulthandler.dump_traceback_later(0.3, file=own)"
    )
    lines = (
        *[own, SET_UP][::order],
        tear_down,
        "while 'Timeout' not in Path('own').read_text(): time.sleep(0.02)",
        "faulthandler.cancel_dump_traceback_later()",
        "signal.raise_signal(signal.SIGTERM)",
        "os.abort()",
    )
    python(tmp_path, job(tmp_path, *lines), status=-signal.SIGABRT)
    text = (tmp_path / "own").read_text()
    assert "Stack (most recent call first)" in text and "Fatal Python error: Aborted" in text


@pytest.mark.parametrize("order", [1, -1], ids=["before", "after"])
@pytest.mark.parametrize("status", [0, 143])
def test_a_program_that_handles_sigterm_leaves_its_stack(tmp_path, capsys, order, status):
    handle = f"signal.signal(signal.SIGTERM, lambda *_: sys.exit({status}))"
    # A read that the kernel restarted would never let the handler run.
    block = "décode(lambda: (Path('ready').touch(), os.read(os.pipe()[0], 1)))"
    run = ("-m", "compile_safe_log", "run")
    with started(tmp_path, *run, job(tmp_path, *[handle, SET_UP][::order], block)) as process:
        wait_until((tmp_path / "ready").exists)
        process.terminate()
        finish(process, status)
    ended, place = first_lines(capsys, tmp_path)
    assert ended.startswith("Rank 0 ended on SIGTERM") and place.startswith(
        "Rank 0 was in <lambda>"
    )


def test_handlers_come_and_go_as_lightning_sets_them(tmp_path):
    lines = (
        SET_UP,
        "for handler in (lambda *_: print('handled'), signal.SIG_IGN):",
        "    assert signal.signal(signal.SIGTERM, handler) is signal.SIG_DFL",
        "    signal.raise_signal(signal.SIGTERM)",
        "    assert signal.signal(signal.SIGTERM, signal.SIG_DFL) is handler",
        "sys.stdout.flush()",
        "décode(lambda: signal.raise_signal(signal.SIGTERM))",
    )
    assert python(tmp_path, job(tmp_path, *lines), status=-signal.SIGTERM).stdout == "handled\n"
    assert "<lambda>" in ring_in(tmp_path / "logs").sigterm_stack


def test_a_handler_written_in_c_is_left_alone(tmp_path):
    lines = (
        "libc = ctypes.CDLL(None)",
        "libc.signal(signal.SIGTERM, libc._exit)",
        SET_UP,
        "signal.raise_signal(signal.SIGTERM)",
    )
    python(tmp_path, job(tmp_path, *lines), status=signal.SIGTERM)
    assert not ring_in(tmp_path / "logs").sigterm_stack
