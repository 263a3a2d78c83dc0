"""Each layer's statistics, and the layer where the first NaN appears, for any model."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from typing import Any

import torch

# This comes first, because it activates the package, which imports `hooks` too.
import compile_safe_log._dynamo.internals  # noqa: F401
from compile_safe_log import _late
from compile_safe_log._dynamo import hooks
from compile_safe_log._layers import probes, selection, watch


class LayerLog:
    """The hooks that one call of `log_layers` has put on a model."""

    def __init__(self, watcher: watch.Watcher, handles: list[Any]) -> None:
        self._watcher, self._handles = watcher, handles

    def remove(self) -> None:
        """Take the hooks off. What has been seen so far can still be plotted."""
        self._watcher.close_forward()
        _late.flush()
        self._watcher.is_on = False
        while self._handles:
            self._handles.pop().remove()

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Save a heat map of the layers over the last 512 steps that were sampled or alarmed."""
        from compile_safe_log._layers import heat_map

        _late.flush()
        heat_map.draw(self._watcher.layers, self._watcher.history, path)

    def __enter__(self) -> LayerLog:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def log_layers(
    model: torch.nn.Module,
    *,
    every: int = 100,
    include: str | Iterable[str] | None = None,
    gradients: bool = True,
    nonfinite: bool = True,
    writer: Any = None,
) -> LayerLog:
    """Log statistics of the outputs and gradients of a model's layers, compiled or not.

    The records go to the logger `compile_safe_log.layers` on every `every`-th call of the model,
    and to `writer`, if that is a TensorBoard writer or a W&B run. `include` has shell patterns for
    the modules' names, and defaults to the repeated blocks. With `nonfinite`, every step is
    watched, and one warning names the first layer that gives a NaN or an infinity.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"log_layers() got a {type(model).__name__}. Give it the torch.nn.Module.")
    if isinstance(every, bool) or not isinstance(every, int) or every < 1:
        raise ValueError(f"every={every!r} is no number of steps. Use a whole number from 1.")
    if writer is not None and not (hasattr(writer, "add_scalar") or hasattr(writer, "log")):
        raise TypeError(
            f"writer={writer!r} has no `add_scalar` and no `log`. Give a TensorBoard "
            "SummaryWriter or a W&B run."
        )
    layers = selection.choose(model, include)
    watcher = watch.Watcher(list(layers), every, gradients, nonfinite, writer)
    handles = [
        layer.register_forward_hook(functools.partial(probes.on_output, watcher, watch.Boxed(name)))
        for name, layer in layers.items()
    ]
    begin, end = (functools.partial(hook, watcher) for hook in (probes.on_call, probes.on_return))
    handles.append(model.register_forward_pre_hook(begin, prepend=True))
    handles.append(model.register_forward_hook(end, always_call=True))
    hooks.notice_new_hooks()
    return LayerLog(watcher, handles)
