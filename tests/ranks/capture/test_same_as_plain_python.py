"""Small programs give the same output and status with and without capture.

What a program prints as `<word>` must also be in its log, exactly as often as on the console.
Each program runs on a file, and some on another console too. `nox -s capture` runs each on all.
"""

import contextlib
import os
import pty
import re
import signal
import subprocess
import sys
import textwrap

import pytest
from ranks.rank_jobs import TIMEOUT, records

WORDS = re.compile(r"<(?!module|stdout)[\w ]+>").findall
PRELUDE = """\
import atexit, io, logging, os, signal, sys, threading, time
if sys.argv[1] == "on":
    import compile_safe_log
    compile_safe_log.setup_logging("logs", format="json", capture_output=True)
def attempt(call):
    try:
        return call()
    except Exception as error:
        return type(error).__name__
"""

PROGRAMS = {
    "reconfigure": """
        sys.stdout.reconfigure(encoding="latin-1")
        sys.stderr.reconfigure(errors="replace")
        print("<caf\\xe9>")
        sys.stdout.reconfigure(encoding="utf-8", line_buffering=True)
        print("<na\\xefve>")
        print("<error>", file=sys.stderr)
    """,
    "wrap and detach": """
        import codecs
        sys.stderr = codecs.getwriter("utf-8")(sys.stderr.buffer)
        sys.stdout = io.TextIOWrapper(sys.stdout.detach(), encoding="utf-8")
        print("<one>")
        print("<two>", file=sys.stderr)
        logging.getLogger("own").addHandler(logging.StreamHandler(sys.stdout))
        logging.getLogger("own").error("<three>")
        print("<four>")
    """,
    "reach the raw file": """
        print("<one>", flush=True)
        sys.stdout = io.TextIOWrapper(getattr(old := sys.stdout.detach(), "raw", old))
        print("<two>")
    """,
    "open the descriptor again": """
        sys.stdout = open(sys.stdout.fileno(), "w", buffering=1, closefd=False)
        print("<one>")
        print("<two>", file=sys.stderr)
        print("<three>", file=open("/dev/stdout", "a"), flush=True)
    """,
    "ask the stream": """
        out = sys.stdout
        print("<one>")
        print(out.isatty(), os.isatty(1), out.seekable(), out.fileno(), out.name, out.mode)
        print(type(out.buffer).__name__, out is sys.__stdout__, out.line_buffering, flush=True)
        print(attempt(out.buffer.tell), attempt(out.tell), attempt(lambda: out.buffer.write("a")))
        out.writelines(["<two>", "\\n"]), out.flush()
        print(out.buffer.write(bytearray(b"<three>\\n")), out.write("<four>\\n"))
    """,
    "seek and sync": """
        print("first draft", flush=True)
        if sys.stdout.seekable():
            os.fsync(sys.stdout.fileno())
            sys.stdout.seek(0), sys.stdout.truncate()
        print("<kept>", attempt(lambda: os.fsync(sys.stdout)))
    """,
    "native and Python in turn": """
        for step in range(50):
            os.write(1 + step % 2, b"<native %d>\\n" % step)
            if step % 3 == 0:
                print(f"<python {step}>", flush=True)
        os.system("echo '<a>'; echo '<b>' >&2; echo '<c>'; seq 30000")
        print("<buffered>")
        os.write(1, b"<last>\\n")
    """,
    "redirect the descriptor": """
        print("begun")
        saved, own = os.dup(1), os.open("own.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        os.dup2(own, 1)
        print("elsewhere", attempt(sys.stdout.tell))
        print(flush=True)
        os.dup2(saved, 1)
        print("<back>", repr(open("own.txt").read()), flush=True)
        os.dup2(1, 2)
        print("<joined>", file=sys.stderr)
    """,
    "close the stream": """
        print("<one>")
        sys.stdout.close()
        print(attempt(print), attempt(lambda: sys.stdout.buffer.write(b"x")), file=sys.stderr)
    """,
    "threads and signals": """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        threading.Thread(target=time.sleep, args=(0.01,)).start()
        os.system("echo '<native>'")
        print("<python>", flush=True)
        [each.join() for each in threading.enumerate() if each is not threading.main_thread()]
        os.kill(os.getpid(), signal.SIGUSR1)
        print(signal.sigwait([signal.SIGUSR1]), threading.active_count(), attempt(os.wait))
    """,
    "an exception from a signal handler": """
        def interrupt(*_):
            raised.append(None)
            raise TimeoutError
        signal.signal(signal.SIGALRM, interrupt)
        raised, caught = [], 0
        for step in range(500):
            try:
                signal.setitimer(signal.ITIMER_REAL, (20 + step % 97) * 1e-6)
                while len(raised) == step:
                    print("\\r", end="", flush=True)
            except TimeoutError:
                caught += 1
        print("<caught>", caught)
    """,
    "choose a temporary folder": """
        import tempfile
        os.environ["TMPDIR"] = os.getcwd()
        print("<in>", tempfile.gettempdir())
    """,
    "fork": """
        import warnings
        warnings.simplefilter("ignore")
        print("held")
        if os.fork() == 0:
            print("<child>", type(attempt(sys.stdout.tell)))
            sys.stdout.reconfigure(encoding="utf-8")
            os._exit(0)
        os.wait()
        print("<parent>")
    """,
    "exit at once": """
        print("<one>", flush=True)
        os.write(1, b"<two>\\n" * 5000)
        os._exit(3)
    """,
    "killed": """
        print("<one>\\n" * 5000, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    """,
    "exec": """
        print(attempt(lambda: os.execvp("no-such-program", ["x"])), flush=True)
        os.write(1, b"<before>\\n")
        os.execvp("seq", ["seq", "5000"])
    """,
    "last words": """
        class Late:
            def __del__(self, write=os.write):
                write(1, b"<native del>\\n")
                print("<del>", flush=True)
        late = threading.kept = Late()
        atexit.register(os.write, 2, b"<native atexit>\\n")
        atexit.register(print, "<atexit>")
        print("<unfinished>", end="")
        sys.exit("<reason>")
    """,
    "an exception": """
        print("<one>")
        raise KeyError("lr")
    """,
}
# These are run with stdout on a full disk, and on a pipe that nobody reads any more.
FAILING = {
    "print": "print('result')",
    "flush": "print(attempt(lambda: print('result', flush=True)), file=sys.stderr); os._exit(0)",
    "loop": "while True: print('y' * 100)",
    "sigpipe": "signal.signal(signal.SIGPIPE, signal.SIG_DFL); print('result', flush=True)",
}


