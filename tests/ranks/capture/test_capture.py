"""Real processes, since what is captured is a process's own descriptors."""

import contextlib
import fcntl
import json
import os
import pty
import signal
import subprocess
import sys
import termios
import textwrap

import pytest
from ranks.rank_jobs import (
    TIMEOUT,
    command,
    finish,
    python,
    records,
    script,
    started,
    torchrun,
)

SET_UP = """\
import ctypes, subprocess, warnings
libc = ctypes.PyDLL(None)  # its calls keep the GIL
def set_up(**options):
    options = {"format": "json", "run_id": "a", "capture_output": True, **options}
    compile_safe_log.setup_logging("logs", **options)
"""


def job(folder, body):
    return script(folder, SET_UP + textwrap.dedent(body))


def run(folder, body, rank=0, status=0, **variables):
    variables = {"RANK": str(rank), "WORLD_SIZE": "2", "PYTHONUNBUFFERED": "", **variables}
    return python(folder, job(folder, body), status=status, **variables)


def said(folder, rank=0):
    return [(each["logger"], each["message"]) for each in records(folder / "logs")[rank]]


def in_ring(folder, capsys, index=0):
    report = json.loads(command(capsys, "diagnose", folder / "logs", "--json", "--last=50")[1])
    return [entry["text"] for entry in report["ranks"][index]["entries"]]


@pytest.mark.parametrize("rank", [0, 1])
def test_every_kind_of_output_is_stored_once_and_obeys_the_filter(tmp_path, capsys, rank):
    body = """
        early = logging.getLogger("early")
        early.addHandler(logging.StreamHandler())
        write = sys.stdout.write
        set_up(flight_recorder=True)
        print("<print>")
        write("<bound>\\n")
        sys.stderr.buffer.write(b"<bytes>\\n")
        warnings.warn("<" + "warn>")
        log.info("<record>")
        early.info("<handler>")
        libc.puts(b"<puts>")
        os.write(2, b"<write>\\n")
        subprocess.run(["echo", "<child>"])
        print("<unfinished>", end="")
    """
    done = run(tmp_path, body, rank)
    expected = [
        *(("stdout", f"<{word}>") for word in ("print", "bound", "puts", "child", "unfinished")),
        *(("stderr", "<bytes>"), ("stderr", "<write>"), ("py.warnings", "UserWarning: <warn>")),
        *(("job", "<record>"), ("early", "<handler>")),
    ]
    assert sorted(said(tmp_path, rank)) == sorted(expected)
    assert sorted(in_ring(tmp_path, capsys)) == sorted(text for _, text in expected)
    assert len(list(tmp_path.glob("logs/*.log"))) == 1
    if rank:
        assert (done.stdout, done.stderr) == ("", "")
    else:
        assert done.stdout == "<puts>\n<child>\n<print>\n<bound>\n<unfinished>"
        assert [done.stderr.count(text) for name, text in expected if name != "stdout"] == [1] * 5


@pytest.mark.parametrize(
    ("death", "status"),
    [("ctypes.string_at(0)", -signal.SIGSEGV), ("libc.kill(os.getpid(), 9)", -signal.SIGKILL)],
)
def test_last_words(tmp_path, capsys, death, status):
    body = f"""
        sys.setswitchinterval(1000)  # so that no thread of the rank can help
        set_up(flight_recorder=True)
        span = compile_safe_log.get_flight_recorder().record("step")
        print("begun", end="")
        libc.printf(b"from printf\\n")
        libc.write(2, b"half a line", 11)
        {death}
    """
    done = run(tmp_path, body, status=status)
    words = {"begun", "from printf", "half a line"}
    for stored in ([text for _, text in said(tmp_path)], in_ring(tmp_path, capsys)):
        assert [sum(text.startswith(word) for text in stored) for word in words] == [1, 1, 1]
    assert done.stdout == "from printf\n" and done.stderr.startswith("half a line")


