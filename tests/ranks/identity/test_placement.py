"""The rank and the launch id, from the variables that each launcher sets."""

import logging
import os
import sys

import pytest
from ranks.rank_jobs import folders_in, logged, python, script

from compile_safe_log._ranks.identity import launch, placement
from compile_safe_log._settings.ranks import INHERITED_LAUNCH

SRUN = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_STEP_NUM_TASKS=8"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_COMM_WORLD_SIZE=6"
PMI2 = "SLURM_PROCID={0} SLURM_LOCALID=0 SLURM_STEP_NUM_TASKS=2 PMI_RANK={0} PMI_SIZE=2"
MPI_NODE = "OMPI_COMM_WORLD_RANK={} OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_COMM_WORLD_SIZE=2"
VIRTUAL = "TORCHELASTIC_RUN_ID=none RANK=6 LOCAL_RANK=0 WORLD_SIZE=8"
PALS = "PALS_RANKID=5 PALS_LOCAL_RANKID=1 PALS_APID=a"
ONE_NODE = "RANK=1 WORLD_SIZE=2 GROUP_WORLD_SIZE=1 TORCHELASTIC_RUN_ID=none"
UUID = "TORCHELASTIC_RUN_ID=0b6c1c9e-8d0a-4c56-9f0e-2f1f3a4b5c6"


def enter(variables):
    os.environ.update(word.split("=") for word in variables.split())
    placement.tracker.__init__()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (0, 0, 1)),
        ("RANK=5 LOCAL_RANK=1 WORLD_SIZE=8", (5, 1, 8)),
        ("RANK=-1 LOCAL_RANK=-1 WORLD_SIZE=", (0, 0, 1)),
        (OPEN_MPI, (3, 0, 6)),
        ("MV2_COMM_WORLD_RANK=3 MV2_COMM_WORLD_LOCAL_RANK=1 MV2_COMM_WORLD_SIZE=4", (3, 1, 4)),
        ("PMI_RANK=3 MPI_LOCALRANKID=1 PMI_SIZE=4", (3, 1, 4)),
        (SRUN, (5, 1, 8)),
        (f"{SRUN} PMI_RANK=5 PMI_SIZE=8", (5, 1, 8)),
        (f"{SRUN} RANK=42 LOCAL_RANK=2 WORLD_SIZE=64", (42, 2, 64)),
        (f"{SRUN} RANK=42", (42, None, None)),
        (f"{SRUN} {OPEN_MPI}", (3, 0, 6)),
        ("SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=8", (0, 0, 1)),
        ("SLURM_PROCID=3 SLURM_LOCALID=1 SLURM_NTASKS=8", (3, 1, 8)),
        ("NODE_RANK=0 LOCAL_RANK=2 WORLD_SIZE=8", (2, 2, 8)),
        ("NODE_RANK=1 LOCAL_RANK=2 WORLD_SIZE=8", (None, 2, 8)),
        ("NODE_RANK=1 WORLD_SIZE=8", (None, 0, 8)),
        (f"{SRUN} NODE_RANK=1 LOCAL_RANK=1 WORLD_SIZE=8", (5, 1, 8)),
        ("NODE_RANK=0 WORLD_SIZE=2", (0, 0, 2)),
        ("GROUP_RANK=1 LOCAL_RANK=2 WORLD_SIZE=8", (None, 2, 8)),
        (f"{SRUN} LOCAL_RANK=1", (5, 1, 8)),
        (f"{SRUN} LOCAL_RANK=0 WORLD_SIZE=8", (5, 1, 8)),
        (f"{SRUN} LOCAL_RANK=3 WORLD_SIZE=64", (None, 3, 64)),
        (PALS, (5, 1, None)),
        (f"{PALS} LOCAL_RANK=1", (5, 1, None)),
        (f"{PALS} LOCAL_RANK=1 WORLD_SIZE=8", (5, 1, None)),
        (f"{PALS} PMI_RANK=5 PMI_SIZE=8", (5, 1, 8)),
        (f"{PALS} RANK=42 LOCAL_RANK=2 WORLD_SIZE=64", (42, 2, 64)),
        ("PMIX_RANK=3", (3, None, None)),
        ("PMIX_RANK=0 SLURM_STEP_NUM_TASKS=1 LOCAL_RANK=2", (2, 2, None)),
        # Lightning's children, where an outer launcher has started one process on each node.
        (f"{PMI2.format(0)} NODE_RANK=0 LOCAL_RANK=2 WORLD_SIZE=8", (2, 2, 8)),
        (f"{PMI2.format(1)} NODE_RANK=1 LOCAL_RANK=2 WORLD_SIZE=8", (None, 2, 8)),
        (f"{MPI_NODE.format(0)} NODE_RANK=0 LOCAL_RANK=2 WORLD_SIZE=8", (2, 2, 8)),
        (f"{MPI_NODE.format(1)} NODE_RANK=1 LOCAL_RANK=0 WORLD_SIZE=8", (None, 0, 8)),
        ("RANK=0 NODE_RANK=0 LOCAL_RANK=2 WORLD_SIZE=8", (2, 2, 8)),
        ("RANK=1 NODE_RANK=1 LOCAL_RANK=1 WORLD_SIZE=8", (None, 1, 8)),
        # These only look like them.
        ("RANK=1 NODE_RANK=1 LOCAL_RANK=0 WORLD_SIZE=2", (1, 0, 2)),
        ("RANK=1 NODE_RANK=1 LOCAL_RANK=1 WORLD_SIZE=8 TORCHELASTIC_RUN_ID=a", (1, 1, 8)),
        (f"{OPEN_MPI} NODE_RANK=0 LOCAL_RANK=0 WORLD_SIZE=6", (3, 0, 6)),
        (f"{OPEN_MPI} LOCAL_RANK=0 WORLD_SIZE=1", (3, 0, 6)),
        (f"{VIRTUAL} LOCAL_WORLD_SIZE=5 TORCHELASTIC_ERROR_FILE=/a/attempt_0/3/e.json", (6, 3, 8)),
        (f"{VIRTUAL} LOCAL_WORLD_SIZE=4 TORCHELASTIC_ERROR_FILE=", (6, 2, 8)),
    ],
)
def test_the_numbers_come_from_one_launcher(variables, expected):
    enter(variables)
    assert placement.current() == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (2, 2, None)),
        ("NODE_RANK=0 WORLD_SIZE=8", (2, 2, 8)),
        ("NODE_RANK=1 WORLD_SIZE=8", (None, 2, 8)),
        ("SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_STEP_NUM_TASKS=2", (2, 2, None)),
        ("SLURM_PROCID=1 SLURM_LOCALID=0 SLURM_STEP_NUM_TASKS=2", (None, 2, None)),
        (PMI2.format(0), (2, 2, None)),
        (PMI2.format(1), (None, 2, None)),
        (MPI_NODE.format(0), (2, 2, None)),
        (MPI_NODE.format(1), (None, 2, None)),
        ("RANK=0 WORLD_SIZE=2", (2, 2, None)),
        ("RANK=1 WORLD_SIZE=2", (None, 2, None)),
        ("RANK=5 LOCAL_RANK=1 WORLD_SIZE=8", (5, 1, 8)),  # a rank's helpers
    ],
)
def test_a_child_of_mp_spawn_is_not_taken_for_its_node(variables, expected):
    enter(variables)
    placement.tracker.inherit(placement.tracker.heritage(2))
    assert placement.current() == expected


