"""What hooks on modules and tensors need of Dynamo and of the autograd engine."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from compile_safe_log._dynamo.internals import names, releases

_Function = TypeVar("_Function", bound=Callable[..., object])
# Whether a test on sizes holds, with no guard. An older release has to make one.
is_known = statically_known_true if releases.TRACES_STATIC_TESTS else bool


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


def is_in_backward() -> bool:
    """Return whether this thread is running a backward pass."""
    return bool(names.current_graph_task() != -1)


def inline_only(function: _Function) -> _Function:
    """Have a hook traced into the graph of its caller, and never compiled as a frame of its own.

    One such frame would serve every module that has the hook, and soon reach the recompile limit.
    """
    if releases.HAS_FRAME_STRATEGIES:
        releases.hide_from_dynamo(function)
    return function


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def runs_for_real() -> bool:
    """Return False under `export`, `vmap`, `grad` and their like, whose tensors cannot be read."""
    is_exporting = releases.HAS_IS_EXPORTING and torch.compiler.is_exporting()
    return not is_exporting and not names.are_transforms_active()


def is_batched(gradient: torch.Tensor) -> bool:
    """Return whether a gradient is one of a batch, as `jacobian(vectorize=True)` makes them."""
    return not torch.compiler.is_compiling() and names.is_legacy_batched(gradient)
