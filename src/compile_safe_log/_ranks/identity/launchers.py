"""What each launcher says about a process's rank."""

from __future__ import annotations

import multiprocessing
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple


class Placement(NamedTuple):
    """Where a process stands in its job. `None` means not known yet."""

    rank: int | None
    local_rank: int | None
    world_size: int | None

    def agrees_with(self, other: Placement) -> bool:
        return all(a is None or b is None or a == b for a, b in zip(self, other, strict=True))


ALONE = Placement(0, 0, 1)
UNSAID = Placement(None, None, None)

_TORCH_VARIABLES = "RANK", "LOCAL_RANK", "WORLD_SIZE"  # also of accelerate, DeepSpeed and Ray
_MPI_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "MPI_LOCALRANKID", "PMI_SIZE"),  # MPICH, Intel MPI, `srun --mpi=pmi2`
)


def number(variable: str, environment: Mapping[str, str] = os.environ) -> int | None:
    """A launcher's variable as a count. Scripts leave "-1" or "" there to mean "none"."""
    text = environment.get(variable, "").strip()
    return int(text) if text.isdecimal() and len(text) < 100 else None


def torch_variables(environment: Mapping[str, str] = os.environ) -> Placement:
    return Placement(*(number(variable, environment) for variable in _TORCH_VARIABLES))


def mpi_tasks() -> list[Placement]:
    found = (Placement(*map(number, variables)) for variables in _MPI_VARIABLES)
    return [task for task in found if task.rank is not None]


def _tasks() -> Iterator[Placement]:
    """Yield the numbers of an outer launcher's task, which is a rank or starts a node's ranks."""
    yield from mpi_tasks()
    tasks = number("SLURM_STEP_NUM_TASKS")
    if tasks == 1:
        return  # only a way to get a machine
    # sbatch sets SLURM_PROCID too, but only a step has tasks after the first.
    if tasks or number("SLURM_PROCID"):
        size = tasks or number("SLURM_NTASKS")
        yield Placement(number("SLURM_PROCID"), number("SLURM_LOCALID"), size)
    for variable in ("PALS_RANKID", "PMIX_RANK"):
        if (rank := number(variable)) is not None:
            yield Placement(rank, number("PALS_LOCAL_RANKID"), number("PMI_SIZE"))


def node_rank() -> int | None:
    """Lightning takes either variable."""
    node = number("NODE_RANK")
    return number("GROUP_RANK") if node is None else node


def _torchrun_local_rank(rank: int) -> int:
    """`--virtual-local-rank` sets LOCAL_RANK to 0. The error file's folder has the true number."""
    folder = os.path.basename(os.path.dirname(os.environ.get("TORCHELASTIC_ERROR_FILE", "")))
    return int(folder) if folder.isdecimal() else rank % (number("LOCAL_WORLD_SIZE") or 1)


def _counts_nodes(now: Placement, given: Placement, index: int | None) -> bool:
    """Whether RANK is the node's, as in a PyTorchJob whose program starts the node's ranks."""
    is_untouched = now.rank == given.rank and given.local_rank is None
    if index is not None:
        return is_untouched
    is_resized = is_untouched and now.world_size != given.world_size
    return now.rank == node_rank() and (bool(now.local_rank) or is_resized)  # Lightning


def _claims(index: int | None, given: Placement) -> Iterator[Placement]:
    """Yield the innermost launcher's first: under `srun torchrun`, the task is the agent."""
    now, node, tasks = torch_variables(), node_rank(), list(_tasks())
    rank, local_rank, world_size = now
    if rank is not None and "TORCHELASTIC_RUN_ID" in os.environ:
        yield now._replace(local_rank=_torchrun_local_rank(rank)) if local_rank == 0 else now
    elif rank is not None and _counts_nodes(now, given, index):
        node = rank
        if index is not None and world_size == given.world_size:
            world_size = None  # it may count the nodes too
    elif rank is not None:
        yield now
    task = tasks[0] if tasks else None
    if task and index is None and (node is None or task.world_size):
        if (world_size or 0) <= (task.world_size or sys.maxsize):
            local_rank = None  # the script has set it for a library, and has started no process
    if local_rank is None and (task or node is not None):
        local_rank = index
    if local_rank is not None:
        # No variable gives the size of a node, so only the first node's ranks follow.
        is_later = node or (node is None and task and task.rank)
        yield Placement(None if is_later else local_rank, local_rank, world_size)
    if index is None:
        yield from tasks
    if node or (node == 0 and (world_size or 0) > 1):
        yield Placement(None if node else 0, 0, world_size)  # Lightning, before `fit`


def from_environment(index: int | None = None, given: Placement = UNSAID) -> Placement | None:
    """Return the innermost launcher's numbers, or an outer one's that agree and say more.

    `index` is that of a child of `mp.spawn`, which has inherited its parent's variables. `given`
    is what `torch_variables` were before the program could change them.
    """
    claims = list(_claims(index, given))
    if not claims:
        return None
    return min(filter(claims[0].agrees_with, claims), key=lambda claim: claim.count(None))


def spawn_arguments(process: object = None) -> tuple[Any, ...] | None:
    """For a child of `torch.multiprocessing.spawn`: (function, index, arguments, error file)."""
    process = process or multiprocessing.current_process()
    module = getattr(getattr(process, "_target", None), "__module__", None)
    arguments: tuple[Any, ...] = getattr(process, "_args", ())
    if module == "torch.multiprocessing.spawn" and len(arguments) >= 4:
        return arguments if isinstance(arguments[1], int) else None
    return None


def spawn_index(process: object = None) -> int | None:
    arguments = spawn_arguments(process)
    return arguments[1] if arguments else None


def multiprocessing_parent() -> int | None:
    """The pid of the process that started this one through `multiprocessing`."""
    if (parent := multiprocessing.parent_process()) is not None:
        return parent.pid
    # A spawned child imports the main script before it is told of its parent.
    importing = getattr(multiprocessing.current_process(), "_inheriting", False)
    return os.getppid() if importing else None