def test_c_code_that_holds_the_gil_can_write_more_than_a_pipe_holds(tmp_path):
    body = """
        set_up(max_bytes="200kB")
        flood = b"".join(b"%05d %s\\n" % (n, b"x" * 100) for n in range(5000))
        libc.write(1, flood, len(flood))
        print("y" * 200_000)
    """
    assert len(run(tmp_path, body).stdout) == 5000 * 107 + 200_001
    texts = [text for _, text in said(tmp_path)]
    assert [text[:5] for text in texts if "x" in text] == [f"{n:05d}" for n in range(5000)]
    assert "y" * 200_000 in texts and len(list(tmp_path.glob("logs/*.log"))) > 1


def test_prints_and_records_keep_their_order_in_one_file(tmp_path):
    body = """
        set_up(format="%(message)s")
        for step in range(200):
            print(step) if step % 2 else log.info(step)
    """
    with open(tmp_path / "out", "w") as out:
        words = [sys.executable, job(tmp_path, body)]
        subprocess.run(words, cwd=tmp_path, stdout=out, stderr=out, check=True, timeout=TIMEOUT)
    assert (tmp_path / "out").read_text().split() == [str(step) for step in range(200)]


@pytest.mark.parametrize("rank", ["0", "1"])
def test_a_terminal_stays_one_for_tqdm_and_pdb(tmp_path, rank):
    body = """
        set_up()
        import pdb, tqdm
        assert os.isatty(1) and sys.stderr.isatty() and os.get_terminal_size(2) == (61, 20)
        for _ in tqdm.trange(300, mininterval=0):
            pass
        answer = 41
        pdb.set_trace()
        print("after")
    """
    outer, inner = pty.openpty()
    fcntl.ioctl(inner, termios.TIOCSWINSZ, bytes([20, 0, 61, 0, 0, 0, 0, 0]))
    process = subprocess.Popen(
        [sys.executable, job(tmp_path, body)],
        cwd=tmp_path,
        env={**os.environ, "RANK": rank, "WORLD_SIZE": "2", "TERM": "dumb"},
        **dict.fromkeys(("stdin", "stdout", "stderr"), inner),
    )
    os.close(inner)
    screen, answers = b"", [b"p answer + 1000\n", b"c\n"]
    with contextlib.suppress(OSError):
        while data := os.read(outer, 65536):
            screen += data
            if answers and screen.count(b"(Pdb) ") > 2 - len(answers):
                os.write(outer, answers.pop(0))
    os.close(outer)
    assert process.wait() == 0, screen
    assert b"1041" in screen
    assert (b"150/300" in screen) == (b"after\r\n" in screen) == (rank == "0")
    [bar] = [text for _, text in said(tmp_path, int(rank)) if "/300" in text]
    assert "300/300" in bar and len(bar) <= 61


@pytest.mark.parametrize("rank", [0, 1])
def test_loguru_and_structlog_keep_their_levels(tmp_path, rank):
    body = """
        from loguru import logger
        set_up()
        import structlog
        logger.success("<one>")
        logger.remove()
        logger.add(sys.stderr, enqueue=True)
        logger.add("own.txt")
        logger.bind(step=3).error("<two>")
        logger.complete()
        structlog.get_logger().warning("<three>", step=4)

        class Intercept(logging.Handler):
            def emit(self, record):
                logger.log(record.levelname, record.getMessage())
        logger.remove()
        logger.add(sys.stderr)
        log.addHandler(Intercept())
        log.info("<four>")

        structlog.configure(logger_factory=structlog.stdlib.LoggerFactory())
        structlog.get_logger("other").info("<five>")
        logging.captureWarnings(True)
        warnings.warn("<" + "six>")
    """
    done = run(tmp_path, body, rank)
    words = ["<one>", "<two>", "<three>", "<four>", "<five>", "<six>"]
    stored = records(tmp_path / "logs")[rank]
    assert [each["levelno"] for each in stored] == [25, 40, 30, 20, 20, 30]
    assert all(word in each["message"] for word, each in zip(words, stored, strict=True))
    assert {os.path.basename(each["file"]) for each in stored[:4]} == {"job.py"}
    assert stored[1]["extra"] == {"step": 3} and "step=4" in stored[2]["message"]
    shown = [(done.stdout + done.stderr).count(word) for word in words]
    assert shown == ([0, 1, 0, 0, 0, 0] if rank else [1] * 6)


