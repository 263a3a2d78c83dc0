"""Torch 2.16 traces a write to a logger and forgets it. Removing a break must not expose that."""

import logging

import pytest
import torch
from compile_support import journal


class Tracking(logging.Logger):
    def run(self, change, is_quiet):
        change(self)
        if not is_quiet:
            self.info("changed")


own = Tracking("own")


def assign(logger):
    logger.last = [3]


def delete(logger):
    del logger.last


@pytest.mark.parametrize("is_quiet", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        assign,
        delete,
        lambda it: setattr(it, "last", 3),
        lambda it: object.__setattr__(it, "last", 3),
    ],
)
def test_a_loggers_own_method_changes_it(change, is_quiet):
    def step(x):
        y = x + 1
        own.run(change, is_quiet)
        return y * 2

    def outcome(function):
        own.last = 0
        with journal(own) as seen:
            function(torch.ones(1))
        return vars(own).get("last"), seen.messages

    assert outcome(torch.compile(step, backend="eager")) == outcome(step)
