"""A break or a recompilation is "logging" if its test or its state exists only for a log line."""

import logging

import pytest
import torch
from compile_support import python

import compile_safe_log

log = logging.getLogger("job")


def guard(x):
    if x.isnan().any():
        log.warning("NaN")
    return x + 1


def threshold(x):
    top = x.max().item()
    if top > 10:
        log.warning("large")
    return x + 1


def early_return(x):
    if x.add_(1).isfinite().all():
        return
    log.warning("not finite")


def repair(x):
    if x.isnan().any():
        log.warning("NaN")
        x = x.nan_to_num()
    return x + 1


def count(function, *calls):
    with compile_safe_log.count_graph_breaks() as report:
        compiled = torch.compile(function, backend="eager")
        for arguments in calls or [()]:
            compiled(torch.ones(2), *arguments)
    return report


@pytest.mark.parametrize("function", [guard, threshold, early_return, repair])
def test_breaks(without_deferral, function):
    assert {item.is_logging for item in count(function).breaks} == {function is not repair}


def test_a_branch_that_does_more_is_named_with_its_line():
    (found,) = count(lambda x: repair(x.mul_(2))).breaks  # the write rules a second run out
    assert not found.is_logging
    assert f"{__file__}:{repair.__code__.co_firstlineno + 3} it sets `x`" in found.why


@pytest.mark.slow
def test_the_counter_may_be_the_first_to_import_dynamo(tmp_path):
    source = """
        import torch, compile_safe_log
        with compile_safe_log.count_graph_breaks() as report:
            torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
        print(report.graphs)
    """
    assert python(tmp_path, source).stdout == "1\n"


def interval(x, number):
    if number % 2:
        log.debug("odd")
    return x + 1


def schedule(x, number):
    return x + 1 if number % 2 else x - 1


@pytest.mark.skipif(
    torch.__version__ < "2.9", reason="this torch does not say where a guard is from"
)
@pytest.mark.parametrize("mode", ["native", "defer"])
@pytest.mark.parametrize("function", [interval, schedule])
def test_recompilations(mode, function):
    compile_safe_log.install(mode)
    report = count(function, (0,), (1,))
    assert [item.is_logging for item in report.recompilations][:1] == [function is interval]