def test_handlers_of_any_kind_double_nothing(tmp_path):
    body = """
        import io, logging.handlers, queue
        logging.captureWarnings(True)
        set_up()
        class Prints(logging.Handler):
            def emit(self, record):
                print(record.getMessage())
        listener = logging.handlers.QueueListener(queue.Queue(), logging.StreamHandler())
        listener.start()
        for name, handler in {
            "prints": Prints(),
            "queued": logging.handlers.QueueHandler(listener.queue),
            "reopened": logging.StreamHandler(open(1, "w", closefd=False)),
            "device": logging.FileHandler("/dev/stderr"),
        }.items():
            logging.getLogger(name).addHandler(handler)
            logging.getLogger(name).info(name)
        listener.stop()
        warnings.warn("war" + "ned")
    """
    done = run(tmp_path, body)
    names = ["prints", "queued", "reopened", "device"]
    assert said(tmp_path) == [
        *zip(names, names, strict=True),
        ("py.warnings", "UserWarning: warned"),
    ]
    assert [(done.stdout + done.stderr).count(f"{name}\n") for name in names] == [1] * 4


def test_a_signal_handler_that_prints_while_a_record_is_shown(tmp_path):
    body = """
        set_up()
        signal.signal(signal.SIGUSR1, lambda *_: print("preempted"))
        class Interrupted(logging.Handler):
            def emit(self, record):
                signal.raise_signal(signal.SIGUSR1)
        log.addHandler(Interrupted())
        log.info("step")
    """
    run(tmp_path, body)
    assert said(tmp_path) == [("job", "step"), ("stdout", "preempted")]


def test_a_filtered_rank_still_shows_its_crash_and_what_every_rank_may_say(tmp_path):
    body = """
        set_up(all_ranks_level="WARNING", all_ranks_loggers="stdout")
        os.write(1, b"<out>\\n")
        os.write(2, b"<err>\\n")
        warnings.warn("<" + "warn>")
        raise KeyError("l" + "r")
    """
    done = run(tmp_path, body, rank=1, status=1)
    assert done.stdout == "<out>\n"
    assert [done.stderr.count(text) for text in ("<err>", "<warn>", "KeyError: 'lr'")] == [0, 1, 1]
    assert sorted(name for name, _ in said(tmp_path, 1)) == [
        "py.warnings",
        "python",
        "stderr",
        "stdout",
    ]


def test_under_run_an_exit_message_is_stored_once_and_the_report_is_not_output(tmp_path):
    flags = ["run", "--log-dir=logs", "--log-format=json", "--run-id=a", "--capture-output"]
    name = script(tmp_path, "sys.exit('no data')")
    done = python(tmp_path, "-m", "compile_safe_log", *flags, name, status=1, RANK="1")
    assert said(tmp_path, 1) == [("python", "exit with status 1: no data")]
    assert done.stderr.startswith("no data\n") and "Nothing was compiled" in done.stderr


def test_teardown_gives_the_streams_back_and_redirection_still_works(tmp_path):
    body = """
        def state():
            streams = sys.stdout.write_through, dict(vars(sys.stdout.buffer)), warnings.showwarning
            return streams, os.fstat(1)[1:3], dict(os.environ), os.listdir("/dev/fd")
        before = state()
        set_up()
        set_up(level="DEBUG")
        os.write(1, b"during\\n")
        saved = os.dup(1)
        with open("own.txt", "w") as own:
            os.dup2(own.fileno(), 1)
        print("redirected", flush=True)
        os.dup2(saved, 1)
        os.close(saved)
        compile_safe_log.teardown_logging()
        assert state() == before
        print("after")
    """
    assert run(tmp_path, body, rank=1).stdout == "after\n"
    assert said(tmp_path, 1) == [("stdout", "during")]
    assert (tmp_path / "own.txt").read_text() == "redirected\n"


