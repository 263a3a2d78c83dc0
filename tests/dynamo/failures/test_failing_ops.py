"""A graph that logs and raises gives what eager code gives."""

import contextlib
import random
import sys
import traceback

import pytest
import torch
from compile_support import assert_deferred, assert_faithful, journal, log, needs_torch, run
from torch.utils.checkpoint import checkpoint

import compile_safe_log

TABLE = torch.arange(6.0).view(3, 2).requires_grad_()


def lookups():
    return [(torch.tensor([0, last]), n) for n, last in enumerate((1, 77, 2))]


def notices(caplog):
    return [record.message for record in caplog.records if record.name == "compile_safe_log"]


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_the_records_before_the_op_arrive_with_their_values(backend, caplog):
    def step(ids, number):
        log.warning("step %d: largest id %d", number, ids.max())
        if ids.min() < 0:
            log.error("negative")
        y = torch.nn.functional.embedding(ids, TABLE)
        log.info("not reached on the bad step")
        return y.sum()

    assert "step 1: largest id 77" in assert_deferred(step, lookups, backend=backend).messages
    assert notices(caplog) == []


def test_the_traceback_ends_as_eagers_does():
    def inner(ids):
        return TABLE[ids]

    def step(ids):
        log.info("looking up")
        return inner(ids)

    def frames(function):
        with pytest.raises(IndexError) as caught:
            function(torch.tensor([9]))
        assert caught.value.__context__ is None
        return [(frame.name, frame.lineno) for frame in traceback.extract_tb(caught.tb)]

    assert frames(torch.compile(step, backend="aot_eager"))[-2:] == frames(step)[-2:]


def guarded(ids, number):
    try:
        log.debug("forward")
        return TABLE[ids].sum()
    except IndexError:
        log.warning("skipping batch %d", number)
        return "skipped"
    finally:
        log.info("done")


def test_the_programs_own_except_and_finally_run(caplog):
    assert assert_deferred(guarded, lookups, backend="aot_eager").results[1] == "skipped"
    assert notices(caplog) == []
    compile_safe_log.install("drop")
    assert run(guarded, lookups, backend="aot_eager").results[1] == "skipped"


@pytest.mark.parametrize("step", [guarded, lambda ids, _: log.info("text") or TABLE[ids]])
def test_a_fault_of_the_compiler_is_loud_and_costs_no_step(step, caplog):
    def backend(graph, _):
        def fail(*inputs):
            raise RuntimeError("a bad kernel")

        return fail

    arguments = lookups()[0]
    assert torch.compile(step, backend=backend)(*arguments).equal(step(*arguments))
    (notice,) = notices(caplog)
    assert "a fault of the compiler" in notice
    assert "RuntimeError: a bad kernel" in notice


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_random_numbers_and_modes_are_put_back(backend):
    def step(ids, number):
        log.info("%s %s", torch.rand(1), torch.ones(1) * random.uniform(0, 1))
        with torch.no_grad(), torch.autocast("cpu"):
            return TABLE[ids]

    def state(_):
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        nesting = torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()
        return modes, nesting, torch.rand(1), random.random()

    def calls():
        # Dynamo draws a number of its own as it traces, so seed afresh for each step.
        for arguments in lookups():
            random.seed(1)
            yield arguments

    got, expected = (run(step, calls, backend=name, after=state) for name in (backend, None))
    assert (got.entries[2:], str(got.results[1:])) == (
        expected.entries[2:],
        str(expected.results[1:]),
    )


def test_the_second_run_gets_every_kind_of_argument():
    scale = 2

    def step(ids, /, number, *rest, label="default", **options):
        nonlocal scale
        scale, number = scale + 1, number + 1
        log.info("%s", (lambda: (number, label, scale))(), stacklevel=2)
        log.info("%s %s", rest, options)
        return TABLE[ids]

    def observe(function):
        nonlocal scale
        scale = 2
        with journal() as seen, pytest.raises(IndexError):
            function(torch.tensor([9]), 1, "more", label="given", ids="keyword")
        return seen.entries, scale

    assert observe(torch.compile(step, backend="eager")) == observe(step)


