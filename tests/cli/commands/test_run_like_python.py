"""Under `run`, a program sees and does what it would under `python`."""

import os
import py_compile
import signal
import subprocess
import sys
import zipapp

import pytest
from cli.command_line import COMMAND, assert_refused, command, environment, execute, write

SELF_PORTRAIT = """
    import pickle, sys
    class Own: pass
    main = sys.modules["__main__"]
    assert vars(main) is globals() and pickle.loads(pickle.dumps(Own)) is Own
    print(sorted(globals()), __name__, __file__, __package__, __spec__ and __spec__.name)
    print(sys.argv, sys.path[0], sys.stdin.read(), "torch" in sys.modules)
    """
ARGUMENTS = ["--json", "x", "-m", "-h", "--", "two words", ""]


def without_report(stderr):
    return stderr.partition("\nNothing was compiled")[0]


@pytest.mark.parametrize(
    "program",
    [["app/tool.py"], ["link.py"], ["app"], ["app.pyz"], ["-m", "app.tool"], ["-m", "app"]],
    ids=" ".join,
)
def test_the_program_sees_what_python_gives_it(program, tmp_path):
    for name in ("tool.py", "__main__.py"):
        write(tmp_path / "app" / name, SELF_PORTRAIT)
    (tmp_path / "link.py").symlink_to("app/tool.py")
    zipapp.create_archive(tmp_path / "app")

    expected = execute([sys.executable, *program, *ARGUMENTS], tmp_path, stdin="input")
    result = command(tmp_path, "run", *program, *ARGUMENTS, stdin="input")
    assert expected.returncode == 0
    assert (result.returncode, result.stdout) == (0, expected.stdout)


ENDINGS = {
    "status": "raise SystemExit(7)",
    "message": "raise SystemExit('no data')",
    "exception": "def f():\n    raise KeyError(1)\nf()",
    "syntax error": "def f(:",
    "interrupt": "raise KeyboardInterrupt",
    "os._exit": "import os; os._exit(9)",
    "late work": """
        import atexit, threading
        atexit.register(print, "exit handler")
        threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
        """,
    "replaced streams": "import io, sys; sys.stdout.close(); sys.stderr = io.StringIO()",
}


@pytest.mark.parametrize("source", ENDINGS.values(), ids=ENDINGS)
def test_the_program_ends_as_under_python(source, tmp_path):
    script = write(tmp_path / "ending.py", source)
    expected = execute([sys.executable, script], tmp_path)
    result = command(tmp_path, "run", script)
    assert (result.returncode, result.stdout) == (expected.returncode, expected.stdout)
    assert without_report(result.stderr) == expected.stderr


def test_a_file_left_open_is_still_written(tmp_path):
    write(tmp_path / "open.py", "kept = open('out.txt', 'w'); kept.write('data')")
    assert command(tmp_path, "run", "--max-breaks", "0", "open.py").returncode == 3
    assert (tmp_path / "out.txt").read_text() == "data"


def test_scripts_as_people_save_them(tmp_path):
    (tmp_path / "bom.py").write_bytes("print('\xe9' == chr(233))\r\n".encode("utf-8-sig"))
    (tmp_path / "l 1").write_bytes(b"# coding: latin-1\nprint('\xe9' == chr(233))")
    py_compile.compile(str(tmp_path / "bom.py"), str(tmp_path / "compiled.pyc"))
    for name in ("bom.py", "l 1", "compiled.pyc"):
        assert command(tmp_path, "run", "--", name).stdout == "True\n"


@pytest.mark.parametrize(
    ("handler", "status"), [("signal.SIG_DFL", -signal.SIGTERM), ("lambda *_: sys.exit(5)", 5)]
)
def test_signals_reach_the_program(handler, status, tmp_path):
    source = f"""
        import signal, sys, time
        signal.signal(signal.SIGTERM, {handler})
        print("ready", flush=True)
        for _ in range(6000):
            time.sleep(0.1)
        """
    script = write(tmp_path / "wait.py", source)
    with subprocess.Popen(
        [*COMMAND, "run", script], stdout=subprocess.PIPE, env=environment()
    ) as process:
        process.stdout.readline()
        process.terminate()
    assert process.returncode == status


@pytest.mark.parametrize(
    ("words", "phrases"),
    [
        (["absent.py"], ["'absent.py'", "no such file"]),
        (["python", "train.py"], ["Leave out the interpreter"]),
        (["-m", "absent.module"], ["'absent.module'", "no such module"]),
        (["."], ["no __main__.py"]),
        ([], ["no program"]),
        (["-m"], ["no program"]),
        (["--flight-recorder", "train.py"], ["--flight-recorder", "'train.py'"]),
        (["--json", "train.py", "train.py"], ["would overwrite"]),
        (["--json", "-", "train.py"], ["Name a file"]),
        (["--json", os.devnull, "train.py"], ["would overwrite"]),
        (["--json", "train.py/out.json", "train.py"], ["cannot write", "train.py/out.json"]),
    ],
)
def test_bad_input_gets_one_line(words, phrases, tmp_path):
    script = write(tmp_path / "train.py", "print('ran')")
    result = command(tmp_path, "run", *words)
    assert_refused(result, *phrases)
    assert (result.stdout, script.read_text()) == ("", "print('ran')")


def test_a_bad_mode_is_refused_before_the_program_starts(tmp_path):
    write(tmp_path / "train.py", "print('ran')")
    result = command(tmp_path, "run", "train.py", COMPILE_SAFE_LOG_MODE="later")
    assert_refused(result, "COMPILE_SAFE_LOG_MODE='later'")
    assert result.stdout == ""


def test_a_bad_budget_is_refused(tmp_path):
    result = command(tmp_path, "run", "--max-breaks", "few", "train.py")
    assert result.returncode == 2
    assert "--max-breaks: 'few' is not a count" in result.stderr
