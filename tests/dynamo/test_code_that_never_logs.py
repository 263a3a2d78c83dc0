"""It gets the same graphs, is traced at most twice as often, and frees its tensors as soon."""

import gc
import weakref

import pytest
import torch
from compile_support import count_traces, log, run

import compile_safe_log

CACHE = {}


def report(key, value):
    CACHE[key] = value


def many_names(x, name):
    report(f"{name}.a", x)
    report(f"{name}.b", x.sin())
    report(f"{name}.c", x.cos())
    return x + 1


def number_before_a_break_in_a_loop(x, name):
    report(name, (x + 1).sum().item())
    for _ in range(2):
        x = x * 2
        torch._dynamo.graph_break()
    return x


def branch_on_data(x, name):
    y = x + 1
    if y.sum() > 0:
        report(name, y)
    return y * 2


@pytest.mark.parametrize("step", [many_names, number_before_a_break_in_a_loop, branch_on_data])
def test_the_same_graphs_in_at_most_twice_the_traces(step):
    def compile_it():
        graphs.append(
            [g.code for g in run(step, lambda: [(torch.ones(2), "n")], backend="eager").graphs]
        )

    graphs = []
    with_package = count_traces(compile_it)
    compile_safe_log.uninstall()
    assert 0 < with_package <= 2 * count_traces(compile_it)
    assert graphs[0] == graphs[1] != []


@pytest.mark.parametrize("logs", [False, True])
def test_an_optimizers_state_is_freed_without_the_collector(logs):
    weight = torch.ones(2, requires_grad=True)
    weight.grad = torch.ones(2)
    holder = [torch.optim.Adadelta([weight])]

    def step():
        holder[0].step()
        if logs:
            log.info("stepped")

    gc.disable()
    try:
        assert count_traces(torch.compile(step, backend="eager"))
        state = weakref.ref(holder.pop().state[weight]["square_avg"])
        assert state() is None
    finally:
        gc.enable()
