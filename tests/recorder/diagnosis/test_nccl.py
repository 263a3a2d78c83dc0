"""Hangs as NCCL has them: a collective returns at once, and a watchdog aborts the waiting ranks."""

import pytest
from recorder.made_up_rings import LOAD, TORCH, at, dumped, first, nccl

ANYWHERE, ELSEWHERE = at("train", 50), at("forward", 12)
SUM, BROADCAST = "all_reduce of 4 Float", "broadcast of 4 Float"
OUR_TRANSFER = at("train", 9, ["/venv/compile_safe_log/_dynamo/devices/transfers.py", 9, "to_host"])
PRINTING = at("train", 9, [f"{TORCH}/_tensor_str.py", 9, "_str"])
IN_OPTIMIZER = at("train", 9, [f"{TORCH}/optim/adam.py", 9, "step"])

MAIN = "Thread 0x01 (most recent call first):\n" + dumped(ANYWHERE)
ABORTED = "Fatal Python error: Aborted\n\n"
C_STACK = '\nCurrent thread\'s C stack trace (most recent call first):\n  Binary file "libc.so"\n'
OWN = "Current thread 0x02 (most recent call first):\n"
ABORTS = {
    "from a C thread": ABORTED + MAIN,
    "from a C thread on Python 3.14": ABORTED + MAIN + C_STACK,
    "from a Python thread": f"{ABORTED}{OWN}{dumped(at('watchdog', 3))}\n{MAIN}",
    "into the program's own faulthandler": "",
}


@pytest.mark.parametrize("abort", ABORTS)
def test_the_watchdogs_abort_is_a_consequence(report, abort):
    found = report(nccl(ANYWHERE, 9, end=ABORTS[abort]), nccl(LOAD, 8), nccl(ANYWHERE, 9))
    assert first(found) == ("behind", [1])
    assert "the cause may be another rank" in found["findings"][1]["message"]
    assert ("crashed in train (train.py:50)" in str(found["findings"])) == bool(ABORTS[abort])


@pytest.mark.parametrize("quiet", [0, 20])
def test_so_is_one_that_strikes_a_host_that_has_moved_on(report, quiet):
    aborted = nccl(at("outer", 7, ["/job/model.py", 3, "f"]), 9, quiet=quiet, end=ABORTED + MAIN)
    aborted[0]["threads"][0]["frames"][0] = ["/job/train.py", 190, "<module>"]
    assert first(report(aborted, nccl(LOAD, 8), nccl(ANYWHERE, 9))) == ("behind", [1])


@pytest.mark.parametrize(
    "death",
    [
        {"end": "", "beat": {"sees_crashes": True}},
        {"end": "", "quiet": 0},
        {"end": ABORTED + OWN + dumped(ANYWHERE)},
        {"end": "Fatal Python error: Segmentation fault\n\n" + MAIN},
    ],
    ids=["SIGKILL", "in its stride", "its own abort", "a segfault"],
)
def test_other_deaths_are_causes(report, death):
    found = report(nccl(ANYWHERE, 9, **death), nccl(LOAD, 8), nccl(ANYWHERE, 9))
    assert first(found) == ("killed", [0])
    assert "memory" not in found["summary"]


CASES = {
    "level, and all at a use of the device": (
        [
            *(nccl(ANYWHERE, 9, calls=name) for name in ("item", "to")),
            *(nccl(frames, 9) for frames in (OUR_TRANSFER, PRINTING)),
            nccl(IN_OPTIMIZER, 9, calls="item"),
        ],
        ("stalled", [0, 1, 2, 3, 4]),
    ),
    "level, at any line, and none has completed it": (
        [nccl(ELSEWHERE, 9, (9, SUM)), *[nccl(ANYWHERE, 9, (9, SUM))] * 2],
        ("stalled", [0, 1, 2]),
    ),
    "level, and nobody waits": ([nccl(LOAD, 9)] * 3, None),
    "level, in a step that has been as long before": (
        [nccl(ANYWHERE, 9, calls="item", beat={"usual": 15})] * 3,
        None,
    ),
    "another collective, and hosts that ran on": (
        [
            nccl(ANYWHERE, 12, (9, BROADCAST)),
            nccl(ANYWHERE, 10, (9, SUM)),
            nccl(LOAD, 12, (9, SUM)),
        ],
        ("apart", [0]),
    ),
    "another collective, of two": (
        [nccl(ANYWHERE, 9, (9, BROADCAST)), nccl(ANYWHERE, 9, (9, SUM))],
        ("apart", [0, 1]),
    ),
    "a host that blocked sooner is only waiting": (
        [nccl(ANYWHERE, 12, (9, SUM)), nccl(ELSEWHERE, 10, (9, SUM)), nccl(LOAD, 8)],
        ("behind", [2]),
    ),
    "one device has not completed what the others have": (
        [nccl(ANYWHERE, 9, (8, SUM)), *[nccl(ANYWHERE, 9, (9, BROADCAST))] * 2],
        ("behind", [0]),
    ),
    "a pipeline's stage": (
        [nccl(ANYWHERE, 3, (None, "send")), nccl(LOAD, 3), nccl(ELSEWHERE, 3, (None, "recv"))],
        ("apart", [1]),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_who_is_named(live_report, case):
    ranks, expected = CASES[case]
    assert first(live_report(*ranks)) == expected


def test_with_level_counts_no_rank_is_named_for_the_line_at_which_it_blocks(live_report):
    ranks = nccl(ELSEWHERE, 9), *[nccl(ANYWHERE, 9, calls="item")] * 2
    assert first(live_report(*ranks, options=["--stalled-after=5"])) == ("stalled", [0, 1, 2])
