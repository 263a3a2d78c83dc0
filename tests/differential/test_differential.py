"""Generated programs give the same records and results compiled as eager. `compare` runs more."""

import collections

import pytest
import torch
from differential.compare import fault, observe
from differential.programs import KINDS, source, statements


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [6, pytest.param(12, marks=pytest.mark.slow)])
def test_generated_programs(kind, count):
    excused = collections.Counter()
    for seed in range(count):
        lines = statements(kind, seed)
        assert fault(kind, lines, excused) is None, source(lines)
    # On its own, torch 2.6 gets more of the programs wrong.
    assert excused.total() <= 2 + (torch.__version__ < "2.9"), "too few programs were compared"


def test_the_programs_are_compiled_with_the_package():
    seen = observe(["log.info('%s', y.sum().item())"], is_compiled=True)
    assert (len(seen.graphs), seen.breaks, seen.events[0][1]) == (1, [], "-2.0")


def test_a_loggers_own_count_goes_up_although_the_model_reads_it():
    assert fault("mixed", ["y = y * own.count", "y = x.view(3)", "own.warning('w')"]) is None


def test_a_guard_that_returns_from_an_except_block():
    guard = "    if torch.equal(x, y):\n        log.warning('%s', n)\n        return x + y"
    handler = "try:\n    fail()\nexcept KeyError:\n    y = own.tap(y)\n"
    assert fault("mixed", [handler + guard]) is None


def test_a_key_that_moves_after_a_call_whose_handler_adds_keys():
    assert (
        fault("handlers", ["noted.info('here')", "ledger['first'] = ledger.pop('first', 0)"])
        is None
    )


def test_a_helper_that_becomes_a_frame_does_not_back_off_from_the_start():
    helper = (
        "def inner(y):\n    for k in range(2):\n        log.info('%s', losses[-1])\n    return y"
    )
    assert fault("changing", [f"{helper}\ny = inner(y)"]) is None
