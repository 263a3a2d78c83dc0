"""What each launcher says about a process's rank."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Iterator
from typing import Any, NamedTuple


class Placement(NamedTuple):
    """Where a process stands in its job. `None` means not known yet."""

    rank: int | None
    local_rank: int | None
    world_size: int | None

    def agrees_with(self, other: Placement) -> bool:
        return all(a is None or b is None or a == b for a, b in zip(self, other, strict=True))


ALONE = Placement(0, 0, 1)

# Innermost first: under `srun torchrun` or `mpirun torchrun`, the outer rank is the agent's.
_FAMILIES = (
    ("RANK", "LOCAL_RANK", "WORLD_SIZE"),  # torchrun, accelerate, DeepSpeed, Ray
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "MPI_LOCALRANKID", "PMI_SIZE"),  # MPICH, Intel MPI
)


def number(variable: str) -> int | None:
    """A launcher's variable as a count. Scripts leave "-1" or "" there to mean "none"."""
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() and len(text) < 100 else None


def _task() -> Placement | None:
    """The numbers of a scheduler's task, which may be a rank or may start a node's ranks."""
    tasks = number("SLURM_STEP_NUM_TASKS")
    if tasks == 1:
        return None  # only a way to get a machine
    # sbatch sets SLURM_PROCID too, but only a step has tasks after the first.
    if tasks or number("SLURM_PROCID"):
        size = tasks or number("SLURM_NTASKS")
        return Placement(number("SLURM_PROCID"), number("SLURM_LOCALID"), size)
    for variable in ("PALS_RANKID", "PMIX_RANK"):
        if (rank := number(variable)) is not None:
            return Placement(rank, number("PALS_LOCAL_RANKID"), number("PMI_SIZE"))
    return None


def node_rank() -> int | None:
    """Lightning takes either variable."""
    node = number("NODE_RANK")
    return number("GROUP_RANK") if node is None else node


def _claims(index: int | None) -> Iterator[Placement]:
    for family in _FAMILIES:
        placement = Placement(*map(number, family))
        if placement.rank is not None:
            yield placement
    task, node = _task(), node_rank()
    local_rank, world_size = number("LOCAL_RANK"), number("WORLD_SIZE")
    spans_world = task and task.agrees_with(Placement(None, None, world_size))
    if spans_world and node is None and index is None:
        local_rank = None  # the script has set it for a library, and has started no process
    if local_rank is None and (task or node is not None):
        local_rank = index
    if local_rank is not None:
        # No variable gives the size of a node, so only the first node's ranks follow.
        is_later = node or (node is None and task and task.rank)
        yield Placement(None if is_later else local_rank, local_rank, world_size)
    if task and index is None:
        yield task
    if node or (node == 0 and (world_size or 0) > 1):
        yield Placement(None if node else 0, 0, world_size)  # Lightning, before `fit`


def from_environment(index: int | None = None) -> Placement | None:
    """The innermost launcher's numbers, or those of an outer one that agrees and knows more.

    `index` is that of a child of `mp.spawn`, which has inherited its parent's variables.
    """
    claims = list(_claims(index))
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