@pytest.mark.skipif(sys.platform != "linux", reason="finds the relay in /proc")
def test_the_job_and_its_workers_outlive_a_relay(tmp_path):
    body = """
        import contextlib, multiprocessing
        set_up()
        def work():
            wait_for("killed")
            print("worker", flush=True)
            subprocess.run(["seq", "30000"], check=True)  # more than a pipe holds
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        token = os.environ["_COMPILE_SAFE_LOG_RELAY"].split()[0].encode()
        for path in [*Path("/proc").glob("[0-9]*/cmdline")]:
            with contextlib.suppress(OSError):
                if token in path.read_bytes():
                    os.kill(int(path.parent.name), signal.SIGKILL)
        Path("killed").touch()
        worker.join()
        print("rank", worker.exitcode)
    """
    done = run(tmp_path, body)
    lines = ["worker", *map(str, range(1, 30001)), "rank 0"]
    assert done.stdout.splitlines() == lines and "the relay has been killed" in done.stderr
    assert sorted(text for _, text in said(tmp_path)) == sorted(lines)


@pytest.mark.parametrize(
    ("ending", "status", "reason"),
    [
        ("sys.exit('no ' + 'data')", 1, "no data"),
        ("import argparse; argparse.ArgumentParser().parse_args(['--lr'])", 2, "arguments: --lr"),
        ("import faulthandler; faulthandler.enable(); os.abort()", -signal.SIGABRT, "Aborted"),
    ],
    ids=["exit", "argparse", "abort"],
)
def test_any_rank_shows_the_reason_for_its_exit(tmp_path, ending, status, reason):
    done = run(tmp_path, f"set_up()\nprint('noise', file=sys.stderr)\n{ending}", 1, status)
    assert done.stderr.count(reason) == 1 and "noise" not in done.stderr


def test_a_worker_whose_signal_handler_prints_says_everything_once(tmp_path):
    body = """
        import contextlib, itertools, multiprocessing
        set_up()
        def interrupt(*_, ticks=itertools.count()):
            with contextlib.suppress(RuntimeError):  # a buffer is not reentrant
                sys.stdout.write(f"tick{next(ticks)}\\n"), sys.stdout.flush()
            signal.setitimer(signal.ITIMER_REAL, 0.0003)
        def work():
            signal.signal(signal.SIGALRM, interrupt)
            interrupt()
            for step in range(3000):
                sys.stdout.write(f"step{step}\\n"), sys.stdout.flush()
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
        multiprocessing.get_context("fork").Process(target=work).start()
    """
    lines = run(tmp_path, body).stdout.splitlines()
    assert [line for line in lines if "step" in line] == [f"step{step}" for step in range(3000)]
    assert len(lines) == len(set(lines))


def test_a_program_may_close_descriptors_that_it_does_not_know(tmp_path):
    body = """
        compile_safe_log.setup_logging(capture_output=True)
        os.closerange(3, 100)
        own = [open(f"own{number}", "w") for number in range(20)]
        for step in range(3):
            os.write(1, b"native\\n")
            print("python", flush=True)
            time.sleep(0.05)  # for our thread to hear of the line
        for file in own:
            file.write("mine"), file.close()
    """
    done = run(tmp_path, body)
    assert (done.stdout, done.stderr) == ("native\npython\n" * 3, "")
    assert {path.read_text() for path in tmp_path.glob("own*")} == {"mine"}


def test_stdout_ends_with_the_job_although_a_child_keeps_stderr(tmp_path):
    body = """
        if sys.argv[1:]:
            sys.exit(wait_for("read"))
        set_up()
        subprocess.Popen([sys.executable, __file__, "child"], stdout=subprocess.DEVNULL)
        print("result")
    """
    with started(tmp_path, job(tmp_path, body)) as process:
        assert process.stdout.read() == "result\n"
        (tmp_path / "read").touch()
        assert finish(process).stderr == ""  # or the child has given up waiting