def start(folder, program, capture, stdout, stderr, unbuffered=""):
    (folder / "job.py").write_text(PRELUDE + textwrap.dedent(program))
    return subprocess.Popen(
        [sys.executable, "job.py", capture],
        cwd=folder,
        env={**os.environ, "PYTHONUNBUFFERED": unbuffered},
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=stderr,
    )


def run(folder, program, capture, console):
    """Return the status and the output. A file is read the moment that the process has ended."""
    if console.endswith("file"):
        with open(folder / f"{capture}.out", "ab") as out:
            job = start(folder, program, capture, out, out, "1" if console != "file" else "")
        return job.wait(), (folder / f"{capture}.out").read_bytes()
    reader, writer = pty.openpty() if console == "terminal" else os.pipe()
    job, output = start(folder, program, capture, writer, writer), b""
    os.close(writer)
    with contextlib.suppress(OSError):  # how a terminal ends
        while data := os.read(reader, 1 << 16):
            output += data
    os.close(reader)
    return job.wait(TIMEOUT), output


ALSO_ON = {
    "pipe": ["reconfigure", "native and Python in turn", "exec"],
    "terminal": ["wrap and detach", "ask the stream", "redirect the descriptor", "last words"],
    "unbuffered file": ["seek and sync"],
}
CASES = [(name, "file") for name in PROGRAMS] + [
    (name, console)
    for console, names in ALSO_ON.items()
    for name in (PROGRAMS if os.environ.get("EVERY_CONSOLE") else names)
]


@pytest.mark.parametrize(("name", "console"), CASES)
def test_a_program_does_not_notice(tmp_path, name, console):
    runs = (run(tmp_path, PROGRAMS[name], each, console) for each in ("off", "on"))
    # How often a line is drawn before a signal comes is a matter of chance.
    plain, captured = ((status, re.sub(rb"\r+", b"\r", output)) for status, output in runs)
    assert captured == plain
    shown = WORDS(plain[1].replace(b"\xe9", "\xe9".encode()).decode())
    stored = WORDS(" ".join(each["message"] for each in records(tmp_path / "logs")[0]))
    assert sorted(stored) == sorted(shown)


@pytest.mark.parametrize("console", ["full disk", "closed pipe"])
@pytest.mark.parametrize("name", FAILING)
def test_a_program_hears_of_a_console_that_fails(tmp_path, name, console):
    if console == "full disk" and not os.path.exists("/dev/full"):
        pytest.skip("needs a device that is always full")
    reader, pipe = os.pipe()
    os.close(reader)
    results = []
    with open("/dev/full" if console == "full disk" else os.dup(pipe), "wb") as out:
        for capture in ("off", "on"):
            job = start(tmp_path, FAILING[name], capture, out, subprocess.PIPE)
            lines = job.communicate(timeout=TIMEOUT)[1].splitlines()
            errors = [line for line in lines if not line.startswith((b" ", b"Traceback"))]
            results.append((job.returncode, errors[:1]))
    os.close(pipe)
    assert results[1] == results[0] != (0, [])


def test_a_child_ends_when_the_reader_has_had_enough(tmp_path):
    reader, pipe = os.pipe()
    os.close(reader)
    program = "import subprocess; sys.exit(-subprocess.call(['yes', 'y' * 1000]))"
    job = start(tmp_path, program, "on", pipe, None)
    os.close(pipe)
    assert job.wait(TIMEOUT) == signal.SIGPIPE
