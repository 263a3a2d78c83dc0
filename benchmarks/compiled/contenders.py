"""The ways to run a model that logs."""

import dataclasses
import logging
import types
from collections.abc import Callable

import torch

import compile_safe_log

# Forms of a workload's source.
UNCHANGED, DELETED, BY_HAND, CUSTOM_OP = "unchanged", "deleted", "by-hand", "custom-op"
REORDERABLE, LEAF_FUNCTION, PRINT_OP = "reorderable", "leaf-function", "print-op"


def _methods(owner) -> dict[str, Callable]:
    names = ("debug", "info", "warning", "error", "warning_once")  # transformers adds the last
    return {name: getattr(owner, name) for name in names if hasattr(owner, name)}


def _ignore():
    config = torch._dynamo.config
    is_renamed = hasattr(config, "ignore_logging_functions")
    ignored = config.ignore_logging_functions if is_renamed else config.ignore_logger_methods
    ignored.update(_methods(logging.Logger).values())


def reorderable(logger: logging.Logger) -> logging.Logger | types.SimpleNamespace:
    """A logger whose calls PyTorch reorders. Before 2.16 it does that for plain functions only."""
    if torch.__version__ >= "2.16.0.dev0":
        methods = _methods(logging.Logger).values()
        torch._dynamo.config.reorderable_logging_functions.update(methods)
        return logger

    def as_function(method):
        return torch.compiler.disable(lambda *arguments: method(*arguments))

    functions = {name: as_function(method) for name, method in _methods(logger).items()}
    torch._dynamo.config.reorderable_logging_functions.update(functions.values())
    return types.SimpleNamespace(**functions)


@dataclasses.dataclass(frozen=True)
class Contender:
    """Each starts with the package uninstalled, in a process of its own."""

    description: str
    source: str = UNCHANGED
    prepare: Callable[[], None] = lambda: None
    compiles: bool = True


CONTENDERS = {
    "eager": Contender("no compilation; its records and results are the reference", compiles=False),
    "deleted": Contender("a limit: the log lines removed from the source", DELETED),
    "by-hand": Contender("a limit: the values returned from the graph, then logged", BY_HAND),
    "plain": Contender("torch.compile as it comes"),
    "ignore": Contender("PyTorch's ignore_logging_functions", prepare=_ignore),
    "reorder": Contender("PyTorch's reorderable_logging_functions", REORDERABLE),
    "custom-op": Contender("a hand-written custom op that logs (MLP only)", CUSTOM_OP),
    "leaf-function": Contender("PyTorch's leaf_function (MLP only, not Inductor)", LEAF_FUNCTION),
    "print-op": Contender("PyTorch's print op, which makes no record (MLP only)", PRINT_OP),
    "drop": Contender(
        "this package", prepare=lambda: compile_safe_log.install("drop,tensorboard=drop")
    ),
    "defer": Contender("this package", prepare=lambda: compile_safe_log.install("defer")),
    "no-lines": Contender(
        "this package, on the source without log lines",
        DELETED,
        lambda: compile_safe_log.install("defer"),
    ),
}
