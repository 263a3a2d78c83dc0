"""Programs that get in the way of their own logging: signals, a cleared folder, other handlers."""

import io
import logging
import logging.handlers
import queue
import shutil
import sys
import threading

import pytest
from ranks.rank_jobs import become, command, folders_in, logged, python, script, wait_until

from compile_safe_log import setup_logging, teardown_logging
from compile_safe_log._ranks.file_names import FileName
from compile_safe_log._ranks.writing import file_handler
from compile_safe_log.handlers import RankFileHandler

log = logging.getLogger("job")


@pytest.fixture(autouse=True)
def plain_logger(monkeypatch):
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(file_handler, "_CHECK_SECONDS", 0)


def test_a_record_may_interrupt_another_at_any_line(tmp_path):
    """As a signal handler's does. It must be in the file when it returns, in case it then exits."""
    log.addHandler(RankFileHandler(tmp_path, format="json", max_bytes=900))
    nested = []

    def interrupt(frame, event, _):
        if "_ranks/writing" not in frame.f_code.co_filename:
            return None
        if event == "line" and next(countdown, None) == 0:
            nested.append(f"nested {len(nested)}")
            log.warning(nested[-1])
            newest = sorted(tmp_path.glob("*.log"), key=lambda path: FileName.parse(path.name).part)
            assert any(f'"{nested[-1]}"' in path.read_text() for path in newest[-2:])
        return interrupt

    for step in range(200):
        countdown = iter(range(step // 2, -1, -1))
        sys.settrace(interrupt)
        try:
            log.warning(f"step {step}")
        finally:
            sys.settrace(None)
    assert len(nested) > 100
    assert sorted(logged(tmp_path)[0]) == sorted([*nested, *(f"step {n}" for n in range(200))])


@pytest.mark.parametrize("remade", ["out", "out/logs"])
def test_a_folder_that_is_cleared_and_made_again(tmp_path, capsys, remade):
    logs = tmp_path / "out/logs"
    RankFileHandler(logs, run_id="earlier")
    handlers = []
    for rank in (0, 1):
        become(rank, 3)
        handlers.append(RankFileHandler(logs, format="json", run_id="a"))
    log.handlers = handlers[1:]
    log.warning("before")
    shutil.rmtree(tmp_path / "out")
    log.warning("between")
    (tmp_path / remade).mkdir(parents=True)  # which fails if the handler has been there first
    log.warning("after")
    assert logged(logs) == {1: ["before", "between", "after"]}
    assert capsys.readouterr().err.count("was deleted while in use") == 1

    write_as = {0: handlers[0], 2: None}  # one that was silent, and one that starts late
    for rank, handler in write_as.items():
        become(rank, 3)
        log.handlers = [handler or RankFileHandler(logs, format="json", run_id="a")]
        log.warning("late")
    assert command(capsys, "logs", logs)[1].count("\n") == 4
    RankFileHandler(logs, run_id="next")
    assert folders_in(logs) == ["run_0"] and len(logged(logs / "run_0")) == 3


@pytest.mark.parametrize("ending", ["silence", "exit"])
def test_a_file_that_nobody_makes_room_for_comes_back_too(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(file_handler, "_GRACE_SECONDS", 0.05 if ending == "silence" else 99)
    setup_logging(tmp_path / "logs", format="json", max_bytes=1)
    shutil.rmtree(tmp_path / "logs")
    log.info("one")
    log.info("two")
    if ending == "exit":
        teardown_logging()
    wait_until(lambda: logged(tmp_path / "logs") == {0: ["one", "two"]})


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("log.info('after'); os.write(1, b'native'); os.kill(os.getpid(), 9)", -9),
        ("wait_for('out/logs/*.ring'); recorder.record('x'); os.kill(os.getpid(), 9)", -9),
        ("raise KeyError", 1),
    ],
    ids=["a record", "silence", "failure"],
)
def test_the_ring_and_the_relay_follow_a_cleared_folder(tmp_path, capsys, ending, status):
    body = f"""
        import shutil
        compile_safe_log.setup_logging("out/logs", flight_recorder=9, capture_output=True)
        recorder = compile_safe_log.get_flight_recorder()
        log.info("before")
        shutil.rmtree("out")
        os.mkdir("out")
        time.sleep(0.001)
        {ending}
    """
    python(tmp_path, script(tmp_path, body), status=status)
    logs = tmp_path / "out/logs"
    assert "before" in command(capsys, "diagnose", logs, "--json")[1]
    if "native" in ending:
        lines = command(capsys, "logs", logs)[1].splitlines()
        assert [line.split()[-1] for line in lines] == ["before", "after", "native"]


def test_a_closed_file_that_is_deleted_is_not_lost_silently(tmp_path, capsys):
    log.addHandler(handler := RankFileHandler(tmp_path / "logs", format="json"))
    log.warning("before")
    handler.close()
    shutil.rmtree(tmp_path / "logs")
    log.warning("after")
    assert logged(tmp_path / "logs") == {0: ["after"]}
    assert capsys.readouterr().err.count("was deleted, and starts again") == 1


def test_a_folder_that_is_deleted_after_its_last_record_stays_away(tmp_path):
    setup_logging(tmp_path / "logs", flight_recorder=5)
    log.info("one")
    shutil.rmtree(tmp_path / "logs")
    teardown_logging()
    assert not list(tmp_path.iterdir())


def test_a_reused_id_joins_its_run_and_warns_if_a_later_one_exists(tmp_path):
    body = "compile_safe_log.setup_logging('logs', run_id=sys.argv[1], flight_recorder=5)"
    said = [python(tmp_path, script(tmp_path, body), name).stderr for name in "aaba"]
    assert said[:3] == ["", "", ""] and said[3].count("\n") == 1
    assert "joins it although a later run exists. Read it with --run 0" in said[3]
    assert len(list(tmp_path.glob("logs/rank0.run0.*.log"))) == 1


class ToLogger:
    def __init__(self, pattern):
        self.pattern = pattern

    def write(self, text):
        for line in text.strip().splitlines():
            log.error(self.pattern, line)

    def flush(self):
        pass


@pytest.mark.parametrize("pattern", ["%s", "stderr: %s"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_stderr_that_leads_to_a_logger(tmp_path, monkeypatch, when, pattern):
    console = io.StringIO()
    monkeypatch.setattr(sys, "__stderr__", console)
    monkeypatch.setattr(sys, "stderr", ToLogger(pattern) if when == "before" else console)
    setup_logging(tmp_path, format="json")
    if when == "after":
        sys.stderr = ToLogger(pattern)
    log.info("one\ntwo")
    print("three", file=sys.stderr)
    assert logged(tmp_path) == {0: ["one\ntwo", pattern % "three"]}
    assert [console.getvalue().count(word) for word in ("one", "two", "three")] == [1, 1, 1]


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("kind", ["listener", "late listener", "buffer", "own thread"])
def test_a_console_handler_behind_a_queue(tmp_path, capsys, kind, rank):
    become(rank, 2)
    console, waiting = logging.StreamHandler(sys.stdout), queue.Queue()
    listener = logging.handlers.QueueListener(waiting, console)
    if kind == "listener":
        listener.start()
    setup_logging(tmp_path, format="json", run_id="a")
    buffer = logging.handlers.MemoryHandler(10, target=console)
    log.addHandler(buffer if kind == "buffer" else logging.handlers.QueueHandler(waiting))
    log.info("hello")
    buffer.flush()
    if kind == "own thread":
        thread = threading.Thread(target=lambda: console.handle(waiting.get()))
        thread.start()
        thread.join()
    elif kind == "late listener":
        listener.start()
    if "listener" in kind:
        listener.stop()
    out, err = capsys.readouterr()
    assert (out + err).count("hello") == 1 - rank and logged(tmp_path) == {rank: ["hello"]}
    if kind in ("listener", "buffer"):
        assert err == ""  # the program's own handler is the one to show it


class OwnDispatch(logging.Logger):
    def callHandlers(self, record):
        for handler in self.handlers:
            if record.levelno >= handler.level:
                handler.handle(record)


class OwnHandle(logging.Logger):
    def handle(self, record):
        for handler in self.handlers if record.msg != "secret" else ():
            if record.levelno >= handler.level:
                handler.handle(record)


class CallsSuper(logging.Logger):
    def callHandlers(self, record):
        super().callHandlers(record)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("kind", [OwnDispatch, OwnHandle, CallsSuper])
def test_a_logger_that_calls_its_handlers_itself(tmp_path, capsys, kind, rank):
    become(rank, 2)
    setup_logging(tmp_path, format="json", run_id="a")
    logger = kind("job")
    logger.addFilter(lambda record: record.msg != "secret")
    logger.addHandler(logging.StreamHandler(sys.stdout))
    logger.handlers[0].setLevel(logging.WARNING)
    for level, message in ((logging.INFO, "quiet"), (logging.WARNING, "loud"), (50, "secret")):
        logger.log(level, message)
    assert capsys.readouterr() == ("" if rank else "loud\n", "")
    assert logged(tmp_path) == {rank: ["loud"] if kind is OwnHandle else ["quiet", "loud"]}
