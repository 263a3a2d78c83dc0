"""What PyTorch knows of this process's collectives.

Nothing here imports torch. The private names are declared in `_dynamo/internals/names.py`.
"""

from __future__ import annotations

import contextlib
import json
import math
import re
import sys
from typing import Any

_PYTHON, _NATIVE = "torch.distributed.distributed_c10d", "torch._C._distributed_c10d"
_DUMPS = "_dump_nccl_trace_json", "_dump_fr_trace_json"  # NCCL's, and gloo's

# Their count is a plain integer, read without a lock or a device. Gloo's includes each send and
# receive, so it can differ between the ranks of a healthy job.
_COUNTS_ONLY_COLLECTIVES = {"nccl": True, "xccl": True, "gloo": False}
_MAY_BE_UNEVEN = re.compile(r"all_to_all|coalesced|(gather|scatter)$")


def count_collectives() -> list[tuple[str, int, bool]]:
    """For each process group: a name that its ranks share, the count, and whether that is exact."""
    c10d = sys.modules.get(_PYTHON)
    if c10d is None:
        return []
    counts = []
    try:
        world = c10d._world
        for group, (backends, _) in list(world.pg_map.items()):
            members = world.pg_group_ranks[group]
            if backends == "undefined":  # the program left the choice to PyTorch
                backends = world.pg_backend_config[group]
            names = {each.rpartition(":")[2] for each in backends.split(",")}
            is_known = type(group) is c10d.ProcessGroup and names <= {*_COUNTS_ONLY_COLLECTIVES}
            if not is_known or len(members) < 2:
                continue
            # The groups that one split makes have the same name.
            name, first = world.pg_names[group], next(iter(members))
            # A group with several backends answers for NCCL if it has that, and else for gloo.
            is_exact = "nccl" in names or all(map(_COUNTS_ONLY_COLLECTIVES.get, names))
            counts.append((f"{name}@{first}", group._get_sequence_number_for_group(), is_exact))
            with contextlib.suppress(AttributeError, RuntimeError):
                if is_exact and "gloo" in names and group.name() != "gloo":
                    gloo = group._get_backend(c10d.torch.device("cpu"))
                    on_cpu = gloo._get_sequence_number_for_group()
                    counts.append((f"{name}:cpu@{first}", on_cpu, False))
    except (AttributeError, KeyError, RuntimeError, ValueError):
        return []  # half imported, a group half made or destroyed, or a release that differs
    return counts


def _dumps(*, with_entries: bool) -> list[dict[str, Any]]:
    """Return what each of PyTorch's own flight recorders holds."""
    found = (getattr(sys.modules.get(_NATIVE), name, None) for name in _DUMPS)
    return [json.loads(dump(with_entries, False)) for dump in found if dump]


def last_queued_and_completed() -> list[tuple[str, str]]:
    """Return those two numbers for each process group. This touches no device."""
    with contextlib.suppress(LookupError, RuntimeError, TypeError, ValueError):
        return [
            (status["last_enqueued_collective"], status["last_completed_collective"])
            for dump in _dumps(with_entries=False)
            for status in dump["pg_status"].values()
        ]
    return []


def pending_collectives() -> list[tuple[str, int | None, str]]:
    """Return the group, the number and the kind of each group's oldest unfinished operation.

    A send or a receive has no number. This is slow, and queries CUDA events, which would spoil the
    capture of a CUDA graph. So call it only when an operation has long been unfinished.
    """
    oldest: dict[str, tuple[str, int | None, str]] = {}
    with contextlib.suppress(LookupError, RuntimeError, TypeError, ValueError):
        # Coalesced operations share their numbers, and only the last of them is ever retired.
        batches: dict[tuple[int, int, int, str], list[dict[str, Any]]] = {}
        for dump in _dumps(with_entries=True):
            for entry in dump.get("entries", ()):
                numbers = entry["pg_id"], entry["collective_seq_id"], entry["p2p_seq_id"]
                backend = entry["profiling_name"].partition(":")[0]
                batches.setdefault((*numbers, backend), []).append(entry)
        for batch in batches.values():
            first, last = batch[0], batch[-1]
            if not last["retired"] and last["state"] != "completed":
                group = first["process_group"][0]
                number = None if first["is_p2p"] else first["collective_seq_id"]
                oldest.setdefault(group, (group, number, _kind(first)))
    return [*oldest.values()]


def _kind(entry: dict[str, Any]) -> str:
    """Return what must be the same on every rank, such as "all_reduce of 6 Float"."""
    name: str = entry["profiling_name"].partition(":")[2]
    if _MAY_BE_UNEVEN.search(name) or not entry["input_sizes"]:
        return name
    return f"{name} of {sum(map(math.prod, entry['input_sizes']))} {entry['input_dtypes'][0]}"