def test_the_part_after_a_break_runs_again_alone():
    steps = []

    def step(ids, number):
        steps.append(number)
        with torch.no_grad():
            torch._dynamo.graph_break()
            log.info("after the break %s", ids + 1)
            return TABLE[ids]

    got = assert_faithful(step, lookups, reset=steps.clear)
    assert steps == [0, 1, 2]
    assert {entry[4][2] for entry in got.entries if entry[0] == "log"} == {"step"}


@needs_torch("2.9")
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_the_end_of_a_recomputation_is_no_failure(backend, caplog):
    block = torch.compile(lambda x: log.info("block") or x.sin().sin() + 1, backend=backend)
    x = torch.ones(2, requires_grad=True)
    checkpoint(block, x, use_reentrant=False).sum().backward()
    assert notices(caplog) == []
    torch.testing.assert_close(x.grad, x.sin().cos() * x.cos())


def test_ctrl_c_is_not_answered_with_a_second_run():
    def backend(graph, _):
        def interrupted(*inputs):
            raise KeyboardInterrupt

        return interrupted

    with journal() as seen, pytest.raises(KeyboardInterrupt):
        torch.compile(lambda x: log.info("%s", x + 1) or x, backend=backend)(torch.ones(1))
    assert seen.entries == []


def test_a_graph_that_cannot_run_again_makes_what_it_can_and_names_the_rest(caplog):
    seen = torch.zeros(())

    def step(ids, number, tag):
        log.info("step %d of %s", number, ids)
        seen.add_(1)
        for _ in range(3):
            log.info("looking up %d rows for %s", ids.shape[0], tag)
        log.warning(f"step {number}: largest {ids.max().item():.1f}")
        log.warning("%d and %.1f" % (number, ids.max().item()))  # noqa: UP031
        if ids.min() < 0:
            log.error("negative")
        return TABLE[ids]

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    compiled(torch.tensor([0, 1]), 1, "first")
    with journal() as records, pytest.raises(IndexError, match="out of bounds") as caught:
        compiled(torch.tensor([0, 9, 1]), 7, "second")
    assert records.messages == ["step 7 of tensor([0, 9, 1])"]
    (notice,) = notices(caplog)
    line = step.__code__.co_firstlineno + 4
    assert f"{__file__}:{line}: Logger.info: looking up 3 rows for second (3 times)\n" in notice
    assert ": step 7: largest <unknown>\n" in notice
    assert ": 7 and <unknown>\n" in notice
    assert ": negative (under a test, so it may not have been due)\n" in notice
    assert "step 7 of" not in notice
    if sys.version_info >= (3, 11):
        assert notice in caught.value.__notes__


@needs_torch("2.9")
def test_a_line_that_is_said_once_is_not_made_without_its_flag():
    seen, said = torch.zeros(()), set()

    def step(ids, number):
        if "text" not in said:
            log.warning("once")
            said.add("text")
        seen.add_(1)
        return TABLE[ids]

    got = run(step, lambda: lookups()[1:], backend="eager")
    assert got.messages.count("once") == 1


@pytest.mark.parametrize("error", [IndexError, Exception, (KeyError, RuntimeError), KeyError])
def test_a_graph_that_cannot_run_again_keeps_the_break_in_a_try_that_could_catch(error):
    namespace = {"log": log, "seen": torch.zeros(()), "TABLE": TABLE, "Caught": error}
    source = """def step(ids, number):
        seen.add_(1)
        try:
            log.info("forward")
            return TABLE[ids]
        except Caught:
            return "skipped"
    """
    exec(source, namespace)
    calls = lookups if error in (IndexError, Exception) else lambda: lookups()[::2]
    why = None if error is KeyError else "could catch a tensor op's error"
    assert_faithful(namespace["step"], calls, why=why)
    assert run(namespace["step"], lambda: lookups()[:1], backend="eager", fullgraph=True).graphs


@needs_torch("2.9")
def test_a_context_manager_may_catch_too():
    class Quiet(contextlib.AbstractContextManager):
        def __exit__(self, kind, *_):
            return kind is IndexError

    def step(ids, number):
        with Quiet():
            log.debug("off")
            return TABLE[ids]

    assert run(step, lookups, backend="eager").results[1] is None