def test_a_child_of_mp_spawn_may_set_its_own_rank_and_its_workers_keep_it():
    enter("RANK=1 WORLD_SIZE=2")
    placement.tracker.inherit(placement.tracker.heritage(2))
    os.environ.update(RANK="6", WORLD_SIZE="8")
    assert placement.current() == (6, None, 8)
    placement.tracker.inherit(placement.tracker.heritage(None))
    assert placement.current() == (6, None, 8)


def test_the_ranks_that_an_mpi_task_starts_have_the_id_of_its_launch():
    task = launch_of(f"{MPI_NODE.format(1)} PMIX_NAMESPACE=a")
    assert launch_of("NODE_RANK=1 LOCAL_RANK=2 WORLD_SIZE=8") == task and task.kind == "shared"


@pytest.mark.skipif(sys.platform != "linux", reason="reads the first environment in /proc")
def test_real_children_in_the_second_pod_of_a_pytorch_job(tmp_path):
    body = """
        import torch.multiprocessing
        def show(*_):
            from compile_safe_log._ranks.identity import placement
            os.write(1, b"%r\\n" % (placement.current()[:],))
        torch.multiprocessing.start_processes(show, nprocs=2, start_method="fork")
        show()
        os.environ.update(NODE_RANK="1", LOCAL_RANK="0", WORLD_SIZE="8")  # as Lightning's `fit`
        show()
    """
    out = python(tmp_path, script(tmp_path, body), RANK="1", WORLD_SIZE="2").stdout.splitlines()
    assert sorted(out[:2]) == ["(None, 0, None)", "(None, 1, None)"]
    assert out[2:] == ["(1, None, 2)", "(None, 0, 8)"]


def test_a_rank_that_is_set_later_is_noticed():
    assert placement.current().rank == 0
    os.environ.update(RANK="3", LOCAL_RANK="1", WORLD_SIZE="4")
    assert placement.current() == (3, 1, 4)


def test_records_follow_variables_that_are_set_one_by_one():
    seen = []
    for variable, value in (("RANK", "3"), ("WORLD_SIZE", "4"), ("LOCAL_RANK", "1")):
        os.environ[variable] = value
        seen.append(placement.stamp(logging.makeLogRecord({})))
    assert seen == [(3, None, None), (3, None, 4), (3, 1, 4)]


