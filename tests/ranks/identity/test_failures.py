"""However a process or a thread fails, the cause is in the rank's file."""

import sys

import pytest
from ranks.rank_jobs import become, command, python, script

import compile_safe_log

RUN = ("-m", "compile_safe_log", "run", "--log-dir=logs")


def causes(capsys, folder):
    lines = command(capsys, "logs", folder / "logs")[1].splitlines()
    return [line.partition("<exit>:0: ")[2] for line in lines if "<exit>" in line]


@pytest.mark.parametrize(
    ("body", "status", "expected"),
    [
        ("sys.exit(0)", 0, []),
        ("sys.exit(3)", 3, ["exit with status 3"]),
        ("sys.exit('no data')", 1, ["exit with status 1: no data"]),
        (
            "try: {}['lr']\nexcept KeyError: sys.exit(2)",
            2,
            ["exit with status 2: while handling KeyError: 'lr'"],
        ),
    ],
)
def test_an_exit_under_the_run_command(tmp_path, capsys, body, status, expected):
    python(tmp_path, *RUN, script(tmp_path, body), status=status)
    assert causes(capsys, tmp_path) == expected


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("set_up", ["on import", "in the child"])
def test_a_child_of_multiprocessing(tmp_path, capsys, method, set_up):
    body = f"""
        import multiprocessing
        def set_up(when):
            if when == {set_up!r}:
                compile_safe_log.setup_logging("logs", run_id="a")
        def work(error):
            set_up("in the child")
            if error:
                raise error
        set_up("on import")
        if __name__ == "__main__":
            try:
                raise OSError("the parent's own, which it handles")
            except OSError:
                for error in (None, ValueError("bad batch"), SystemExit(0), SystemExit(4)):
                    context = multiprocessing.get_context({method!r})
                    child = context.Process(target=work, args=(error,))
                    child.start()
                    child.join()
    """
    python(tmp_path, script(tmp_path, body))
    failed, exited = causes(capsys, tmp_path)
    assert failed == "uncaught exception: ValueError: bad batch"
    assert exited.startswith("exit with status 4")


def test_a_thread(tmp_path, capsys):
    body = """
        import threading
        compile_safe_log.setup_logging("logs")
        for target in (sys.exit, lambda: sys.exit(1), lambda: 1 / 0):
            thread = threading.Thread(target=target, name="prefetch")
            thread.start()
            thread.join()
        compile_safe_log.teardown_logging()
        assert threading.excepthook is threading.__excepthook__
    """
    assert python(tmp_path, script(tmp_path, body)).stderr.count("ZeroDivisionError") == 1
    assert causes(capsys, tmp_path) == [
        "uncaught exception in thread 'prefetch': ZeroDivisionError: division by zero"
    ]


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="Hydra 1.3 does not start on it")
@pytest.mark.parametrize("launcher", [(), RUN], ids=["python", "run"])
def test_an_exception_that_hydra_catches(tmp_path, capsys, launcher):
    body = """
        import hydra
        folder = os.path.abspath("logs")
        @hydra.main(version_base=None)
        def main(config):
            compile_safe_log.setup_logging(folder)
            raise ValueError("bad batch")
        main()
    """
    done = python(tmp_path, *launcher, script(tmp_path, body), status=1)
    assert "HYDRA_FULL_ERROR" in done.stderr
    assert causes(capsys, tmp_path) == ["uncaught exception: ValueError: bad batch"]


@pytest.mark.parametrize("numbers", [(0, 999_999_999), (0, 10**12), (10**9, -1)])
def test_a_world_beyond_the_limit_is_refused(tmp_path, numbers):
    become(*numbers)
    with pytest.raises(ValueError, match=f"is {max(numbers)}, .* at most 1,000,000 ranks"):
        compile_safe_log.setup_logging(tmp_path, flight_recorder=True)
    assert not list(tmp_path.iterdir())