@pytest.mark.parametrize("method", ["fork", "spawn", "subprocess"])
def test_a_child_that_is_another_rank_keeps_its_output_apart(tmp_path, method):
    body = """
        import multiprocessing
        def speak(name, rank=None):
            if rank:
                os.environ.update(RANK=rank, LOCAL_RANK=rank)
            print(f"{name} python")
            os.write(1, f"{name} native\\n".encode())

        if __name__ == "__main__":
            set_up(console_ranks="0-1")
            if sys.argv[1] == "child":
                speak(sys.argv[2])
                sys.exit()
            for name, rank in (("worker", "0"), ("shown", "1"), ("hidden", "2")):
                if sys.argv[1] == "subprocess":
                    words = [sys.executable, __file__, "child", name]
                    subprocess.run(words, env={**os.environ, "RANK": rank}, check=True)
                else:
                    context = multiprocessing.get_context(sys.argv[1])
                    child = context.Process(target=speak, args=(name, rank))
                    child.start()
                    child.join()
    """
    done = python(tmp_path, job(tmp_path, body), method, RANK="0", WORLD_SIZE="3")
    lines = [[f"{name} native", f"{name} python"] for name in ("worker", "shown", "hidden")]
    assert [sorted(text for _, text in said(tmp_path, rank)) for rank in range(3)] == lines
    assert sorted(done.stdout.splitlines()) == sorted(lines[0] + lines[1])


def test_four_ranks_of_torchrun_speak_and_are_killed(tmp_path):
    body = """
        print(f"<print {RANK}>")
        warnings.warn(f"<warn {RANK}>")
        log.info(f"<record {RANK}>")
        libc.puts(f"<puts {RANK}>".encode())
        Path(f"ready.{RANK}").touch()
        wait_for("ready.*", 4)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        Path(f"deaf.{RANK}").touch()
        wait_for("deaf.*", 4)
        os.write(2, f"<last {RANK}>\\n".encode())
        os.killpg(0, signal.SIGKILL)
    """
    flags = ["run", "--log-dir=logs", "--log-format=json", "--capture-output", job(tmp_path, body)]
    done = python(tmp_path, *torchrun(4, "-m", "compile_safe_log", *flags), status=1)
    for rank in range(4):
        words = [f"<{kind} {rank}>" for kind in ("last", "print", "puts", "record", "warn")]
        stored = [text.removeprefix("UserWarning: ") for _, text in said(tmp_path, rank)]
        assert sorted(stored) == words
        assert [(done.stdout + done.stderr).count(word) for word in words] == [rank == 0] * 5


def test_compiled_code_still_defers_its_calls(tmp_path):
    body = """
        set_up()
        import structlog, torch
        from loguru import logger
        compile_safe_log.install("print=defer")
        events = structlog.get_logger()

        @torch.compile(backend="eager", fullgraph=True)
        def step(x):
            print("<print>")
            warnings.warn("<warn>")
            logger.error("<loguru>")
            events.warning("<structlog>")
            return x + 1

        @torch.compile(backend="eager", fullgraph=True)
        def write(x):
            sys.stdout.write("<write>\\n")
            return x + 1

        with compile_safe_log.count_graph_breaks() as report:
            write(step(torch.ones(2)))
        assert report.graphs == 2 and not report.breaks, report
    """
    run(tmp_path, body, WORLD_SIZE="1")
    stored = [each for each in records(tmp_path / "logs")[0] if "<" in each["message"][:60]]
    assert [(each["level"], os.path.basename(each["file"])) for each in stored] == [
        (level, "job.py") for level in ("INFO", "WARNING", "ERROR", "WARNING", "INFO")
    ]


def test_a_job_ends_although_its_native_output_is_never_read(tmp_path):
    body = """
        from compile_safe_log._ranks.capture import link
        link.PATIENCE = 0.1
        set_up()
        os.write(1, b"%099d\\n" * 1000 % tuple(range(1000)))  # between them, two pipes hold it
    """
    with started(tmp_path, job(tmp_path, body)) as process:
        assert process.wait(TIMEOUT) == 0
        assert len(finish(process).stdout.splitlines()) == len(said(tmp_path)) == 1000
