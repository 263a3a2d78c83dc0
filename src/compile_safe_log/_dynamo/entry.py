"""The functions that compiled code calls. Dynamo must not trace them, or the handlers under them.

Code that PyTorch has saved to disk imports these by name, so the names must stay.
"""

from __future__ import annotations

import sys
import traceback
from typing import Any

import torch

# This comes first, because it activates the package, which imports the modules below.
import compile_safe_log._dynamo.internals  # noqa: F401
from compile_safe_log._dynamo import second_run, tokens
from compile_safe_log._dynamo.devices import replay as on_device
from compile_safe_log._dynamo.internals import names, releases
from compile_safe_log._plan import format_1, runner

replay = torch.compiler.disable(runner.run)  # type: ignore[no-untyped-call]
prepare = torch.compiler.disable(runner.prepare)  # type: ignore[no-untyped-call]
make_token = torch.compiler.disable(tokens.make)  # type: ignore[no-untyped-call]
save_state = torch.compiler.disable(second_run.State.save)  # type: ignore[no-untyped-call]
first_arm = releases.hide_from_dynamo(second_run.SecondRun.first_arm)
run_again = torch.compiler.disable(second_run.SecondRun.run_again)  # type: ignore[no-untyped-call]
after_failure = torch.compiler.disable(second_run.after_failure)  # type: ignore[no-untyped-call]
_finish = torch.compiler.disable(format_1.finish)  # type: ignore[no-untyped-call]


def watch(name: str, can_run_again: bool) -> None:
    """Put the watch on a saved graph's function, which could not be saved with it."""
    frames = traceback.walk_stack(sys._getframe())  # an older release puts a wrapper in between
    namespace = next(frame.f_globals for frame, _ in frames if name in frame.f_globals)
    if not hasattr(namespace[name], "is_watched"):
        namespace[name] = second_run.watched(namespace[name], can_run_again)
        namespace[name].is_watched = True


def raise_first(later: list[Any]) -> None:
    """End a plan of format 1, after the frame's writes."""
    if later:  # seldom, and switching Dynamo off would cost a small model 1% of its step
        _finish(later)


names.skip_code(raise_first.__code__)
watch = releases.hide_from_dynamo(watch)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def replay_on_device(*arguments: Any) -> Any:
    """Run the plan of a graph that is on a GPU."""
    return on_device.run(*arguments)
