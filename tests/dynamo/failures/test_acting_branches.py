"""A branch on data that logs and also acts costs no graph while it is not taken."""

import logging
import math
import random
import runpy
import sys

import pytest
import torch
from compile_support import (
    assert_deferred,
    assert_faithful,
    assert_left_to_eager,
    journal,
    log,
    needs_torch,
    run,
)
from torch.utils.checkpoint import checkpoint

import compile_safe_log
from compile_safe_log._dynamo.devices import stand_in

pytestmark = needs_torch("2.9")
GOOD, BAD = [1.0, 2.0, 3.0], [1.0, math.nan, 3.0]
SAVED, SCALE = [], torch.ones(3, requires_grad=True)


def batches(pattern="gbggb"):
    return [(torch.tensor(BAD if letter == "b" else GOOD),) for letter in pattern]


def raises(x):
    loss = x.square().mean()
    if not torch.isfinite(loss):
        log.error("the loss is %s", loss.item())
        raise FloatingPointError(f"input {x.tolist()}")
    return loss * 2


def raises_on_a_number(x):
    value = x.sum().item()
    if not math.isfinite(value) or value > 100:
        log.error("bad")
        raise ValueError(value)
    return x * 2


def repairs(x):
    x = torch.nn.functional.dropout(x * 2, 0.3)
    if x.isnan().any():
        log.warning("replaced")
        x = x.nan_to_num()
    return x.softmax(-1)


def repairs_in_the_else(x):
    if x.sum().item() < 100:
        log.info("fine")
    else:
        log.warning("replaced")
        x = x.nan_to_num()
    return x + 1


def returns_early(x):
    if x.isnan().any():
        log.info("skipped")
        return None
    log.info("%s", x)
    return x + 1


def returns_unless_bad(x):
    if x.isfinite().all():
        return x + 1
    log.warning("zeros")
    return torch.zeros(3)


def saves_the_batch(x):
    if x.isnan().any() and x[0] > 0:
        log.error("saved")
        SAVED.append(str(x.tolist()))
    return x + 1


def reads_a_history(x):
    if x.isnan().any():
        log.error("%s", [entry.upper() for entry in SAVED])
    return x + 1


def in_each_block(x):
    for _ in range(3):
        x = repairs(x)
    return x


def under_checkpoint(x):
    return checkpoint(raises, x * SCALE, use_reentrant=False)


@pytest.mark.parametrize(
    "step",
    [
        *(raises, raises_on_a_number, repairs, repairs_in_the_else, returns_early),
        *(returns_unless_bad, saves_the_batch, reads_a_history, in_each_block),
    ],
)
def test_it_is_one_graph_and_the_bad_step_is_eagers(step):
    assert_deferred(step, batches, backend="aot_eager", reset=SAVED.clear, after=with_saved)


def with_saved(result):
    return result, SAVED.copy()


def test_with_inductor():
    assert_deferred(raises, batches, backend="inductor")


def test_under_a_checkpoint_in_the_graph():
    got, expected = (run(under_checkpoint, batches, backend=name) for name in ("aot_eager", None))
    assert got.messages == expected.messages
    assert [*map(type, got.results)] == [*map(type, expected.results)]
    assert (len(got.graphs), got.breaks) == (1, [])


def test_pythons_random_numbers_are_drawn_once():
    def step(x):
        x = x + random.uniform(0, 1)
        return repairs(x)

    def calls():
        for arguments in batches():
            random.seed(1)
            yield arguments

    got, expected = (run(step, calls, backend=name) for name in ("eager", None))
    torch.testing.assert_close(got.results[1:], expected.results[1:])
    assert got.breaks == []


def test_an_arm_that_is_taken_often_backs_off_to_a_break():
    with compile_safe_log.count_graph_breaks() as report:
        assert_faithful(repairs, lambda: batches("gb" * 10), why="taken too often")
    (event,) = report.second_runs
    assert (event.count, event.lineno) == (4, repairs.__code__.co_firstlineno + 2)
    assert "Steps that ran again in eager code" in str(report)


def test_an_arm_that_is_taken_now_and_then_does_not():
    got = assert_faithful(repairs, lambda: batches(("g" * 20 + "b") * 8))
    assert (len(got.graphs), got.breaks) == (1, [])


def test_where_it_cannot_back_off_it_says_so_once(caplog):
    compile_safe_log.uninstall(), compile_safe_log.install()
    got = run(repairs, lambda: batches("b" * 8), backend="eager", fullgraph=True)
    assert (got.messages.count("replaced"), len(got.graphs)) == (8, 1)
    assert sum("is taken often" in message for message in caplog.messages) == 1


