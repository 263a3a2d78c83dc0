"""Apply `log_layers` to the outermost module that a program compiles, if a variable says so."""

from __future__ import annotations

import weakref

import torch

from compile_safe_log._layers import LayerLog, log_layers
from compile_safe_log._settings.layers import interval

_watched = weakref.WeakKeyDictionary[torch.nn.Module, LayerLog]()


def watch(model: object = None, **_: object) -> None:
    """Take the arguments of `torch.compile`, which `Module.compile` calls with a method."""
    model = getattr(model, "__self__", model)
    if isinstance(model, torch.nn.Module) and (every := interval()):
        if not any(part is model for outer in _watched for part in outer.modules()):
            for inner in filter(_watched.__contains__, model.modules()):
                _watched.pop(inner).remove()
            _watched[model] = log_layers(model, every=every)
            # Blocks that are compiled one by one have parts of the same names.
            for number, (module, handle) in enumerate(_watched.items()):
                label = f"{type(module).__name__}[{number}]."
                handle._watcher.prefix = label if len(_watched) > 1 else ""
