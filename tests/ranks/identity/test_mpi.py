"""Real Open MPI and MPICH on loopback, under Debian's names. `nox -s mpi` insists on both."""

import os
import shutil
import subprocess
import sys

import pytest
from ranks.rank_jobs import TIMEOUT, folders_in, logged, records, script

LAUNCHERS = {
    "mpirun.openmpi": [
        "--allow-run-as-root",
        "--oversubscribe",
        "--mca",
        "oob_tcp_if_include",
        "lo",
    ],
    "mpirun.mpich": ["-launcher", "fork", "-localhost", "127.0.0.1"],
}
JOB = """
    compile_safe_log.setup_logging("logs", format="json", capture_output=True)
    log.info(sys.argv[1])
    os.write(1, b"native\\n")
"""


def launch(folder, launcher, *words, before=()):
    if not shutil.which(launcher) and not os.environ.get("REQUIRE_MPI"):
        pytest.skip(f"{launcher} is not installed")
    command = [*before, launcher, *LAUNCHERS[launcher], "-n", "3", sys.executable, *words]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_each_launch_is_one_run(tmp_path, launcher):
    name, logs = script(tmp_path, JOB), tmp_path / "logs"
    for word in ("old", "new"):
        done = launch(tmp_path, launcher, name, word)
        assert (done.stdout, done.stderr.count(word)) == ("native\n", 1)
    assert folders_in(logs) == ["run_0"]
    assert logged(logs / "run_0") == {rank: ["old"] for rank in range(3)}
    for rank, found in sorted(records(logs).items()):
        numbers = [(each["message"], each["local_rank"], each["world_size"]) for each in found]
        assert numbers == [("new", rank, 3), ("native", rank, 3)]


def test_open_mpi_with_the_same_pid_as_in_two_containers(tmp_path):
    container = ["unshare", "--pid", "--fork", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.call([*container, "true"]):
        pytest.skip("needs the right to make a pid namespace")
    name = script(tmp_path, JOB + "    log.info(os.environ['PMIX_NAMESPACE'])")
    for word in ("old", "new"):
        launch(tmp_path, "mpirun.openmpi", name, word, before=container)
    old, new = (logged(tmp_path / folder)[0] for folder in ("logs/run_0", "logs"))
    assert (old[0], new[0]) == ("old", "new") and old[1] == new[1]
