"""Whom the counts and the stacks name, in jobs too large or too odd to run: rings made to order.

Each job has hung, and has then been cancelled. NCCL's counts are made up: no test has a GPU.
"""

import pytest
from recorder.made_up_rings import (
    ALL_REDUCE,
    BARRIER,
    EVALUATE,
    LOAD,
    RECV,
    SEND,
    TORCH,
    at,
    c10d,
    nccl,
    rank,
)

BACKWARD = at(
    "train",
    110,
    [f"{TORCH}/_tensor.py", 600, "backward"],
    [f"{TORCH}/autograd/graph.py", 800, "_engine_run_backward"],
)
COMPILING = at("train", 100, [f"{TORCH}/_dynamo/convert_frame.py", 9, "_compile"])
SAVING = at("train", 130, [f"{TORCH}/serialization.py", 9, "save"])
DATA_SET_LOADS = at(
    "train",
    90,
    [f"{TORCH}/utils/data/dataloader.py", 9, "__next__"],
    ["/job/data.py", 5, "load_checkpoint_shard"],
)


TIMED_OUT = "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting"
CASES = {
    "behind": ([rank(ALL_REDUCE, 9), rank(LOAD, 8), rank(ALL_REDUCE, 9)], ("behind", [1])),
    "behind, of two": ([rank(LOAD, 8), rank(BACKWARD, 9)], ("behind", [0])),
    "two behind, each its own way": (
        [rank(LOAD, 8), rank(EVALUATE, 8), rank(ALL_REDUCE, 9)],
        ("behind", [0, 1]),
    ),
    "two stuck at one line": ([rank(ALL_REDUCE, 9), *[rank(LOAD, 8)] * 2], ("behind", [1, 2])),
    "one too many": (
        [rank(ALL_REDUCE, 9), *[rank(LOAD, 8, state="exited", end="")] * 2],
        ("ahead", [0]),
    ),
    "a peer that only waits in another group": (
        [
            nccl(EVALUATE, {"tensor0": 50, "data0": 7}),
            nccl(EVALUATE, {"tensor0": 50, "data1": 7}),
            nccl(EVALUATE, {"tensor1": 45, "data0": 6}),
            nccl(LOAD, {"tensor1": 44, "data1": 6}),
        ],
        ("behind", [3]),
    ),
    "blocked at any line by a device": ([nccl(LOAD, 9), *[nccl(BARRIER, 9)] * 2], None),
    "blocked in backward by a device": ([nccl(BACKWARD, 9), *[nccl(BARRIER, 9)] * 2], None),
    "a pipeline's middle stage": (
        [rank(SEND, 51), rank(LOAD, 100), rank(RECV, 51)],
        ("apart", [1]),
    ),
    "a pipeline's stage, before a collective": (
        [rank(ALL_REDUCE, 51), rank(LOAD, 100), rank(ALL_REDUCE, 51)],
        ("apart", [1]),
    ),
    "a quiet pipeline": ([rank(LOAD, 50), rank(EVALUATE, 100), rank(LOAD, 50)], None),
    "a slow pipeline": ([rank(LOAD, 50), rank(BACKWARD, 100), rank(LOAD, 50)], None),
    "a pipeline's deadlock": ([rank(SEND, 3), rank(RECV, 4), rank(RECV, 3)], None),
    "a stuck stage and one that is done": ([rank(EVALUATE, 3), rank(LOAD, 4), rank(RECV, 3)], None),
    "quiet, and nobody waits": ([rank(EVALUATE, 9), rank(LOAD, 9), rank(LOAD, 9)], None),
    "stacks alone": ([rank(EVALUATE), rank(LOAD), rank(EVALUATE)], ("apart", [1])),
    "never joins the group": (
        [rank(LOAD), *[rank(c10d("init_process_group"))] * 2],
        ("apart", [0]),
    ),
    "compiling": ([rank(COMPILING, 8), *[rank(ALL_REDUCE, 9)] * 2], None),
    "checkpointing": ([rank(SAVING, 8), *[rank(BARRIER, 9)] * 2], None),
    "checkpointing, by its name": ([rank(at("save_checkpoint", 3), 8), rank(BARRIER, 9)], None),
    "checkpointing for too long": (
        [rank(SAVING, 8, quiet=400), rank(BARRIER, 9, quiet=400)],
        ("behind", [0]),
    ),
    **{
        f"{name} saves nothing": ([rank(at(name, 3), 8), rank(BARRIER, 9)], ("behind", [0]))
        for name in ("checkpoint", "offload_checkpoint")
    },
    "a data set is no checkpoint": ([rank(DATA_SET_LOADS, 8), rank(BARRIER, 9)], ("behind", [0])),
    "a pause that has ended before": (
        [rank(EVALUATE, 8, beat={"usual": 15}), rank(BARRIER, 9)],
        None,
    ),
    "it had just caught up": ([rank(LOAD, 8, end=BARRIER), *[rank(BARRIER, 9)] * 2], None),
    "cancelled elsewhere in its loop": (
        [rank(LOAD, 8, end=at("load_batch", 89)), *[rank(BACKWARD, 9)] * 2],
        ("behind", [0]),
    ),
    "cancelled elsewhere in the loop that all are in": (
        [rank(LOAD, end=at("load_batch", 89)), rank(LOAD), rank(LOAD)],
        None,
    ),
    "importing the compiler is not compiling": (
        [
            rank(at("f", 1, [f"{TORCH}/_dynamo/convert_frame.py", 9, "<module>"]), 8),
            rank(BARRIER, 9),
        ],
        ("behind", [0]),
    ),
    "frozen since an old beat": (
        [rank(c10d("init_process_group"), end=LOAD, beat_time=80), *[rank(BARRIER, 9)] * 2],
        ("apart", [0]),
    ),
    "the first to time out is not the cause": (
        [rank(ALL_REDUCE, 9, failure=TIMED_OUT), rank(ALL_REDUCE, 9), rank(LOAD, 8)],
        ("behind", [2]),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_who_is_named(report, case):
    ranks, expected = CASES[case]
    first = report(*ranks)["findings"][0]
    assert (first["kind"], first["ranks"]) == (expected or ("terminated", [*range(len(ranks))]))


def test_the_words(report):
    ranks = [rank(LOAD, 411, quiet=16) if n == 5 else rank(ALL_REDUCE, 412) for n in range(8)]
    lines = report(*ranks, options=()).splitlines()
    assert lines[0] == (
        "Rank 5 is behind: it has started 411 collectives, against 412 on ranks 0-4,6-7."
    )
    assert lines[2:4] == [
        "Rank 5 was in load_batch (train.py:88) for 14s.",
        "Ranks 0-4,6-7 waited in all_reduce (train.py:120).",
    ]


def test_each_distinct_stack_is_given_once(report):
    found = report(rank(LOAD, 8), *[rank(ALL_REDUCE, 9)] * 20)
    assert [stack[0]["function"] for stack in found["stacks"]] == ["load_batch", "all_reduce"]
    assert [each["threads"][0]["stack"] for each in found["ranks"]] == [0, *[1] * 20]


def test_a_stack_cannot_drive_the_terminal(report):
    out = report(rank(at("\x1b[2J", 1), 8), rank(ALL_REDUCE, 9), options=())
    assert "\x1b" not in out and r"\x1b[2J" in out


@pytest.mark.parametrize(
    "junk",
    [
        {"threads": [{"name": "", "frames": [], "held": [], "stayed": []}]},
        {"threads": [{"name": "", "frames": [["a.py", 1e999, "f"]], "held": [1], "stayed": [1]}]},
        {"threads": [{"name": "", "frames": LOAD, "held": "xx", "stayed": "xx"}]},
        {"threads": 3},
        {"pending": [["0", "x", "barrier"]]},
        {"pace": {"waits": 3}},
        {"at_sigterm": [1]},
        {"collectives": [[None]]},
    ],
)
def test_a_beat_that_makes_no_sense_is_passed_over(report, junk):
    seen, *rest = rank(LOAD, 9)
    found = report(({**seen, **junk}, *rest), rank(LOAD, 9))
    assert [each["kind"] for each in found["findings"]] == ["terminated"]


def test_a_ring_from_a_world_beyond_the_limit_is_refused(report):
    [refusal] = report(rank(LOAD, world_size=999_999_999))["unreadable"]
    assert "999999999, and a job may have at most 1,000,000 ranks" in refusal["reason"]
