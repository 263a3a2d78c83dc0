"""Find an id that all ranks of one launch share, and that no other launch has.

An id that is too coarse only skips archiving. One that is too fine would archive live files, so
each source is used only where every rank must see the same value.

The first source that applies is used: `run_id`; one launch of torchrun, until its agents make a new
store; one `mpirun` of Open MPI; a SLURM step that spans the world, or else its job; PALS or PMIx;
the launcher process of DeepSpeed or MPICH on one node; a parent that set up logging; the process
group; and last the process itself, which archives only launches that are shown to be over.
"""

from __future__ import annotations

import datetime
import importlib
import json
import os
import re
import sys
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from compile_safe_log._ranks.identity import launchers, placement, processes
from compile_safe_log._ranks.identity.launchers import number
from compile_safe_log._settings import ranks as settings
from compile_safe_log._terminal import warn

_STORE_KEY = "compile_safe_log/launch"
_STORE_TIMEOUT = datetime.timedelta(seconds=30)
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_MOST_FOLDERS = 32  # remembered in the environment, whose size is limited
_NODE_LAUNCHERS = ("deepspeed.launcher.launch", "hydra_pmi_proxy")

# A child that sees other values here than its parent did was started by a new launcher.
_CONTEXT = (
    settings.OPTIONS["run_id"].variable,
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_ERROR_FILE",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "PMIX_NAMESPACE",
    "PALS_APID",
)


class Launch(NamedTuple):
    """`kind` says how far the id can be trusted.

    shared: every rank has it, so any other id is another launch.
    local: made from a process here. Peers that it does not know of may have other ids.
    unknown: there are peers, and no way to tell them from the ranks of another launch.
    """

    id: str
    kind: Literal["shared", "local", "unknown"]
    parent_id: str | None = None  # the launch of the program that started this one


UNKNOWN = Launch("unknown", "unknown")


class _Legacy(NamedTuple):
    """What a process leaves in its environment, for its children and for its own later calls."""

    launch: Launch
    context: str
    pid: int
    folders: list[str]
    first: Sequence[int | None] = ()  # the pid and placement of the first process of this rank


def find(directory: str, run_id: str | None = None) -> Launch:
    """Return this process's launch. Child processes, and later calls, inherit the answer."""
    context = processes.digest(repr([os.environ.get(name) for name in _CONTEXT]))
    folder = processes.digest(os.path.realpath(directory))
    legacy = _inherited(folder)
    if legacy and legacy.context == context and run_id is None:
        launch = legacy.launch
    else:
        launch = _work_out(run_id, legacy.launch if legacy else None)
        if legacy and legacy.context != context and legacy.launch.id != launch.id:
            launch = launch._replace(parent_id=legacy.launch.id)
    others = [each for each in (legacy.folders if legacy else ()) if each != folder]
    first: Sequence[int | None] = [os.getpid(), *placement.current()]
    if legacy and legacy.launch == launch and folder in legacy.folders and is_helper(legacy.first):
        first = legacy.first
    legacy = _Legacy(launch, context, os.getpid(), [*others[-_MOST_FOLDERS:], folder], first)
    os.environ[settings.INHERITED_LAUNCH] = json.dumps(legacy)
    return launch


def first_of_rank() -> Sequence[int | None]:
    """Return the pid and placement of this rank's first process in the folder last found."""
    return _Legacy(*json.loads(os.environ[settings.INHERITED_LAUNCH])).first


def is_helper(first: Sequence[int | None]) -> bool:
    """Whether this process is a worker or a child that stands where the process `first` does."""
    is_same_rank = placement.tracker.is_worker() or tuple(first[1:]) == placement.tracker.placement
    return bool(first) and first[0] != os.getpid() and is_same_rank


def _inherited(folder: str) -> _Legacy | None:
    try:
        launch, *rest = json.loads(os.environ[settings.INHERITED_LAUNCH])
        legacy = _Legacy(Launch(*launch), *rest)
    except (KeyError, TypeError, ValueError):
        return None
    # The trials of a sweep, which log elsewhere than their driver, are launches of their own.
    is_related = (
        folder in legacy.folders
        or legacy.pid in (os.getpid(), launchers.multiprocessing_parent())
        or launchers.from_environment() not in (None, launchers.ALONE)
    )
    return legacy if is_related else None


