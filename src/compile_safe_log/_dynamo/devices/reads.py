"""Answer a plan's reads of device tensors from copies on the host, which are made in batches.

The tensors stay what they are, so a call that wants them on the device has them there. A batch
travels when the first of its tensors is read, so a record that is filtered out waits for nothing.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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
_QUESTIONS = "dim ndimension size numel nelement __len__ stride is_contiguous element_size"
_QUESTIONS += " is_floating_point is_complex"
_FIELDS = "shape ndim dtype itemsize nbytes device is_cuda is_cpu layout is_sparse requires_grad"
_ONLY_DESCRIBE = frozenset(
    {getattr(_Tensor, name) for name in _QUESTIONS.split()}
    | {getattr(_Tensor, name).__get__ for name in _FIELDS.split()}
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


class _Holder(NamedTuple):
    """A tensor that had the values of an entry when it was stamped."""

    tensor: torch.Tensor  # which keeps its id and its memory from being used again
    entry: _Entry
    stamp: tuple[int, int]


class BatchedReads(TorchFunctionMode):
    def __init__(
        self, values: Sequence[Any], tensors: Sequence[tuple[int, Sequence[int], bool]]
    ) -> None:
        super().__init__()
        self._holders: dict[int, _Holder] = {}  # by id
        self._in_memory: dict[int, set[_Entry]] = {}  # by the address of a holder's storage
        self._batches: dict[object, list[_Entry]] = {}
        for place, bodies, is_whole in tensors:
            if transfers.can_transfer(tensor := values[place]):
                size = tensor.numel()
                # One number costs nothing to bring along, and may be the test of an `elif`.
                keys = [(tensor.device, n) for n in ([0] if size == 1 or 0 in bodies else bodies)]
                entry = _Entry(tensor, is_whole and size <= _LARGEST_PACKED, keys)
                self._hold(tensor, entry)
                for key in keys:
                    self._batches.setdefault(key, []).append(entry)

    def release(self) -> None:
        """Let go of the tensors, which a traceback that a handler keeps must not hold."""
        self._batches.clear()
        self._holders.clear()
        self._in_memory.clear()

    def __torch_function__(
        self, function: Callable[..., Any], _: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or function in _ONLY_DESCRIBE:
            return function(*args, **kwargs)
        if function in _READS and not any(kwargs.values()):
            return self._read(function, *args)
        if function in _SAME_VALUES and len(args) == 1 and (entry := self._entry_of(args[0])):
            self._hold(same := function(*args, **kwargs), entry)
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
        if function is _Tensor.cpu:  # with the strides that it would have had
            return torch.empty_like(tensor, device="cpu").copy_(host)
        return function(host, *rest)

    def _hold(self, tensor: torch.Tensor, entry: _Entry) -> None:
        stamp = _stamp(tensor)
        self._holders[id(tensor)] = _Holder(tensor, entry, stamp)
        self._in_memory.setdefault(stamp[0], set()).add(entry)

    def _entry_of(self, tensor: object) -> _Entry | None:
        """Return a tensor's entry, if the entry's values are still the tensor's."""
        if (holder := self._holders.get(id(tensor))) is None:
            return None
        # The mode is not told of `set_`, nor of what another thread does.
        for each in (holder, self._holders[id(holder.entry.tensor)]):
            holder.entry.may_have_changed |= each.stamp != _stamp(each.tensor)
        return None if holder.entry.may_have_changed else holder.entry

    def _on_host(self, tensor: object) -> tuple[torch.Tensor | None, tuple[float, int] | None]:
        if (entry := self._entry_of(tensor)) is None:
            return None, None
        if entry.host is None:
            others = dict.fromkeys(item for key in entry.batches for item in self._batches[key])
            batch = [item for item in others if item.host is None and not item.may_have_changed]
            parts = [i.tensor if i.is_whole else transfers.shown_part(i.tensor) for i in batch]
            for item, part, host in zip(batch, parts, transfers.to_host(parts), strict=True):
                item.host = host
                item.limits = None if part is item.tensor else transfers.print_limits()
        return entry.host, entry.limits

    def _distrust(self, value: Any) -> None:
        """Mark the operands of a function that may write to them, or make a view."""
        if isinstance(value, (list, tuple, dict)):
            for item in value.values() if isinstance(value, dict) else value:
                self._distrust(item)
        elif type(value) in (_Tensor, torch.nn.Parameter):  # asking a subclass would run its code
            for entry in self._in_memory.get(_address(value), ()):
                entry.may_have_changed = True


def _address(tensor: torch.Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # it has no memory of its own
        return 0


def _stamp(tensor: torch.Tensor) -> tuple[int, int]:
    return _address(tensor), 0 if tensor.is_inference() else tensor._version


def _is_plain(tensor: torch.Tensor) -> bool:
    return transfers.can_transfer(tensor) and hardware.is_gpu(tensor.device)
