"""Real jobs on loopback, and a clean slate for the tests that stay in this process."""

import contextlib
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import compile_safe_log
from compile_safe_log._cli import main
from compile_safe_log._ranks.file_names import FileName
from compile_safe_log._ranks.identity import lifetime, placement

TIMEOUT = 300
_LAUNCHERS = (
    *("COMPILE_SAFE_LOG", "_COMPILE_SAFE_LOG", "RANK", "LOCAL_", "WORLD_SIZE", "NODE_RANK"),
    *("GROUP_", "TORCHELASTIC", "MASTER_", "SLURM", "OMPI", "PMI", "MPI_", "MV2", "PALS", "PBS_"),
)

PRELUDE = """\
import logging, os, signal, sys, time
from pathlib import Path
import compile_safe_log

log = logging.getLogger("job")
RANK = int(os.environ.get("RANK", -1))

def wait_for(pattern, count=1):
    deadline = time.monotonic() + 240
    while len(list(Path().glob(pattern))) < count:
        assert time.monotonic() < deadline, pattern
        time.sleep(0.02)

"""


@pytest.fixture(autouse=True)
def clean_slate():
    environment = dict(os.environ)
    listeners = set(lifetime._hooks.listeners)
    for name in environment:
        if name.startswith(_LAUNCHERS):
            del os.environ[name]
    # Or each of these short jobs spends most of its time compiling the package.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    placement.tracker.__init__()
    yield
    compile_safe_log.teardown_logging()
    for listener in set(lifetime._hooks.listeners) - listeners:
        if isinstance(listener, logging.Handler):
            listener.close()
            lifetime.stop_listening(listener)
    os.environ.clear()
    os.environ.update(environment)
    placement.tracker.__init__()


def become(rank, world_size, local_rank=None):
    """Make this process a rank, as a launcher would."""
    local_rank = rank if local_rank is None else local_rank
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size), LOCAL_RANK=str(local_rank))
    placement.tracker.__init__()


def script(folder, body, name="job.py"):
    (folder / name).write_text(PRELUDE + textwrap.dedent(body), encoding="utf-8")
    return name


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def torchrun(ranks, *words, port=None):
    return [
        *("-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
        *("--master-addr=127.0.0.1", f"--master-port={port or free_port()}", *words),
    ]


@contextlib.contextmanager
def started(folder, *words, **variables):
    """A Python process, which does not outlive the block. torchrun passes SIGTERM on."""
    process = subprocess.Popen(
        [sys.executable, *map(str, words)],
        cwd=folder,
        env={**os.environ, "OMP_NUM_THREADS": "1", **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            process.send_signal(signal.SIGTERM)
            process.communicate(timeout=TIMEOUT)


def finish(process, status=0):
    out, err = process.communicate(timeout=TIMEOUT)
    assert process.returncode == status, out + err
    return subprocess.CompletedProcess(process.args, status, out, err)


def python(folder, *words, status=0, **variables):
    with started(folder, *words, **variables) as process:
        return finish(process, status)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def records(folder):
    """{rank: records} from the JSON files directly in `folder`, not using the package's reader."""
    found = {}
    for path in sorted(Path(folder).glob("*.log"), key=lambda path: FileName.parse(path.name).part):
        lines = path.read_text(encoding="utf-8").splitlines()
        found.setdefault(FileName.parse(path.name).rank, []).extend(map(json.loads, lines))
    return found


def logged(folder):
    """{rank: messages} of the logger "job"."""
    return {
        rank: [each["message"] for each in found if each["logger"] == "job"]
        for rank, found in records(folder).items()
    }


def folders_in(folder):
    return sorted(path.name for path in Path(folder).glob("run_*"))


def command(capsys, *words):
    """The command's exit status, stdout and stderr."""
    capsys.readouterr()
    status = main([str(word) for word in words])
    return status, *capsys.readouterr()
