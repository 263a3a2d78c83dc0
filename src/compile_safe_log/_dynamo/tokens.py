"""Tensors that stand for the Python values which the log calls of one backward pass will need."""

from __future__ import annotations

import ctypes
import itertools
import logging
import weakref
from typing import Any

import torch

from compile_safe_log import _state
from compile_safe_log._dynamo.internals import names
from compile_safe_log._plan.nodes import SCALARS

_MOST_KEPT = 1024
_numbers = itertools.count(1)
_alive = weakref.WeakValueDictionary[int, "Token"]()


class Calls:
    """The calls in the backward pass of one graph. Its compiled code holds this."""

    def __init__(self) -> None:
        # For each call: its plan, where each of its inputs comes from, and its notes for a GPU.
        self.plans: list[tuple[str, list[int | str], str]] = []
        self.recent: dict[object, Token] = {}


class Token(ctypes.c_int64):
    """The memory of such a tensor, which lives as long as the tensor does."""

    calls: Calls
    values: list[Any]


def blank() -> torch.Tensor:
    """Return a tensor that is shaped like a token, for Dynamo to trace with."""
    return torch.zeros(1, dtype=torch.int64, device="cpu")


names.skip_code(blank.__code__)


def make(given: list[Any]) -> torch.Tensor:
    """Return the token for a graph's `Calls`, followed by their values on this step."""
    token = Token(next(_numbers))
    calls, *values = given
    # A hook that offloads saved tensors keeps a copy, and lets the token go. So the graph keeps
    # those whose values weigh nothing, and the last of the others.
    is_light = all(type(value) in SCALARS or isinstance(value, logging.Logger) for value in values)
    key = tuple(map(id, values)) if is_light else None
    token = calls.recent[key] = calls.recent.pop(key, token) if is_light else token
    token.calls, token.values, _alive[token.value] = calls, values, token
    if len(calls.recent) > _MOST_KEPT:
        del calls.recent[next(iter(calls.recent))]
    return torch.frombuffer(token, dtype=torch.int64)


def find(tensor: torch.Tensor) -> Token | None:
    """Return the token that a tensor stands for. If it is gone, say so once."""
    if (token := _alive.get(int(tensor.item()))) is None:
        message = (
            "The log calls of a backward pass are not made, because a saved-tensors hook has let "
            "go of their values. Have it leave small CPU tensors as they are."
        )
        _state.report_once(message, message)
    return token
