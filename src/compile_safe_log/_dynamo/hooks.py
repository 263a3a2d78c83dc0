"""What hooks on modules and tensors need of Dynamo and of the autograd engine."""

from __future__ import annotations

from collections.abc import Callable

import torch

from compile_safe_log._dynamo.internals import names


def notice_new_hooks() -> None:
    """Have compiled code run the hooks that modules have now, and those that are added later.

    By default Dynamo does not guard that a module has no hooks. It would go on using code that
    was compiled without them, for this module or for another of its class.
    """
    names.config.skip_nnmodule_hook_guards = False
    discard_compiled_code()


def discard_compiled_code() -> None:
    """Reset the compiler, unless nothing has been compiled. A reset loads Inductor's caches."""
    if getattr(names.input_codes, "seen", True):
        torch.compiler.reset()


def after_backward(callback: Callable[[], None]) -> None:
    """Have a function called when the backward pass that is running has ended."""
    names.autograd_engine.queue_callback(callback)


def backward_pass() -> int:
    """Return a number for the backward pass that is running, or -1 if none is."""
    return int(names.current_graph_task())
