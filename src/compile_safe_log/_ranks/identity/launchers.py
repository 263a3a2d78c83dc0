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


def _claims() -> Iterator[Placement]:
    for family in _FAMILIES:
        placement = Placement(*map(number, family))
        if placement.rank is not None:
            yield placement
    node, local_rank = number("NODE_RANK"), number("LOCAL_RANK")
    if local_rank is not None:
        # Lightning. It does not export the size of a node, so only node 0's ranks follow.
        yield Placement(None if node else local_rank, local_rank, number("WORLD_SIZE"))
    # sbatch sets SLURM_PROCID too, and a step of one task is only a way to get a machine.
    if (number("SLURM_STEP_NUM_TASKS") or 0) > 1:
        yield Placement(*map(number, ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS")))
    elif number("SLURM_PROCID"):  # only a step has tasks after the first
        yield Placement(*map(number, ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS")))
    if node:
        yield Placement(None, 0, number("WORLD_SIZE"))  # Lightning, before it starts its children


def from_environment() -> Placement | None:
    """The innermost launcher's numbers, or those of an outer one that agrees and knows more."""
    claims = list(_claims())
    if not claims:
        return None
    return min(filter(claims[0].agrees_with, claims), key=lambda claim: claim.count(None))


def spawn_arguments() -> tuple[Any, ...] | None:
    """In a child of `torch.multiprocessing.spawn`: (function, index, arguments, error file)."""
    process = multiprocessing.current_process()
    module = getattr(getattr(process, "_target", None), "__module__", None)
    arguments: tuple[Any, ...] = getattr(process, "_args", ())
    if module == "torch.multiprocessing.spawn" and len(arguments) >= 4:
        return arguments if isinstance(arguments[1], int) else None
    return None


def multiprocessing_parent() -> int | None:
    """The pid of the process that started this one through `multiprocessing`."""
    if (parent := multiprocessing.parent_process()) is not None:
        return parent.pid
    # A spawned child imports the main script before it is told of its parent.
    importing = getattr(multiprocessing.current_process(), "_inheriting", False)
    return os.getppid() if importing else None