def _work_out(run_id: str | None, inherited: Launch | None) -> Launch:
    # The ranks that a task starts for its node belong to the launch of the tasks.
    tasks = [] if number("RANK") is not None else launchers.mpi_tasks()
    sizes = (each.world_size or 1 for each in (*tasks, placement.current()))
    world_size = next((size for size in sizes if size > 1), 1)
    run_id = run_id or settings.resolve_one("run_id")
    shared_id = (
        (run_id and f"named:{run_id}")
        or _from_torchrun()
        or _from_open_mpi(world_size)
        or _from_slurm(world_size)
        or _from_pals_or_pmix(world_size)
        or _from_node_launcher(world_size)
    )
    return Launch(shared_id, "shared") if shared_id else inherited or _without_launcher(world_size)


def _from_torchrun() -> str | None:
    run_id = os.environ.get("TORCHELASTIC_RUN_ID")
    if run_id is None:
        return None
    if _UUID.fullmatch(run_id):
        return f"torchrun:{run_id}"
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if error_file and number("GROUP_WORLD_SIZE") == 1:
        # The agent makes a fresh directory: <directory>/attempt_<n>/<local rank>/error.json
        directory, attempt, _ = error_file.rpartition(f"{os.sep}attempt_")
        if attempt:
            return f"torchrun:{directory}"
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    try:
        distributed = importlib.import_module("torch.distributed")
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        return _agree(distributed.TCPStore(address, port, timeout=_STORE_TIMEOUT))
    except Exception as error:
        warn(f"could not get this launch's id from torchrun's store: {error}")
        return None


def _agree(store: Any) -> str:
    """The first rank to arrive sets the id, and nobody waits for another."""
    return "store:" + bytes(store.compare_set(_STORE_KEY, "", os.urandom(16).hex())).decode()


def _from_open_mpi(world_size: int) -> str | None:
    namespace = os.environ.get("PMIX_NAMESPACE")
    if not namespace or number("OMPI_COMM_WORLD_SIZE") != world_size:
        return None
    # The namespace comes from mpirun's host name and pid, which repeat from container to container.
    # Open MPI 4 adds a random key and mpirun's port. The PMIx server's port differs by node.
    marks = ["SLURM_JOB_ID", "OMPI_MCA_orte_precondition_transports", "OMPI_MCA_orte_hnp_uri"]
    if number("OMPI_COMM_WORLD_LOCAL_SIZE") == world_size:
        marks.append("PMIX_SERVER_URI2")
    return f"mpirun:{namespace}:{processes.digest(repr([*map(os.environ.get, marks)]))}"


def _from_pals_or_pmix(world_size: int) -> str | None:
    name = os.environ.get("PALS_APID") or os.environ.get("PMIX_NAMESPACE")
    sizes = map(number, ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE"))
    if not name or "SLURM_STEP_ID" in os.environ or {*sizes} - {None, world_size}:
        return None
    return f"mpiexec:{os.environ.get('PBS_JOBID', '')}:{name}"


def _from_slurm(world_size: int) -> str | None:
    job = os.environ.get("SLURM_JOB_ID")
    if not job or (world_size == 1 and (number("SLURM_JOB_NUM_NODES") or 1) == 1):
        return None  # scripts that run alone, one after another in an allocation, are launches
    spans_world = number("SLURM_STEP_NUM_TASKS") == world_size > 1
    step = os.environ.get("SLURM_STEP_ID", "") if spans_world else ""
    return f"slurm:{job}:{number('SLURM_RESTART_COUNT') or 0}:{step}"


def _from_node_launcher(world_size: int) -> str | None:
    """DeepSpeed and MPICH export no id, but on one node all ranks descend from one process."""
    if world_size not in (number("LOCAL_SIZE"), number("MPI_LOCALNRANKS")):
        return None
    launcher = processes.find_ancestor(_NODE_LAUNCHERS)
    return f"launcher:{launcher}" if launcher else None


def _is_one_of_several_nodes() -> bool:
    """Lightning needs no WORLD_SIZE, and then the first node shows only by its address."""
    node, address = launchers.node_rank(), os.environ.get("MASTER_ADDR", "localhost")
    return bool(node) or (node == 0 and not address.startswith(("localhost", "127.", "::1")))


def _without_launcher(world_size: int) -> Launch:
    parent = launchers.multiprocessing_parent()
    group = placement.process_group()
    if parent is None and group is not None and group[1] == world_size > 1:
        try:
            store = sys.modules["torch.distributed"].distributed_c10d._get_default_store()
            return Launch(_agree(store), "shared")
        except Exception:  # not every kind of store can compare and set
            return UNKNOWN
    if parent is None and (world_size > 1 or _is_one_of_several_nodes()):
        return UNKNOWN
    # Siblings from `mp.spawn` arrive at the id that their parent would make for itself.
    process = processes.identify(parent)
    salt = "" if parent or process.started else os.urandom(8).hex()
    return Launch(f"process:{process}{salt}", "local")
