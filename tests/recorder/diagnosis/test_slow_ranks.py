"""Who is named as slow. The sampler sees real stacks, on a clock that the test moves."""

import random

import pytest
from recorder.made_up_rings import LOAD, TORCH, first, rank

from compile_safe_log._recorder.diagnosis.process import Process
from compile_safe_log._recorder.watch import pace

SOURCES = {
    f"{TORCH}/distributed/distributed_c10d.py": ("all_reduce", "recv"),
    f"{TORCH}/autograd/graph.py": ("backward",),
    f"{TORCH}/_dynamo/convert_frame.py": ("_compile",),
    "/job/train.py": ("load", "forward", "extra", "evaluate", "train"),
}
CALLS = {}
for file, names in SOURCES.items():
    for name in names:
        exec(compile(f"def {name}(call, *rest): call(*rest)", file, "exec"), CALLS)


@pytest.fixture
def diagnose(live_report, monkeypatch):
    monkeypatch.setattr(Process, "look_again", lambda _: True)  # the ranks keep recording
    # The stacks start here, and the real watch does not see its own frames.
    outline = pace._outline
    monkeypatch.setattr(pace, "_outline", lambda frame: outline(frame.f_back.f_back))

    def run(work, ranks=3, waits_in="all_reduce", seconds=45, slowdown=1):
        """`work(rank, step)` gives the seconds in each function before the step's collective."""
        job = ranks, waits_in, seconds, slowdown
        return live_report(*(sampled(work, n, *job) for n in range(ranks)))

    return run


def sampled(work, own, ranks, waits_in, seconds, slowdown):
    sampler, now, step, due = pace.PaceSampler(), 0.0, 0, 0.0
    sampler._random = random.Random(own)
    sampler.adjust_rate(slowdown * pace._CPU_BUDGET)
    while now < seconds:
        longest = max(sum(work(each, step).values()) for each in range(ranks))
        parts = [(name, length, step) for name, length in work(own, step).items()]
        parts.append((waits_in, longest - sum(work(own, step).values()) + 0.002, step + 1))
        for name, length, count in parts:
            now += length
            while due < now:
                calls = [CALLS[each] for each in name.split()]
                CALLS["train"](*calls, sampler.sample, due, count, "data" * (name == "load"))
                due += sampler.interval()
        step += 1
    return rank(LOAD, step, quiet=0, beat={"pace": sampler.summary()})


def slower(ranks, times, length=0.2):
    return lambda rank, step: {"load": length * (times if rank in ranks else 1)}


def on_rank_0(name, length, when):
    return lambda rank, step: {"forward": 0.1, name: length * (rank == 0 and when(step))}


CASES = {
    "1.5 times": (slower([1], 1.5), {}, [1]),
    "short steps": (slower([1], 1.5, 0.004), {}, [1]),
    "long steps": (slower([1], 3, 2), {}, [1]),
    "one of two": (slower([0], 1.5), {"ranks": 2}, [0]),
    "two of three": (slower([0, 2], 3), {}, [0, 2]),
    "the others wait in backward": (slower([1], 1.5), {"waits_in": "backward"}, [1]),
    "extra work in each step": (on_rank_0("extra", 0.1, lambda _: True), {}, [0]),
    "recompiling": (on_rank_0("_compile", 3, lambda step: step % 20 == 0), {}, [0]),
    "even": (slower([], 1), {}, None),
    "a little slower": (slower([1], 1.05), {}, None),
    "too soon to say": (slower([1], 3), {"seconds": 10}, None),
    "each in its turn": (lambda rank, step: {"load": 0.6 if step % 3 == rank else 0.2}, {}, None),
    "slow only at first": (on_rank_0("load", 0.4, lambda step: step < 50), {}, None),
    "one long pause": (on_rank_0("forward", 30, lambda step: step == 50), {}, None),
    "evaluation": (on_rank_0("evaluate forward", 1, lambda step: step % 2), {}, None),
    "unnamed work now and then": (on_rank_0("extra", 3, lambda step: step % 20 == 0), {}, None),
    "a pipeline": (lambda rank, _: {"recv": 0.1 * rank, "forward": 0.1 + 0.1 * rank}, {}, None),
}


@pytest.mark.parametrize("slowdown", [1, 2, 3])
@pytest.mark.parametrize("case", CASES)
def test_who_is_named(diagnose, case, slowdown):
    work, options, expected = CASES[case]
    report = diagnose(work, slowdown=slowdown, **options)
    assert first(report) == (expected and ("slow", expected))


def test_the_rate_follows_the_cost_of_a_sample_within_limits():
    sampler = pace.PaceSampler()
    for cost, expected in [(0.0001, 10), (0.0008, 5), (1, 3.3), (0.0001, 10)]:
        for _ in range(3):
            rate = 2000 / sum(sampler.interval() for _ in range(2000))
            sampler.adjust_rate(rate * cost)
        assert rate == pytest.approx(expected, rel=0.1)


def test_the_words(diagnose):
    [finding] = diagnose(slower([1], 3))["findings"]
    start, _, rest = finding["message"].partition(" lost ")
    assert start == "rank 1 is slow: ranks 0,2 have"
    assert 60 <= int(rest[:2]) <= 72 and 2.5 <= float(rest.split("takes ")[1][:3]) <= 3.5
    assert rest.endswith('The most is lost in load (train.py:1), in span "data"')
    assert finding["span"] == "data"
