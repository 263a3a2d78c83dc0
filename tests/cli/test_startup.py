"""Activation with no import, and `run --subprocesses`, in environments of their own."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from cli.command_line import MODEL, execute, rows, write

import _compile_safe_log_startup as startup
from compile_safe_log._settings import values

SOURCE = Path(startup.__file__).parents[1]
ON = {"COMPILE_SAFE_LOG_ACTIVATE": "1"}
LOADED = "import sys; print(*sorted({'compile_safe_log', 'torch', 'wrapt'} & set(sys.modules)))"


def make_python(folder, *, installed):
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    # Read last, as the system's packages are after a `pip install --user`.
    write(site / "z.pth", "\n".join(entry for entry in sys.path if entry.endswith("-packages")))
    if installed:
        write(site / "a.pth", str(SOURCE))
        shutil.copy(SOURCE / "compile_safe_log.pth", site)
    return folder / "bin/python"


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return make_python(tmp_path_factory.mktemp("installed"), installed=True)


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    return make_python(tmp_path_factory.mktemp("bare"), installed=False)


@pytest.mark.parametrize(
    ("value", "loaded"), [("", ""), (" 'Off' ", ""), ('"True",', "compile_safe_log wrapt")]
)
def test_the_switch_decides_what_is_imported(python, tmp_path, value, loaded):
    result = execute([python, "-c", LOADED], tmp_path, COMPILE_SAFE_LOG_ACTIVATE=value)
    assert (result.stdout.strip(), result.stderr) == (loaded, "")


def test_unset_not_even_the_hook_is_imported(python, tmp_path):
    assert "compile_safe" not in execute([python, "-Ximporttime", "-c", ""], tmp_path).stderr


def test_the_hook_knows_the_words_of_every_other_switch():
    assert (startup._ON, startup._OFF) == (values._TRUE, values._FALSE)


def test_a_program_with_no_import_compiles_whole_and_logs_to_a_file(python, tmp_path):
    source = """
        import logging, torch
        def step(x):
            logging.info("stepping")
            return x + 1
        torch.compile(step, backend="eager", fullgraph=True)(torch.ones(1))
        """
    variables = {**ON, "COMPILE_SAFE_LOG_DIR": "logs"}
    result = execute([python, write(tmp_path / "train.py", source)], tmp_path, **variables)
    assert result.returncode == 0, result.stderr

    before = sorted(tmp_path.rglob("*"))
    shown = execute([python, "-m", "compile_safe_log", "logs", "logs"], tmp_path, **variables)
    assert shown.stdout.count("stepping") == 1
    assert sorted(tmp_path.rglob("*")) == before


def test_a_spawned_worker_writes_one_file_and_its_helpers_none(python, tmp_path):
    source = """
        import logging, multiprocessing
        if __name__ == "__main__":
            worker = multiprocessing.get_context("spawn").Process(target=logging.info, args=["hi"])
            worker.start()
            worker.join()
        """
    script = write(tmp_path / "train.py", source)
    execute([python, script], tmp_path, COMPILE_SAFE_LOG_DIR="logs", **ON)
    texts = [path.read_text() for path in tmp_path.rglob("*.log")]
    assert sorted(text.count(" hi\n") for text in texts) == [0, 1]


@pytest.mark.parametrize("is_run", [False, True], ids=["activation", "run"])
def test_the_programs_own_logging_set_up_still_happens(python, tmp_path, is_run):
    source = """
        import logging
        log = logging.getLogger("train")
        log.warning("before any handler")
        if not log.hasHandlers() and not logging.root.handlers:
            log.addHandler(logging.FileHandler("own.txt"))
        log.warning("step")
        logging.warning("from the module")
        logging.root.handlers[0].setLevel("INFO")
        """
    words = ["-m", "compile_safe_log", "run"] if is_run else []
    variables = {"COMPILE_SAFE_LOG_DIR": "logs", **({} if is_run else ON)}
    result = execute([python, *words, write(tmp_path / "train.py", source)], tmp_path, **variables)
    assert (result.returncode, (tmp_path / "own.txt").read_text()) == (0, "step\n")
    [file] = tmp_path.glob("logs/*.log")
    shown = [line for line in result.stderr.splitlines() if "WARNING" in line]
    assert shown == file.read_text().splitlines()[1:] and len(shown) == 3


@pytest.mark.parametrize(
    ("name", "value"),
    [("ACTIVATE", "maybe"), ("LEVEL", "loud"), ("DIR", "torch.py/logs"), ("MODE", "quiet")],
)
def test_a_bad_setting_costs_one_line(python, tmp_path, name, value):
    write(tmp_path / "torch.py", "")
    variables = {**ON, f"COMPILE_SAFE_LOG_{name}": value}
    result = execute([python, "-Werror", "-c", "import torch; print('ran')"], tmp_path, **variables)
    assert (result.returncode, result.stdout) == (0, "ran\n")
    (line,) = result.stderr.splitlines()
    assert value in line


def test_output_that_a_capturing_parent_reads_is_not_filtered(python, tmp_path):
    source = """
        import subprocess, sys
        assert subprocess.check_output([sys.executable, "-c", "print(42)"]) == b"42\\n"
        subprocess.run([sys.executable, "-c", "print('for the file')"])
        """
    rank = {"RANK": "1", "WORLD_SIZE": "2", "COMPILE_SAFE_LOG_RUN_ID": "a"}
    capture = {"COMPILE_SAFE_LOG_CAPTURE_OUTPUT": "1", "COMPILE_SAFE_LOG_DIR": "logs"}
    script = write(tmp_path / "train.py", source)
    result = execute([python, script], tmp_path, **ON, **rank, **capture)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    assert sum(path.read_text().count("for the file") for path in tmp_path.rglob("*.log")) == 1


@pytest.mark.slow
def test_grandchildren_count_with_the_package_only_on_the_path(bare_python, tmp_path):
    write(tmp_path / "jobs/train.py", MODEL, "step(torch.ones(2))")
    write(tmp_path / "own/sitecustomize.py", "print('their own')")
    middle = """
        import subprocess, sys
        assert not [entry for entry in sys.path if entry.endswith("python_path")]
        variables = {"PYTHONPATH": "../own"}
        subprocess.run([sys.executable, "train.py"], cwd="jobs", env=variables, check=True)
        """
    write(tmp_path / "middle.py", middle)
    write(tmp_path / "launch.py", "import os, sys; os.system(f'{sys.executable} middle.py')")
    (tmp_path / "tmp").mkdir()
    run = [bare_python, "-m", "compile_safe_log", "run", "--subprocesses", "--json=r.json"]
    result = execute(
        [*run, "--max-breaks=0", "--output-format=github", "launch.py"],
        tmp_path,
        PYTHONPATH=os.path.relpath(SOURCE, tmp_path),
        TMPDIR=str(tmp_path / "tmp"),
    )

    assert result.returncode == 3, result.stderr
    assert "2 graphs, 1 graph break (0 from logging)" in result.stderr
    assert result.stdout.startswith("their own\n\n::error file=jobs/train.py,line=11,")
    assert {path.name for path in tmp_path.glob("*.json")} == {"r.json", "r.child0.2.json"}
    assert not list((tmp_path / "tmp").glob("compile-safe-log-*"))


@pytest.mark.slow
def test_the_ranks_of_torchrun_are_counted_even_an_idle_one(python, tmp_path):
    write(tmp_path / "model.py", MODEL, "step(torch.ones(2))")
    write(tmp_path / "train.py", "import os\nif os.environ['RANK'] == '1': import model")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    run = [python, "-m", "compile_safe_log", "run", "--subprocesses", "--max-breaks=1"]
    result = execute([*run, *torchrun, *loopback, "train.py"], tmp_path)

    assert result.returncode == 3, result.stderr
    assert "model.py:11 step 1 other rank 1 if x.sum() > 0:" in rows(result.stderr)
    assert result.stderr.endswith("does not pass, because rank 0 compiled nothing.\n")


def test_a_child_that_starts_after_the_run_is_left_alone(python, tmp_path):
    gone = str(tmp_path / "gone")
    subprocess.run([python, "-c", ""], env={"_COMPILE_SAFE_LOG_SPOOLS": gone}, check=True)
    assert not os.path.exists(gone)