def test_a_frequent_arm_that_only_logs_goes_back_into_the_one_graph():
    SAVED[:] = ["a"]
    with compile_safe_log.count_graph_breaks() as report:
        got = run(reads_a_history, lambda: batches("b" * 8), backend="eager", fullgraph=True)
    assert (got.messages.count("['A']"), report.second_runs[0].count) == (8, 4)


@pytest.mark.parametrize("checkpointed", [(True, True), (True, False)])
def test_a_recomputation_gets_the_code_of_its_forward_pass(checkpointed):
    def block(x):
        y = x.sin().exp()
        if y.sum() > 0:
            log.warning("halved")
            y = y.cos() / 2
        return y.tanh()

    def gradients(block):
        x = torch.ones(3, requires_grad=True)
        for _ in range(4):
            y = x
            for is_checkpointed in checkpointed * 2:
                y = checkpoint(block, y, use_reentrant=False) if is_checkpointed else block(y)
            y.sum().backward()
        return x.grad

    with compile_safe_log.count_graph_breaks() as report:
        got = gradients(torch.compile(block, backend="aot_eager"))
    torch.testing.assert_close(got, gradients(block))
    assert report.breaks, "it never backed off"


@torch.library.custom_op("tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    SAVED.append("op")
    return x + 1


counted.register_fake(torch.empty_like)
NORM, WEIGHTS = torch.nn.BatchNorm1d(1), torch.ones(3)


@pytest.mark.parametrize(
    "effect",
    [
        *(counted, lambda x: WEIGHTS.add_(1), lambda x: WEIGHTS[1:].mul_(2), lambda x: x.add_(1)),
        *(lambda x: NORM(x.nan_to_num()[:, None]), lambda x: WEIGHTS.data.add_(1)),
        lambda x: torch.nn.functional.silu(WEIGHTS, inplace=True),
    ],
)
@pytest.mark.parametrize("is_first", [True, False])
def test_nothing_happens_twice_or_after_a_raise(effect, is_first):
    def step(x):
        if is_first:
            effect(x)
        if x.isnan().any():
            log.error("NaN in %s", x)
            raise FloatingPointError
        effect(x)
        return x * 2

    def reset():
        SAVED.clear(), WEIGHTS.fill_(1), NORM.reset_running_stats()

    def state(result):
        return result, len(SAVED), WEIGHTS.clone(), NORM.running_mean.clone()

    assert_faithful(step, batches, why="cannot do the step again", reset=reset, after=state)


def test_one_break_before_a_write_serves_every_earlier_guard():
    def step(x):
        if x.isnan().any():
            log.error("NaN")
            raise FloatingPointError
        if x.isinf().any():
            log.error("infinite")
            raise OverflowError
        WEIGHTS.add_(1)
        return x * WEIGHTS

    got = assert_faithful(step, batches, reset=lambda: WEIGHTS.fill_(1))
    natives = {d.lineno - step.__code__.co_firstlineno for d in got.decisions if d.mode == "native"}
    assert natives == {4}


def test_under_fullgraph_the_error_says_why_and_what_to_write():
    def step(x):
        WEIGHTS.add_(1)
        return raises(x)

    with pytest.raises(Exception, match=r"one of its inputs with add_.*act on it outside"):
        run(step, batches, backend="eager", fullgraph=True)


@pytest.mark.parametrize("loop", ["while True", "for _ in range(10**9)"])
def test_a_loop_that_only_the_arm_ends_is_not_traced_for_ever(loop):
    namespace = {"log": log}
    source = f"""def step(x):
        {loop}:
            x = x / 2
            if x[0] < 0.1:
                log.info("converged")
                break
        return x
    """
    exec(source, namespace)
    if loop == "while True" and sys.version_info >= (3, 14):
        # The arm's bytecode comes after the loop, so the branch is not taken for one that logs.
        assert_left_to_eager(namespace["step"], lambda: batches("g"))
    else:
        assert_faithful(namespace["step"], lambda: batches("g"), why="what ends a loop")


def test_a_rule_that_leaves_the_line_native_keeps_the_break():
    compile_safe_log.install("logger:job=native")
    assert run(raises, batches, backend="eager").breaks


# Pytest would rewrite these assertions.
CHECKS = """
def checks(x):
    y = x * 2
    assert y.isfinite().all(), f"bad values in {y.tolist()}"
    if y.max().item() > 100:
        raise ValueError("too large")
    if y.min() > 0:
        return y + 1
    raise ValueError("negative")
"""


def test_checks_that_log_nothing_need_their_rule(tmp_path):
    (tmp_path / "checks.py").write_text(CHECKS)
    checks = runpy.run_path(str(tmp_path / "checks.py"))["checks"]
    with compile_safe_log.count_graph_breaks() as report:
        run(checks, lambda: batches("g"), backend="eager")
    assert len(report.breaks) == 3
    assert all("checks=defer" in item.advice for item in report.breaks), str(report)
    compile_safe_log.install("checks=defer")
    compiled = torch.compile(checks, backend="aot_eager", fullgraph=True)
    assert compiled(torch.tensor(GOOD)).tolist() == [3, 5, 7]
    with pytest.raises(AssertionError, match=r"bad values in \[2.0, nan, 6.0\]"):
        compiled(torch.tensor(BAD))


def test_the_tests_of_a_graph_on_a_gpu_are_read_at_once():
    with stand_in.counting_reads("cpu") as reads, journal():
        torch.compile(in_each_block, backend="eager", fullgraph=True)(torch.tensor(GOOD))
    assert reads == [3]


@pytest.mark.parametrize(
    ("op", "is_safe"),
    [
        (lambda x, ids: WEIGHTS[ids], True),
        (lambda x, ids: WEIGHTS[x.long()], False),
        (lambda x, ids: torch.multinomial(x.softmax(0), 1), False),
    ],
)
def test_a_gpu_does_not_run_ahead_over_an_op_that_the_tested_value_could_crash(op, is_safe):
    def step(x, ids):
        if x.isnan().any():
            log.error("NaN")
            raise FloatingPointError
        return op(x, ids)

    with stand_in.counting_reads("cpu"):
        got = run(step, lambda: [(torch.ones(3), torch.tensor([0]))], backend="eager")
    assert any("may crash" in decision.why for decision in got.decisions) != is_safe
    assert len(got.graphs) == (1 if is_safe else 2)


@pytest.mark.parametrize(
    "op",
    [
        *(lambda x: torch.linalg.eigvals(x.diag()), lambda x: torch.binomial(x * 20, x / 4)),
        lambda x: torch.div(torch.full((3,), 7), x.nan_to_num().long(), rounding_mode="trunc"),
    ],
)
def test_no_device_runs_ahead_over_an_op_that_may_crash_or_hang(op):
    def step(x):
        if x.isnan().any():
            log.error("NaN")
            return None
        return op(x)

    assert_faithful(step, batches, why="may crash")


@pytest.mark.parametrize("op", [lambda x: x[-1], lambda x: x * (1 / len(x))])
def test_a_path_that_cannot_be_traced_for_a_bad_batch_costs_that_batch_alone(op):
    def step(x):
        if not x.any():
            log.warning("empty")
            return None
        return op(x), torch.compiler.is_compiling()

    got = run(step, lambda: [(torch.ones(n),) for n in (2, 0, 2)], backend="eager")
    assert (got.results[1], got.results[2][1], got.messages.count("empty")) == (None, True, 1)


def test_it_does_not_back_off_while_a_recomputation_is_outstanding():
    def block(x):
        if (y := x.sin().exp()).sum() > 0:
            log.warning("halved")
            y = y.cos() / 2
        return y.tanh()

    x, compiled = torch.ones(3, requires_grad=True), torch.compile(block, backend="aot_eager")
    for _ in range(3):
        losses = [checkpoint(compiled, x, use_reentrant=False).sum() for _ in range(3)]
        for loss in losses:
            loss.backward()
    torch.testing.assert_close(x.grad, 9 * torch.autograd.grad(block(x).sum(), x)[0])


def test_a_sliced_list_of_layers_and_a_choice_of_kernels_can_run_again():
    layers = torch.nn.Sequential(torch.nn.Identity(), torch.nn.ReLU())

    def step(x):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return raises(layers[:1](x.data))

    assert_deferred(step, batches)


def test_a_guard_in_an_arm_that_is_never_taken_fails_once_under_fullgraph():
    def step(x, name):
        if x.isnan().any():
            logging.getLogger("job." + name).error("NaN")
        return x + 1

    calls = [(torch.ones(1), str(n)) for n in range(10)]
    assert len(run(step, calls.copy, backend="eager", fullgraph=True).graphs) == 2


def test_inductors_threads_do_not_index_with_a_value_that_a_guard_rules_out(monkeypatch):
    def step(ids):
        if ids.max() > 2:
            log.error("out of range")
            return None
        return WEIGHTS[ids]

    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert torch.compile(step, backend="eager", fullgraph=True)(torch.tensor([7])) is None
    with pytest.raises(Exception, match="may crash"):
        torch.compile(step, fullgraph=True)(torch.tensor([7]))
