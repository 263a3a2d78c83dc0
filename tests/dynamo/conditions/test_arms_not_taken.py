"""An arm that is not taken leaves nothing behind: no guard, no constraint, no import, no error."""

import sys

import pytest
import torch
from compile_support import assert_deferred, assert_faithful, log, needs_torch, run

pytestmark = needs_torch("2.9")

HISTORY, LOSSES = [], []


def good_steps_then_a_bad_one(*extras):
    """Ten steps, each with other values of the extra arguments. Only the last has a NaN."""

    def calls():
        HISTORY.clear(), LOSSES.clear()
        for n in range(10):
            HISTORY.append(n / 2), LOSSES.append(torch.tensor(n / 2))
            yield torch.tensor([1.0, torch.nan if n == 9 else 2.0]), *(make(n) for make in extras)

    return calls


@needs_torch("2.13")  # older releases guard on the first argument of `read`
@pytest.mark.parametrize(
    "read",
    [
        lambda text, ids: HISTORY[-1],
        lambda text, ids: HISTORY[-3:],
        lambda text, ids: sum(HISTORY) / len(HISTORY),
        lambda text, ids: text[:8],
        lambda text, ids: len(ids),
    ],
)
def test_a_changing_value_that_the_plan_can_read_makes_one_graph(read):
    def step(x, text, ids):
        if x.isnan().any():
            log.error("NaN: %s", read(text, ids))
        return x + 1

    assert_deferred(step, good_steps_then_a_bad_one("prompt {}".format, lambda n: [object()] * n))


@pytest.mark.parametrize(
    ("read", "name"),
    [
        (lambda boxes, ids: boxes, "boxes"),
        (lambda boxes, ids: boxes.shape[0], "boxes"),
        (lambda boxes, ids: [name.upper() for name in ids], "ids"),
        (lambda boxes, ids: LOSSES[-1].item(), "LOSSES"),
    ],
)
def test_a_tensor_or_a_list_that_only_the_arm_reads_gets_no_guard(read, name):
    def step(x, boxes, ids):
        y = x.mul_(2) if writes else x * 2
        if y.isnan().any():
            log.error("NaN: %s", read(boxes, ids))
        return y + 1

    calls = good_steps_then_a_bad_one(lambda n: torch.ones(n % 4, 2), lambda n: ["r"] * n)
    writes = False
    assert_deferred(step, calls)
    writes = True  # so that the graph cannot run ahead
    got = assert_faithful(step, calls, why=f"only an arm of the branch reads `{name}")
    assert len(got.graphs) <= 3  # one up to the test, and one for each way on


def test_a_tensor_that_the_program_reads_after_the_arm_costs_no_break():
    def step(x, y):
        if x.isnan().any():
            log.error("NaN: %s", y)
        return x + y

    assert_deferred(step, good_steps_then_a_bad_one(lambda n: torch.ones(2) * n))


def test_a_setting_that_only_the_arm_reads_is_guarded_until_it_first_changes():
    def step(x, count):
        if x.isnan().any():
            for turn in range(count):
                log.error("NaN, turn %d", turn)
        return x + 1

    assert_deferred(step, good_steps_then_a_bad_one(lambda n: 2))
    got = run(step, good_steps_then_a_bad_one(int), backend="eager")
    assert got.messages.count("NaN, turn 8") == 1
    assert len(got.graphs) <= 4


def test_a_marked_size_is_not_constrained():
    def step(x):
        y = x * 2
        if y.isnan().any():
            log.error("NaN; first tokens %s", y[0, :10])
        return y + 1

    def calls():
        for length in (32, 4):
            x = torch.full((2, length), torch.nan if length == 4 else 1.0)
            torch._dynamo.mark_dynamic(x, 1, min=2, max=512)
            yield (x,)

    assert_deferred(step, calls)
    assert_faithful(lambda x: step(x.mul_(1)), calls, why="constraint on a size")


def test_an_unbacked_size_may_be_zero():
    def step(x):
        y = x * 2
        if y.isnan().any():
            log.error("NaN; max %s, first %s", y.max(), y[0])
        return y + 1

    for rows in (8, 0):
        torch._dynamo.decorators.mark_unbacked(x := torch.ones(rows, 2), 0)
        assert torch.compile(step, backend="aot_eager")(x).shape == (rows, 2)


@pytest.mark.parametrize("divide", [lambda a, b: a // b, lambda a, b: a / b, lambda a, b: a % b])
def test_a_division_by_a_size_waits_for_the_test(divide):
    def step(x, masked):
        y = x[masked:] * 2
        if y.isnan().any():
            log.error("NaN; %s for each", divide(x.shape[0], masked - 5))
        return y + 1

    def calls():
        return [(torch.ones(12) * (torch.nan if n == 7 else 1), n) for n in (2, 3, 5, 7)]

    assert_deferred(step, calls, backend="aot_eager", graphs=2)


def test_a_module_is_not_imported(monkeypatch):
    def step(x):
        if x.isnan().any():
            import wave

            log.error("NaN %s", wave.__name__)
        return x + 1

    monkeypatch.delitem(sys.modules, "wave", raising=False)
    run(step, backend="eager")
    assert "wave" not in sys.modules
    assert_faithful(step, good_steps_then_a_bad_one())
