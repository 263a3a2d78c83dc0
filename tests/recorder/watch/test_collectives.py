"""What is asked of PyTorch. NCCL's answers are made up, in the form that its source gives them."""

import json
import re
import sys
import types
from pathlib import Path

import pytest
import torch

from compile_safe_log._dynamo.internals import lookup, names
from compile_safe_log._recorder.watch import collectives


def test_each_private_name_is_declared_for_doctor():
    source = Path(collectives.__file__).read_text()
    used = re.findall(r"(?:\.|\"(?=_dump))(_[a-z]\w+|pg_\w+)", source)
    declared = Path(names.__file__).read_text().partition('Finder("collectives")')[2]
    assert len(used) > 7 and [name for name in used if name not in declared] == []
    assert sum(feature == "collectives" for _, feature in lookup.sought) > 7


@pytest.mark.parametrize(
    ("backends", "expected"),
    [
        ("nccl", [("0@0", 7, True)]),
        ("cuda:nccl,cpu:gloo", [("0@0", 7, True), ("0:cpu@0", 3, False)]),
        ("xpu:xccl,cpu:gloo", [("0@0", 7, False)]),
        ("mpi", []),
    ],
)
def test_which_counts_are_exact(monkeypatch, backends, expected):
    class Group:
        def __init__(self, count):
            self._get_sequence_number_for_group = lambda: count
            self._get_backend = lambda device: Group(3)
            self.name = lambda: "nccl"

    group = Group(7)
    world = types.SimpleNamespace(
        pg_map={group: (backends, None)}, pg_group_ranks={group: [0, 1]}, pg_names={group: "0"}
    )
    c10d = types.SimpleNamespace(_world=world, ProcessGroup=Group, torch=torch)
    monkeypatch.setitem(sys.modules, collectives._PYTHON, c10d)
    assert collectives.count_collectives() == expected


def test_the_oldest_unfinished_operation_of_each_group(monkeypatch):
    def entry(group, name, number, p2p=0, **changes):
        return {
            "pg_id": group,
            "process_group": [str(group), ""],
            "profiling_name": f"nccl:{name}",
            "collective_seq_id": number,
            "p2p_seq_id": p2p,
            "is_p2p": name.startswith("send"),
            "input_sizes": [[2, 3]],
            "input_dtypes": ["Float"],
            "retired": False,
            "state": "scheduled",
        } | changes

    entries = [
        entry(0, "all_reduce", 1),  # coalesced with the next, and never retired itself
        entry(0, "coalesced", 1, retired=True),
        entry(0, "all_reduce", 2, state="completed"),
        entry(0, "all_reduce", 3),
        entry(0, "broadcast", 4),
        entry(1, "all_to_all", 8),
        entry(2, "send 0->1", 0, 5),
        entry(2, "coalesced", 0, 5),
    ]
    native = types.SimpleNamespace(
        _dump_nccl_trace_json=lambda *_: json.dumps({"entries": entries})
    )
    monkeypatch.setitem(sys.modules, collectives._NATIVE, native)
    assert collectives.pending_collectives() == [
        ("0", 3, "all_reduce of 6 Float"),
        ("1", 8, "all_to_all"),
        ("2", None, "send 0->1 of 6 Float"),
    ]
