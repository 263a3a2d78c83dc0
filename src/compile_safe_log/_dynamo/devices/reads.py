"""Answer a plan's reads of device tensors from copies on the host, which are made in batches.

The tensors stay what they are, so a call that wants them on the device has them there. A batch
travels when the first of its tensors is read, so a record that is filtered out waits for nothing.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from compile_safe_log._dynamo.devices import hardware, transfers

_Tensor = torch.Tensor
_AS_NUMBER = frozenset(
    {_Tensor.item, _Tensor.__bool__, _Tensor.__float__, _Tensor.__int__, _Tensor.__index__}
    | {_Tensor.__complex__}
)
_READS = _AS_NUMBER | {_Tensor.tolist, _Tensor.cpu, _Tensor.__repr__, _Tensor.__format__}
_SAME_VALUES = frozenset({_Tensor.clone, _Tensor.detach})
_FIELDS = "shape", "dtype", "device", "ndim", "is_cuda", "requires_grad"
_ONLY_DESCRIBE = frozenset(
    {_Tensor.dim, _Tensor.size, _Tensor.numel, _Tensor.__len__, _Tensor.is_floating_point}
    | {getattr(_Tensor, field).__get__ for field in _FIELDS}
)
# Packing needs room on the device. Past this many elements a wait costs less than the bytes do.
_LARGEST_PACKED = 1 << 20


@dataclasses.dataclass(eq=False)
class _Entry:
    tensor: torch.Tensor
    is_whole: bool
    batches: Sequence[object]
    host: torch.Tensor | None = None
    limits: tuple[float, int] | None = None  # of printing, if `host` is only what that shows
    may_have_changed: bool = False


class BatchedReads(TorchFunctionMode):
    def __init__(
        self, values: Sequence[Any], tensors: Sequence[tuple[int, Sequence[int], bool]]
    ) -> None:
        super().__init__()
        # By id, with the tensor, which keeps that id from being used again.
        self._entries: dict[int, tuple[torch.Tensor, _Entry]] = {}
        self._batches: dict[object, list[_Entry]] = {}
        for place, bodies, is_whole in tensors:
            if transfers.can_transfer(tensor := values[place]):
                size = tensor.numel()
                # One number costs nothing to bring along, and may be the test of an `elif`.
                keys = [(tensor.device, n) for n in ([0] if size == 1 or 0 in bodies else bodies)]
                entry = _Entry(tensor, is_whole and size <= _LARGEST_PACKED, keys)
                self._entries[id(tensor)] = tensor, entry
                for key in keys:
                    self._batches.setdefault(key, []).append(entry)

    def release(self) -> None:
        """A traceback that a handler keeps must not keep the tensors."""
        self._batches.clear()
        self._entries.clear()

    def __torch_function__(
        self, function: Callable[..., Any], _: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or function in _ONLY_DESCRIBE:
            return function(*args, **kwargs)
        if function in _READS and not any(kwargs.values()):
            return self._read(function, *args)
        if function in _SAME_VALUES and args[1:] == () and id(args[0]) in self._entries:
            same = function(*args, **kwargs)
            self._entries[id(same)] = same, self._entries[id(args[0])][1]
            return same
        self._distrust([args, kwargs])
        return function(*args, **kwargs)

    def _read(self, function: Callable[..., Any], tensor: torch.Tensor, *rest: Any) -> Any:
        if function is _Tensor.__format__ and rest == ("",) and tensor.ndim and _is_plain(tensor):
            function, rest = _Tensor.__repr__, ()
        host, limits = self._on_host(tensor)
        if function is _Tensor.__repr__ and _is_plain(tensor):
            if host is None or limits not in (None, transfers.print_limits()):
                host = transfers.shown_part(tensor).cpu()
            return transfers.text_of(tensor, host)
        if host is None or limits is not None:
            return function(tensor, *rest)
        return host.clone() if function is _Tensor.cpu else function(host, *rest)

    def _on_host(self, tensor: object) -> tuple[torch.Tensor | None, tuple[float, int] | None]:
        _, entry = self._entries.get(id(tensor), (None, None))
        if entry is None or entry.may_have_changed:
            return None, None
        if entry.host is None:
            others = dict.fromkeys(item for key in entry.batches for item in self._batches[key])
            batch = [item for item in others if item.host is None and not item.may_have_changed]
            parts = [i.tensor if i.is_whole else transfers.shown_part(i.tensor) for i in batch]
            for item, part, host in zip(batch, parts, transfers.to_host(parts), strict=True):
                item.host = host
                item.limits = None if part is item.tensor else transfers.print_limits()
        return entry.host, entry.limits

    def _distrust(self, value: object) -> None:
        """Any other function may write to its operands, or make a view that is written later."""
        if isinstance(value, (list, tuple, dict)):
            for item in value.values() if isinstance(value, dict) else value:
                self._distrust(item)
        elif id(value) in self._entries:
            self._entries[id(value)][1].may_have_changed = True


def _is_plain(tensor: torch.Tensor) -> bool:
    return transfers.can_transfer(tensor) and hardware.is_gpu(tensor.device)
