"""How many collectives this process has started, which PyTorch counts anyway."""

from __future__ import annotations

import sys

# Their count is a plain integer, read without a lock or a device. Gloo's includes each send and
# receive, so it can differ between the ranks of a healthy job.
_COUNTS_ONLY_COLLECTIVES = {"nccl": True, "xccl": True, "gloo": False}


def count_collectives() -> list[tuple[str, int, bool]]:
    """For each process group: a name that its ranks share, the count, and whether that is exact."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    if c10d is None:
        return []
    counts = []
    try:
        world = c10d._world
        for group, (backends, _) in list(world.pg_map.items()):
            members = world.pg_group_ranks[group]
            if backends == "undefined":  # the program left the choice to PyTorch
                backends = world.pg_backend_config[group]
            names = [each.rpartition(":")[2] for each in backends.split(",")]
            is_known = type(group) is c10d.ProcessGroup and {*names} <= {*_COUNTS_ONLY_COLLECTIVES}
            if is_known and len(members) > 1:
                # The groups that one split makes have the same name.
                name = f"{world.pg_names[group]}@{next(iter(members))}"
                is_exact = all(map(_COUNTS_ONLY_COLLECTIVES.get, names))
                counts.append((name, group._get_sequence_number_for_group(), is_exact))
    except (AttributeError, KeyError, RuntimeError, ValueError):
        return []  # half imported, a group half made or destroyed, or a release that differs
    return counts
