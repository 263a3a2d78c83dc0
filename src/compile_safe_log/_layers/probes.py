"""The hooks, which reduce each tensor to four numbers.

They are traced into the graph, and hand their numbers to deferred methods of the watcher. Compiled
code takes the numbers on every step: one version of it then serves all steps, and a recomputation.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from compile_safe_log._dynamo import hooks
from compile_safe_log._layers.watch import Boxed, Watcher


@hooks.inline_only
def on_call(watcher: Watcher, *_: object) -> None:
    """Begin a step."""
    if hooks.runs_for_real():
        watcher.begin()


@hooks.inline_only
def on_return(watcher: Watcher, *_: object) -> None:
    """End a step's forward pass."""
    if hooks.runs_for_real():
        watcher.end()


@hooks.inline_only
def on_output(watcher: Watcher, name: Boxed, _: object, __: object, output: object) -> None:
    """Take the numbers of a layer's output, and have those of its gradient taken."""
    if not hooks.runs_for_real() or (tensor := _first_tensor(output)) is None:
        return
    calls = watcher.calls
    # A leaf, such as a parameter that the layer returns, would keep the hook of every step.
    has_hook = watcher.gradients and tensor.requires_grad and not tensor.is_leaf
    watcher.enter(name, calls, has_hook)
    if not torch.compiler.is_compiling() and not watcher.wants_numbers():
        return
    watcher.take_output(name, _statistics(tensor))
    if has_hook:

        def on_gradient(gradient: torch.Tensor | None) -> None:
            if gradient is not None and not hooks.is_batched(gradient):
                watcher.take_gradient(name, calls, _statistics(gradient))

        tensor.register_hook(on_gradient)  # type: ignore[no-untyped-call]


def _first_tensor(output: Any) -> torch.Tensor | None:
    if isinstance(output, torch.Tensor):
        is_plain = output.is_floating_point() and output.layout is torch.strided
        return output if is_plain and not output.is_nested else None
    items: Any = ()
    if isinstance(output, (Mapping, tuple, list)):
        items = output.values() if isinstance(output, Mapping) else output
    elif dataclasses.is_dataclass(output):
        items = [getattr(output, field.name) for field in dataclasses.fields(output)]
    for item in items:
        if (found := _first_tensor(item)) is not None:
            return found
    return None


def _statistics(tensor: torch.Tensor) -> torch.Tensor:
    values: Any = tensor.detach()
    if type(values) is not torch.Tensor and hasattr(values, "to_local"):
        values = values.to_local()  # a DTensor, whose whole would need a collective
    count = values.numel()
    if not hooks.is_known(count > 0):  # an expert may get no token, and nothing has no max
        values, count = torch.nn.functional.pad(values.flatten(), (0, 1)), torch.sym_max(count, 1)  # type: ignore[no-untyped-call]
    nonfinite = (~(values if values.itemsize > 4 else values.float()).isfinite()).sum()
    values = values.float()
    rms = (values.square().sum() / count).sqrt()
    return torch.stack([values.sum() / count, rms, values.abs().max(), nonfinite.float()])