@pytest.mark.parametrize(
    ("variables", "group", "expected"),
    [
        ("NODE_RANK=1 LOCAL_RANK=2 WORLD_SIZE=8", (6, 8), (6, 2, 8)),
        ("RANK=1 LOCAL_RANK=0 WORLD_SIZE=2", (11, 16), (11, None, 16)),
        ("RANK=3 LOCAL_RANK=3 WORLD_SIZE=4", (0, 1), (3, 3, 4)),
    ],
)
def test_the_process_group_settles_the_rank_for_good(variables, group, expected, monkeypatch):
    enter(variables)
    monkeypatch.setattr(placement, "process_group", lambda: group)
    assert placement.current() == expected
    monkeypatch.setattr(placement, "process_group", lambda: None)
    assert placement.current() == expected


def launch_of(variables):
    os.environ.pop(INHERITED_LAUNCH, None)
    enter(variables)
    return launch.find("logs")


@pytest.mark.parametrize(
    ("first", "then", "is_same"),
    [
        ("COMPILE_SAFE_LOG_RUN_ID=a " + SRUN, "SLURM_JOB_ID=8", True),
        (f"RANK=0 WORLD_SIZE=2 {UUID}d", "TORCHELASTIC_RESTART_COUNT=1 MASTER_PORT=1", True),
        (f"RANK=0 WORLD_SIZE=2 {UUID}d", f"{UUID}e", False),
        (
            f"{ONE_NODE} TORCHELASTIC_ERROR_FILE=/t/a/attempt_0/0/error.json",
            "TORCHELASTIC_ERROR_FILE=/t/a/attempt_1/1/error.json",
            True,
        ),
        (
            f"{ONE_NODE} TORCHELASTIC_ERROR_FILE=/t/a/attempt_0/0/error.json",
            "TORCHELASTIC_ERROR_FILE=/t/b/attempt_0/0/error.json",
            False,
        ),
        (SRUN, "SLURM_PROCID=6", True),
        (SRUN, "SLURM_STEP_ID=1", False),
        (SRUN, "SLURM_RESTART_COUNT=1", False),
        (f"{SRUN} RANK=42 WORLD_SIZE=64", "SLURM_STEP_ID=1", True),
        (f"{OPEN_MPI} PMIX_NAMESPACE=a", "PMIX_NAMESPACE=b", False),
        (f"{OPEN_MPI} PMIX_NAMESPACE=a", "OMPI_MCA_orte_precondition_transports=b", False),
        (f"{OPEN_MPI} PMIX_NAMESPACE=a OMPI_COMM_WORLD_LOCAL_SIZE=3", "PMIX_SERVER_URI2=b", True),
        (f"{OPEN_MPI} PMIX_NAMESPACE=a OMPI_COMM_WORLD_LOCAL_SIZE=6", "PMIX_SERVER_URI2=b", False),
        (PALS, "PALS_RANKID=6", True),
        (PALS, "PALS_APID=b", False),
        ("PMIX_RANK=0 PMIX_NAMESPACE=a", "PMIX_RANK=1", True),
        ("PMIX_RANK=0 PMIX_NAMESPACE=a", "PMIX_NAMESPACE=b", False),
    ],
)
def test_what_tells_launches_apart(first, then, is_same):
    one, other = launch_of(first), launch_of(then)
    assert one.kind == other.kind == "shared"
    assert (one.id == other.id) == is_same


@pytest.mark.parametrize(
    "variables", ["NODE_RANK={} WORLD_SIZE=2", "GROUP_RANK={} MASTER_ADDR=first-node"]
)
def test_the_nodes_of_lightning_are_one_launch(variables):
    assert launch_of(variables.format(0)) == launch_of(variables.format(1)) == launch.UNKNOWN


def test_a_child_keeps_its_parents_launch_although_it_knows_more():
    parent = launch_of("SLURM_JOB_ID=7 SLURM_JOB_NUM_NODES=1")
    enter("NODE_RANK=0 LOCAL_RANK=1 WORLD_SIZE=2")
    assert parent.kind == "local"
    assert launch.find("logs") == parent


def test_deepspeed_on_one_node_is_known_by_its_launcher_process(tmp_path):
    script(tmp_path, "compile_safe_log.setup_logging('logs', format='json'); log.info(sys.argv[1])")
    launcher = """
        import subprocess
        for rank in "01":
            variables = dict(os.environ, RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_SIZE="2")
            wrapped = ["sh", "-c", '"$@"; true', "sh", sys.executable, "job.py", sys.argv[1]]
            subprocess.run(wrapped, env=variables, check=True)
    """
    (tmp_path / "deepspeed/launcher").mkdir(parents=True)
    for package in ("deepspeed", "deepspeed/launcher"):
        (tmp_path / package / "__init__.py").touch()
    script(tmp_path, launcher, "deepspeed/launcher/launch.py")
    for word in ("old", "new"):
        python(tmp_path, "-m", "deepspeed.launcher.launch", word)
    assert folders_in(tmp_path / "logs") == ["run_0"]
    assert logged(tmp_path / "logs/run_0") == {0: ["old"], 1: ["old"]}
    assert logged(tmp_path / "logs") == {0: ["new"], 1: ["new"]}
